"""What each function of two arrays has of its own: its names, its kernels and its formula."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from nonlin._array.types import Array, DType
from nonlin._core import Kernel, Pass
from nonlin._ops.activations import catalog
from nonlin._ops.activations import ops as activation_ops
from nonlin._ops.activations.declaration import Declaration
from nonlin._ops.dispatch import apply
from nonlin._ops.elementwise import Recipe

#: Each link's kernel, its operands with None for the result before, and where its own is stored.
Chain = list[tuple[Kernel, tuple[Array | None, ...], Any]]
Function = Callable[[Any, Any], Any]


@dataclass
class Rule(ABC):
    function: str
    activation: Declaration | None
    #: Of the two arguments.
    names: ClassVar[tuple[str, str]]

    @abstractmethod
    def struct(self, dtype: DType) -> str | None:
        """The one in cpp/ops/list.h that has both the value and the partials."""

    @abstractmethod
    def formula(self, xp: Any, f: Function, a: Any, b: Any, dy: Any) -> tuple[Any, Any]:
        """The partials of f, which is the function itself, for arrays of one shape."""

    def value(self, dtype: DType, a: Array, b: Array, out: Array) -> Chain:
        return [(Kernel(str(self.struct(dtype)), (), Pass.binary), (a, b), out)]

    def partials(
        self, dtype: DType, a: Array, b: Array, dy: Array, da: Array | None, db: Array | None
    ) -> Chain:
        return [(Kernel(str(self.struct(dtype)), (), Pass.partials), (a, b, dy), (da, db))]


class Prelu(Rule):
    names = "x", "slope"

    def struct(self, dtype: DType) -> str:
        return "prelu"

    def formula(self, xp: Any, f: Function, a: Any, b: Any, dy: Any) -> tuple[Any, Any]:
        return dy * xp.where(a < 0, b, 1), dy * xp.where(a < 0, a, 0)


class LogAddExp(Rule):
    names = "a", "b"

    def struct(self, dtype: DType) -> str:
        return "logaddexp"

    def formula(self, xp: Any, f: Function, a: Any, b: Any, dy: Any) -> tuple[Any, Any]:
        lead = xp.where(xp.isinf(a) & (a == b), 0, a - b)
        return dy * catalog.sigmoid(lead), dy * catalog.sigmoid(-lead)


class XLogY(Rule):
    names = "x", "y"

    def struct(self, dtype: DType) -> str:
        return "xlogy"

    def formula(self, xp: Any, f: Function, a: Any, b: Any, dy: Any) -> tuple[Any, Any]:
        is_flat = (a == 0) & (b <= 0)
        x, y = xp.where(is_flat, 0, a), xp.where(is_flat, 1, b)
        # Forward mode differentiates dy * log(y) at a dy of 0. As xlogy, it keeps a tangent of 0
        # from meeting an infinity. The shift only steps off the flat part, where y is held fixed.
        is_shifted = (dy == 0) & (y <= 0)
        for_x = f(xp.where(is_shifted, dy + 1, dy), xp.where(is_shifted, xp.sign(y), y))
        return for_x, dy * x / y


class Gated(Rule):
    """The usual activations have a struct. Any other is a link in a chain."""

    names = "gate", "value"
    activation: Declaration

    def struct(self, dtype: DType) -> str | None:
        own = self._recipe(dtype).struct
        return f"gated_{own}" if own in ("silu", "gelu", "gelu_tanh", "sigmoid") else None

    def formula(self, xp: Any, f: Function, a: Any, b: Any, dy: Any) -> tuple[Any, Any]:
        of = self.function, self.activation
        dgate = apply(activation_ops.Backward(*of, {}), {"dy": dy * b, "x": a})
        return dgate, dy * apply(activation_ops.Forward(*of, {}), {"x": a})

    def value(self, dtype: DType, a: Array, b: Array, out: Array) -> Chain:
        if self.struct(dtype):
            return super().value(dtype, a, b, out)
        return [
            (self._recipe(dtype).kernel(Pass.forward).unrounded(), (a,), None),
            (Kernel("gate_product", (), Pass.ternary), (None, b, a), out),
        ]

    def partials(
        self, dtype: DType, a: Array, b: Array, dy: Array, da: Array | None, db: Array | None
    ) -> Chain:
        if self.struct(dtype):
            return super().partials(dtype, a, b, dy, da, db)
        recipe = self._recipe(dtype)
        for_gate: Chain = [
            (Kernel("lead_of_product", (), Pass.binary).unrounded(), (dy, b), None),
            (
                recipe.kernel(Pass.first).unrounded(),
                (a, None) if recipe.slope is None else (None,),
                None,
            ),
            (Kernel("times_rest", (), Pass.ternary), (None, dy, b), da),
        ]
        return ([] if da is None else for_gate) + (
            [] if db is None else self.value(dtype, a, dy, db)
        )

    def _recipe(self, dtype: DType) -> Recipe:
        return self.activation.recipe(self.function, dtype, {})


#: Saved programs hold these keys.
RULES: dict[str, type[Rule]] = {
    "gated": Gated,
    "prelu": Prelu,
    "logaddexp": LogAddExp,
    "xlogy": XLogY,
}
