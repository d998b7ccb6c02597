"""A mesh for the shardings that XLA has chosen for one step.

JAX would name the program's mesh, but would then refuse a program that has two.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

#: Neighbours along an axis of a mesh differ by the first in their numbers, and the second is that
#: times the axis's length.
_Strides = tuple[int, int]


def mesh_and_specs(count: int, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A mesh of so many devices, and each array's PartitionSpec on it.

    An array that does not fit the mesh of those before it counts as whole. XLA moves its shards.
    """
    strides, fitting = {1, count}, []
    for cuts in map(_cuts, arrays):
        finer = strides.union(*itertools.chain(*cuts))
        fits = all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(finer)))
        strides = finer if fits and max(finer) == count else strides
        fitting.append(cuts if strides is finer else [])
    axes = {f"by{i}": (i, outer) for outer, i in itertools.pairwise(sorted(strides, reverse=True))}

    def names(cut: Sequence[_Strides]) -> tuple[str, ...]:
        return tuple(n for low, high in cut for n, (i, _) in axes.items() if low <= i < high)

    sizes = tuple(outer // inner for inner, outer in axes.values())
    mesh = jax.sharding.AbstractMesh(sizes, tuple(axes), (jax.sharding.AxisType.Auto,) * len(axes))
    return mesh, [tuple(map(names, cuts)) for cuts in fitting]


def _cuts(array: Any) -> list[list[_Strides]]:
    """For each of its axes, the axes of devices that cut it, the outermost first."""
    tiles = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not tiles.is_tiled() or (devices := tiles.tile_assignment_devices())[0] != 0:
        return []
    grid = np.reshape(devices, tiles.tile_assignment_dimensions())
    edges = (np.moveaxis(grid, axis, 0).reshape(grid.shape[axis], -1) for axis in range(array.ndim))
    return [[*_runs(edge[:, 0].tolist())][::-1] for edge in edges]


def _runs(devices: list[int]) -> Iterator[_Strides]:
    while len(devices) > 1:
        stride = devices[1]
        length = next((i for i, each in enumerate(devices) if each != i * stride), len(devices))
        yield stride, stride * length
        devices = devices[::length]
