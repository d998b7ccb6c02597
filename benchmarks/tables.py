"""Writes the tables of the README and the manual from the published results.

A page has each table between <!-- bench: NAME --> and <!-- end -->, where NAME is a key of TABLES.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import TypeVar

import nonlin as nl
import results
from cells import COPY
from labels import duration, markdown_table, size_label, threads_label, times
from results import Result, Run

ROOT = Path(__file__).parents[1]
#: The ends of a row's name that say what kind of cell it is.
NEARBY, COMPILED = ", nearby", ", compiled"
#: A lower ratio is a loss beyond the noise, and one below the second is a cliff.
CLEAR_LOSS, CLIFF = 0.9, 0.8
_BLOCK = re.compile(r"(?<=<!-- bench: )(\w+) -->\n(.*?)(?=\n<!-- end -->)", re.DOTALL)
_ISAS = {"avx2": "AVX2", "avx512": "AVX-512", "neon": "NEON", "portable": "portable C++"}
_Key = TypeVar("_Key")
Results = Sequence[Result]


def _groups(found: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    groups: dict[_Key, list[Result]] = {}
    for result in found:
        groups.setdefault(key(result), []).append(result)
    return groups


def _cells(found: Iterable[Result]) -> list[Result]:
    """Each cell against its fastest peer that is right."""
    rivals = (r for r in found if r.peer not in ("", COPY) and not r.error)
    groups = _groups(rivals, lambda r: r[:6])
    return [min(group, key=lambda r: r.ratio) for group in groups.values()]


def _mean(cells: Iterable[Result]) -> str:
    ratios = [cell.ratio for cell in cells]
    return times(geometric_mean(ratios)) if ratios else ""


def _timed(result: Result) -> str:
    return f"{times(result.ratio)} ({duration(result.seconds)})"


def _case(cell: Result) -> str:
    return f"{cell.row.removesuffix(NEARBY)}, {cell.peer}"


def _grid(
    head: str,
    found: Iterable[Result],
    row: Callable[[Result], str],
    column: Callable[[Result], str] = lambda r: threads_label(r.threads),
    entry: Callable[[list[Result]], str] = lambda group: _timed(*group),
) -> str:
    groups = _groups(found, lambda r: (row(r), column(r)))
    names, columns = (dict.fromkeys(part) for part in zip(*groups, strict=True))
    rows = ([n, *(entry(groups[n, c]) if (n, c) in groups else "" for c in columns)] for n in names)
    return markdown_table([head, *columns], rows)


def summary(found: Results) -> str:
    """What a run prints at its end."""
    rows = []
    for table, cells in _groups(_cells(found), lambda r: r.table).items():
        worst = min(cells, key=lambda r: r.ratio)
        rows.append([table, _mean(cells), f"{times(worst.ratio)} ({_case(worst)})"])
    return markdown_table(["", "geometric mean", "worst cell"], rows)


def _memory(r: Result) -> str:
    return f"{1 / r.mib_ratio - 1:+.0%} ({r.mib:,.0f} MiB)".replace("-", "−")


def finetuning(found: Results) -> str:
    rows = ([r.row, _timed(r), _memory(r)] for r in found)
    return markdown_table(["against the untouched model", "speed", "the process's peak"], rows)


def finetuning_in_short(found: Results) -> str:
    return finetuning([r for r in found if r.table in ("full", "lora", "bfloat16")])


def kept(found: Results) -> str:
    return markdown_table(["", "kept for the backward"], ([r.row, _memory(r)] for r in found))


def models(found: Results) -> str:
    def memory(r: Result) -> str:
        return _memory(r) if r.row.startswith("training") else ""

    rows = []
    for job, (eager, *compiled) in _groups(
        found, lambda r: f"{r.table}, {r.row.removesuffix(COMPILED)}"
    ).items():
        rows.append([job, _timed(eager), memory(eager), *(times(r.ratio) for r in compiled)])
        rows[-1] += (memory(r).partition(" ")[0] for r in compiled)
    heads = ["", "speed", "memory", "compiled: speed", "memory"]
    return markdown_table(heads[: len(rows[0])], rows)


def loss(found: Results) -> str:
    rows = []
    for case, peers in _groups(found, lambda r: r.table).items():
        ours = peers[0]
        rows.append([f"{case}: nonlin", duration(ours.seconds), f"{ours.mib:,.0f} MiB"])
        rows += (
            [f"{case}: {r.peer}", duration(r.seconds * r.ratio), f"{r.mib * r.mib_ratio:,.0f} MiB"]
            for r in peers
            if r.peer
        )
    return markdown_table(["", "time", "scratch"], rows)


def special(found: Results) -> str:
    about = (
        "These NumPy programs in float64 differ only in whether they import `special` from SciPy "
        "or from\nnonlin. Their sizes are drawn from a seed."
    )
    return f"{about}\n\n" + _grid("against SciPy", found, lambda r: f"{r.table}, {r.row}")


def special_in_short(found: Results) -> str:
    means = {
        table: geometric_mean(r.ratio for r in group)
        for table, group in _groups(found, lambda r: r.table).items()
    }
    markov, mixture = means["hidden Markov model"], means["Gaussian mixture"]
    return (
        f"That makes a hidden Markov model's forward-backward pass **{markov:.0f} times as fast**,"
        f"\nand a step of a Gaussian mixture {mixture:.1f} times."
    )


def steps(found: Results) -> str:
    return _grid(
        f"on {_ISAS[found[0].isa]}",
        (r for r in found if r.table == "step"),
        lambda r: r.row,
        lambda r: {"torch": "eager PyTorch", "jax": "`jax.jit`"}.get(r.peer, "without `capture`"),
        _mean,
    )


def autograd(found: Results) -> str:
    """Softmax's backward alone is no whole step, and stays out of the mean."""

    def entry(cells: list[Result]) -> str:
        return f"{_mean(cells)} ({times(min(cell.ratio for cell in cells))})"

    def name(r: Result) -> str:
        function = r.table.removesuffix(", bfloat16")
        text = f"`{function.removeprefix('inner_').removesuffix('_backward')}`"
        text += "'s backward alone" * function.endswith("_backward")
        return text + ", inner axis" * function.startswith("inner_")

    def dtype(r: Result) -> str:
        return "bfloat16" if r.table.endswith("bfloat16") else "float32"

    steps = [r for r in found if "_backward" not in r.table]
    alone = [r for r in found if "_backward" in r.table]
    means = [r._replace(row="all of these") for r in steps]
    named = ([r._replace(row=name(r)) for r in part] for part in (steps, alone))
    cells = [*next(named), *means, *next(named)]
    return _grid("against PyTorch: mean (worst cell)", cells, lambda r: r.row, dtype, entry)


def attention(found: Results) -> str:
    """The "copy" of a cell is its products at the rate of a large one."""
    rows = []
    for case, group in _groups(found, lambda r: r.table.partition(",")[0]).items():
        if case != "memory":
            rows.append([case])
            for job in _groups(group, lambda r: r.table).values():
                cells, shares = _cells(job), [r.ratio for r in job if r.peer == COPY]
                rows[-1] += (
                    f"{_mean(cells)} ({times(min(cell.ratio for cell in cells))})",
                    f"{min(shares):.0%} to {max(shares):.0%}",
                )
    return markdown_table(["mean (worst cell)", "forward", "rate", "with backward", "rate"], rows)


def attention_memory(found: Results) -> str:
    rows = (
        [r.row, f"{r.mib:,.0f} MiB", f"{r.mib * r.mib_ratio:,.0f} MiB"]
        for r in found
        if r.table == "memory"
    )
    return markdown_table(["", "nonlin", "PyTorch"], rows)


def _is_activation(result: Result) -> bool:
    return result.table.split()[0] in nl.ACTIVATIONS


def _direction(result: Result) -> str:
    return "forward" if result.table.endswith("forward") else "backward"


def activations(found: Results) -> str:
    small, large = 1 << 18, 1 << 21
    parts: dict[str, Callable[[Result], bool]] = {
        "all": lambda r: True,
        f"below {size_label(small)}": lambda r: r.size < small,
        "between": lambda r: small <= r.size < large,
        f"from {size_label(large)}": lambda r: r.size >= large,
    }
    cells = list(filter(_is_activation, _cells(found)))
    rows = (
        [direction, *(_mean(filter(part, group)) for part in parts.values())]
        for direction, group in _groups(cells, _direction).items()
    )
    count = len({cell.table.split()[0] for cell in cells})
    return markdown_table([f"{count} activations, drawn sizes", *parts], rows)


def layers(pattern: str, found: Results) -> str:
    """The mean of each function that matches, with a column for each kind of shape."""

    def column(r: Result) -> str:
        kind = {"drawn": "drawn", "layers": "nearby"}.get(r.suite, "tuned")
        return f"{kind}{' bfloat16' * r.table.endswith('bfloat16')}, {_ISAS[r.isa]}"

    cells = [
        r
        for r in _cells(found)
        if re.match(pattern, r.table) and (r.suite != "layers" or r.row.endswith(NEARBY))
    ]
    cells.sort(key=lambda r: r.suite != "drawn")
    return _grid("", cells, lambda r: r.table.removesuffix(", bfloat16"), column, _mean)


def in_short(found: Results) -> str:
    def family(r: Result) -> str:
        return "activations" if _is_activation(r) else f"`{r.table.split()[0]}`"

    cells = sorted(_cells(found), key=lambda r: not _is_activation(r))
    return _grid("on shapes drawn from a seed", cells, family, _direction, _mean)


def lost(found: Results) -> str:
    families = _groups(_cells(found), lambda r: "activations" if _is_activation(r) else r.table)
    rows, names = [], ""
    for name, cells in families.items():
        if losses := sorted((r for r in cells if r.ratio < CLEAR_LOSS), key=lambda r: r.ratio):
            case = f"{_case(losses[0])}, {_ISAS[losses[0].isa]}"
            rows.append([name, f"{len(losses)} of {len(cells)}", f"{losses[0].ratio:.2f}×", case])
        if losses and name == "activations":
            listed = ", ".join(f"{r.table} {r.ratio:.2f}×" for r in losses)
            names = f"\n\nThose of the activations are {listed}."
    heads = ["", f"cells below {CLEAR_LOSS}×", "worst", "its shape, peer and kernels"]
    return markdown_table(heads, rows) + names


def cliffs(found: Results) -> str:
    """Those that only a wrong peer makes are counted apart."""
    below = sorted((r for r in _cells(found) if r.ratio < CLIFF), key=lambda r: r.ratio)
    counted = {r[:6] for r in below}
    wrong = (r for r in found if r.error and r.ratio < CLIFF and r[:6] not in counted)
    apart = [min(g, key=lambda r: r.ratio) for g in _groups(wrong, lambda r: r[:6]).values()]

    def row(name: str, group: list[Result]) -> list[str]:
        return [
            name,
            str(len(group)),
            f"{group[0].ratio:.2f}×",
            f"{group[0].table}, {_case(group[0])}",
        ]

    families = _groups(below, lambda r: "activations" if _is_activation(r) else r.table.split()[0])
    heads = [f"on {_ISAS[found[0].isa]}", "cliffs", "worst", "its case and peer"]
    text = markdown_table(heads, (row(*family) for family in families.items()))
    if not apart:
        return text
    heads = ["behind only a peer that is wrong", "ratio", "the peer's relative error"]
    rows = ([f"{r.table}, {_case(r)}", f"{r.ratio:.2f}×", f"{r.error:.1g}"] for r in apart)
    return f"{text}\n\n{markdown_table(heads, rows)}"


def every_cell(found: Results) -> str:
    tables = _groups(_cells(found), lambda r: r.table).items()
    return "\n\n".join(_grid(name, cells, lambda r: r.row) for name, cells in tables)


def transforms(found: Results) -> str:
    def grid(library: str, cells: Results) -> str:
        return _grid(library, cells, lambda r: r.row, lambda r: r.table.rpartition(", ")[2])

    most = [r for r in found if r.threads == found[-1].threads]
    tables = _groups(most, lambda r: f"{r.table.partition(', ')[0]}, {threads_label(r.threads)}")
    return "\n\n".join(grid(*table) for table in tables.items())


def scaling(found: Results) -> str:
    rows = (
        [name, *(f"{r.ratio:.1f}×" for r in group), f"{group[0].mib_ratio:.1f}×"]
        for name, group in _groups(found, lambda r: r.row).items()
    )
    counts = dict.fromkeys(threads_label(r.threads) for r in found)
    return markdown_table(
        [f"on {_ISAS[found[0].isa]}", *(f"time, {n}" for n in counts), "memory"], rows
    )


#: What writes each table, and its suites. A table of one suite shows only its latest run.
TABLES: dict[str, tuple[Callable[[Results], str], str]] = {
    "finetuning": (finetuning, "finetuning"),
    "finetuning_in_short": (finetuning_in_short, "finetuning"),
    "kept": (kept, "kept"),
    "models": (models, "models"),
    "loss": (loss, "loss"),
    "log_probs": (loss, "log_probs"),
    "attention": (attention, "attention"),
    "attention_memory": (attention_memory, "attention"),
    "special": (special, "special"),
    "special_in_short": (special_in_short, "special"),
    "steps": (steps, "graphs"),
    "autograd": (autograd, "autograd"),
    "in_short": (in_short, "drawn"),
    "activations": (activations, "drawn"),
    "softmax": (partial(layers, "softmax|cross_entropy"), "drawn layers"),
    "transformer": (
        partial(layers, r"gated|\w+_norm|masked|logsumexp|sigmoid_"),
        "drawn transformer",
    ),
    "lrn_and_bilinear": (partial(layers, "lrn|bilinear"), "drawn layers"),
    "lost": (lost, "drawn layers transformer"),
    "cliffs": (cliffs, "cliffs"),
    "small": (every_cell, "small"),
    "torch": (every_cell, "torch"),
    "compilers": (every_cell, "compilers"),
    "transforms": (transforms, "transforms"),
    "scaling": (scaling, "scaling"),
}


def machines(runs: Sequence[Run]) -> str:
    commands: dict[tuple[str, ...], list[str]] = {}
    for run in runs:
        commands.setdefault((run.processor, _ISAS[run.isa]), []).append(f"`{run.command}`")
    rows = ([*machine, ", ".join(sorted(each))] for machine, each in commands.items())
    return markdown_table(["processor", "kernels", "arguments of `./dev bench`"], rows)


def rewritten(page: str, runs: Sequence[Run], found: Results) -> str:
    def block(match: re.Match[str]) -> str:
        name, text = match.groups()
        if name == "machines":
            return f"{name} -->\n{machines(runs)}"
        write, suites = TABLES[name]
        wanted = [run[:2] for run in runs if run.suite in suites.split()]
        if len(suites.split()) == 1:
            wanted = wanted[-1:]
        chosen = [r for r in found if r[:2] in wanted]
        return f"{name} -->\n{write(chosen) if chosen else text}"

    return _BLOCK.sub(block, page)


def publish() -> None:
    runs, found = results.load()
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        page.write_text(rewritten(page.read_text(), runs, found))


if __name__ == "__main__":
    publish()
