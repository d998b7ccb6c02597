"""linear_log_probs with its gradients, against PyTorch's plain calls and TRL's chunked ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import nonlin as nl
import torch
from cells import Cell
from fused_loss import ROWS, layer, measured
from timing import OURS, Call
from torch.nn import functional as F

NAMES = ["linear_log_probs"]
PLAIN, TRL = "PyTorch", "TRL's `ChunkedLogProbFunction`"
#: So many classes at a time, as in TRL's trainers.
TRL_CHUNK = 32768


def _ours(x: Any, weight: Any, labels: Any, with_entropy: bool) -> Any:
    return nl.linear_log_probs(x, weight, labels)[: 1 + with_entropy]


def _plain(x: Any, weight: Any, labels: Any, with_entropy: bool) -> Any:
    log_p = F.linear(x, weight).log_softmax(-1)
    picked = log_p.gather(-1, labels[:, None])[:, 0]
    return (picked, -(log_p.exp() * log_p).sum(-1)) if with_entropy else (picked,)


def _trl(x: Any, weight: Any, labels: Any, with_entropy: bool) -> Any:
    from trl.kernels import ChunkedLogProbFunction

    options = 1.0, TRL_CHUNK, None, 1.0, ("entropy",) * with_entropy
    return ChunkedLogProbFunction.apply(x, weight, None, labels, *options)[: 1 + with_entropy]


WAYS = {OURS: _ours, PLAIN: _plain, TRL: _trl}
#: The rows, their type, whether the entropy has a gradient too, the contenders, and the rounds.
CASES = {
    f"{ROWS:,} rows": (ROWS, torch.float32, False, WAYS, 3),
    "with the entropy": (ROWS, torch.float32, True, WAYS, 3),
    "in bfloat16": (ROWS, torch.bfloat16, False, [OURS], 3),
    "ten times the rows": (10 * ROWS, torch.float32, False, [OURS], 1),
}


def _step(contender: str, rows: int, dtype: torch.dtype, with_entropy: bool) -> Call:
    x, weight, labels = layer(rows, dtype)

    def step() -> Any:
        leaves = x.requires_grad_(), weight.requires_grad_()
        log_probs, *entropy = WAYS[contender](*leaves, labels, with_entropy)
        loss = -(log_probs + 0.1 * sum(entropy)).mean()
        torch.autograd.grad(loss, leaves)
        return loss.detach()

    return step


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for case, (rows, dtype, with_entropy, contenders, rounds) in CASES.items():
        steps = {c: partial(_step, c, rows, dtype, with_entropy) for c in contenders}
        yield measured(case, steps, rows, dtype, rounds, threads)
