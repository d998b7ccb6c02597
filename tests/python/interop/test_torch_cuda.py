"""PyTorch's CUDA tensors: the same results as on the CPU, on its stream and in its memory."""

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


def test_compiled():
    (x,) = normal((5, 7), device="cuda")
    compiled = torch.compile(lambda x: nt.silu(x * 2, True), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), nt.silu(x * 2))
