"""Which axes of an op's arguments and results correspond."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nonlin._array.shapes import Shape

#: As in einsum, axes with one number are the same axis. The numbers rise along an array.
Axes = tuple[int, ...]
#: The shapes of a call's array arguments, by name. A length may be symbolic.
Shapes = Mapping[str, Shape]


@dataclass
class Signature:
    """Chunks, shards, batches, xarray's labels and the compiler's shapes all follow from this."""

    shapes: Shapes
    #: The data come before the gradients. An argument of lower rank gets the last of its axes.
    arguments: Mapping[str, Axes]
    results: Mapping[str, Axes]
    #: The axes that the op reduces over, and so cannot be cut along. A result that lacks any other
    #: axis is a sum over it.
    reduced: Axes = ()
    #: For a result, the argument whose shape and layout it has, but for any new first axes.
    #: The others are in C order.
    like: Mapping[str, str] = field(default_factory=dict)
    #: The arguments that have no say in the results' type, and those among them that hold indices.
    untyped: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()
    #: For a result whose type does not follow from the arguments', the name of that type.
    types: Mapping[str, str] = field(default_factory=dict)
    #: The results that have the type of the argument that they are `like`, whatever the others'.
    own_types: tuple[str, ...] = ()
    #: The results that are float32 where the arguments' type has 16 bits, unless `types` has them.
    unrounded: tuple[str, ...] = ()
    #: For an axis of length 1 that stands in the place of a reduced one, that one.
    collapsed: Mapping[int, int] = field(default_factory=dict)
    #: Arguments that the op broadcasts by itself, which a vmap need not repeat for each call.
    broadcast: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        #: The rank that each argument broadcasts to.
        self.ranks = {name: len(axes) for name, axes in self.arguments.items()}
        self.arguments = {
            name: axes[max(len(axes) - len(self.shapes[name]), 0) :]
            for name, axes in self.arguments.items()
            if name in self.shapes
        }

    def lengths(self) -> dict[int, int]:
        """Of the arguments' axes, after broadcasting."""
        lengths: dict[int, int] = {}
        for name, axes in self.arguments.items():
            for axis, length in zip(reversed(axes), reversed(self.shapes[name]), strict=False):
                if _is_one(lengths.get(axis, 1)):
                    lengths[axis] = length
        return lengths

    def to_widen(self, results: Iterable[str], arrays: Iterable[str]) -> set[str]:
        """Which of these arguments to make float32, for results that are not rounded to 16 bits."""
        typed = [name for name in arrays if name not in self.untyped]
        return {
            self.like[result]
            if result in self.own_types
            else min(typed, key=lambda name: math.prod(self.shapes[name]))
            for result in results
            if result not in self.types
        }


def _is_one(length: int) -> bool:
    """Comparing a symbolic length would add a guard, and none is ever 1."""
    return isinstance(length, int) and length == 1


def shapes_of(values: Mapping[str, object]) -> Shapes:
    """For arrays and Python numbers."""
    return {name: tuple(getattr(value, "shape", ())) for name, value in values.items()}


def same_shape(shapes: Shapes, results: Iterable[str], reduced: Iterable[int] = ()) -> Signature:
    """For arguments that broadcast to the results' shape, which is that of x or y if given."""
    names = sorted(shapes, key=lambda name: name not in ("x", "y"))
    axes = tuple(range(max(map(len, shapes.values()))))
    like = dict.fromkeys(results, names[0]) if names[0] in ("x", "y") or not names[1:] else {}
    arguments, results = dict.fromkeys(names, axes), dict.fromkeys(results, axes)
    mask = ("where",)
    return Signature(shapes, arguments, results, tuple(reduced), like, untyped=mask, broadcast=mask)


def broadcast_axes(shapes: Shapes, names: Sequence[str]) -> tuple[Axes, dict[str, Axes]]:
    """The axes of the shape that these broadcast to, which are the even numbers, and each one's."""
    rank = max(len(shapes[name]) for name in names)
    whole = tuple(range(0, 2 * rank, 2))
    return whole, with_stretched(shapes, {n: whole[rank - len(shapes[n]) :] for n in names})


def with_stretched(shapes: Shapes, axes: Mapping[str, Axes]) -> dict[str, Axes]:
    """These even axes, but with the next odd number where an array is stretched along one.

    Its gradient is then a sum over that axis.
    """
    is_one = {
        name: {
            axis: _is_one(n) for axis, n in zip(reversed(own), reversed(shapes[name]), strict=False)
        }
        for name, own in axes.items()
    }
    long = {axis for ones in is_one.values() for axis, one in ones.items() if not one}
    return {
        name: tuple(axis + (axis in long and is_one[name].get(axis, False)) for axis in own)
        for name, own in axes.items()
    }


def padded(own: Axes, whole: Axes) -> Axes:
    """An argument's axes from `broadcast_axes`, after those that it lacks."""
    return whole[: len(whole) - len(own)] + own
