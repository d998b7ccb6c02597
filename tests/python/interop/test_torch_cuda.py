"""PyTorch's CUDA tensors: the same results as on the CPU, on its stream and in its memory."""

import math

import gpu
import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from torch_support import CALLS, normal

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_a_real_gpu():
    gpu.require_real()
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_the_cpus(name):
    function, shapes = CALLS[name]

    def on(device):
        inputs = [tensor.requires_grad_() for tensor in normal(*shapes, device=device)]
        results = function(*inputs)
        assert {result.device.type for result in results} == {device}
        total = sum(result.square().sum() for result in results)
        return results, torch.autograd.grad(total, inputs[0])

    torch.testing.assert_close(on("cuda"), on("cpu"), check_device=False)


def test_work_is_queued_on_the_current_stream_without_a_wait():
    x, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        nl.exp(x)  # Loading a kernel, or a stream's first allocation, may wait.
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)
        y = nl.exp(x.fill_(1))
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(y, x.exp())


def test_a_result_is_in_pytorchs_memory():
    x = torch.ones(4, 8, 16, 32, device="cuda").bfloat16().to(memory_format=torch.channels_last)
    before = torch.cuda.memory_allocated()
    y = nt.gelu(x)
    assert torch.cuda.memory_allocated() - before == x.nbytes
    assert (y.dtype, y.stride()) == (x.dtype, x.stride())
    del y
    assert torch.cuda.memory_allocated() == before


def test_data_does_not_move_by_itself():
    x = torch.ones(3, device="cuda")
    for other in (x.cpu(), [1.0] * 3):
        with pytest.raises(nl.BackendError, match="dy is on cpu"):
            nl.gelu.backward(other, x=x)
    with pytest.raises(nl.BackendError, match="out is on cpu"):
        nl.gelu(x, out=x.cpu())


def test_a_torch_graph_replays_calls_with_scratch_memory():
    x, weight = torch.randn(512, 256, device="cuda"), torch.randn(256, device="cuda")
    labels = torch.randint(256, (512,), device="cuda")
    lent = torch.from_dlpack(nl.Tensor([1.0], device="cuda").__dlpack__(stream=-1))

    def step():
        loss, dx = nl.cross_entropy.value_and_grad(nl.gelu(x), labels)
        return loss, *nl.rms_norm.backward(dx, x, weight)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):  # Some calls take the long way, and some a plan.
            results = step()
        del lent
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(), rtol=0, atol=0)


HUGE = {
    "dense": lambda x: nl.gelu(x),
    "strided": lambda x: nl.tanh.backward(x[:, :1], x=x),
    "gated": lambda x: nl.gated.backward(x, x, x).gate,
    "softmax": lambda x: nl.softmax(x),
    "odd rows": lambda x: nl.log_softmax(x[:, 1:]),
    "norm": lambda x: nl.rms_norm.backward(x, x + 1, x[0]).x,
    "loss": lambda x: nl.cross_entropy.backward(1.0, x, x[:, 0].long().abs(), reduction="sum"),
    "lrn": lambda x: nl.lrn(x.view(-1, 32, 32), alpha=1.0).view_as(x),
}


def test_more_than_2_to_the_31_elements():
    """In one test, so that several processes do not take this much memory at once."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB on the GPU")
    block = torch.randn(1021, 1024, device="cuda").bfloat16()
    x = block.repeat(2060, 1)
    for name, call in HUGE.items():
        found, expected = call(x), call(block)
        assert found.numel() > 2**31
        assert (found.view(-1, *expected.shape) == expected).all(), name
        del found

    row = x.view(-1)[:-3].zero_()
    row[-1] = 22
    total = len(row) - 1 + math.exp(22)
    assert nl.logsumexp(row).item() == pytest.approx(math.log(total), rel=2**-8)
    ends = nl.softmax(row, out=row)[[0, -2, -1]].tolist()
    assert ends == pytest.approx([1 / total, 1 / total, math.exp(22) / total], rel=2**-7, abs=0)
    del x, row
    torch.cuda.empty_cache()


def test_compiled():
    (x,) = normal((5, 7), device="cuda")
    compiled = torch.compile(lambda x: nt.silu(x * 2, True), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), nt.silu(x * 2))
