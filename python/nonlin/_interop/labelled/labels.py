"""Arrays with labelled axes: the labels are compared, taken off, and put back on the results.

Nothing is aligned. Axes pair up by position, as NumPy's do, and their labels have to agree.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from nonlin._array.shapes import Shape
from nonlin._array.types import real_array
from nonlin._interop.checks import out_name, type_name
from nonlin._ops import dispatch
from nonlin._ops.op import Op, Values
from nonlin._ops.signature import Axes


class AxisLabels(NamedTuple):
    name: Hashable
    #: A pandas Index, if there is one.
    keys: Any


class Argument(NamedTuple):
    array: Any
    axes: Axes


class Library(ABC):
    #: How its users make labels agree.
    remedy: str

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def data(self, function: str, name: str, value: Any) -> Any:
        """Of a value that it owns."""

    @abstractmethod
    def labels(self, value: Any) -> list[AxisLabels]:
        """For each axis, or none at all."""

    @abstractmethod
    def labelled(
        self, result: Any, axes: Axes, labels: Sequence[AxisLabels | None], given: list[Argument]
    ) -> Any:
        """`given` has the labelled arguments, with the data before the gradients."""

    def with_numbered_axes(self, op: Op, values: Values) -> Op:
        """For a library whose axes have names."""
        return op

    def call(self, op: Op, values: Values, outs: Values) -> dict[str, Any]:
        function = op.function
        for name, out in outs.items():
            if self.owns(out):
                raise TypeError(
                    f"{function}: {out_name(op, name)} is a {type_name(out)}; "
                    "expected a NumPy array, or none"
                )
        op = self.with_numbered_axes(op, values)
        bare = {n: self.data(function, n, v) if self.owns(v) else v for n, v in values.items()}
        signature = op.signature({n: _shape(function, n, v) for n, v in bare.items()})
        given = {
            name: Argument(values[name], axes)
            for name, axes in signature.arguments.items()
            if self.owns(values[name]) and len(self.labels(values[name])) == len(axes)
        }
        agreed = self._agreed(function, given)
        for axis, reduced in signature.collapsed.items():
            if reduced in agreed:
                agreed.setdefault(axis, AxisLabels(agreed[reduced].name, None))

        results = dispatch.call(op, bare, outs)
        for name, axes in signature.results.items():
            if name not in outs and given:
                labels = [agreed.get(axis) for axis in axes]
                results[name] = self.labelled(results[name], axes, labels, list(given.values()))
        return results

    def _agreed(self, function: str, given: dict[str, Argument]) -> dict[int, AxisLabels]:
        agreed: dict[int, tuple[str, AxisLabels]] = {}
        for name, (array, axes) in given.items():
            for position, (axis, own) in enumerate(zip(axes, self.labels(array), strict=True)):
                other, known = agreed.setdefault(axis, (name, own))
                if difference := _difference(own, known):
                    raise ValueError(
                        f"{function}: axis {position} of {name} has {difference[0]}; "
                        f"expected {difference[1]} as in {other}, so {self.remedy}"
                    )
                if known.keys is None and own.keys is not None:
                    agreed[axis] = name, own
        return {axis: labels for axis, (_, labels) in agreed.items()}


def _shape(function: str, name: str, value: Any) -> Shape:
    return tuple((value if hasattr(value, "shape") else real_array(function, name, value)).shape)


def _difference(own: AxisLabels, known: AxisLabels) -> tuple[str, str] | None:
    """What came and what was expected."""
    if own.name != known.name:
        return f"the name {own.name!r}", repr(known.name)
    if own.keys is None or known.keys is None or own.keys.equals(known.keys):
        return None
    if len(own.keys) != len(known.keys):
        return f"{len(own.keys)} labels", str(len(known.keys))
    if own.keys.dtype != known.keys.dtype:
        return f"other labels, of dtype {own.keys.dtype}", f"those of dtype {known.keys.dtype}"
    # By halves, with the library's own idea of equal labels.
    low, high = 0, len(own.keys)
    while high - low > 1:
        middle = (low + high) // 2
        is_equal = own.keys[low:middle].equals(known.keys[low:middle])
        low, high = (middle, high) if is_equal else (low, middle)
    came, expected = (labels.keys[low:high].tolist()[0] for labels in (own, known))
    return f"the label {came!r} at position {low}", repr(expected)
