"""What the GPU's benchmark times: each function, forward and backward, beside PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import nonlin as nl
import torch
from activation_peers import PEERS
from peers import Function
from timing import Call
from torch.nn import functional as F

aten = torch.ops.aten
ROW_LENGTHS = [32, 128, 1000, 1024, 4096, 32768, 50257, 128256, 1 << 20]


class Job(NamedTuple):
    """A call with several results computes them all, and returns the first to be checked."""

    row: str
    #: How many arrays of the input's size it has to move, or 0 if that says nothing.
    arrays: int
    size: int
    ours: Call
    eager: Call | None
    #: What torch.compile gets, with its arguments.
    formula: partial[Any] | None = None


def cut(flat: Any, *shape: int) -> Any:
    """As many items of this shape as there is data for."""
    size = torch.Size(shape).numel()
    return flat[: len(flat) // size * size].view(-1, *shape)


def _forward(row: str, arrays: int, ours: Function, theirs: Function, *given: Any) -> Job:
    call = partial(theirs, *given)
    return Job(row, arrays, given[0].numel(), partial(ours, *given), call, call)


def _backward(row: str, arrays: int, ours: Function, theirs: Function, dy: Any, *given: Any) -> Job:
    """Autograd keeps what it wants from the forward. The compiler gets only the arguments."""
    leaves = [array.detach().requires_grad_() for array in given]
    y = theirs(*leaves)

    def first() -> Any:
        gradients = ours(dy, *given)
        return gradients[0] if isinstance(gradients, tuple) else gradients

    def eager() -> Any:
        return torch.autograd.grad(y, leaves, dy, retain_graph=True)[0]

    formula = partial(lambda dy, *given: torch.func.vjp(theirs, *given)[1](dy), dy, *given)
    return Job(row, arrays, given[0].numel(), first, eager, formula)


def activation(name: str, x: Any, dy: Any) -> Iterator[Job]:
    peers = PEERS[name]
    ours = nl.ACTIVATIONS[name].with_params(**peers.params)
    sample = peers.domain(x[: 1 << 16].float().cpu().numpy())
    x = torch.from_numpy(sample).to(x).repeat(len(x) >> 16)
    theirs = peers.torch or peers.torch_formula
    # The compiler has nothing to fuse in what PyTorch has one kernel for.
    formula = partial(peers.torch_formula, x) if peers.torch_formula else None
    yield Job(name, 2, len(x), partial(ours, x), partial(theirs, x) if theirs else None, formula)

    y = ours(x)
    backward = partial(ours.backward, dy, **({"y": y} if ours.saves == "y" else {"x": x}))
    job = Job(f"{name} backward", 3 if ours.saves else 0, len(x), backward, None)
    if peers.torch_backward:
        job = job._replace(eager=partial(peers.torch_backward, dy, x, y))
    elif theirs:
        by_autograd = _backward(name, 3, backward, theirs, dy, x)
        job = job._replace(eager=by_autograd.eager, formula=formula and by_autograd.formula)
    yield job


def gated(x: Any, dy: Any) -> Iterator[Job]:
    value = x.flip(0)
    for name, function in (("swish", F.silu), ("gelu", F.gelu)):

        def theirs(gate: Any, value: Any, function: Function = function) -> Any:
            return function(gate) * value

        yield _forward(f"gated {name}", 3, partial(nl.gated, activation=name), theirs, x, value)
        ours = partial(nl.gated.backward, activation=name)
        yield _backward(f"gated {name} backward", 5, ours, theirs, dy, x, value)


def softmax(x: Any, dy: Any) -> Iterator[Job]:
    ours, theirs = partial(nl.softmax, axis=1), partial(torch.softmax, dim=1)
    for shape in [*((length,) for length in ROW_LENGTHS), (21, 128, 128), (512, 1024)]:
        rows, gradient = (cut(array, *shape) for array in (x, dy))
        label = " × ".join(map(str, shape))
        yield _forward(f"softmax, {label}", 2, ours, theirs, rows)
        yield _forward(
            f"softmax backward, {label}",
            3,
            lambda dy, y: nl.softmax.backward(dy, y=y, axis=1),
            lambda dy, y: aten._softmax_backward_data(dy, y, 1, y.dtype),
            gradient,
            ours(rows),
        )
    for length in (1024, 50257):
        theirs = partial(torch.log_softmax, dim=-1)
        yield _forward(f"log_softmax, {length}", 2, nl.log_softmax, theirs, cut(x, length))


def masked_softmax(x: Any, dy: Any) -> Iterator[Job]:
    scores, gradient = (cut(array, 1024, 1024) for array in (x, dy))
    kept = torch.ones(1024, 1024, dtype=torch.bool, device=x.device).tril()
    options: dict[str, Any] = {"scale": 0.125, "where": kept}
    yield _forward(
        "causal softmax, 1024",
        2,
        partial(nl.softmax, **options),
        lambda x: torch.where(kept, x * 0.125, -torch.inf).softmax(-1),
        scores,
    )
    yield _forward(
        "causal softmax backward, 1024",
        3,
        lambda dy, y: nl.softmax.backward(dy, y=y, **options),
        lambda dy, y: torch.where(kept, aten._softmax_backward_data(dy, y, -1, y.dtype), 0) * 0.125,
        gradient,
        nl.softmax(scores, **options),
    )


def norm(name: str, x: Any, dy: Any) -> Iterator[Job]:
    ours = getattr(nl, name)

    def theirs(x: Any, *parameters: Any) -> Any:
        eps = 1e-6 if name == "rms_norm" else 1e-5
        return getattr(F, name)(x, x.shape[-1:], *parameters, eps=eps)

    for length in (128, 768, 4096, 16384):
        rows, gradient = (cut(array, length) for array in (x, dy))
        parameters = gradient[: 1 if name == "rms_norm" else 2].clone()
        yield _forward(f"{name}, {length}", 2, ours, theirs, rows, *parameters)
        row = f"{name} backward, {length}"
        yield _backward(row, 3, ours.backward, theirs, gradient, rows, *parameters)


def logsumexp(x: Any, dy: Any) -> Iterator[Job]:
    ours, theirs = partial(nl.logsumexp, axis=-1), partial(torch.logsumexp, dim=-1)
    for length in (128, 32768):
        rows = cut(x, length)
        yield _forward(f"logsumexp, {length}", 1, ours, theirs, rows)
        backward = partial(nl.logsumexp.backward, axis=-1)
        yield _backward(f"logsumexp backward, {length}", 2, backward, theirs, dy[: len(rows)], rows)


def _loss(row: str, arrays: int, ours: Any, theirs: Function, x: Any, target: Any) -> Job:
    leaf = x.detach().requires_grad_()
    return Job(
        row,
        arrays,
        x.numel(),
        lambda: ours.value_and_grad(x, target)[1],
        lambda: torch.autograd.grad(theirs(leaf, target), leaf)[0],
        partial(torch.func.grad_and_value(theirs), x, target),
    )


def cross_entropy(x: Any, dy: Any) -> Iterator[Job]:
    for classes in (1000, 32000, 50257, 128256):
        logits = cut(x, classes)
        labels = torch.randint(classes, logits.shape[:1], device=x.device)
        row = f"cross_entropy and its gradient, {classes}"
        yield _loss(row, 2, nl.cross_entropy, F.cross_entropy, logits, labels)


def sigmoid_cross_entropy(x: Any, dy: Any) -> Iterator[Job]:
    row, theirs = "sigmoid_cross_entropy and its gradient", F.binary_cross_entropy_with_logits
    yield _loss(row, 3, nl.sigmoid_cross_entropy, theirs, cut(x, 256), cut(dy > 0, 256).to(x))


def lrn(x: Any, dy: Any) -> Iterator[Job]:
    theirs = partial(F.local_response_norm, size=5)
    for shape in ((96, 55, 55), (256, 27, 27), (64, 56, 56)):
        images, gradient = (cut(array, *shape) for array in (x, dy))
        label = " × ".join(map(str, shape))
        yield _forward(f"lrn, {label}", 2, nl.lrn, theirs, images)
        yield _backward(f"lrn backward, {label}", 3, nl.lrn.backward, theirs, gradient, images)


def bilinear(x: Any, dy: Any) -> Iterator[Job]:
    layer = cut(x, 128)[:1024], cut(dy, 128)[:1024], cut(x, 128, 128)[:64] / 128
    job = _forward("bilinear (1024, 128, 128, 64)", 0, nl.bilinear, F.bilinear, *layer)
    yield job._replace(formula=None)


#: In the order in which they run, since a machine's time may run out.
JOBS: dict[str, Callable[[Any, Any], Iterator[Job]]] = {
    **{jobs.__name__: jobs for jobs in (cross_entropy, gated)},
    **{name: partial(norm, name) for name in ("rms_norm", "layer_norm")},
    **{jobs.__name__: jobs for jobs in (softmax, masked_softmax)},
    **{name: partial(activation, name) for name in nl.ACTIVATIONS},
    **{jobs.__name__: jobs for jobs in (logsumexp, sigmoid_cross_entropy, lrn, bilinear)},
}
