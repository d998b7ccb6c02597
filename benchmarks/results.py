"""The published figures: every cell in results/cells.csv, and how each suite ran in runs.csv."""

import csv
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import nonlin as nl
from cells import Cell
from timing import OURS

FOLDER = Path(__file__).parent / "results"
_PACKAGES = ("torch", "jax", "onnxruntime", "openvino", "numpy", "scipy", "transformers")


class Run(NamedTuple):
    suite: str
    isa: str
    command: str
    processor: str
    versions: str


class Result(NamedTuple):
    """One cell against one peer. A ratio is the peer's figure over nonlin's, and 0 is no figure."""

    suite: str
    isa: str
    table: str
    row: str
    size: int
    threads: int
    peer: str
    seconds: float
    ratio: float
    mib: float = 0
    mib_ratio: float = 0
    #: That of a peer that is wrong on this data.
    error: float = 0


def this_run(suite: str, command: str) -> Run:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in _PACKAGES)]
    return Run(suite, nl.info()["isa"], command, cpu, ", ".join(versions))


def of_cells(suite: str, cells: Iterable[Cell]) -> Iterator[Result]:
    for c in cells:
        place = suite, nl.info()["isa"], c.table, c.row, c.size, c.threads
        seconds, mib = c.seconds.get(OURS, 0), c.mib.get(OURS, 0)
        if list(c.seconds) == [OURS]:
            yield Result(*place, "", seconds, 0, mib)
        for peer in filter(OURS.__ne__, c.seconds):
            mib_ratio = mib and c.mib.get(peer, 0) / mib
            ratio, error = c.seconds[peer] / seconds, c.errors.get(peer, 0)
            yield Result(*place, peer, seconds, ratio, mib, mib_ratio, error)


def load(folder: Path = FOLDER) -> tuple[list[Run], list[Result]]:
    return _read(folder / "runs.csv", Run), _read(folder / "cells.csv", Result)


def store(run: Run, results: Iterable[Result], folder: Path = FOLDER) -> None:
    """These take the place of the suite's last run on the same instruction set."""
    runs, old = load(folder)
    for name, rows, new in (("runs", runs, [run]), ("cells", old, results)):
        _write(folder / f"{name}.csv", [*(row for row in rows if row[:2] != run[:2]), *new])


def _read(path: Path, kind: Any) -> list[Any]:
    types = list(kind.__annotations__.values())
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [
        kind(*(t(text) if text else t() for t, text in zip(types, r, strict=True))) for r in rows
    ]


def _write(path: Path, rows: Sequence[Any]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0]._fields)
        for row in rows:
            writer.writerow(f"{v:.5g}" if v and isinstance(v, float) else v or "" for v in row)
