"""threadpoolctl sees and limits our threads. Only those who use a library import it."""

import nonlin as nl
import numpy as np
import pytest
from systems import linux_only

threadpoolctl = pytest.importorskip("threadpoolctl")


def counts(*, ours):
    pools = threadpoolctl.threadpool_info()
    return [pool["num_threads"] for pool in pools if (pool["internal_api"] == "nonlin") == ours]


@pytest.mark.parametrize(
    "imports",
    [
        "import threadpoolctl, nonlin as nl",
        "import nonlin as nl, threadpoolctl",
        "import nonlin as nl, importlib.util\n"
        "importlib.util.find_spec('threadpoolctl')\n"
        "import threadpoolctl",
    ],
    ids=["theirs first", "ours first", "looked up first"],
)
@linux_only
def test_a_limit_holds_for_the_real_threads(python, imports):
    code = f"""{imports}
import os, numpy as np
x, before = np.ones((1 << 14, 64), np.float32), len(os.listdir("/proc/self/task"))

def report():
    nl.gelu(x), nl.softmax(x), nl.bilinear(x, x, np.ones((2, 64, 64), np.float32))
    (pool,) = (p for p in threadpoolctl.threadpool_info() if p["internal_api"] == "nonlin")
    print(pool["num_threads"], 1 + len(os.listdir("/proc/self/task")) - before)

for limit in (1, 2):
    with threadpoolctl.threadpool_limits(limit):
        report()
report()
print(type(threadpoolctl.__loader__).__name__)
"""
    printed = python(code, NONLIN_NUM_THREADS="4", OPENBLAS_NUM_THREADS="2")
    assert printed.splitlines() == ["1 1", "2 2", "4 4", "SourceFileLoader"]


def test_our_setting_is_ours_alone():
    pytest.importorskip("scipy.optimize")  # It has another extension named _core.
    others = counts(ours=False)
    nl.set_num_threads(7)
    nl.gelu(np.ones(1 << 20))
    assert (counts(ours=True), counts(ours=False)) == ([7], others)


@pytest.mark.parametrize(("api", "expected"), [("openmp", 1), ("blas", 3)])
def test_we_count_as_openmp(api, expected):
    nl.set_num_threads(3)
    with threadpoolctl.threadpool_limits(1, api):
        assert nl.get_num_threads() == expected
    assert nl.get_num_threads() == 3


def test_our_blas_stays_at_one_thread(python):
    code = """
import ctypes, pathlib, nonlin as nl, threadpoolctl
nl.bilinear([1], [1], [[[1]]])
blas = ctypes.CDLL(str(pathlib.Path(nl._core.__file__).with_name(nl._core.BLAS_FILE)))
with threadpoolctl.threadpool_limits(3):
    print(blas.scipy_openblas_get_num_threads())
"""
    assert python(code) == "1"


def test_no_library_is_imported_unasked(python):
    code = """
import sys, nonlin as nl
nl.gelu([1]), nl.gelu(nl.Tensor([1])), nl.gelu(nl.SelectedRows([0], [1], 1)), nl.info()
print(sys.modules.keys() & {"cupy", "dask", "jax", "pandas", "scipy", "threadpoolctl", "xarray"})
"""
    assert python(code) == "set()"
