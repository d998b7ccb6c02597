"""Figures as text."""

from collections.abc import Iterable, Sequence


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 999.5e-6 else f"{seconds * 1e3:.3g} ms"


def times(ratio: float) -> str:
    """A loss is bold."""
    return f"**{ratio:.2f}×**" if round(ratio, 2) < 1 else f"{ratio:.2f}×"


def size_label(size: int) -> str:
    return f"{size / 2**20:g} Mi" if size >= 2**20 else f"{size / 2**10:g} Ki"


def threads_label(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in [heads, *rows])
    return "\n".join([head, "|---" * len(heads) + "|", *body])
