"""For each function, the arguments of a case and the right results, by plain formulas in float64.

An entry of LAYERS takes a Draw. It returns the arguments of all the methods together, and for each
method its results by name. The sweep adds `need`, `out` and `into`.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import references
from accuracy import wide
from arithmetic import Wide
from plain_attention import plain
from records import RECORDS

from bounds.draws import GRID

RECORD_OF = {record.name: record for record in RECORDS}


@dataclass
class Right:
    """The error allowed goes by the largest value, or by `size` where larger terms may cancel."""

    value: np.ndarray
    size: float | np.ndarray = 0


def _largest(array):
    return np.abs(array).max(initial=0)


def _size_of_sum(term, count):
    """Of so many terms with random signs. A dropped one is still far outside the error allowed."""
    return term * (math.sqrt(count) + count / 16)


def _summed_to(shape, terms):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    total = terms.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape)
    return Right(total, _size_of_sum(_largest(terms), terms.size / max(total.size, 1)))


def _widened(given, *names, default=1.0):
    return [np.asarray(given.get(name, default), np.float64) for name in names]


@functools.cache
def _samples(name, args):
    """The points of the grid at which an activation is tame, and its three formulas there."""
    record = RECORD_OF[name]
    formulas = [wide(f, GRID, args) for f in (record.value, record.first, record.second)]
    is_tame = (np.abs(formulas) < 100).all(0)
    return GRID[is_tame], *(values[is_tame] for values in formulas)


def activation(draw, name):
    record, shape = RECORD_OF[name], draw.shape()
    args = tuple(record.defaults.values())
    from_y = record.from_y and draw.chance(0.4)
    if not from_y and draw.chance(0.5):
        ordinary = [
            variant
            for variant in record.variants
            if all(isinstance(arg, str) or arg == 0 or 0.01 < abs(arg) < 10 for arg in variant)
        ]
        args = draw.pick(args, *ordinary)
    x, y, first, second = _samples(name, args)
    picked = draw.indices(shape, len(x))
    dtype, saved = draw.float_type(), x
    if from_y:
        saved = y.astype(dtype)
        first, second = (np.where(first == 0, 0, wide(f, saved, args)) for f in record.from_y)
    params = dict(zip(record.defaults, args, strict=True))
    given = {"dy": draw.numbers(draw.broadcast(shape)), "ddx": draw.numbers(draw.broadcast(shape))}
    dy, ddx = _widened(given, "dy", "ddx")
    given["x"] = x.astype(dtype).take(picked)
    if from_y:
        given["y"] = saved.take(picked)
    first, second = first.take(picked), second.take(picked)
    return given | params, {
        "__call__": {"y": Right(y.take(picked), 1)},
        "backward": {"x": Right(dy * first, 4)},
        "double_backward": {"dy": Right(ddx * first, 4), "x": Right(ddx * dy * second, 16)},
    }


def _softmax(draw, kind):
    shape = draw.shape()
    axes = draw.axes(shape)
    given = {"x": draw.numbers(shape), "dy": draw.numbers(draw.broadcast(shape)), "axis": axes}
    given |= draw.options(scale=(0.5, -1), safe=(True,), where=lambda: draw.mask(shape))
    if len(axes) == 1 and draw.chance(0.2):
        given |= {"axis": axes[0], "coerce": True}
        axes = tuple(range(axes[0], len(shape)))
    x, dy, scale = _widened(given, "x", "dy", "scale")
    kept = np.broadcast_to(given.get("where", True), shape)
    powers = np.exp(scale * x) * kept
    y = np.where(kept, powers / powers.sum(axes, keepdims=True), 0)
    y = np.log(y) if kind == "log" else y
    given["y"] = y.astype(given["x"].dtype)
    (saved,) = _widened(given, "y")
    if kind == "passthrough":
        dx = Right(np.broadcast_to(dy, shape))
    elif kind == "log":
        dy, shares = dy * kept, np.exp(saved)
        size = _size_of_sum(4, math.prod(shape[axis] for axis in axes)) * shares.max(initial=0)
        dx = Right(scale * (dy - shares * dy.sum(axes, keepdims=True)), size)
    else:
        dx = Right(scale * saved * (dy - (saved * dy).sum(axes, keepdims=True)), 4 * _largest(y))
    return given, {"__call__": {"y": Right(y, kind == "log")}, "backward": {"x": dx}}


def _logsumexp(draw):
    shape = draw.shape()
    axes = draw.axes(shape)
    given = {"a": draw.numbers(shape), "axis": axes} | draw.options(
        b=lambda: draw.numbers(draw.broadcast(shape), 0),
        where=lambda: draw.mask(shape),
        keepdims=(True,),
        return_sign=(True,),
    )
    a, b, kept = _widened(given, "a", "b", "where")
    terms = np.exp(a) * b * kept
    total = terms.sum(axes, keepdims=True)
    result = total if given.get("keepdims") else total.squeeze(axes)
    given["ds"] = draw.numbers(result.shape)
    da = _widened(given, "ds")[0].reshape(total.shape) * np.where(total > 0, terms / total, 0)
    # SciPy gives a row of no entries the sign -1.
    sign = {"sign": Right(np.sign(result) - (a.size == 0))} if given.get("return_sign") else {}
    return given, {"__call__": {"s": Right(np.log(result), 4)} | sign, "backward": {"a": Right(da)}}


def _norm(draw, centres):
    shape = draw.shape()
    axes = draw.axes(shape)
    row = tuple(shape[axis] for axis in axes)
    # A row whose mean is far from 0 is summed a second time.
    x = draw.numbers(shape, *draw.pick((-4, 4), (-4, 4), (4, 8)))
    given = {"x": x, "dy": draw.numbers(draw.broadcast(shape)), "axis": axes}
    given["eps"] = draw.pick(1e-5, 0.5)
    given |= draw.options(weight=lambda: draw.numbers(row))
    given |= draw.options(bias=lambda: draw.numbers(row)) if centres else {}
    along = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
    weight, bias = (
        _widened(given, name)[0].reshape(along) if name in given else absent
        for name, absent in (("weight", 1), ("bias", 0))
    )

    def mean(values):
        return values.sum(axes, keepdims=True) / math.prod(row)

    x, dy = (np.broadcast_to(array, shape) for array in _widened(given, "x", "dy"))
    x = x - centres * mean(x)
    scale = 1 / np.sqrt(mean(x * x) + given["eps"])
    unit, pull = x * scale, dy * weight
    gradients = {
        "x": Right(scale * (pull - unit * mean(unit * pull) - centres * mean(pull)), 16 * scale)
    }
    for name, terms in {"weight": dy * unit, "bias": dy}.items():
        if centres or name == "weight":
            total = _summed_to(along, terms)
            gradients[name] = Right(total.value.reshape(row), max(total.size, 4))
    return given, {"__call__": {"y": Right(unit * weight + bias, 4)}, "backward": gradients}


def _loss_options(draw):
    return draw.options(reduction=("none", "none", "sum"), dtype=(np.float32, np.float64))


def _loss_results(draw, given, losses, count, gradients):
    """`gradients` takes what multiplies each loss."""
    reduction = given.get("reduction", "mean")
    divisor = count if reduction == "mean" else 1
    loss = {"loss": Right(losses if reduction == "none" else losses.sum() / divisor, 4)}
    given["dloss"] = draw.numbers(draw.broadcast(np.shape(loss["loss"].value)))
    (dloss,) = _widened(given, "dloss")
    ones = np.full(losses.shape, 1 / divisor if divisor else 0)
    methods = {"backward": gradients(dloss * ones), "value_and_grad": loss | gradients(ones)}
    return given, {"__call__": loss} | methods


def _class_losses(draw, given, logits, weight_name):
    """Each row's loss, the divisor of a mean, and each loss's gradient. The classes come last."""
    classes = logits.shape[-1]
    given |= _loss_options(draw) | draw.options(label_smoothing=(0.25,))
    given |= draw.options(**{weight_name: lambda: draw.numbers((classes,), 0.5, 2)})
    weight = np.broadcast_to(_widened(given, weight_name)[0], classes)
    if "target" in given:
        shares = np.moveaxis(_widened(given, "target")[0], given["axis"], -1)
        kept, count = 1, math.prod(logits.shape[:-1])
    else:
        given |= draw.options(ignore_index=(-1, 1))
        ignored = given.get("ignore_index", -100)
        given["target"] = draw.labels(logits.shape[:-1], classes, ignored)
        kept = given["target"][..., None] != ignored
        shares = (given["target"][..., None] == np.arange(classes)) * kept
        count = (shares * weight).sum()
    smoothing = given.get("label_smoothing", 0)
    shares = (shares * (1 - smoothing) + smoothing / max(classes, 1)) * weight * kept
    powers = np.exp(logits)
    total = powers.sum(-1, keepdims=True)
    losses = (shares * (np.log(total) - logits)).sum(-1)
    return np.asarray(losses), count, powers / total * shares.sum(-1, keepdims=True) - shares


def _cross_entropy(draw):
    shape = draw.shape()
    axis = draw.axis(shape)
    given = {"logits": draw.numbers(shape), "axis": axis}
    given |= draw.options(target=lambda: draw.numbers(shape, 0, 1))
    logits = np.moveaxis(_widened(given, "logits")[0], axis, -1)
    losses, count, slopes = _class_losses(draw, given, logits, "weight")

    def gradients(factors):
        dlogits = np.moveaxis(slopes * factors[..., None], -1, axis)
        return {"logits": Right(dlogits, 2 * _largest(factors))}

    return _loss_results(draw, given, losses, count, gradients)


def _output_layer(draw):
    """The arguments, the logits, and what turns their gradient into the layer's."""
    # The classes and the features take turns at being the last axis, which plain cases sweep.
    rows, *others = draw.shape(3, room=2)
    classes, features = draw.random.sample(others, 2)
    x = draw.numbers((rows, features))
    weight = draw.numbers((classes, features), scale=0.25 / math.sqrt(features + 1))
    given = {"x": x, "weight": weight}
    given |= draw.options(bias=lambda: draw.numbers((classes,)), scale=(0.5,), softcap=(3.0,))
    x, weight, scale, cap = _widened(given, "x", "weight", "scale", "softcap")
    logits, slope = scale * (x @ weight.T + _widened(given, "bias", default=0)[0]), scale
    if "softcap" in given:
        logits = cap * np.tanh(logits / cap)
        slope = scale * (1 - (logits / cap) ** 2)

    def gradients(dlogits, term):
        dz = dlogits * slope
        size = _size_of_sum(1, rows) + math.sqrt(features) / 16
        return {
            "x": Right(
                dz @ weight, term * _largest(weight) * (1 + (classes + features) ** 0.5 / 16)
            ),
            "weight": Right(dz.T @ x, 4 * term * size),
            "bias": Right(dz.sum(0), term * size),
        }

    return given, logits, gradients


def _linear_cross_entropy(draw):
    given, logits, gradients = _output_layer(draw)
    losses, count, slopes = _class_losses(draw, given, logits, "class_weight")
    return _loss_results(
        draw, given, losses, count, lambda by: gradients(slopes * by[:, None], 2 * _largest(by))
    )


def _linear_log_probs(draw):
    given, logits, gradients = _output_layer(draw)
    rows, classes = logits.shape
    given |= draw.options(ignore_index=(-1, 1), dtype=(np.float32, np.float64))
    ignored = given.get("ignore_index", -100)
    labels = given["target"] = draw.labels((rows,), classes, ignored)
    kept, is_label = labels != ignored, labels[:, None] == np.arange(classes)
    total = np.log(np.exp(logits).sum(-1))
    log_p = logits - total[:, None]
    p = np.exp(log_p)
    entropy = -(p * log_p).sum(-1)
    floats = {
        "log_probs": ((log_p * is_label).sum(-1), is_label - p),
        "entropy": (entropy, -p * (log_p + entropy[:, None])),
        "logsumexp": (total, p),
    }
    results = {name: Right(np.where(kept, value, 0), 4) for name, (value, _) in floats.items()}
    # Rounding may decide between two that are close.
    is_close = (logits > logits.max(-1, keepdims=True, initial=-np.inf) - 1e-4).sum(-1) > 1
    argmax = np.where(kept, logits.argmax(-1) if classes else 0, ignored)
    results["argmax"] = Right(argmax, classes * (is_close & kept))
    names = draw.random.sample(list(floats), draw.pick(1, 2, 3))
    dy = given["dy"] = {name: draw.numbers(draw.broadcast((rows,))) for name in names}
    dlogits = sum(floats[name][1] * (kept * _widened(dy, name)[0])[:, None] for name in names)
    return given, {"__call__": results, "backward": gradients(dlogits, 8 * len(names))}


def _sigmoid_cross_entropy(draw):
    shape = draw.shape()
    target = draw.numbers(shape, 0, 1)
    given = {"logits": draw.numbers(shape), "target": target > 0.5 if draw.chance(0.3) else target}
    for name in ("weight", "pos_weight"):
        given |= draw.options(**{name: lambda: draw.numbers(draw.broadcast(shape), 0.5, 2)})
    given |= _loss_options(draw)
    x, target, weight, pos_weight = _widened(given, "logits", "target", "weight", "pos_weight")
    yes, no, power = weight * pos_weight * target, weight * (1 - target), np.exp(x)
    losses = (yes + no) * np.log1p(power) - yes * x
    slopes = (no * power - yes) / (1 + power)
    return _loss_results(
        draw, given, losses, x.size, lambda by: {"logits": Right(slopes * by, _largest(by))}
    )


def _lrn(draw):
    is_within = draw.chance(0.3)
    shape = draw.shape(4 if is_within else draw.pick(2, 3, 3, 4))
    size = draw.pick(1, 2, 3, 5, 5, 7, 40)
    options = {
        "size": size,
        "alpha": draw.pick(0.25, 0.25, 32.0),
        "beta": draw.pick(0.75, 0.75, 0.5, 1.0, 0.6),
        "k": draw.pick(1.0, 2.0),
        "axis": draw.pick(1, 3) if is_within else draw.random.randrange(len(shape)),
        "mode": "within" if is_within else "across",
    } | draw.options(pad_before=(0, size - 1, size // 2))
    given = {"x": draw.numbers(shape), "dy": draw.numbers(draw.broadcast(shape))}
    x, dy = _widened(given, "x", "dy")
    return given | options, {
        "__call__": {"y": Right(references.lrn(x, **options))},
        "backward": {"x": Right(references.lrn(x, **options, dy=dy), 4)},
    }


def _bilinear(draw):
    batch, k, m, n = draw.random.sample(draw.shape(4, room=4), 4)
    given = {
        "x1": draw.numbers((batch, m)),
        "x2": draw.numbers((batch, n)),
        "weight": draw.numbers((k, m, n), scale=1 / 16 / math.sqrt(m * n + 1)),
        "dy": draw.numbers(draw.broadcast((batch, k))),
    } | draw.options(bias=lambda: draw.numbers((k,), -1, 1), activation=("tanh",))
    x1, x2, weight, dy = _widened(given, "x1", "x2", "weight", "dy")
    left = np.tensordot(x2, weight, (1, 2))
    y = (left * x1[:, None]).sum(-1) + _widened(given, "bias", default=0)[0]
    g = np.broadcast_to(dy, y.shape)
    size = 1 + math.sqrt(m * n) / 16
    if "activation" in given:
        saved = y = np.tanh(y)
        given |= draw.options(y=lambda: y.astype(draw.dtype))
        g = g * (1 - _widened(given, "y", default=saved)[0] ** 2)
    outer, term = g[..., None] * x1[:, None], 16 * _largest(weight) * size
    gradients = {
        "x1": Right((left * g[..., None]).sum(1), _size_of_sum(term, k * n)),
        "x2": Right(np.tensordot(outer, weight, 2), _size_of_sum(term, k * m)),
        "weight": Right(np.tensordot(outer, x2, (0, 0)), _size_of_sum(64 * size, batch)),
        "bias": Right(g.sum(0), _size_of_sum(4 * size, batch)),
    }
    return given, {"__call__": {"y": Right(y, size)}, "backward": gradients}


def _attention(draw):
    queries, keys, features = draw.random.sample(draw.shape(3), 3)
    widths = [features, draw.pick(features, min(features, 3), min(features, 17) + 1)]
    draw.random.shuffle(widths)
    leading = draw.pick((), (), (1,), (2,), (4,), (2, 1), (2, 2)) if draw.length < 5000 else ()
    shared = (*draw.broadcast(leading[:-1]), draw.pick(1, min(leading[-1], 2))) if leading else ()
    scores = (*leading, queries, keys)
    given = {
        "q": draw.numbers((*leading, queries, widths[0])),
        "k": draw.numbers((*shared, keys, widths[0]), scale=0.25),
        "v": draw.numbers((*shared, keys, widths[1])),
        "dy": draw.numbers(draw.broadcast((*leading, queries, widths[1]))),
    } | draw.options(
        scale=(-0.5 / math.sqrt(widths[0] + 1),),
        causal=(True,),
        where=lambda: draw.mask(scores),
        bias=lambda: draw.numbers(draw.broadcast(scores)),
        softcap=(3.0,),
        keep=lambda: draw.mask(scores),
    )
    if "bias" in given and draw.chance(0.3):
        given["bias"][given["bias"] < -2] = -np.inf
    given |= draw.options(dropout=(0.25,)) if "keep" in given else {}
    found = plain(np.float64, **given)
    # The scores, their gradients and the sums over the queries each have an error of their own.
    size = 4 + math.sqrt(widths[0]) / 4
    term = size * (4 + _size_of_sum(4, widths[1]))
    rows = 1 + math.sqrt(math.prod(scores[:-1]) / max(keys, 1))
    sizes = {"q": term / 4, "k": term * rows / 4, "v": size * rows, "bias": term * rows}
    gradients = {name: Right(found.get(name, 0), sizes[name]) for name in sizes}
    return given, {"__call__": {"y": Right(found["y"], size)}, "backward": gradients}


def _two_arrays(draw, names, formulas, low=-4):
    """`formulas` gives the value and the two partials. The second array lies above `low`."""
    shape = draw.shape()
    shapes = draw.random.sample([shape, draw.broadcast(shape)], 2)
    given = {names[0]: draw.numbers(shapes[0]), names[1]: draw.numbers(shapes[1], low)}
    given["dy"] = draw.numbers(draw.broadcast(shape))
    a, b, dy = np.broadcast_arrays(*_widened(given, *names, "dy"))
    value, *partials = formulas(a, b)
    gradients = {}
    for name, own, partial in zip(names, shapes, partials, strict=True):
        total = _summed_to(own, dy * partial)
        gradients[name] = Right(total.value, total.size + 4)
    return given, {"__call__": {"y": Right(value, 4)}, "backward": gradients}


def _gated(draw):
    # The first four have a kernel of their own, and the others make a chain.
    record = RECORD_OF[
        draw.pick("swish", "gelu", "gelu_tanh", "sigmoid", "tanh", "relu", "identity")
    ]

    def formulas(gate, value):
        places = ((gate - GRID[0]) * 16).astype(int)
        args = record.defaults.values()
        y, slope = (f(Wide, GRID, *args).take(places) for f in (record.value, record.first))
        return y * value, slope * value, y

    given, results = _two_arrays(draw, ("gate", "value"), formulas)
    return given | {"activation": record.name}, results


def _prelu(x, slope):
    return np.where(x < 0, slope * x, x), np.where(x < 0, slope, 1), np.minimum(x, 0)


def _logaddexp(a, b):
    share = 1 / (1 + np.exp(b - a))
    return a - np.log(share), share, 1 - share


def _xlogy(x, y):
    return x * np.log(y), np.log(y), x / y


LAYERS = {
    "attention": _attention,
    "bilinear": _bilinear,
    "cross_entropy": _cross_entropy,
    "gated": _gated,
    "layer_norm": lambda draw: _norm(draw, centres=True),
    "linear_cross_entropy": _linear_cross_entropy,
    "linear_log_probs": _linear_log_probs,
    "log_softmax": lambda draw: _softmax(draw, "log"),
    "logaddexp": lambda draw: _two_arrays(draw, ("a", "b"), _logaddexp),
    "logsumexp": _logsumexp,
    "lrn": _lrn,
    "prelu": lambda draw: _two_arrays(draw, ("x", "slope"), _prelu),
    "rms_norm": lambda draw: _norm(draw, centres=False),
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "softmax": lambda draw: _softmax(draw, "plain"),
    "softmax_passthrough": lambda draw: _softmax(draw, "passthrough"),
    "xlogy": lambda draw: _two_arrays(draw, ("x", "y"), _xlogy, low=0),
}

#: These never write past the caches, so the long case for that would only take time.
NEVER_STREAM = "attention", "bilinear", "linear_cross_entropy", "linear_log_probs", "lrn"
