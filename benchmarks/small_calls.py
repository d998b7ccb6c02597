"""Calls so small that their time is all overhead."""

from collections.abc import Callable, Iterator
from typing import Any

import nonlin as nl
import numpy as np
import scipy.special
import torch
from cells import Cell
from timing import OURS, Call, seconds_per_call
from torch.nn import functional as F

SHAPE = (4, 10)
NAMES = ["small_calls"]

#: Our call as text, the peer's name, and the two calls.
Case = tuple[str, str, Call, Call]


def _both_ways(function: Callable[[Any], Any], x: torch.Tensor) -> Call:
    leaf = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(function(leaf), leaf, x)[0]


def _cases() -> Iterator[Case]:
    import nonlin.torch as nt

    a, labels = np.random.default_rng(0).standard_normal(SHAPE, np.float32), np.arange(SHAPE[0])
    t, targets = torch.from_numpy(a), torch.from_numpy(labels)
    yield (
        "`nl.sigmoid` of a float",
        "scipy",
        lambda: nl.sigmoid(0.3),
        lambda: scipy.special.expit(0.3),
    )
    yield "`nl.softmax`", "torch", lambda: nl.softmax(a), lambda: F.softmax(t, -1)
    yield "`nt.softmax`", "torch", lambda: nt.softmax(t, -1), lambda: F.softmax(t, -1)

    def loss() -> torch.Tensor:
        return F.cross_entropy(t, targets)

    yield "`nl.cross_entropy`", "torch", lambda: nl.cross_entropy(a, labels), loss
    yield "`nt.cross_entropy`", "torch", lambda: nt.cross_entropy(t, targets), loss
    w, weight = a[0], t[0]
    for name, ours, theirs in (
        (
            "layer_norm",
            lambda: nl.layer_norm(a, w, w),
            lambda: F.layer_norm(t, (10,), weight, weight),
        ),
        ("gated", lambda: nl.gated(a, a), lambda: F.silu(t) * t),
        ("logsumexp", lambda: nl.logsumexp(a, -1), lambda: torch.logsumexp(t, -1)),
        (
            "sigmoid_cross_entropy",
            lambda: nl.sigmoid_cross_entropy(a, a),
            lambda: F.binary_cross_entropy_with_logits(t, t),
        ),
    ):
        yield f"`nl.{name}`", "torch", ours, theirs
    yield "`nt.silu`", "torch", lambda: nt.silu(t), lambda: F.silu(t)
    yield "`nt.silu` and its backward", "torch", _both_ways(nt.silu, t), _both_ways(F.silu, t)
    for label, is_taped in (("a Tensor", False), ("a Tensor on the tape", True)):
        yield from _tensor_cases(
            label, nl.Tensor(a, requires_grad=is_taped), t.detach().requires_grad_(is_taped)
        )


def _tensor_cases(label: str, x: nl.Tensor, t: torch.Tensor) -> Iterator[Case]:
    yield f"`nl.tanh` of {label}", "torch", lambda: nl.tanh(x), lambda: torch.tanh(t)
    yield f"`x * x` of {label}", "torch", lambda: x * x, lambda: t * t
    yield f"`x.sum()` of {label}", "torch", x.sum, t.sum


def _values(result: Any) -> Any:
    return np.asarray(result.detach() if hasattr(result, "detach") else result)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for row, peer, ours, theirs in _cases() if threads == 1 else ():
        np.testing.assert_allclose(_values(ours()), _values(theirs()), rtol=1e-4)
        seconds = seconds_per_call({OURS: ours, peer: theirs}, [peer], threads)
        yield Cell("small calls", row, 0, threads, seconds)
