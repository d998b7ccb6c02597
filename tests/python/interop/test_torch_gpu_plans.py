"""A repeated call on PyTorch's CUDA tensors skips Python, and all its memory is PyTorch's."""

from unittest import mock

import gpu
import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from nonlin import _core
from nonlin._interop.torch import memory, private
from nonlin._runtime.cuda import cuda
from torch_support import CALLS, normal

pytestmark = pytest.mark.gpu
REPEATS = _core.CALLS_BEFORE_PLANNING + 1


@pytest.fixture
def place():
    with gpu.torch_device() as name:
        yield name


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_gives_the_results_of_the_long_way(place, name):
    function, shapes = CALLS[name]
    first = normal(*shapes, device=place)
    second = [tensor * 0.5 for tensor in first]
    expected = function(*second)
    for _ in range(REPEATS):
        function(*first)
    torch.testing.assert_close(
        function(*second), expected, rtol=0, atol=0, equal_nan=True, check_stride=True
    )


def attention_with_every_option(x, labels):
    """It has the most arguments and scratch arrays of any call."""
    q, mask = x[None, None, :3, :3], labels[:3] > 0
    options = {"causal": True, "softcap": 2.0, "dropout": 0.5, "where": mask, "keep": mask}
    return nl.attention.backward(q, q, q, q, bias=q[..., :1, :], **options).k


@pytest.mark.parametrize(
    "call",
    [
        lambda x, labels: nl.gelu(x),
        lambda x, labels: nt.silu(x),
        lambda x, labels: nl.gated.backward(x, x, x)[1],
        lambda x, labels: nl.rms_norm.backward(x, x, x[0])[1],
        lambda x, labels: nl.cross_entropy.value_and_grad(x, labels)[1],
        lambda x, labels: nl.gelu.backward(2.0, x=x),
        attention_with_every_option,
    ],
)
def test_the_usual_calls_get_a_plan(place, call):
    x = torch.randn(40, 1024, device=place).bfloat16()
    labels = torch.arange(40, device=place)
    expected = [call(x, labels) for _ in range(3 * REPEATS)][0]  # noqa: RUF015
    with mock.patch.object(memory, "device_for", side_effect=AssertionError):
        assert torch.equal(call(x, labels), expected)


def test_a_number_on_the_host_is_never_read_by_the_gpu(place):
    x, number = torch.ones(8, device=place), np.array(2, np.float32)
    for _ in range(REPEATS):
        nl.logaddexp(x, number)
    with mock.patch.object(memory, "device_for", wraps=memory.device_for) as the_long_way:
        nl.logaddexp(x, number)
    the_long_way.assert_called_once()


def test_a_plan_follows_the_current_stream(place):
    gpu.require_simulation()
    x = torch.ones(8)
    for _ in range(REPEATS):
        nl.exp(x)
    cuda.take_log()
    nl.exp(x)
    with mock.patch.object(private, "current_stream", return_value=78):
        nl.exp(x)
    assert cuda.take_log() == [("launch", 0, 77), ("launch", 0, 78)]


def test_scratch_memory_is_pytorchs(place):
    gpu.require_simulation()
    x = torch.randn(64, 32)
    cuda.take_peak_bytes()
    nl.layer_norm.backward(x, x, x[0], x[1])
    nl.cross_entropy.value_and_grad(x, torch.zeros(64, dtype=torch.long))
    nl.bilinear(x, x, x[:32].expand(2, 32, 32))
    assert cuda.take_peak_bytes() == 0


def test_a_failure_to_allocate_scratch_memory_is_pytorchs_own(place):
    x = torch.randn(64, 32, device=place)
    with (
        mock.patch.object(torch, "empty", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        nl.layer_norm.backward(x, x, x[0], x[1])
