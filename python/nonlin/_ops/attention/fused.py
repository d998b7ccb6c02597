"""Attention by the backend's own kernel, which the CPU has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nonlin._array.types import Array, compute_type
from nonlin._core import Backend, address_of
from nonlin._device.device import Device
from nonlin._ops.attention.problem import KEEP_BITS, Problem
from nonlin._ops.scratch_math import ZERO, fill


def forward(device: Device, backend: Backend, problem: Problem, y: Array) -> None:
    backend.attention(_layer(problem), y)


def backward(
    device: Device, backend: Backend, problem: Problem, dy: Array, results: Mapping[str, Array]
) -> None:
    """None of the results is empty, and a bias among them has a column for each key."""
    wide, sums = compute_type(problem.dtype), dict(results)
    for name, result in results.items():
        is_summed = name != "q" or result.size // result.shape[-1] != dy.size // dy.shape[-1]
        if is_summed and not _can_be_added_to(result, wide):
            sums[name] = device.empty(result.shape, wide)
    if "bias" in sums:
        fill(device, sums["bias"], ZERO, sums["bias"])
    backend.attention_backward(_layer(problem), dy, *map(sums.get, ("q", "k", "v", "bias")))
    for name, result in results.items():
        if sums[name] is not result:
            backend.copy(sums[name], result)


def packed(device: Device, booleans: Array) -> Array:
    bits = device.empty((*booleans.shape[:-1], -(-booleans.shape[-1] // 8)), np.dtype(np.uint8))
    device.own_backend.pack_bits(booleans, bits)
    return bits


def _can_be_added_to(array: Array, dtype: Any) -> bool:
    size = dtype.itemsize
    is_aligned = not any(step % size for step in (address_of(array), *array.strides))
    return bool(array.dtype == dtype) and array.strides[-1:] == (size,) and is_aligned


def _layer(problem: Problem) -> tuple[Any, ...]:
    """The AttentionLayer of cpp/core/attention.h."""
    arrays = problem.arrays
    return (
        compute_type(problem.dtype).name,
        *map(arrays.get, ("q", "k", "v", "where", "bias")),
        arrays.get(KEEP_BITS, arrays.get("keep")),
        KEEP_BITS in arrays,
        problem.diagonal,
        problem.scale,
        problem.softcap,
        problem.keep_gain,
    )
