"""The time that the host takes to queue a small call on PyTorch's CUDA tensors.

The GPU's suite includes it. As a script, this measures it in the tests' simulation of a GPU, whose
launches then do nothing.
"""

import importlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nonlin as nl
import nonlin.torch as nt
import torch
from timing import OURS, Call
from torch.nn import functional as F

#: Few enough for CUDA's queue to take them without a wait.
_ROUNDS, _CALLS = 15, 100


def _jobs(device: str) -> Iterator[tuple[str, Call, Call]]:
    x, dy = torch.randn(2, 8, 1024, device=device).bfloat16()
    weight, labels, leaf = x[0].clone(), torch.arange(8, device=device), x.clone().requires_grad_()
    aten = torch.ops.aten
    yield "nl.gelu", lambda: nl.gelu(x), lambda: F.gelu(x)
    yield "nt.gelu", lambda: nt.gelu(x), lambda: F.gelu(x)
    yield (
        "nl.gelu.backward",
        lambda: nl.gelu.backward(dy, x=x),
        lambda: aten.gelu_backward.default(dy, x),
    )
    yield "nl.gated", lambda: nl.gated(x, dy), lambda: F.silu(x) * dy
    yield "nl.softmax", lambda: nl.softmax(x), lambda: x.softmax(-1)
    yield "nl.rms_norm", lambda: nl.rms_norm(x, weight), lambda: F.rms_norm(x, (1024,), weight)
    yield (
        "nl.cross_entropy",
        lambda: nl.cross_entropy(x, labels),
        lambda: F.cross_entropy(x, labels),
    )
    yield "nt.gelu, for autograd", lambda: nt.gelu(leaf), lambda: F.gelu(leaf)
    yield (
        "nl.rms_norm, for autograd",
        lambda: nl.rms_norm(leaf, weight),
        lambda: F.rms_norm(leaf, (1024,), weight),
    )
    yield (
        "nt.gelu, for autograd, and its backward",
        lambda: torch.autograd.grad(nt.gelu(leaf), leaf, dy),
        lambda: torch.autograd.grad(F.gelu(leaf), leaf, dy),
    )
    yield (
        "nl.rms_norm, for autograd, and its backward",
        lambda: torch.autograd.grad(nl.rms_norm(leaf, weight), leaf, dy),
        lambda: torch.autograd.grad(F.rms_norm(leaf, (1024,), weight), leaf, dy),
    )


def seconds(device: str) -> Iterator[tuple[str, dict[str, float]]]:
    module: Any = torch.get_device_module(device)

    def burst(call: Call) -> float:
        module.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        return (time.perf_counter() - start) / _CALLS

    for row, ours, theirs in _jobs(device):
        rounds = [(burst(ours), burst(theirs)) for _ in range(_ROUNDS)]
        yield row, dict(zip((OURS, "torch"), map(min, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
    gpu: Any = importlib.import_module("gpu")
    gpu.load_simulation()
    gpu.test_is_marked = True
    gpu.require_simulation()
    sys.modules["nonlin._cuda"].set_runs_work(False)
    with gpu.torch_device() as device:
        for row, times in seconds(device):
            print(f"{row}: {times[OURS] * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
