"""The layers by their plain formulas, in float64 or wider, and finite differences."""

import numpy as np


def wider(array):
    array = np.asarray(array)
    return array.astype(np.longdouble if array.dtype.type is np.float64 else np.float64)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    top = shifted == 0
    others = np.where(top, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (top.sum(axis, keepdims=True) - 1))


def cross_entropy(
    logits, target, axis=-1, weight=None, ignore_index=-100, label_smoothing=0.0, reduction="mean"
):
    """The loss, and each row's gradient of it."""
    logs = np.moveaxis(log_softmax(np.asarray(logits, np.float64), axis), axis, -1)
    classes = logs.shape[-1]
    weight = np.ones(classes) if weight is None else np.asarray(weight, np.float64)
    if np.shape(target) == np.shape(logits):
        probabilities, kept = np.moveaxis(np.asarray(target, np.float64), axis, -1), 1
        divisor = logs.size // classes
    else:
        kept = (np.asarray(target) != ignore_index)[..., None]
        probabilities = (np.asarray(target)[..., None] == np.arange(classes)) * kept
        divisor = (probabilities * weight).sum()
    shares = (probabilities * (1 - label_smoothing) + label_smoothing / classes) * weight * kept
    with np.errstate(all="ignore"):
        shares = shares / (divisor if reduction == "mean" else 1)
        losses = -(shares * logs).sum(-1)
        gradient = np.exp(logs) * shares.sum(-1, keepdims=True) - shares
    return losses if reduction == "none" else losses.sum(), np.moveaxis(gradient, -1, axis)


def window_sums(values, axes, before, after):
    for axis in axes:
        along = np.moveaxis(values, axis, 0)
        sums = along.copy()
        for distance in range(1, min(before + 1, len(along))):
            sums[distance:] += along[:-distance]
        for distance in range(1, min(after + 1, len(along))):
            sums[:-distance] += along[distance:]
        values = np.moveaxis(sums, 0, axis)
    return values


def lrn(x, size, alpha, beta, k, axis=1, mode="across", pad_before=None, dy=None, adds_terms=False):
    """The result, or with `dy` the gradient. `adds_terms` keeps its two terms from cancelling."""
    axes = [axis] if mode == "across" else [a for a in (1, 2, 3) if a != axis % 4]
    before = (size - 1) // 2 if pad_before is None else pad_before
    gain = x.dtype.type(alpha) / size ** len(axes)
    base = k + gain * window_sums(x * x, axes, before, size - 1 - before)
    if dy is None:
        return x / base**beta
    shared = window_sums(dy * x / base ** (beta + 1), axes, size - 1 - before, before)
    return dy / base**beta + 2 * gain * (abs(beta) if adds_terms else -beta) * x * shared


def bilinear(x1, x2, weight, bias=0):
    x1, x2, weight, bias = (np.asarray(array, np.float64) for array in (x1, x2, weight, bias))
    return np.einsum("...m,kmn,...n->...k", x1, weight, x2, optimize=True) + bias


def bilinear_gradients(dy, x1, x2, weight):
    dy, a, b = (np.asarray(v, np.float64).reshape(-1, v.shape[-1]) for v in (dy, x1, x2))
    weight = np.asarray(weight, np.float64)
    return (
        np.einsum("bk,kmn,bn->bm", dy, weight, b, optimize=True).reshape(x1.shape),
        np.einsum("bk,kmn,bm->bn", dy, weight, a, optimize=True).reshape(x2.shape),
        np.einsum("bk,bm,bn->kmn", dy, a, b, optimize=True),
        dy.sum(0),
    )


def assert_is_gradient(gradient, function, x, dy=1.0):
    """Of (function(x) * dy).sum(), by central differences along a few random directions."""
    rng, step = np.random.default_rng(0), 1e-6
    for _ in range(4):
        direction = rng.normal(size=x.shape)
        change = (function(x + step * direction) - function(x - step * direction)) / (2 * step)
        np.testing.assert_allclose(
            (gradient * direction).sum(), (change * dy).sum(), rtol=1e-6, atol=1e-7
        )
