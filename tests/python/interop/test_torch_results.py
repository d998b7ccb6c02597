"""A result is a tensor like any other of PyTorch's, though a large one's storage is reused."""

from concurrent.futures import ThreadPoolExecutor

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch_support import CALLS, normal

LARGE = 1 << 19
needs_reuse = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="PyTorch does not say who holds a storage"
)


@pytest.fixture(autouse=True)
def _only_a_common_size_is_known():
    nl.empty_cache()
    nt.relu(torch.ones(LARGE))


def assert_can_grow(y):
    y = y.detach()
    assert y.untyped_storage().resizable()  # A failed resize_() would leave it unsafe to print.
    before, offset = y.clone(), y.storage_offset()
    strides = y.stride()
    y.resize_(10 * y.numel())[before.numel() :] = 7
    assert torch.equal(y.as_strided(before.shape, strides, offset), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_every_result_can_be_resized(name, dtype):
    function, shapes = CALLS[name]
    for y in function(*(x.to(dtype) for x in normal(*shapes))):
        assert_can_grow(y)


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2]])
def test_the_mirror_and_its_gradients(view, size):
    x = view(normal((2, size))[0]).requires_grad_()
    y = nt.gelu(x)
    assert y.stride() == torch.empty_like(x).stride()
    for result in (*torch.autograd.grad(y, x, y), y, nt.gelu(x.detach())):
        assert_can_grow(result)


@needs_reuse
@pytest.mark.parametrize("relu", [nl.relu, nt.relu])
def test_a_large_storage_is_reused_until_the_cache_is_emptied(relu):
    x = torch.ones(LARGE)
    first = StorageWeakRef(relu(x).untyped_storage())
    assert StorageWeakRef(relu(x).untyped_storage()) == first
    nl.empty_cache()
    assert first.expired()


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y,
        lambda y: y[1:],
        lambda y: y.untyped_storage(),
        lambda y: y.numpy(),
        nl.from_dlpack,
    ],
)
def test_a_storage_that_is_held_is_not_reused(hold):
    y = nt.relu(torch.ones(LARGE))
    held, address = hold(y), y.data_ptr()
    del y
    assert nt.relu(torch.ones(LARGE)).data_ptr() != address
    del held


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.share_memory_(),
        lambda y: y.untyped_storage().resize_(0),
        lambda y: y.resize_(2 * LARGE),
        lambda y: y.numpy(),
    ],
)
def test_a_storage_that_was_changed_is_not_reused(change):
    x = torch.ones(LARGE)
    change(nt.relu(x))
    storage = nt.relu(x).untyped_storage()
    assert (storage.is_shared(), storage.resizable(), storage.nbytes()) == (False, True, x.nbytes)


@needs_reuse
def test_a_reused_storage_takes_any_type_and_starts_a_new_version():
    first = nt.relu(torch.ones(LARGE)).add_(1)
    address = first.data_ptr()
    del first
    y = nt.relu(torch.ones(2, LARGE // 4, dtype=torch.float64))
    assert (y.data_ptr(), y.dtype, y._version, y._base) == (address, torch.float64, 0, None)
    assert torch.equal(y, torch.ones(2, LARGE // 4))


def held_after(sizes, use=lambda y: y):
    """The sizes of the results whose memory is still there."""
    storages = [StorageWeakRef(use(nt.relu(torch.ones(n))).untyped_storage()) for n in sizes]
    return {n for n, storage in zip(sizes, storages, strict=True) if not storage.expired()}


@needs_reuse
def test_only_sizes_that_are_being_reused_are_held():
    a, b, *others = range(LARGE + 1, LARGE + 12)
    assert held_after(others) == set()
    assert held_after([a, b] * 3) == {a, b}
    assert held_after([a, b, *[LARGE - 1] * 3, *[LARGE - 2] * 3]) == {LARGE - 2}


def test_what_goes_to_another_process_is_let_go():
    """As by a data loader's worker, which has several batches under way."""
    x, storages = torch.ones(LARGE), []
    for _ in range(3):
        batches = [nt.relu(x).share_memory_() for _ in range(4)]
        storages += [StorageWeakRef(batch.untyped_storage()) for batch in batches]
    del batches
    assert sum(not storage.expired() for storage in storages) <= 1
    assert held_after(range(LARGE + 20, LARGE + 30), torch.Tensor.share_memory_) == set()


def test_threads_get_storages_of_their_own():
    def is_right(value):
        x = torch.full((LARGE,), float(value))
        return all(torch.equal(nt.relu(x), x) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(8)))


@needs_reuse
@pytest.mark.heavy
@pytest.mark.parametrize(("setting", "kept"), [("0", "0 0, 0 0, 0 0,"), ("9", "8 0, 0 8, 8 0,")])
def test_the_two_caches_keep_to_one_limit_and_give_way(python, setting, kept):
    code = """
import numpy, torch, nonlin as nl
from torch.multiprocessing.reductions import StorageWeakRef
storages = set()
for library in (torch, numpy, torch):
    for _ in range(3):
        results = [nl.relu(library.ones(1 << 20, dtype=library.float32)) for _ in range(5)]
        storages |= {StorageWeakRef(y.untyped_storage()) for y in results if library is torch}
        del results
    print(4 * sum(not s.expired() for s in storages), nl._core.cached_bytes() >> 20, end=", ")
"""
    assert python(code, NONLIN_CACHE_MB=setting) == kept


def test_a_result_that_cannot_be_allocated():
    with pytest.raises(MemoryError):
        nl.relu(torch.ones(1).expand(2**58))


def test_the_default_device_has_no_say():
    x = torch.ones(LARGE)
    with torch.device("meta"):
        assert nl.relu(x).is_cpu
        assert nl.relu(x[:3]).is_cpu
