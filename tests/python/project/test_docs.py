"""The manual's examples run, and its reference agrees with the package."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nonlin as nl
import numpy as np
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


def test_no_page_is_long():
    words = {page.name: len(re.findall(r"\S*\w\S*", page.read_text())) for page in PAGES}
    assert not {name: count for name, count in words.items() if count > 2500}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return map(importlib.import_module, ("cells", "results", "tables"))


def test_the_tables_are_those_of_the_stored_results(bench):
    _, results, tables = bench
    stored = results.load()
    for page in PAGES:
        assert tables.rewritten(page.read_text(), *stored) == page.read_text()


def test_a_published_run_replaces_the_last_one_in_the_results_and_the_tables(bench, tmp_path):
    cells, results, tables = bench
    folder = shutil.copytree(results.FOLDER, tmp_path / "results")
    run = results.Run("drawn", nl.info()["isa"], "drawn", "a processor", "some versions")
    elsewhere = run._replace(isa="neon" if run.isa != "neon" else "avx2")
    stale = results.Result(*elsewhere[:2], "softmax forward", "won", 10, 1, "jax", 1, 100)
    results.store(elsewhere, [stale], folder)
    for lead in (2, 8):
        measured = [
            cells.Cell("softmax forward", row, 10, 1, {"nonlin": 3, "copy": 1, **peers})
            for row, peers in {"won": {"jax": 3 * lead}, "lost": {"jax": 9, "ort": 1.5}}.items()
        ]
        results.store(run, results.of_cells("drawn", measured), folder)

    runs, stored = results.load(folder)
    assert runs.count(run) == 1
    assert stale in stored
    others = [r for r in stored if r.suite != "drawn"]
    assert others == [r for r in results.load()[1] if r.suite != "drawn"]
    page = "".join(f"<!-- bench: {name} -->\nold\n<!-- end -->\n" for name in ("in_short", "lost"))
    page = tables.rewritten(page, runs, [stale, *(r for r in stored if r[:2] == run[:2])])
    assert "old" not in page
    assert "| `softmax` | 2.00× |" in page
    assert "| softmax forward | 1 of 3 | 0.50× | lost, ort, " in page


def test_a_cliff_is_counted_apart_only_if_no_right_peer_makes_it(bench):
    cells, results, tables = bench
    exact = np.exp(-np.arange(200, dtype=np.float32))
    assert cells.relative_error(exact, np.where(exact > 1e-38, exact, 0)) == 0
    assert cells.relative_error(exact, np.where(exact > 1e-9, exact, 0)) == 1
    measured = [
        cells.Cell("gelu", row, 0, 1, {"nonlin": 10, "ort": 3, "jax": jax}, errors={"ort": 1})
        for row, jax in {"apart": 20, "counted": 6}.items()
    ]
    rows = tables.cliffs(list(results.of_cells("cliffs", measured))).splitlines()
    assert [row for row in rows if "gelu" in row] == [
        "| activations | 1 | 0.60× | gelu, counted, jax |",
        "| gelu, apart, ort | 0.30× | 1 |",
    ]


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
