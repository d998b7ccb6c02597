"""The paths beside the headline: the other float types, and strided input."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import ml_dtypes
import nonlin as nl
import numpy as np
from activations import SIZES, races
from cells import Cell

NAMES = list(nl.ACTIVATIONS)
PATHS: dict[str, Callable[[Any], Any]] = {
    "float64": lambda array: array.astype(np.float64),
    "float16": lambda array: array.astype(np.float16),
    "bfloat16": lambda array: array.astype(ml_dtypes.bfloat16),
    "every other float32": lambda array: array.repeat(2)[::2],
}


def cells(names: list[str], threads: int, sizes: Sequence[int] = SIZES) -> Iterator[Cell]:
    jax.config.update("jax_enable_x64", True)
    for path, prepare in PATHS.items():
        for size in sizes:
            for name, direction, seconds in races(names, size, threads, prepare, rough=True):
                yield Cell(f"{path}, {direction}", name, size, threads, seconds)
