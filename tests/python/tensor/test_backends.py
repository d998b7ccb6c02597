"""The choice of a backend, data on the wrong device, and what cuDNN does and refuses."""

import asyncio
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu
import nonlin as nl
import numpy as np
import pytest
from arrays import assert_close, every_layout, every_type, normal
from nonlin._runtime.cuda import cuda


@pytest.fixture
def on_gpu():
    gpu.require("cuda")
    return lambda data, **options: nl.Tensor(data, device="cuda", **options)


def test_a_missing_backend_says_why(python):
    code = """
import nonlin as nl
for name, state in nl.info()["backends"].items():
    assert (name in nl.backends()) == (state == "available")
    try:
        with nl.use_backend(name):
            assert state == "available"
    except nl.BackendError as error:
        assert state in str(error) and len(state) > 20
print(nl.backends()[0], nl.relu(2))
"""
    assert python(code, CUDA_VISIBLE_DEVICES="") == "cpu 2.0"


@pytest.mark.parametrize(("name", "error"), [("gpu", ValueError), (None, TypeError)])
def test_an_unknown_backend(name, error):
    with pytest.raises(error, match="expected 'auto' or 'cpu'"), nl.use_backend(name):
        pass


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        nl.relu,
        nl.softmax,
        nl.lrn,
        lambda x: nl.relu.backward(x, x=x),
        lambda x: nl.cross_entropy(x, x),
    ],
)
def test_a_backend_chosen_by_name_never_falls_back(on_gpu, call):
    x = np.ones((2, 3), np.float32)
    for backend, data in (("cuda", x), ("cudnn", nl.Tensor(x)), ("cpu", on_gpu(x))):
        with nl.use_backend(backend):
            with pytest.raises(nl.BackendError, match=f"'{backend}', but the data is on"):
                call(data)
            with nl.use_backend("auto"):
                call(data)


@pytest.mark.gpu
def test_the_choice_is_for_one_thread_and_task(on_gpu):
    async def choose(chosen, done):
        with nl.use_backend("cuda"):
            chosen.set()
            await done.wait()

    async def compute(chosen, done):
        await chosen.wait()
        done.set()
        return nl.relu(1.0)

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(choose(*events), compute(*events))

    assert asyncio.run(both())[1] == 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with nl.use_backend("cuda"):
            assert pool.submit(nl.relu, 1.0).result() == 1


@pytest.mark.gpu
def test_data_never_moves_by_itself(on_gpu):
    host = np.ones((2, 2))
    there = on_gpu(host)
    for call in (
        lambda: there + host,
        lambda: there @ nl.Tensor(host),
        lambda: nl.exp(there, out=host),
        lambda: nl.exp(host, out=there),
        lambda: there.assign(host * 2),
        lambda: nl.cross_entropy(there, [0, 1]),
        lambda: np.asarray(there),
    ):
        with pytest.raises(nl.BackendError, match="never moves by itself"):
            call()
    assert (host == 1).all()
    assert (there.numpy() == 1).all()
    assert repr(there) == "Tensor(shape=(2, 2), dtype=float64, device='cuda:0')"


@pytest.mark.gpu
def test_two_gpus(on_gpu):
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first = on_gpu([1.0, 2.0], requires_grad=True)
    second = nl.square(first.to("cuda:1"))
    assert second.device == "cuda:1"
    with pytest.raises(nl.BackendError, match="cuda:1"):
        first + second
    (gradient,) = nl.grad(second.sum(), [first])
    assert (gradient.device, gradient.numpy().tolist()) == ("cuda:0", [2, 4])


@pytest.mark.gpu
def test_a_bad_label_makes_the_loss_nan_on_a_gpu(on_gpu):
    loss = nl.cross_entropy(on_gpu(np.zeros((3, 2))), on_gpu([0, 2**40, -1]), reduction="none")
    np.testing.assert_allclose(loss.numpy(), [np.log(2), np.nan, np.nan])


@pytest.mark.gpu
def test_gpu_work_does_not_wait(on_gpu):
    gpu.require_simulation()
    x, w, labels = (
        on_gpu(normal((4, 3))),
        on_gpu(normal((3, 3, 3)), requires_grad=True),
        on_gpu([0] * 4),
    )
    cuda.take_log()
    loss = nl.cross_entropy(nl.lrn(nl.softmax(nl.bilinear(x, 2 * x, w))), labels)
    w.assign(w - 0.1 * nl.grad(loss, [w])[0])
    assert set(cuda.take_log()) == {("launch", 0, 1)}


CUDNN_ACTIVATIONS = {
    "sigmoid": {}, "tanh": {}, "relu": {}, "relu6": {"threshold": 1.5}, "elu": {"alpha": 0.5},
    "swish": {"beta": 1.5}, "silu": {},
}  # fmt: skip


def assert_cudnn_agrees(call, dtype, *arrays):
    expected = call(*arrays)
    with gpu.numpy_calls_on("cudnn"):
        got = call(*arrays)
    # cuDNN has its own accuracy, and rounds y before a backward.
    roundings = 64 if np.dtype(dtype).itemsize > 2 else 1 << 17
    assert_close(got, expected.astype(float), dtype, roundings)


@pytest.mark.gpu
@every_type
@pytest.mark.parametrize("name", CUDNN_ACTIVATIONS)
def test_cudnn_activations(dtype, name):
    activation = getattr(nl, name).with_params(**CUDNN_ACTIVATIONS[name])
    x, dy = normal((3, 50), dtype), normal((3, 50), dtype, seed=1)
    assert_cudnn_agrees(activation, dtype, x)
    assert_cudnn_agrees(lambda dy, x: activation.backward(dy, x=x), dtype, dy, x)
    if activation.saves == "y":
        assert_cudnn_agrees(lambda y: activation.backward(1.0, y=y), dtype, activation(x))


@pytest.mark.gpu
@every_layout
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_cudnn_layers(layout, axis):
    x, dy = (layout(normal((2, 7, 3, 5), seed=seed)) for seed in range(2))
    for softmax in (nl.softmax, nl.log_softmax):
        assert_cudnn_agrees(lambda x, f=softmax: f(x, axis), np.float32, x)
        y = softmax(x, axis)
        assert_cudnn_agrees(
            lambda dy, y, f=softmax: f.backward(dy, y=y, axis=axis), np.float32, dy, y
        )
    assert_cudnn_agrees(lambda x: nl.lrn(x, 4, 1.0, axis=axis), np.float32, x)
    assert_cudnn_agrees(lambda dy, x: nl.lrn.backward(dy, x, 3, 1.0, axis=axis), np.float32, dy, x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: nl.gelu(x, out=out),
        lambda x, out: nl.tanh.double_backward(x, x, x=x),
        lambda x, out: nl.softmax(x, safe=True, out=out),
        lambda x, out: nl.cross_entropy(x, x),
        lambda x, out: nl.elu.backward(x, x=x, alpha=-1, out=out),
        lambda x, out: nl.lrn.backward(x, x, 2, out=out),
        lambda x, out: nl.lrn(x, 17, out=out),
        lambda x, out: nl.lrn(x, k=0, out=out),
        lambda x, out: nl.lrn(x, beta=0.001, out=out),
        lambda x, out: nl.lrn(x, pad_before=0, out=out),
        lambda x, out: nl.lrn(x, mode="within", out=out),
        lambda x, out: nl.bilinear(x, x, x.reshape(4, 2, 2)),
    ],
)
def test_cudnn_refuses_what_it_cannot_do(on_gpu, call):
    gpu.require("cudnn")
    x, out = on_gpu(normal((2, 2, 2, 2))), on_gpu(np.zeros((2, 2, 2, 2), np.float32))
    with nl.use_backend("cudnn"), pytest.raises(nl.BackendError, match="cuDNN"):
        call(x, out)
    assert not out.numpy().any()


@pytest.mark.gpu
def test_a_graph_keeps_each_steps_backend(on_gpu):
    gpu.require("cudnn")

    def mixed(x):
        with nl.use_backend("cudnn"):
            y = nl.softmax(nl.tanh(nl.relu(x * 2)))
        return nl.gelu(y)

    x, captured = on_gpu(normal((3, 9))), nl.capture(mixed)
    np.testing.assert_array_equal(captured(x).numpy(), mixed(x).numpy())
    assert captured.stats().kernels == 5
    with nl.use_backend("cudnn"), pytest.raises(nl.BackendError, match="cuDNN"):
        captured(x)


@pytest.mark.heavy
@pytest.mark.gpu
def test_the_script_for_compute_sanitizer_runs():
    gpu.require("cuda")
    runpy.run_path(Path(__file__).parents[2] / "cuda/every_kernel.py", run_name="__main__")
