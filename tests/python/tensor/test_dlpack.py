"""DLPack in both directions, against NumPy, PyTorch and JAX."""

import gc
import weakref

import gpu
import jax
import nonlin as nl
import numpy as np
import pytest
import torch
from arrays import assert_same_bits, every_layout, every_type, normal
from nonlin._runtime.cuda import cuda


class Foreign:
    """Shows nothing of an array but the protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


@every_type
@every_layout
@pytest.mark.parametrize("producer", [Foreign, Unversioned])
def test_a_round_trip(device, dtype, layout, producer):
    array = layout(normal((2, 3, 4), dtype))
    back = nl.from_dlpack(producer(nl.Tensor(array, device=device)))
    assert back.device.startswith(device)
    assert_same_bits(back.numpy(), array)


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float64"]
)
def test_torch_shares_memory_both_ways(name):
    theirs = torch.arange(12).reshape(3, 4).to(getattr(torch, name)).T[1:]
    ours = nl.from_dlpack(theirs)
    assert ours.dtype.name == name
    np.testing.assert_array_equal(ours.numpy().astype(float), theirs.double().numpy())
    again = torch.from_dlpack(ours)
    assert (again.data_ptr(), again.stride(), again.dtype) == (
        theirs.data_ptr(),
        theirs.stride(),
        theirs.dtype,
    )


@pytest.mark.gpu
def test_a_tensor_of_torch_whose_gpu_is_not_the_current_one(monkeypatch):
    """A stand-in with the rule of PyTorch's own __dlpack__, since that needs two GPUs."""
    gpu.require("cuda")
    memory, current = nl.Tensor([1.0, 2.0], device="cuda"), [1]

    def exchange(index):
        current.append(index)
        return current.pop(0)

    def export(self, **options):
        if current != [0]:
            raise BufferError("the tensor's GPU is not the current one")
        return memory.__dlpack__(**options)

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    pose = {"is_cuda": True, "get_device": (0).__int__, "__dlpack__": export}
    kind = type("OnGpu", (torch.Tensor,), pose | {"__dlpack_device__": memory.__dlpack_device__})
    assert nl.from_dlpack(torch.ones(2).as_subclass(kind)).numpy().tolist() == [1, 2]
    assert current == [1]


def test_jax_arrays_are_read_and_never_written():
    ours = nl.Tensor(jax.numpy.arange(3.0))
    with pytest.raises(ValueError, match="read-only"):
        ours.assign(0)
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(ours * 2), [0, 2, 4])
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(ours), [0, 1, 2])


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_numpy_takes_a_tensor(shape):
    array = np.ones(shape)
    np.testing.assert_array_equal(np.from_dlpack(nl.Tensor(array)), array, strict=True)
    assert nl.from_dlpack(Foreign(array)).shape == shape


@pytest.mark.parametrize(
    "consume", [torch.from_dlpack, lambda t: nl.from_dlpack(Foreign(t)), nl.Tensor.__dlpack__]
)
def test_memory_lives_as_long_as_its_consumer(consume):
    array = np.ones(3)
    alive, consumer = weakref.ref(array), consume(nl.Tensor(array))
    del array
    gc.collect()
    assert alive() is not None
    del consumer
    assert alive() is None


def test_what_needs_a_copy():
    array = np.arange(4.0)
    assert torch.from_dlpack(nl.Tensor(array[::-1])).tolist() == [3, 2, 1, 0]
    assert torch.from_dlpack(nl.Tensor(array).__dlpack__(copy=True)).data_ptr() != array.ctypes.data
    packed = np.zeros(3, [("a", "f4"), ("b", "u1")])["a"]
    assert torch.from_dlpack(nl.Tensor(packed)).tolist() == [0, 0, 0]
    with pytest.raises(BufferError, match="needs a copy"):
        nl.Tensor(packed).__dlpack__(copy=False)


def test_refusals():
    with pytest.raises(TypeError, match="expected one with __dlpack__"):
        nl.from_dlpack([1.0])
    with pytest.raises(TypeError, match="type code 5"):
        nl.from_dlpack(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(ValueError, match="None on the CPU"):
        nl.Tensor([1.0]).__dlpack__(stream=1)
    with pytest.raises(BufferError, match="dl_device"):
        nl.Tensor([1.0]).__dlpack__(dl_device=(2, 0))
    assert not hasattr(nl.Tensor([1.0]), "__cuda_array_interface__")


@pytest.mark.gpu
def test_a_gpu_tensor_describes_itself():
    gpu.require("cuda")
    tensor = nl.Tensor(np.float32([[1, 2, 3], [4, 5, 6]]), device="cuda").T
    assert tensor.__dlpack_device__() == (2, 0)
    interface = tensor.__cuda_array_interface__
    assert interface.pop("data")[1] is False
    assert interface == {
        "shape": (3, 2),
        "typestr": "<f4",
        "strides": (4, 12),
        "stream": 1,
        "version": 3,
    }
    assert torch.from_dlpack(tensor.__dlpack__(dl_device=(1, 0))).tolist() == [
        [1, 4],
        [2, 5],
        [3, 6],
    ]
    with pytest.raises(ValueError, match="stream is 0"):
        tensor.__dlpack__(stream=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stream", "waits"), [(None, False), (1, False), (-1, False), (2, True), (77, True)]
)
def test_only_another_stream_waits_for_ours(stream, waits):
    gpu.require_simulation()
    tensor = nl.Tensor([1.0, 2.0], device="cuda")
    cuda.take_log()
    capsule = nl.exp(tensor).__dlpack__(stream=stream)
    assert cuda.take_log() == [("launch", 0, 1)] + [("wait", stream, 1)] * waits
    del capsule
    assert cuda.take_log() == []


@pytest.mark.gpu
def test_borrowed_memory_goes_back_only_when_our_work_on_it_is_done():
    gpu.require_simulation()
    for is_busy in (False, True):
        lender = nl.Tensor([1.0, 2.0], device="cuda")
        alive, borrowed = weakref.ref(lender._array.layout), nl.from_dlpack(Foreign(lender))
        cuda.set_busy(is_busy)
        try:
            nl.exp(borrowed)
            del lender, borrowed
            gc.collect()
            assert (alive() is not None) == is_busy
        finally:
            cuda.set_busy(False)
        nl.empty_cache()
        assert alive() is None


@pytest.mark.gpu
def test_torch_does_not_reuse_what_our_stream_has_yet_to_read():
    gpu.require_real()
    nl.square(nl.from_dlpack(torch.ones(1 << 20, device="cuda")))
    with torch.cuda.stream(torch.cuda.Stream()):
        borrowed = nl.from_dlpack(torch.full((1 << 20,), 3.0, device="cuda"))
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)
        result = nl.square(borrowed)
        del borrowed
        torch.zeros(1 << 20, device="cuda")
    assert (result.numpy() == 9).all()


@pytest.mark.gpu
def test_a_real_torch_stream_is_ordered_with_ours():
    gpu.require_real()
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(1 << 24, device="cuda")
        for _ in range(100):
            theirs += 1
        assert torch.from_dlpack(nl.square(nl.from_dlpack(theirs))).min().item() == 10_000
