"""linear_cross_entropy with its gradients, against PyTorch's plain and chunked ways."""

from collections.abc import Iterator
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
#: The rows, the share of them that is ignored, the contenders, and the rounds.
CASES = {
    f"{ROWS:,} rows": (ROWS, 0, [OURS, ON_NUMPY, PLAIN, CHUNKED], 3),
    "three quarters ignored": (ROWS, 0.75, [OURS, PLAIN], 3),
    "ten times the rows": (10 * ROWS, 0, [OURS], 1),
}


def _step(contender: str, rows: int, ignored: float) -> Call:
    torch.manual_seed(0)
    x, weight = torch.randn(rows, WIDTH), torch.randn(CLASSES, WIDTH) / WIDTH**0.5
    labels = torch.randint(CLASSES, (rows,))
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


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for case, (rows, ignored, contenders, rounds) in CASES.items():
        found = processes.measure({c: partial(_step, c, rows, ignored) for c in contenders}, rounds)
        results_mib = (rows + CLASSES) * WIDTH * 4 / 2**20
        scratch = {name: each.peak_mib - results_mib for name, each in found.items()}
        yield Cell(
            case, "time", rows, threads, {n: m.seconds for n, m in found.items()}, mib=scratch
        )
