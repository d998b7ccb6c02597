"""Many calls of an op as one, for another library's vmap."""

from collections.abc import Collection
from typing import Any

from nonlin._ops.op import Op, Values


def as_one_call(
    xp: Any, op: Op, values: Values, mapped: Collection[str]
) -> tuple[Op, Values] | None:
    """The values in `mapped` have the batch as their first axis, and so will every result.

    None if the calls have to be made one by one, as when each has a weight or a sum of its own.
    """
    shapes = {name: tuple(getattr(value, "shape", ())) for name, value in values.items()}
    size = shapes[next(iter(mapped))][0]
    each = {name: shape[name in mapped :] for name, shape in shapes.items()}
    ranks = op.signature(each).ranks
    if any(name in mapped for name in op.shared) or not (whole := op.for_batches(each)):
        return None

    batched = {}
    for name, value in values.items():
        if name not in op.shared and hasattr(value, "shape"):
            # A value that broadcasts gets all its axes, or the batch would meet another axis.
            shape = (1,) * (ranks[name] - len(each[name])) + each[name]
            batched[name] = xp.broadcast_to(
                value.reshape(size if name in mapped else 1, *shape), (size, *shape)
            )
    signature = whole.signature(shapes | {name: tuple(a.shape) for name, a in batched.items()})
    of_arguments = (signature.arguments[name] for name in batched)
    firsts = {axes[:1] for axes in (*signature.results.values(), *of_arguments)}
    if len(firsts) > 1 or not (first := firsts.pop()) or first[0] in signature.reduced:
        return None
    return whole, {**values, **batched}
