"""linear_cross_entropy with its gradients, against PyTorch's plain and chunked ways."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import nonlin as nl
import processes
import torch
from cells import Cell
from timing import OURS, Call
from torch.nn import functional as F

NAMES = ["linear_cross_entropy"]
ROWS, WIDTH, CLASSES = 2048, 576, 49152
ON_NUMPY, PLAIN, CHUNKED = "nonlin on NumPy arrays", "PyTorch", "PyTorch's `linear_cross_entropy`"
LOSSES: dict[str, Any] = {
    OURS: nl.linear_cross_entropy,
    PLAIN: lambda x, weight, labels: F.cross_entropy(F.linear(x, weight), labels),
    CHUNKED: lambda *given: F.linear_cross_entropy(
        *given, options=torch.nn.LinearCrossEntropyOptions()
    ),
}
#: The rows, their type, the share of them that is ignored, the contenders, and the rounds.
CASES = {
    f"{ROWS:,} rows": (ROWS, torch.float32, 0, [OURS, ON_NUMPY, PLAIN, CHUNKED], 3),
    "three quarters ignored": (ROWS, torch.float32, 0.75, [OURS, PLAIN], 3),
    "in bfloat16": (ROWS, torch.bfloat16, 0, [OURS], 3),
    "ten times the rows": (10 * ROWS, torch.float32, 0, [OURS], 1),
}


def layer(rows: int, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    """x, the weight and the labels."""
    torch.manual_seed(0)
    x, weight = torch.randn(rows, WIDTH), torch.randn(CLASSES, WIDTH) / WIDTH**0.5
    return x.to(dtype), weight.to(dtype), torch.randint(CLASSES, (rows,))


def _step(contender: str, rows: int, dtype: torch.dtype, ignored: float) -> Call:
    x, weight, labels = layer(rows, dtype)
    labels[torch.randperm(rows)[: int(rows * ignored)]] = -100
    if contender == ON_NUMPY:
        return lambda: nl.linear_cross_entropy.value_and_grad(
            x.numpy(), weight.numpy(), labels.numpy()
        )[0]

    def step() -> Any:
        leaves = x.requires_grad_(), weight.requires_grad_()
        loss = LOSSES[contender](*leaves, labels)
        torch.autograd.grad(loss, leaves)
        return loss.detach()

    return step


def measured(
    case: str,
    steps: Mapping[str, Callable[[], Call]],
    rows: int,
    dtype: torch.dtype,
    rounds: int,
    threads: int,
) -> Cell:
    found = processes.measure(steps, rounds)
    results_mib = (rows + CLASSES) * WIDTH * dtype.itemsize / 2**20
    scratch = {name: each.peak_mib - results_mib for name, each in found.items()}
    return Cell(case, "time", rows, threads, {n: m.seconds for n, m in found.items()}, mib=scratch)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for case, (rows, dtype, ignored, contenders, rounds) in CASES.items():
        steps = {c: partial(_step, c, rows, dtype, ignored) for c in contenders}
        yield measured(case, steps, rows, dtype, rounds, threads)
