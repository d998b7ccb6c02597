"""Cells as Markdown: a section of docs/performance.md, and a page in docs/benchmarks."""

import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

import nonlin as nl
from cells import COPY, Cell
from timing import OURS

COMMON = "relu exp sigmoid tanh gelu gelu_tanh swish mish softplus elu sin atan".split()  # noqa: SIM905
DIRECTIONS = ("forward", "backward")
DOCS = Path(__file__).parents[1] / "docs"
#: In performance.md, the sections that are written here come before this line.
END = "<!-- End of what ./dev bench --publish writes. -->"
LEGEND = (
    "A cell gives the fastest peer's time divided by nonlin's, the name of that peer, and nonlin's "
    "time in nanoseconds per element. The cells that nonlin loses are bold."
)


@dataclass(frozen=True)
class Report:
    """What a suite has to say. The lists hold paragraphs and tables."""

    title: str
    machine: str
    #: For performance.md: the means, and the cells that we lose.
    summary: Sequence[str]
    #: The name of the suite's own page, without the suffix, and what goes there.
    page: str = ""
    details: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n\n".join([f"## {self.title}", self.machine, *self.summary, *self.details]) + "\n"

    def publish(self, docs: Path = DOCS) -> None:
        """Replace the section that has this title, or add it, and write the suite's own page."""
        parts = [f"## {self.title}", self.machine, *self.summary]
        if self.page:
            parts.append(f"The other tables are on [their own page](benchmarks/{self.page}.md).")
            about = (
                "`./dev bench --publish` writes this page. [Performance](../performance.md) has "
                "the summary and the method, and defines the terms."
            )
            page = "\n\n".join([f"# {self.title}", about, self.machine, *self.details])
            (docs / "benchmarks" / f"{self.page}.md").write_text(f"{page}\n")
        section = "\n\n".join(parts) + "\n\n"
        before, after = (docs / "performance.md").read_text().split(END)
        old = re.compile(rf"^## {re.escape(self.title)}\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)
        before, found = old.subn(lambda _: section, before)
        (docs / "performance.md").write_text(f"{before}{'' if found else section}{END}{after}")


def activations_report(cells: Sequence[Cell]) -> Report:
    tables = {name: [cell for cell in cells if cell.table == name] for name in DIRECTIONS}
    summary = [_summary(tables), f"![The ratio in every cell]({chart_name()})"]
    if small := [cell for cell in cells if cell.table == "small"]:
        summary.append(_small_calls(small))
    details = [LEGEND]
    for name, table in tables.items():
        details += [f"## {name.capitalize()}", _ratios(table)]
    isa = nl.info()["isa"]
    summary += _lost_activations(tables)
    return Report(f"Activations on {isa}", machine(), summary, f"activations-{isa}", details)


def chart_name() -> str:
    """Its path within docs."""
    return f"benchmarks/activations-{nl.info()['isa']}.png"


def _lost_activations(tables: dict[str, list[Cell]]) -> list[str]:
    lost = [cell for table in tables.values() for cell in table if cell.ratio < 1]
    lost.sort(key=lambda cell: cell.ratio)

    def names(*place: object) -> str:
        here = (cell for cell in lost if (cell.table, cell.size, cell.threads) == place)
        return ", ".join(f"{cell.row} {cell.ratio:.2f}×" for cell in here)

    rows = [
        [_column(size, threads), *(names(table, size, threads) for table in tables)]
        for size, threads in sorted({(cell.size, cell.threads) for cell in lost})
    ]
    return [markdown_table(["cells lost", *tables], rows)] if lost else []


def lost_cells(cells: Iterable[Cell]) -> list[str]:
    """A table of those that a peer wins, if there are any."""
    rows = [
        [c.table, _row(c), str(c.threads), f"{c.ratio:.2f}×", c.fastest_peer]
        for c in sorted(cells, key=lambda cell: cell.ratio)
        if c.ratio < 1 and c.fastest_peer != COPY
    ]
    return (
        [markdown_table(["cells lost", "case", "threads", "ratio", "peer"], rows)] if rows else []
    )


def layers_report(cells: Sequence[Cell]) -> Report:
    tables = {c.table: [cell for cell in cells if cell.table == c.table] for c in cells}
    means = [
        [name, *_mean_and_worst(table, nearby=False), *_mean_and_worst(table, nearby=True)]
        for name, table in tables.items()
    ]
    heads = ["", "geometric mean", "worst cell", "nearby shapes: mean", "worst"]
    dagger = "A † marks a nearby shape, on which nothing was tuned."
    details = [
        f"{LEGEND} {dagger} The bilinear layer's shapes are (batch, M, N, K), and its times are "
        "in milliseconds for a call."
    ]
    for name, table in tables.items():
        rows = [
            [row, *(_entry(cell) for cell in table if _row(cell) == row)]
            for row in dict.fromkeys(map(_row, table))
        ]
        threads = map(threads_label, dict.fromkeys(cell.threads for cell in table))
        details.append(markdown_table([name, *threads], rows))
    isa = nl.info()["isa"]
    summary = [markdown_table(heads, means), dagger, *lost_cells(cells)]
    return Report(f"Layers on {isa}", machine(), summary, f"layers-{isa}", details)


def _row(cell: Cell) -> str:
    return cell.row + " †" * cell.is_nearby


def _mean_and_worst(cells: list[Cell], *, nearby: bool) -> list[str]:
    chosen = [cell for cell in cells if cell.is_nearby == nearby]
    return [f"{mean(chosen):.2f}×", f"{min(c.ratio for c in chosen):.2f}×"] if chosen else ["", ""]


def machine() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    peers = ", ".join(
        f"{p} {version(p)}" for p in ("torch", "jax", "onnxruntime", "openvino", "numpy", "scipy")
    )
    return f"{cpu}, {nl.info()['isa']}, Python {platform.python_version()}, {peers}."


def mean(cells: Iterable[Cell]) -> float:
    return geometric_mean(cell.ratio for cell in cells)


def parts(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """All the cells, then those of each size, then those of each number of threads."""
    return {
        "all": list(cells),
        **{size_label(a.size): [c for c in cells if c.size == a.size] for a in cells},
        **{threads_label(a.threads): [c for c in cells if c.threads == a.threads] for a in cells},
    }


def _summary(tables: dict[str, list[Cell]]) -> str:
    rows = []
    for name, cells in tables.items():
        common = [cell for cell in cells if cell.row in COMMON]
        worst = min(cells, key=lambda cell: cell.ratio)
        rows.append(
            [
                name,
                *(f"{mean(part):.2f}×" for part in parts(cells).values()),
                f"{mean(common):.2f}×" if common else "",
                f"{worst.ratio:.2f}× ({worst.row}, {_column(worst.size, worst.threads)})",
                f"{sum(cell.ratio < 1 for cell in cells)} of {len(cells)}",
            ]
        )
    heads = ["geometric mean", *parts(cells), "common twelve", "worst cell", "cells lost"]
    return markdown_table(heads, rows) + f"\n\nThe common twelve are {', '.join(COMMON)}."


def _small_calls(cells: list[Cell]) -> str:
    worst = min(cells, key=lambda cell: cell.ratio)
    return (
        f"A call on {worst.size} elements takes {median(c.seconds[OURS] for c in cells) * 1e6:.2f} "
        f"µs in the median, which is {median(1 / cell.ratio for cell in cells):.2f} times as long "
        f"as `np.exp`. The slowest, {worst.row}, takes {1 / worst.ratio:.2f} times as long."
    )


def _ratios(cells: list[Cell]) -> str:
    columns = sorted({(cell.threads, cell.size) for cell in cells})
    by_place = {(cell.row, cell.threads, cell.size): cell for cell in cells}
    rows = [
        [row, *(_entry(by_place[row, threads, size]) for threads, size in columns)]
        for row in dict.fromkeys(cell.row for cell in cells)
    ]
    copies = (
        median(c.seconds[COPY] / c.size for c in cells if (c.threads, c.size) == column)
        for column in columns
    )
    rows.append(["*plain copy*", *(f"({seconds * 1e9:.3f})" for seconds in copies)])
    return markdown_table(["", *(_column(size, threads) for threads, size in columns)], rows)


def _entry(cell: Cell) -> str:
    ratio = f"**{cell.ratio:.2f}×**" if cell.ratio < 1 else f"{cell.ratio:.2f}×"
    seconds = cell.seconds[OURS]
    time = f"{seconds / cell.size * 1e9:.3f}" if cell.size else f"{seconds * 1e3:.3g} ms"
    return f"{ratio} {cell.fastest_peer} ({time})"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 995e-6 else f"{seconds * 1e3:.4g} ms"


def timed_ratio(cell: Cell, peer: str) -> str:
    ours, theirs = cell.seconds[OURS], cell.seconds[peer]
    ratio = f"**{theirs / ours:.2f}×**" if theirs < ours else f"{theirs / ours:.2f}×"
    return f"{ratio} ({duration(ours)} against {duration(theirs)})"


def timings_table(cells: Sequence[Cell], peer: str) -> str:
    """With a column for each number of threads."""
    rows = [
        [*job, *(timed_ratio(c, peer) for c in cells if (c.table, c.row) == job)]
        for job in dict.fromkeys((cell.table, cell.row) for cell in cells)
    ]
    threads = map(threads_label, dict.fromkeys(cell.threads for cell in cells))
    return markdown_table(["", "", *threads], rows)


def _column(size: int, threads: int) -> str:
    return f"{size_label(size)}, {threads_label(threads)}"


def size_label(size: int) -> str:
    return f"{size / 2**20:g} Mi" if size >= 2**20 else f"{size / 2**10:g} Ki"


def threads_label(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def markdown_table(heads: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
