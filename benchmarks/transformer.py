"""The rest of a transformer's nonlinear work, from the second-level cache to main memory."""

import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

import ml_dtypes
import nonlin as nl
import numpy as np
import transformer_peers as peers
from cells import COPY, Cell, race
from report import Report, machine, markdown_table, mean, size_label, threads_label
from timing import OURS

NAMES = ["gated", "rms_norm", "layer_norm", "masked_softmax", "logsumexp", "sigmoid_cross_entropy"]
SIZES = (1 << 16, 1 << 20, 1 << 24)
#: The one size at which bfloat16 is measured.
HALF_SIZE = 1 << 20


def _cases(name: str, size: int, dtype: Any, threads: int) -> Iterator[tuple[str, peers.Case]]:
    rng = np.random.default_rng(0)

    def normal(length: int) -> Any:
        return rng.standard_normal((size // length, length), np.float32).astype(dtype)

    def labelled(label: str, cases: Iterator[peers.Case]) -> Iterator[tuple[str, peers.Case]]:
        return ((label, case) for case in cases)

    if name == "gated":
        for activation in ("swish", "gelu"):
            yield from labelled(
                activation,
                peers.gated(activation, normal(2048), normal(2048), normal(2048), threads),
            )
    elif name.endswith("norm"):
        for length in (64, 1024, 8192):
            cases = getattr(peers, name)(normal(length), normal(length), normal(length)[0], threads)
            yield from labelled(f"rows of {length}", cases)
    elif name == "masked_softmax":
        tokens = 2 * round(math.sqrt(math.sqrt(size) * 16))
        shape = 2, -1, tokens, tokens
        padding = np.arange(tokens) < np.array([0.9, 0.6]).reshape(2, 1, 1, 1) * tokens
        for label, kept in (("causal", np.tri(tokens, dtype=bool)), ("padding", padding)):
            x, dy = normal(tokens).reshape(shape), normal(tokens).reshape(shape)
            yield from labelled(label, peers.masked_softmax(x, dy, kept, threads))
    elif name == "logsumexp":
        for length in (128, 32768):
            yield from labelled(f"rows of {length}", peers.logsumexp(normal(length), threads))
    else:
        yield from labelled(
            "mean", peers.sigmoid_cross_entropy(normal(256), (normal(256) > 0).astype(dtype))
        )


def cells(names: list[str], threads: int, sizes: Sequence[int] = SIZES) -> Iterator[Cell]:
    runs = [(size, np.float32) for size in sizes] + [(HALF_SIZE, ml_dtypes.bfloat16)] * (
        HALF_SIZE in sizes
    )
    for name in names:
        for size, dtype in runs:
            for row, (direction, ours, theirs, traffic) in _cases(name, size, dtype, threads):
                table = f"{name} {direction}" + ", bfloat16" * (dtype is not np.float32)
                yield Cell(
                    table,
                    row,
                    size,
                    threads,
                    race(f"{table}, {row}", ours, theirs, threads, limit=traffic),
                )


def _over_traffic(cell: Cell) -> float:
    return cell.seconds[OURS] / cell.seconds[COPY]


def report(cells: Sequence[Cell]) -> Report:
    tables = {c.table: [cell for cell in cells if cell.table == c.table] for c in cells}
    sizes = sorted({cell.size for cell in cells})

    def of(chosen: Sequence[Cell]) -> str:
        return f"{mean(chosen):.2f}×" if chosen else ""

    rows = [
        [
            name,
            of(table),
            *(of([cell for cell in table if cell.size == size]) for size in sizes),
            f"{min(cell.ratio for cell in table):.2f}×",
            of(tables.get(f"{name}, bfloat16", ())),
        ]
        for name, table in tables.items()
        if "bfloat16" not in name
    ]
    heads = [
        "geometric mean",
        "all",
        *map(size_label, sizes),
        "worst cell",
        "bfloat16, against PyTorch",
    ]
    summary = [markdown_table(heads, rows)]
    if scipy := [c.seconds["scipy"] / c.seconds[OURS] for c in cells if "scipy" in c.seconds]:
        summary.append(f"`logsumexp` is {geometric_mean(scipy):.0f} times as fast as SciPy's.")
    lost = [
        [
            c.table,
            f"{c.row}, {size_label(c.size)}",
            str(c.threads),
            f"{c.ratio:.2f}×",
            c.fastest_peer,
            f"{_over_traffic(c):.2f}",
        ]
        for c in sorted(cells, key=lambda cell: cell.ratio)
        if c.ratio < 1
    ]
    if lost:
        summary.append(
            markdown_table(
                ["cells lost", "case", "threads", "ratio", "peer", "time over traffic's"], lost
            )
        )

    details = [
        "A cell gives the fastest peer's time divided by nonlin's, and the name of that peer. Then "
        "come nonlin's time and that of its memory traffic alone, in nanoseconds per element."
    ]
    for name, table in tables.items():
        by_case: dict[str, list[str]] = {}
        for c in table:
            ours, limit = (c.seconds[key] / c.size * 1e9 for key in (OURS, COPY))
            entry = f"{c.ratio:.2f}× {c.fastest_peer} ({ours:.3f}, {limit:.3f})"
            by_case.setdefault(f"{c.row}, {size_label(c.size)}", []).append(entry)
        threads = map(threads_label, dict.fromkeys(cell.threads for cell in table))
        details.append(
            markdown_table([name, *threads], ([case, *each] for case, each in by_case.items()))
        )
    isa = nl.info()["isa"]
    return Report(f"Transformer layers on {isa}", machine(), summary, f"transformer-{isa}", details)
