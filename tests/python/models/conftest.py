import pytest
from small_models import kernels_at_every_size


@pytest.fixture(autouse=True)
def _kernels_at_every_size():
    with kernels_at_every_size():
        yield
