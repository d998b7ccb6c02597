"""Attention's gradients in plain array operations, for higher derivatives. It builds the scores."""

from typing import Any

from nonlin._ops.attention.problem import KEEP_BITS, heads_of
from nonlin._ops.broadcast_sums import summed_formula
from nonlin._ops.dispatch import apply
from nonlin._ops.op import Values
from nonlin._ops.softmax import softmax_ops


def gradients(
    xp: Any, function: str, values: Values, diagonal: int, scale: float, cap: float, gain: float
) -> dict[str, Any]:
    q, heads = values["q"], heads_of(values["q"].shape)
    k, v = (_for_each_head(xp, values[name], heads) for name in "kv")
    leading = xp.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    shape, bias = (*leading, q.shape[-2], k.shape[-2]), values.get("bias")

    # It is made from q and k, so as to be on their device.
    seen = xp.tril(xp.ones_like(q[..., :0] @ xp.swapaxes(k[..., :0], -1, -2)), diagonal) != 0
    if "where" in values:
        seen = seen & (values["where"] != 0)
    if bias is not None:
        seen = seen & (bias != -xp.inf)
    seen = xp.broadcast_to(seen, shape)
    # What takes no part may hold anything.
    sees_any, is_seen = xp.any(seen, axis=-1)[..., None], xp.any(seen, axis=-2)[..., None]
    q, k, v = xp.where(sees_any, q, 0), xp.where(is_seen, k, 0), xp.where(is_seen, v, 0)
    # Broadcast by itself, dy would not be sharded as the batch is, and its gradient be gathered.
    dy = xp.where(sees_any, values["dy"], 0)
    dy = xp.broadcast_to(dy, (*shape[:-1], v.shape[-1]))

    z = (scale * q) @ xp.swapaxes(k, -1, -2)
    if cap:
        bent = xp.tanh(z / cap)
        z = cap * bent
    if bias is not None:
        z = z + xp.where(seen, bias, 0)
    softmax = softmax_ops.Forward(function, "plain", -1, coerce=False, safe=True)
    p = apply(softmax, {"x": z, "where": seen})

    keep = values.get("keep")
    if KEEP_BITS in values:
        bits = xp.stack([values[KEEP_BITS] // 2**place % 2 for place in range(8)], -1)
        keep = bits.reshape(*bits.shape[:-2], 8 * bits.shape[-2])[..., : shape[-1]]

    def dropped(terms: Any) -> Any:
        return terms if keep is None else xp.where(keep != 0, gain * terms, 0)

    dp = dropped(dy @ xp.swapaxes(v, -1, -2))
    dz = p * (dp - xp.sum(p * dp, axis=-1, keepdims=True))
    dproducts = scale * (dz * (1 - bent * bent) if cap else dz)
    found = {
        "q": summed_formula(xp, dproducts @ k, values["q"].shape),
        "k": _summed_over_groups(xp, xp.swapaxes(dproducts, -1, -2) @ q, values["k"].shape),
        "v": _summed_over_groups(xp, xp.swapaxes(dropped(p), -1, -2) @ dy, values["v"].shape),
    }
    return found if bias is None else found | {"bias": summed_formula(xp, dz, bias.shape)}


def _for_each_head(xp: Any, array: Any, heads: int) -> Any:
    if (shared := heads_of(array.shape)) in (1, heads):
        return array
    leading, matrix = array.shape[:-3], array.shape[-2:]
    groups = xp.broadcast_to(array[..., None, :, :], (*leading, shared, heads // shared, *matrix))
    return groups.reshape(*leading, heads, *matrix)


def _summed_over_groups(xp: Any, terms: Any, shape: Any) -> Any:
    if (shared := heads_of(shape)) not in (1, heads := heads_of(terms.shape)):
        groups = terms.reshape(*terms.shape[:-3], shared, heads // shared, *shape[-2:])
        terms = xp.sum(groups, axis=-3)
    return summed_formula(xp, terms, shape)
