"""The GPU of the tests: a real one, or else the host simulation that ./dev test builds."""

import functools
import importlib.util
import os
import sys
from contextlib import contextmanager, suppress
from unittest import mock

import nonlin as nl
import numpy as np
import pytest
from nonlin import _core
from nonlin._array import layouts
from nonlin._array.remote import RemoteArray
from nonlin._device import gpu as _gpu
from nonlin._device.device import HOST
from nonlin._ops import dispatch
from nonlin._runtime import cuda

#: The parameter that takes a fixture or a test to the GPU.
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
#: Whether the running test has that mark. conftest.py sets it.
test_is_marked = False


def load_simulation():
    if path := os.environ.get("NONLIN_TEST_SIMULATION"):
        spec = importlib.util.spec_from_file_location("nonlin._cuda", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        cuda._library_path = str  # Its stand-ins need no library.


def guard():
    """Fails a test that computes on a GPU or copies to one, if `-m gpu` would leave it out."""

    def guarded(function, *args):
        _check_mark()
        return function(*args)

    with suppress(ModuleNotFoundError):
        module = importlib.import_module("nonlin._cuda")
        for name in ("backend", "cudnn_backend", "upload", "download"):
            setattr(module, name, functools.partial(guarded, getattr(module, name)))


def _check_mark():
    if not test_is_marked:
        pytest.fail("a test that uses the GPU needs pytest.mark.gpu")


def is_simulated():
    return hasattr(sys.modules.get("nonlin._cuda"), "simulated")


def require(backend):
    if backend != "cpu":
        _check_mark()
    state = nl.info()["backends"][backend]
    if state != "available":
        # A run that is meant for a GPU must not pass by skipping.
        (pytest.fail if os.environ.get("NONLIN_TEST_GPU") else pytest.skip)(f"{backend}: {state}")


def require_real():
    require("cuda")
    if is_simulated():
        pytest.skip("needs a real GPU, and this is the simulation")


def require_simulation():
    require("cuda")
    if not is_simulated():
        pytest.skip("reads the log of the simulation")


@contextmanager
def numpy_calls_on(backend, through=None):
    """Takes calls on NumPy arrays to the GPU and back, so that any test can run there."""
    require(backend)
    adapter = dispatch._adapter

    def detour(kind):
        is_plain = adapter(kind) is dispatch.call_plain
        return (through or _through_gpu) if is_plain else adapter(kind)

    with mock.patch.object(dispatch, "_adapter", detour), nl.use_backend(backend):
        yield


@contextmanager
def torch_device():
    """Its name. In the simulation, whose memory is the host's, CPU tensors pose as CUDA's."""
    import torch
    from nonlin._interop.torch import private

    require("cuda")
    if not is_simulated():
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA build of PyTorch")
        yield "cuda"
        return
    pose = {"is_cpu": False, "is_cuda": True, "get_device": (0).__int__}
    with (
        mock.patch.multiple(torch.Tensor, **pose),
        mock.patch.multiple(private, current_stream=lambda _: 77),
        mock.patch.multiple(torch.cuda, is_current_stream_capturing=bool),
    ):
        yield "cpu"


def _through_gpu(op, values, outs):
    uploaded = {}

    def upload(value):
        if isinstance(value, (float, int, np.floating)) and op.function != "cross_entropy":
            return value
        if id(value) not in uploaded:
            uploaded[id(value)] = _uploaded(np.asarray(value))
        return uploaded[id(value)]

    on_gpu = ({name: upload(value) for name, value in given.items()} for given in (values, outs))
    results = op.compute(_gpu.device_named("cuda:0"), *on_gpu)
    downloaded = {name: _gpu.transfer(array, HOST)[()] for name, array in results.items()}
    for name, out in outs.items():
        out[...] = downloaded[name]
    return downloaded | dict(outs)


def _uploaded(array):
    """With the same strides, if a GPU can have them."""
    if not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.type, order="K")
    before, size = layouts.extent(array)
    start = _core.address_of(array) - before
    span = _core.array_at(array, start, [size], [1], np.dtype(np.uint8), False)
    memory = _gpu.transfer(span, _gpu.device_named("cuda:0"))
    address = _core.address_of(memory) + before
    return RemoteArray.at("cuda:0", memory.owner, address, array.shape, array.strides, array.dtype)
