"""The paths beside the headline: the other float types, and strided input."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import ml_dtypes
import nonlin as nl
import numpy as np
from activations import SIZES, races
from cells import Cell
from report import DIRECTIONS, Report, machine, markdown_table, mean, parts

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


def report(measured: list[Cell]) -> Report:
    def row(table: str) -> list[str]:
        group = [cell for cell in measured if cell.table == table]
        means = {c.row: mean(cell for cell in group if cell.row == c.row) for c in group}
        lost = sorted((name for name in means if means[name] < 1), key=means.__getitem__)
        return [
            table,
            *(f"{mean(part):.2f}×" for part in parts(group).values()),
            f"{sum(cell.ratio < 1 for cell in group)} of {len(group)}",
            ", ".join(f"{name} {means[name]:.2f}×" for name in lost),
        ]

    heads = ["geometric mean", *parts(measured), "cells lost", "lost in the mean"]
    rows = (row(f"{path}, {direction}") for path in PATHS for direction in DIRECTIONS)
    about = (
        'These are the activations again. "Every other float32" is a view with a stride of two '
        "elements. The last column names the functions whose mean over their own cells is a loss."
    )
    title = f"Other types and layouts on {nl.info()['isa']}"
    return Report(title, machine(), [about, markdown_table(heads, rows)])
