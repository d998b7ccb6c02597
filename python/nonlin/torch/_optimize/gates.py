"""Gated MLPs, whose activation and product become one kernel between their own linear layers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import nonlin as nl
from nonlin._interop.torch import private
from nonlin._ops.dispatch import apply
from nonlin._ops.plans import planned
from nonlin._ops.two_arrays.two_array_ops import Forward
from nonlin.torch._optimize import kernels, probe, recompute
from nonlin.torch._replaced import Replacement

#: nonlin's name for each, and PyTorch's function.
_ACTIVATIONS = {
    "swish": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "mish": functional.mish,
    "squared_relu": lambda x: functional.relu(x).square(),
}
#: The least number of elements of the gate, below which PyTorch's two calls are faster.
_LEAST = 1 << 19
#: The stand-in for a linear layer has this rank, so that a probe of any model is quick.
_RANK = 16


@dataclass
class GatedMlp(Replacement):
    activation: str
    #: The names of the children, in the order of their calls. The first are given the input:
    #: two linear layers, or one whose halves are the gate and the value.
    first: list[str]
    then: list[str]
    is_gate_first: bool
    #: The children whose input is cast to their weight's type.
    casts: list[str]
    #: The attributes that it stands in for. Each has to be the same still, with no hook.
    skipped: dict[str, Any]
    #: The gate's elements for each one of the input.
    growth: float

    def __call__(self, module: nn.Module, x: Tensor, *others: Any) -> Tensor | None:
        if x.numel() * self.growth < _LEAST or others or not kernels.can_take(x):
            return None
        if not probe.still_has(module, self.skipped):
            return None
        if any(isinstance(part, nn.Module) and _is_patched(part) for part in self.skipped.values()):
            return None
        return self.compute(module, x)

    def compute(self, module: nn.Module, x: Tensor, *, is_probe: bool = False) -> Tensor:
        """A probe takes PyTorch's activation, as our gradient is more exact than the module's."""
        layers = [getattr(module, name) for name in self.first]
        projections = [layer(x) for layer in layers]
        if (norm := recompute.offered(x)) and all(map(_is_plain_linear, layers)):
            for projection in projections:
                recompute.forget_input(x, projection, norm)
        halves = projections if len(projections) == 2 else projections[0].chunk(2, -1)
        gate, value = halves if self.is_gate_first else reversed(halves)
        is_ours = not is_probe and kernels.can_take(gate) and kernels.can_take(value)
        again = partial(_gated, self.activation, gate, value)
        x = again() if is_ours else _ACTIVATIONS[self.activation](gate) * value
        # Our own node keeps the gate and the value in any case.
        may_forget = is_ours and x.requires_grad
        for name in self.then:
            child, given = getattr(module, name), x
            if name in self.casts and _is_float(weight := child.weight):
                given = x.to(weight.dtype)
            y = child(given)
            if may_forget and _is_plain_linear(child):
                recompute.forget_input(x, y, again)
            x, may_forget = y, False
        return x

    def __str__(self) -> str:
        return f"gated MLP with {self.activation}"


def _is_patched(module: nn.Module) -> bool:
    return "forward" in vars(module) or private.has_hooks(module)


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and not _is_patched(module)


def _is_float(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.is_floating_point()


@planned
def _gated(activation: str, gate: Tensor, value: Tensor) -> Tensor:
    """A subnormal result would slow the next product down."""
    op = Forward("gated", "gated", nl.ACTIVATIONS[activation]._declaration, flush="all")
    return apply(op, {"gate": gate, "value": value})


class _Call(NamedTuple):
    name: str
    x: Tensor


class _StandIn:
    """For a child. It has random weights, fires no hook, and notes its calls."""

    def __init__(self, name: str, child: nn.Module, calls: list[_Call]) -> None:
        self._name, self._calls = name, calls
        self.weight = probe.normal(0)
        self.is_activation = False
        self._map: probe.Function
        if widths := _widths(child):
            self.in_features, self.out_features = widths
            factors = probe.normal(widths[0], _RANK), probe.normal(_RANK, widths[1])
            self._map = lambda x: x.float() @ factors[0] @ factors[1] / (widths[0] * _RANK) ** 0.5
        elif _may_be_activation(child):
            self.is_activation, self._map = True, probe.twin(child).forward
        else:  # Not linear, so that its place among the others shows.
            self._map = lambda x: x * (2 + x.detach().sign()) * torch.linspace(0.5, 1, x.shape[-1])

    def __call__(self, x: Tensor) -> Tensor:
        self._calls.append(_Call(self._name, x))
        return self._map(x).to(x.dtype)


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """An adapter or a quantized layer has these too."""
    widths: Any = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return widths if all(isinstance(width, int) and width > 0 for width in widths) else None


def _may_be_activation(module: nn.Module) -> bool:
    parts = itertools.chain(module.children(), module.parameters(), module.buffers())
    return next(parts, None) is None and not isinstance(module, (nn.Dropout, nn.Identity))


def _input_width(linears: list[tuple[int, int]]) -> int | None:
    """If these are the shapes of a gate, a value and an output, or of the first two in one."""
    for *first, last in itertools.permutations(linears) if len(linears) in (2, 3) else ():
        if len(set(first)) == 1 and sum(outputs for _, outputs in first) == 2 * last[0]:
            return first[0][0]
    return None


def find(module: nn.Module) -> GatedMlp | None:
    children = dict(module.named_children())
    linears = {name: widths for name, child in children.items() if (widths := _widths(child))}
    width = _input_width(list(linears.values()))
    if not width or not probe.takes_one_tensor(module):
        return None
    calls: list[_Call] = []
    parts = {name: _StandIn(name, child, calls) for name, child in children.items()}
    own = itertools.chain(
        module.named_parameters(recurse=False), module.named_buffers(recurse=False)
    )
    weights = {name: probe.normal(*tensor.shape) for name, tensor in own}
    twin, x = probe.twin(module, **parts, **weights), probe.normal(2, 3, width)
    try:
        probe.run(twin, x)
    except Exception:
        if len(set(linears.values())) == 1:  # An attention's query, key and value look alike.
            return None
        raise
    first = [call.name for call in calls if call.name in linears and call.x is x]
    if len(first) == 3:
        return None
    if weights:
        raise probe.MismatchError("it has weights of its own beside its linear layers")

    activations = [call.name for call in calls if parts[call.name].is_activation][:1]
    then = [call.name for call in calls if call.name not in (*first, *activations)]
    skipped = {name: children[name] for name in activations} | probe.settings_of(module)
    if len(first) == len(linears) - 1:
        growth = sum(linears[name][1] for name in first) / (2 * width)
        for activation, is_gate_first in itertools.product(_ACTIVATIONS, (True, False)):
            mlp = GatedMlp(activation, first, then, is_gate_first, [], skipped, growth)
            if probe.agree(twin, partial(mlp.compute, twin, is_probe=True), width):
                mlp.casts = list(_casts(twin, mlp, x.bfloat16(), calls))
                return mlp
    raise probe.MismatchError("it computes something else than activation(gate) * value")


def _casts(twin: nn.Module, mlp: GatedMlp, x: Tensor, calls: list[_Call]) -> Iterator[str]:
    """The stand-ins' weights are float32, and so tell a cast to their type from one to x's."""
    calls.clear()
    dtype, types = twin.forward(x).dtype, {call.name: call.x.dtype for call in calls}
    previous = x.dtype
    for name in (*mlp.first, *mlp.then):
        if types[name] is not previous:
            if name in mlp.first or not hasattr(getattr(twin, name), "in_features"):
                break
            yield name
        previous = types[name]
    else:
        if dtype is previous:
            return
    raise probe.MismatchError("it changes the type of its values on the way")
