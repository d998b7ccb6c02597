"""A sum or a mean for each entry of a batch, from a loss that is computed for each row.

The entries are along the first axes of the rows. A divisor has those axes, and is None for a sum.
"""

import math

import numpy as np

from nonlin._array.layouts import broadcast_view
from nonlin._array.shapes import Shape
from nonlin._array.types import FLOAT64, Array
from nonlin._device.device import Device
from nonlin._ops import rows
from nonlin._ops.plans import keep_unplanned
from nonlin._ops.scratch_math import DIVIDE, chain, fill, unary


def divisors(
    device: Device, labels: Array, weight: Array | None, ignore_index: int, batch_rank: int
) -> Array:
    """How many of each entry's labels are not ignored, or the sum of their class weights.

    Only the host can take weights. A kernel has to check the labels.
    """
    terms = device.empty(labels.shape, FLOAT64)
    if weight is None:
        distance = unary("affine", 1, -ignore_index), labels
        chain(device, terms, distance, (unary("abs"), None), (unary("brelu", 0, 1), None))
    else:
        keep_unplanned()  # No kernel looks up a weight for each row.
        places = np.asarray(labels).astype(np.int64, copy=False)
        table = np.append(np.asarray(device.copy(weight, FLOAT64)), 0)
        places = np.where(places == ignore_index, weight.size, places)
        table.take(places, out=np.asarray(terms), mode="clip")
    return _sums(device, terms, batch_rank, 1)


def row_slopes(device: Device, dloss: Array, divisor: Array | None, rows_shape: Shape) -> Array:
    """The gradient of each row's loss, from that of its entry's."""
    if divisor is not None:
        given, dloss = dloss, device.empty(divisor.shape, FLOAT64)
        fill(device, dloss, DIVIDE, given, divisor)
    return broadcast_view(dloss[(..., *[None] * (len(rows_shape) - dloss.ndim))], rows_shape)


def reduce_into(device: Device, loss: Array, losses: Array, divisor: Array | None) -> None:
    if divisor is None:
        return device.own_backend.copy(_sums(device, losses, loss.ndim, 1), loss)
    # The plain mean comes first, since it is in range even where the sum is not.
    count = max(math.prod(losses.shape[loss.ndim :]), 1)
    means = _sums(device, losses, loss.ndim, count)
    chain(device, means, (unary("scale", 1 / count), divisor), (DIVIDE, means, None))
    device.own_backend.copy(means, loss)


def _sums(device: Device, terms: Array, batch_rank: int, divisor: int) -> Array:
    sums, axes = device.empty(terms.shape[:batch_rank], FLOAT64), range(batch_rank, terms.ndim)
    rows.run(device.own_backend, "sum", [divisor], tuple(axes), terms, values=sums)
    return sums
