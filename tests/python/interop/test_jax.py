"""JAX arrays go in and come out through DLPack, and are never written."""

import gc
from types import SimpleNamespace
from unittest import mock

import gpu
import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
from arrays import assert_close, assert_same_bits, normal, peak_bytes
from every_function import CALLS
from nonlin import _core
from nonlin._array.remote import RemoteArray
from nonlin._runtime.cuda import cuda

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "gpu":
        gpu.require_real()
        if jax.default_backend() != "gpu":
            pytest.skip("needs a JAX that has a GPU")
    return jax.devices(request.param)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_function(place, call, dtype):
    arrays = normal((4, 3), dtype), np.int32([0, 2, 1, 1]), normal((2, 3, 3), dtype)
    for got, expected in zip(call(*jax.device_put(arrays, place)), call(*arrays), strict=True):
        assert isinstance(got, jax.Array)
        assert got.devices() == {place}
        assert_close(got, expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_traced_call_on_a_gpu(call, gpu_of_xla):
    arrays = normal((4, 3)), np.int32([0, 2, 1, 1]), normal((2, 3, 3))
    found = jax.jit(call)(*jax.device_put(arrays, gpu_of_xla))
    for got, expected in zip(found, call(*arrays), strict=True):
        assert_close(got, expected, np.float32)


@pytest.fixture
def gpu_of_xla():
    """In the simulation the buffers of XLA's CPU pose as CUDA's, and its stream is checked."""
    gpu.require("cuda")
    if not gpu.is_simulated():
        if jax.default_backend() != "gpu":
            pytest.skip("needs a JAX that has a GPU")
        yield jax.devices("gpu")[0]
        return
    from nonlin._interop.jax import callback

    stream, compute = 77, callback._compute

    def posing(buffer):
        array = np.from_dlpack(buffer)
        tensor = nl.Tensor._of(
            RemoteArray.at(
                "cuda:0", array, _core.address_of(array), array.shape, array.strides, array.dtype
            )
        )
        return SimpleNamespace(
            __dlpack_device__=tensor.__dlpack_device__,
            __dlpack__=lambda stream, **options: tensor.__dlpack__(**options),
        )

    def on_gpu(op, numbers, stretched, _, *buffers):
        compute(
            op, numbers, stretched, SimpleNamespace(stream=stream), *jax.tree.map(posing, buffers)
        )

    gc.collect()
    cuda.take_log(), cuda.take_memory_streams()
    with mock.patch.object(callback, "_compute", on_gpu):
        yield jax.devices("cpu")[0]
    assert set(cuda.take_log()) == {("launch", 0, stream)}
    # XLA's stream does not wait for any other, so only its own order keeps memory alive for it.
    assert cuda.take_memory_streams() <= {stream}


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (5, 1, 2)])
def test_shapes(shape):
    x = normal(shape)
    assert_same_bits(nl.gelu(jnp.asarray(x)), nl.gelu(x))


def test_beside_numpy():
    x, out = normal((4, 3)).copy(order="F"), np.empty((4, 3), np.float32)
    dx = nl.gelu.backward(jnp.ones(3), x=x)
    assert_same_bits(dx + 0, nl.gelu.backward(1, x=x))
    assert nl.gelu(jnp.asarray(x), out=out) is out
    assert_same_bits(out, nl.gelu(x))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_nothing_is_copied(dtype):
    x = jnp.ones(1 << 20, dtype)
    nl.empty_cache()
    address = nl.relu(x).unsafe_buffer_pointer()
    assert x.nbytes <= peak_bytes(lambda: nl.relu(x)) < 1.1 * x.nbytes
    # JAX was holding memory of ours: once it lets go, our cache hands that out again.
    jnp.zeros(1).block_until_ready()
    assert nl.relu(np.asarray(x)).ctypes.data == address


def test_a_result_that_jax_is_still_computing():
    x = jnp.ones((600, 600))
    assert (nl.relu(x @ x) == 600).all()


@pytest.mark.parametrize("x64", [False, True])
def test_a_float64_result_is_rounded_unless_x64_is_on(x64):
    dtype = np.float64 if x64 else np.float32
    jax.config.update("jax_enable_x64", x64)
    try:
        assert_same_bits(nl.tanh(jnp.arange(3)), nl.tanh([0, 1, 2]).astype(dtype))
        assert nl.tanh.backward(np.ones(3), x=jnp.ones(3, np.float32)).dtype == dtype
    finally:
        jax.config.update("jax_enable_x64", False)


def test_nothing_writes_to_a_jax_array():
    x = jnp.full((1, 1, 1), -1.0)
    for given in (x, np.ones(x.shape, np.float32)):
        with pytest.raises(ValueError, match="relu: out is a JAX array, which is read-only"):
            nl.relu(given, out=x)
    with pytest.raises(ValueError, match=r"into\['weight'\] is a JAX array"):
        nl.bilinear.backward(1.0, x[0], x[0], x, into={"weight": x})
    for tensor in (nl.Tensor(x), nl.from_dlpack(x).T, nl.Tensor(nl.Tensor(x)).reshape(1, 1, -1)):
        for write in (
            lambda t: t.assign(0),
            lambda t: nl.relu(t, out=t),
            lambda t: nl.capture(lambda given: given.assign(0))(t),
            lambda t: t.numpy().fill(0),
            lambda t: t.numpy().setflags(write=True),
            lambda t: np.from_dlpack(t).fill(0),
        ):
            with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
                write(tensor)
    assert x == -1


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd, jax.jacrev])
def test_a_tracer_makes_no_tensor(transform):
    with pytest.raises(TypeError, match=r"Tensor: got a \w*Tracer.* outside jit"):
        transform(lambda x: nl.Tensor(x))(jnp.ones(3))


def test_other_refusals():
    for x in (jnp.ones(2, jnp.complex64), jnp.ones(2, jnp.float8_e4m3fn), jax.random.key(0)):
        with pytest.raises(TypeError, match="relu: x has dtype"):
            nl.relu(x)
    x = jnp.ones(2)
    x.delete()
    with pytest.raises(ValueError, match="relu: x has been deleted"):
        nl.relu(x)


@pytest.mark.heavy
def test_small_results_arrive_quietly(capfd):
    results = [nl.square(jnp.full(size, 3.0)) for size in range(1, 17)]
    assert all((y == 9).all() for y in results)
    assert capfd.readouterr().err == ""


@pytest.mark.heavy
def test_a_result_stays_on_its_device_and_shards_are_refused(python):
    code = """
import jax, nonlin as nl, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
devices, x = jax.devices(), np.ones(4, np.float32)
print(nl.relu(jax.device_put(x, devices[1])).devices() == {devices[1]})
try:
    nl.relu(jax.device_put(x, NamedSharding(Mesh(devices, "i"), PartitionSpec("i"))))
except ValueError as error:
    print(error)
"""
    printed = python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert printed.startswith("True\nrelu: x lies on 2 devices; expected one")
