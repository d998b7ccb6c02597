"""The one description of a function, which plain calls, the tape, graphs and adapters all use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from nonlin import _core
from nonlin._array.types import Array, DType, is_float_type
from nonlin._device.device import Device
from nonlin._ops import elementwise
from nonlin._ops.signature import Shapes, Signature

#: Array arguments by name, of any kind. One that is None is left out.
Values = Mapping[str, Any]

#: The name of an op's main result.
OUT = "out"

#: What is 0 where it would be subnormal: nothing, an op's gradients, or its results too.
Flush = Literal["", "gradients", "all"]

#: Every op that can be stored, by its stored name.
STORED: dict[str, type["Op"]] = {}


class Blocks(Protocol):
    """What a library that cuts its arrays into blocks offers to `Op.in_blocks`."""

    def map(self, op: "Op", values: Values, types: Mapping[str, DType]) -> dict[str, Any]:
        """Results of these types, from `op.compute` on each block, summed as the signature says."""

    def checked(self, array: Any, check: Callable[[Any, Any], None]) -> Any:
        """The array, of which each block first passes check(block, the index of its start)."""


@dataclass(kw_only=True, eq=False)
class _Settings:
    """What an op takes along from where it was called."""

    flush: Flush = ""


class Op(_Settings, ABC):
    """A function with its other arguments bound as fields, not yet checked. It holds no array."""

    #: What messages call it.
    function: str
    #: Whether a result is added to its array in `outs`, rather than written over it.
    adds_to_outs: ClassVar[bool] = False
    #: Whether a library with an autograd of its own should just run `formula`.
    is_arithmetic: ClassVar[bool] = False
    #: The values in which a gradient is a third derivative, which comes from `formula`.
    third_order_in: ClassVar[tuple[str, ...]] = ()
    #: The values that all rows have in common, such as a weight.
    shared: ClassVar[tuple[str, ...]] = ()
    #: For an elementwise op that takes sparse arrays, the value whose zeros are the results' too.
    keeps_zeros_of: ClassVar[str | None] = None
    #: Whether `run` is all there is to flushing: it flushes in its kernel, or only moves numbers.
    flushes_itself: ClassVar[bool] = False
    #: Whether it multiplies matrices as the arrays' library does, which no plan can record.
    uses_library_products: ClassVar[bool] = False
    #: For a value, the smaller residual that every backward gets in its place, if there is one.
    stand_ins: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        _core.key_by_attributes(cls, ["__dict__"])
        name = vars(cls).get("stored_name")
        if isinstance(name, str) and STORED.setdefault(name, cls) is not cls:
            raise TypeError(f"{cls.__name__} has the stored name of {STORED[name].__name__}")

    @property
    @abstractmethod
    def stored_name(self) -> str:
        """Saved programs hold this and the fields, so both stay. A new field needs a default."""

    @abstractmethod
    def signature(self, shapes: Shapes) -> Signature:
        """It may leave wrong shapes for `run` to refuse."""

    @abstractmethod
    def run(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        """Check everything, and then compute the results by name.

        The arrays among `values` and `outs` are NumPy's or remote. A result that `outs` names goes
        into that array.
        """

    def compute(self, device: Device, values: Values, outs: Values) -> dict[str, Array]:
        """What adapters call: `run`, and then any flush."""
        results = self.run(device, values, outs)
        if self.flush == "all" and not self.flushes_itself:
            for name, result in results.items():
                if name in self.results and is_float_type(result.dtype):
                    elementwise.flush_in_place(device, result)
        return results

    @abstractmethod
    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        """Which of these values and of its results `gradients` takes for those in `need`.

        Raises if one of them can have no gradient.
        """

    @abstractmethod
    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        """From the gradients of some results, by calling other ops, so for any kind of array.

        One may have the shape that its value was broadcast to, and a wider type. One that is left
        out is zero.
        """

    def with_residuals(self, need: Mapping[str, int]) -> "Op":
        """What an autograd runs in its place. `need` has the item sizes of the taped values.

        That op may compute arrays beside these results, which are kept for the first backward.
        One with a value's name is that value's gradient for a dloss of 1, which may cost less
        together with a scalar loss than later. `gradients` may find any other in `saved`.
        """
        return self

    def under_autocast(self, type_name: str) -> "Op":
        """For one that uses its library's products, where those are to be in this type."""
        return self

    def prefers(self) -> tuple[str, ...]:
        """Values to save too, which `gradients` takes in the place of a saved OUT.

        They give a more accurate gradient, and must be all that `run` takes. An adapter falls back
        on OUT once one of them has been overwritten. If it cannot know, it gives both, for a
        gradient that will not be differentiated in them.
        """
        return ()

    @property
    def results(self) -> tuple[str, ...]:
        return (OUT,)

    @property
    def by_formula(self) -> tuple[str, ...]:
        """The results that `gradients` does not cover. An autograd differentiates `formula`."""
        return ()

    def formula(self, xp: Any, values: Values) -> Values:
        """Those results, from other ops and from `xp`, a library with NumPy's names."""
        raise NotImplementedError

    def for_batches(self, shapes: Shapes) -> "Op | None":
        """The same op for values that have new first axes, but for the shared ones.

        `shapes` are without those axes. With None, a vmap loops over the op in one step.
        """
        return None

    def for_ensembles(self, shapes: Shapes) -> "Op | None":
        """The same, where the shared values and their gradients have the new axes too."""
        return None

    def in_blocks(self, blocks: Blocks, values: Values, types: Mapping[str, DType]) -> Values:
        """The results of a checked call. An op whose blocks do not simply add up overrides this."""
        return blocks.map(self, values, types)


class Underived(Op):
    """An op through which the tape takes no gradient."""

    def saves(self, values: Collection[str], need: Collection[str]) -> Collection[str]:
        return ()

    def gradients(self, incoming: Values, saved: Values, need: Collection[str]) -> Values:
        raise first_order_only(self)


class Gradient(Underived):
    """Another op's backward. Second derivatives come from its formula."""

    @property
    def by_formula(self) -> tuple[str, ...]:
        return self.results

    @abstractmethod
    def formula(self, xp: Any, values: Values) -> Values: ...


def given(**values: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def refuse_gradient(op: Op, need: Collection[str], *names: str) -> None:
    """For `saves`, where these values are constants."""
    for name in names:
        if name in need:
            raise ValueError(
                f"{op.function}: {name} requires a gradient, which it does not get; "
                "expected its detach()"
            )


def first_order_only(op: Op) -> NotImplementedError:
    return NotImplementedError(f"{op.function} has no derivative: gradients are first order")
