"""The manual's examples run, and its reference agrees with the package."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nonlin as nl
import pytest
from accuracy import exact, formulas
from records import DEFAULT_CASES

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if "\n>>>" in page.read_text()]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples(page):
    text = page.read_text().replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_benchmark_publishes_its_summary_and_its_cells_apart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    report, cells = map(importlib.import_module, ("report", "cells"))
    monkeypatch.setattr(report, "machine", lambda: "A machine.")
    monkeypatch.setattr(nl, "info", lambda: {"isa": "new"})
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    before, after = (docs / "performance.md").read_text().split(report.END)

    for run in ("first", "second"):
        measured = [
            cells.Cell("softmax", f"{run} {row}", 10, 1, {"nonlin": 1, "torch": seconds})
            for row, seconds in {"won": 2, "lost": 0.5}.items()
        ]
        report.layers_report(measured).publish(docs)

    page = (docs / "performance.md").read_text()
    added = page.removeprefix(before).removesuffix(report.END + after)
    assert re.findall(r"^## .*|\w+ (?:won|lost) \| 1", added, re.M) == [
        "## Layers on new",
        "second lost | 1",
    ]
    own = (docs / re.search(r"\((benchmarks/.*)\)", added)[1]).read_text()
    assert re.findall(r"^\| (\w+ (?:won|lost))", own, re.M) == ["second won", "second lost"]


def test_the_reference_gives_the_real_defaults_and_saves():
    table = (ROOT / "docs/activations.md").read_text().split("## Functions")[1].split("##")[0]
    entries = [
        (name, defaults, saves)
        for names, saves in re.findall(r"^\| (`.*?) \| .* \| (x|y|None)\b[^|]*\|$", table, re.M)
        for name, defaults in re.findall(r"`(\w+)(?:\((.*?)\))?`", names.split(", also")[0])
    ]
    assert len(entries) >= 49
    for name, defaults, saves in entries:
        assert nl.ACTIVATIONS[name].params == eval(f"dict({defaults})")
        assert str(nl.ACTIVATIONS[name].saves) == saves


@pytest.mark.heavy
def test_the_demo():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    rows = re.findall(r"^(\w+)('?) .*× +(\S+) +(\S+) +\S+ +(\S+)$", printed, re.M)
    assert len(rows) == 6
    for name, prime, point, ours, claimed in rows:
        case = next(case for case in DEFAULT_CASES if case.record.name == name)
        expected = exact(formulas(case)[len(prime)], [float(point)], case.args)[0]
        assert ours == claimed == f"{float(expected):.4e}"
