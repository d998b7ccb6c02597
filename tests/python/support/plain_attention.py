"""Attention by its plain formula, which in long double is the reference."""

import numpy as np
from accuracy import compute_type, ulp


def plain(dtype, dy, q, k, v, *, scale=None, causal=False, where=None, bias=None, **rest):
    """y and the gradients, by name, with all arithmetic in `dtype`."""
    softcap, dropout, keep = rest.get("softcap"), rest.get("dropout", 0), rest.get("keep")
    number, given = np.dtype(dtype).type, {"q": q, "k": k, "v": v, "bias": bias}
    # Parameters are rounded to the compute type.
    rounded = np.dtype(compute_type(np.asarray(q).dtype.type)).type
    scale = number(rounded(1 / np.sqrt(max(np.shape(q)[-1], 1)) if scale is None else scale))
    dy, q, k, v = (np.asarray(each).astype(dtype) for each in (dy, q, k, v))
    heads, queries, keys = (1, *q.shape)[-3], q.shape[-2], k.shape[-2]
    k, v = (np.repeat(a, heads // a.shape[-3], -3) if a.ndim > 2 else a for a in (k, v))
    leading = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    seen = np.ones((*leading, queries, keys), bool)
    if causal:
        seen &= np.arange(keys) <= np.arange(queries)[:, None] + keys - queries
    if where is not None:
        seen &= where
    z = (scale * q) @ k.swapaxes(-1, -2)
    if softcap:
        bent = np.tanh(z / number(rounded(softcap)))
        z = number(rounded(softcap)) * bent
    if bias is not None:
        z = z + np.asarray(bias).astype(dtype)
    z = np.where(seen, z, -np.inf)
    e = np.exp(z - z.max(-1, keepdims=True, initial=np.finfo(dtype).min))
    p = e / np.maximum(e.sum(-1, keepdims=True), 1)
    kept = number(1) if keep is None else keep.astype(dtype) / (1 - number(dropout))
    dy = np.broadcast_to(dy, (*leading, queries, v.shape[-1]))
    dp = dy @ v.swapaxes(-1, -2) * kept
    dz = p * (dp - (p * dp).sum(-1, keepdims=True))
    dproducts = scale * (dz * (1 - bent * bent) if softcap else dz)
    terms = {
        "q": dproducts @ k,
        "k": dproducts.swapaxes(-1, -2) @ q,
        "v": (p * kept).swapaxes(-1, -2) @ dy,
        "bias": dz,
    }
    found = {n: _summed(terms[n], np.shape(a)) for n, a in given.items() if a is not None}
    return {"y": (p * kept) @ v, **found}


def _summed(terms, shape):
    """Over the axes that were broadcast, and the heads that were repeated."""
    terms = terms.sum(tuple(range(terms.ndim - len(shape))))
    for axis, length in enumerate(shape):
        if length != terms.shape[axis]:
            parts = (*terms.shape[:axis], length, terms.shape[axis] // length)
            terms = terms.reshape(*parts, *terms.shape[axis + 1 :]).sum(axis + 1)
    return terms


def share_of_allowed(found, *arguments, **options):
    """For each array, its largest error over twice the plain formula's and 4 ULP of its largest."""
    return shares_of_allowed([found], *arguments, **options)[0]


def shares_of_allowed(several, dy, q, k, v, **options):
    """One entry can decide the plain formula's error, which is then a matter of luck and of the
    machine's BLAS. So it is the largest for three orders of the features."""
    dtype = next(iter(several[0].values())).dtype.type
    wide = compute_type(dtype)
    exact, usual = plain(np.longdouble, dy, q, k, v, **options), []
    for shift in (0, np.shape(q)[-1] // 3, np.shape(q)[-1] * 2 // 3):
        found = plain(wide, dy, np.roll(q, shift, -1), np.roll(k, shift, -1), v, **options)
        usual.append(found | {name: np.roll(found[name], -shift, -1) for name in "qk"})

    def share(name, got):
        assert got.shape == exact[name].shape, name
        largest = abs(exact[name]).max(initial=0)
        error = max(abs(each[name] - exact[name]).max(initial=0) for each in usual)
        allowed = 2 * error + 4 * ulp(largest, wide)
        rounding = 0 if dtype is wide else ulp(exact[name], dtype) / 2
        errors = abs(got.astype(wide) - exact[name]) - rounding
        return float((errors / allowed).max(initial=0))

    return [{name: share(name, got) for name, got in found.items()} for found in several]
