"""Many calls of an op as one, for another library's vmap."""

from collections.abc import Callable, Collection
from typing import Any

from nonlin._array.shapes import Shape
from nonlin._array.snapshots import with_own_fields
from nonlin._ops.looped import Looped
from nonlin._ops.op import Op, Values
from nonlin._ops.signature import Shapes, Signature, shapes_of


def batched(
    library: str,
    op: Op,
    values: Values,
    mapped: Collection[str],
    call: Callable[[Op, Values], Values],
    broadcast_to: Callable[[Any, Shape], Any],
) -> list[Any]:
    """The op's results, from one `call`. They and the values in `mapped` start with the batch."""
    size = values[next(iter(mapped))].shape[0]
    each = {name: shape[name in mapped :] for name, shape in shapes_of(values).items()}
    signature = op.signature(each)
    numbers = [name for name, value in values.items() if not hasattr(value, "shape")]
    if not (together := _as_one_call(op, signature, mapped, numbers, size)):
        ranks = {name: len(each[name]) for name in mapped}
        results = call(
            Looped(op.function, with_own_fields(op), ranks, library, flush=op.flush), values
        )
        return [results[name] for name in op.results]

    whole, shapes = together
    expanded = {
        name: values[name].reshape(shape) if name in mapped else broadcast_to(values[name], shape)
        for name, shape in shapes.items()
        if name not in mapped or len(shape) > 1 + len(each[name])
    }
    results = dict(call(whole, {**values, **expanded}))
    for name, like in signature.like.items():
        if len(shapes.get(like, ())) > 1 + len(each[like]):
            results[name] = results[name].reshape(size, *each[like])
    return [results[name] for name in op.results]


def _as_one_call(
    op: Op, signature: Signature, mapped: Collection[str], numbers: Collection[str], size: int
) -> tuple[Op, Shapes] | None:
    """An op that takes the whole batch, and the shapes of the values that it needs batched."""
    each = signature.shapes
    # A gradient has its value's shape, so that value needs the batch as well.
    varied = {*mapped, *signature.like.values()}
    is_ensemble = not varied.isdisjoint(op.shared)
    if not (whole := op.for_ensembles(each) if is_ensemble else op.for_batches(each)):
        return None

    unchanged = {*signature.broadcast, *(() if is_ensemble else op.shared)} - varied
    # A value that broadcasts gets all its axes, or the batch would meet another axis.
    shapes = {
        name: (size, *(1,) * (signature.ranks[name] - len(shape)), *shape)
        for name, shape in each.items()
        if name not in unchanged and name not in numbers
    }
    signature = whole.signature({**each, **shapes})
    if not set(signature.like.values()).isdisjoint(numbers):
        return None
    of_arguments = (signature.arguments[name] for name in shapes)
    firsts = {axes[:1] for axes in (*signature.results.values(), *of_arguments)}
    if len(firsts) > 1 or not (first := firsts.pop()) or first[0] in signature.reduced:
        return None
    return whole, shapes
