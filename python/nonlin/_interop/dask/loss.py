"""Cross-entropy on Dask arrays. Blocks give their rows' losses, and share the mean's divisor."""

import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from nonlin._array.types import FLOAT64, DType, compute_type, rounded_number
from nonlin._interop.dask.blocks import cast, is_number, map_blocks, map_op, total
from nonlin._ops.cross_entropy_ops import Backward, Forward, Loss, ValueAndGrad, bad_label
from nonlin._ops.op import OUT, Values


def lazy_loss(op: Loss, given: Values, dtype: DType) -> dict[str, Any]:
    """The results of a checked call, still to be rounded to `dtype`, the logits'."""
    wide = compute_type(dtype)
    logits, target = given["logits"], given["target"]
    has_labels = target.ndim < logits.ndim
    values = {"logits": logits if wide == dtype else cast(logits, wide)}
    if has_labels:
        values["target"] = _checked_labels(op, logits.shape[op.axis], target)
    else:
        values["target"] = target
    if "weight" in given:
        values["weight"] = cast(given["weight"], wide)

    divisor: Any = 1
    if op.reduction == "mean" and has_labels:
        divisor = _weight_of_labels(op, values["target"], values.get("weight"))
    elif op.reduction == "mean":
        divisor = math.prod(np.delete(logits.shape, op.axis).tolist())

    options: dict[str, Any] = vars(op) | {"reduction": "none"}
    results = {}
    if isinstance(op, Forward):
        rows = map_op(Forward(**options), values, wide)[OUT]
        results[OUT] = rows if op.reduction == "none" else _divided(total(rows), divisor)
    if isinstance(op, (Backward, ValueAndGrad)):
        dloss = given.get("dloss", 1)
        dloss = rounded_number(op.function, "dloss", dloss, wide) if is_number(dloss) else dloss
        dloss = cast(dloss, wide)
        values["dloss"] = _divided(dloss, divisor) if op.reduction == "mean" else dloss
        results["dlogits" if results else OUT] = map_op(Backward(**options), values, wide)[OUT]
    return results


def _checked_labels(op: Loss, classes: int, labels: Any) -> Any:
    """NumPy's are checked now, and Dask's when they are computed."""
    check = partial(_check_block, op.function, classes, op.ignore_index)
    if labels.size == 0:
        return np.empty(labels.shape, np.int64)
    return (
        map_blocks(check, labels.dtype, labels) if isinstance(labels, da.Array) else check(labels)
    )


def _check_block(
    function: str, classes: int, ignore_index: int, block: Any, block_info: Any = None
) -> Any:
    labels = np.asarray(block)
    counted = labels[labels != ignore_index]
    if counted.size and not 0 <= counted.min() <= counted.max() < classes:
        origin = [start for start, _ in block_info[0]["array-location"]] if block_info else 0
        raise bad_label(function, classes, ignore_index, labels, origin)
    return labels


def _weight_of_labels(op: Loss, labels: Any, weight: Any) -> Any:
    labels, axes = da.asarray(labels), tuple(range(labels.ndim))
    table = () if weight is None else (da.asarray(weight).rechunk(-1), (labels.ndim,))
    weights = da.blockwise(
        partial(_label_weights, op.ignore_index),
        axes,
        labels,
        axes,
        *table,
        concatenate=True,
        meta=np.empty((0,) * labels.ndim),
    )
    return total(weights)


def _label_weights(ignore_index: int, labels: Any, weight: Any = None) -> Any:
    counted = labels != ignore_index
    weights = np.zeros(np.shape(labels))
    weights[counted] = 1 if weight is None else weight[np.asarray(labels)[counted]]
    return weights


def _divided(number: Any, divisor: Any) -> Any:
    return map_blocks(_quotient, FLOAT64, da.asarray(number), divisor)


def _quotient(number: Any, divisor: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.float64(number) / divisor
