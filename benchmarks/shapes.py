"""Shapes that are drawn from a seed, so that no kernel is tuned for them."""

import math
from typing import Any

Shape = tuple[int, ...]


def draw(rng: Any, count: int, *ranges: tuple[int, int]) -> list[Shape]:
    """A Latin hypercube on a logarithmic scale, so that even a few draws cover each range."""
    columns = (
        low * (high / low) ** ((rng.permutation(count) + rng.random(count)) / count)
        for low, high in ranges
    )
    return [tuple(map(round, drawn)) for drawn in zip(*columns, strict=True)]


def with_rows(rng: Any, rests: list[Shape], sizes: tuple[int, int]) -> list[Shape]:
    """Each with a first axis, which brings its number of elements into the range `sizes`."""
    drawn = draw(rng, len(rests), sizes)
    return [(-(-n // math.prod(rest)), *rest) for (n,), rest in zip(drawn, rests, strict=True)]
