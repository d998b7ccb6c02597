"""Norms, gates and GELUs that a model has written out, known by the calls that it has just made.

PyTorch computes each step, so the forward has the untouched model's bits. Once the result is used
and nothing can reach the steps any more, it gets one node of nonlin's in the place of theirs.
"""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin._interop.torch import modes, private
from nonlin._ops.activations import ops as activation_ops
from nonlin._ops.activations.declaration import DECLARATIONS
from nonlin._ops.norms import norm_ops
from nonlin._ops.op import Op, given
from nonlin._ops.two_arrays import two_array_ops
from nonlin.torch._optimize.living import hold_with
from nonlin.torch._optimize.report import Entry

#: The coefficients of a polynomial in x, by degree.
Terms = Mapping[int, float]
_X: Terms = {1: 1}
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_ACTIVATIONS = {"silu": "swish", "mish": "mish", "gelu": "gelu"}
_SQUASHES = ("tanh", "erf", "sigmoid")
_ROOT = math.sqrt(2 / math.pi)
_GELUS = {"tanh": ("gelu_tanh", {1: _ROOT, 3: 0.044715 * _ROOT}), "erf": ("gelu", {1: 0.5**0.5})}
#: The functions that a formula may have.
NAMES = {"add", "div", "mean", "mul", "pow", "to", *_POWERS, *_ACTIVATIONS, *_SQUASHES}


@dataclass
class _Polynomial:
    terms: Terms


@dataclass
class _MeanSquare:
    """(mean(x^2) + eps)^power, along the last axis."""

    eps: float = 0
    power: float = 1


@dataclass
class _Squashed:
    """factor(x) * (offset + function(inner(x)))."""

    function: str
    inner: Terms
    offset: float = 0
    factor: Terms = field(default_factory=lambda: {0: 1})


@dataclass
class _Norm:
    x: Tensor
    eps: float
    weight: Tensor | None = None

    def as_call(self) -> tuple[Op, dict[str, Tensor]]:
        op = norm_ops.Forward("rms_norm", False, self.eps, -1)
        return op, given(x=self.x, weight=self.weight)


@dataclass
class _Activation:
    """With a value, a gate."""

    x: Tensor
    name: str
    params: dict[str, float] = field(default_factory=dict)
    value: Tensor | None = None

    def as_call(self) -> tuple[Op, dict[str, Tensor]]:
        # A subnormal gradient would slow the next product down.
        declared = DECLARATIONS[self.name]
        if self.value is None:
            op = activation_ops.Forward(self.name, declared, self.params, flush="gradients")
            return op, {"x": self.x}
        declared = declared.with_defaults(self.name, self.params) if self.params else declared
        gate = two_array_ops.Forward("gated", "gated", declared, flush="gradients")
        return gate, {"gate": self.x, "value": self.value}


class _Step(NamedTuple):
    """A tensor as a function of another, x."""

    form: Any
    x: "weakref.ref[Tensor]"
    #: The results between the two.
    between: tuple["weakref.ref[Tensor]", ...] = ()
    #: The tensors that it is made of, with their versions then.
    versions: tuple[tuple["weakref.ref[Tensor]", int], ...] = ()
    #: Where its last step was made.
    entry: Any = None


class Formulas:
    """Follows one call of a model."""

    def __init__(self) -> None:
        #: By the id of a living tensor.
        self.steps: dict[int, tuple[weakref.ref[Tensor], _Step]] = {}

    def step_of(self, tensor: object) -> _Step | None:
        _, step = self.steps.get(id(tensor), (None, None))
        if step is None or any(
            (each := made()) is not None and private.version_of(each) != version
            for made, version in step.versions
        ):
            return None
        return step

    def follow(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor, entry: Entry
    ) -> None:
        """`y` is the new result of a function of NAMES."""
        step = self._after(name, args, kwargs)
        if step is None or (x := step.x()) is None:
            return
        if isinstance(step.form, _Squashed):
            step = step._replace(form=_as_activation(step.form, x) or step.form)
        used = [t for t in (*args, y) if isinstance(t, Tensor)]
        versions = (*step.versions, *((weakref.ref(t), private.version_of(t)) for t in used))
        hold_with(y, step._replace(versions=versions, entry=entry), self.steps)

    def call_for(self, y: Tensor) -> tuple[Op, dict[str, Tensor], Entry] | None:
        """What could stand for the steps to `y`, if no gradient can be asked for at any of them."""
        step = self.step_of(y)
        if not (step and step.between and isinstance(step.form, (_Norm, _Activation))):
            return None
        if any(made() is not None for made in step.between):
            return None
        return *step.form.as_call(), step.entry

    def fused(self, y: Tensor) -> None:
        """It is one step now, which a longer formula may go on from."""
        made, step = self.steps[id(y)]
        self.steps[id(y)] = made, step._replace(between=())

    def used(self, y: Tensor) -> None:
        """It keeps its node from now on, and we let go of its operands."""
        if (entry := self.steps.get(id(y))) and isinstance(entry[1].form, (_Norm, _Activation)):
            del self.steps[id(y)]

    def _after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Step | None:
        a, *rest = args
        if name in ("add", "mul", "div"):
            if len(rest) != 1 or kwargs:
                return None
            (b,) = rest
            if type(b) in (int, float):
                is_fit = math.isfinite(b) and (b != 0 or name != "div")
                return self._with_number(name, a, b) if is_fit else None
            if type(b) not in modes.PLAIN_TYPES:
                return None
            return self._of_two(name, a, b) or (None if name == "div" else self._of_two(name, b, a))
        step = self.step_of(a)
        form = step and step.form
        power: Any = _POWERS.get(name) or (rest[0] if name == "pow" and rest else None)
        if type(power) in (int, float):
            if isinstance(form, _MeanSquare) and power in _POWERS.values() and power != 2:
                return _next(step, a, replace(form, power=form.power * power))
            return _first(a, _Polynomial({int(power): 1})) if power in (2, 3) else None
        if name == "mean" and form == _Polynomial({2: 1}) and _is_along_rows(*args, **kwargs):
            return _next(step, a, _MeanSquare())
        if name == "to" and isinstance(form, _Norm):
            return _next(step, a, form)
        if name in _SQUASHES:
            if isinstance(form, _Polynomial):
                return _next(step, a, _Squashed(name, form.terms))
            return _first(a, _Squashed(name, _X))
        if name in _ACTIVATIONS:
            is_tanh = "tanh" in (*rest, kwargs.get("approximate"))
            return _first(a, _Activation(a, "gelu_tanh" if is_tanh else _ACTIVATIONS[name]))
        return None

    def _with_number(self, name: str, a: Tensor, number: float) -> _Step | None:
        step = self.step_of(a)
        form = step and step.form
        if name != "add":
            factor = {0: number if name == "mul" else 1 / number}
            if isinstance(form, _Squashed):
                return _next(step, a, replace(form, factor=_times(form.factor, factor)))
            if isinstance(form, _Polynomial) and step and step.x() is not None:
                return _next(step, a, _Polynomial(_times(form.terms, factor)))
            return _first(a, _Polynomial(_times(_X, factor)))
        if isinstance(form, _MeanSquare) and form.power == 1 and number >= 0:
            return _next(step, a, _MeanSquare(form.eps + number))
        if isinstance(form, _Squashed) and form.factor == {0: 1}:
            return _next(step, a, replace(form, offset=form.offset + number))
        if isinstance(form, _Polynomial):
            return _next(step, a, _Polynomial(_plus(form.terms, {0: number})))
        return None

    def _of_two(self, name: str, a: Tensor, b: Tensor) -> _Step | None:
        if a is b:
            return _first(a, _Polynomial({2: 1})) if name == "mul" else None
        if (step := self.step_of(b)) is None or (x := step.x()) is None:
            return None
        form = step.form
        if isinstance(form, _MeanSquare):
            is_norm = a is x and form.power == {"mul": -0.5, "div": 0.5}.get(name)
            # Squares in float16 overflow soon, and our gradient would then be of another result.
            is_norm = is_norm and x.dtype is not torch.float16
            return _next(step, b, _Norm(x, form.eps)) if is_norm else None
        if name == "mul" and isinstance(form, _Norm):
            is_weight = form.weight is None and a.shape == x.shape[-1:] and a.is_floating_point()
            return _next(step, b, replace(form, weight=a)) if is_weight else None
        if name == "mul" and isinstance(form, _Activation):
            is_value = form.value is None and a.shape == x.shape and a.is_floating_point()
            return _next(step, b, replace(form, value=a)) if is_value else None

        terms = _X
        if a is not x:
            other = self.step_of(a)
            if not (other and other.x() is x and isinstance(other.form, _Polynomial)):
                return None
            terms, between = other.form.terms, (*step.between, *other.between, weakref.ref(a))
            step = step._replace(between=between, versions=step.versions + other.versions)
        if isinstance(form, _Polynomial) and name != "div":
            return _next(
                step, b, _Polynomial((_plus if name == "add" else _times)(terms, form.terms))
            )
        if isinstance(form, _Squashed) and name == "mul":
            return _next(step, b, replace(form, factor=_times(terms, form.factor)))
        return None


def _first(x: Tensor, form: object) -> _Step | None:
    return _Step(form, weakref.ref(x)) if x.requires_grad and x.ndim else None


def _next(step: Any, tensor: Tensor, form: object) -> _Step:
    return _Step(form, step.x, (*step.between, weakref.ref(tensor)), step.versions)


def _is_along_rows(x: Tensor, dim: object = None, keepdim: bool = False, **others: object) -> bool:
    last = -1, x.ndim - 1
    return keepdim and not others and any(dim in (axis, (axis,), [axis]) for axis in last)


def _plus(a: Terms, b: Terms) -> Terms:
    return {degree: a.get(degree, 0) + b.get(degree, 0) for degree in {*a, *b}}


def _times(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for degree, factor in a.items():
        product = _plus(product, {degree + other: factor * c for other, c in b.items()})
    return product


def _are_close(a: Terms, b: Terms) -> bool:
    """As far as float32 can tell."""
    return a.keys() == b.keys() and all(math.isclose(a[n], b[n], rel_tol=2e-7) for n in a)


def _as_activation(form: _Squashed, x: Tensor) -> _Activation | None:
    if form.function in _GELUS:
        name, inner = _GELUS[form.function]
        is_gelu = form.offset == 1 and form.factor == {1: 0.5} and _are_close(form.inner, inner)
        return _Activation(x, name) if is_gelu else None
    if form.offset or form.factor != _X or form.inner.keys() != {1}:
        return None
    beta = form.inner[1]
    return (
        _Activation(x, "swish", {} if beta == 1 else {"beta": beta}) if 1e-3 < beta < 1e3 else None
    )
