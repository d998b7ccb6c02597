"""Writes the tables of docs/accuracy.md, the errors beside the structs, and the worst inputs."""

import json
import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .contract import ORDERS, ROOT, Case
from .stages import EVERY_INPUT, Stage

PAGE = ROOT / "docs/accuracy.md"
WORST_INPUTS = ROOT / "tests/python/data/worst_inputs.json"
MARK = "<!-- Written by tools/sweep. -->"
STRUCTS = ROOT / "cpp/ops"
#: The comment above an activation's struct: the case, whether it is sampled, and the figures.
ERROR_LINE = re.compile(r"^/// Max error of (.+?)(, sampled)?: (.*)\.$", re.M)
ISA_NAMES = {"lookup": "AVX-512's tables on avx2"}


class Result(NamedTuple):
    stage: Stage
    case: Case
    #: For each order, "ulps" and "x".
    worst: list[dict[str, float]]


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def _ulps(errors: list[float]) -> str:
    return f"{round(max(errors), 2):g}"


def _largest(results: list[Result]) -> list[str]:
    return [_ulps([result.worst[order]["ulps"] for result in results]) for order in ORDERS]


def _stage_row(results: list[Result]) -> list[str]:
    stage = results[0].stage
    inputs = "every" if stage.inputs == EVERY_INPUT else f"2^{math.log2(stage.inputs):g}"
    isas = ", ".join(ISA_NAMES.get(isa, isa) for isa in stage.isas)
    counts = [f"`{stage.name}`", f"{inputs} {stage.dtype}", isas, str(len(results))]
    return [*counts, *_largest(results)]


def label(case: Case) -> str:
    return str(case).removesuffix("()").replace(",", ", ")


def _float32_errors(results: list[Result]) -> list[str]:
    """For each order, "0" or "ULPS at X"."""
    errors = []
    for order in ORDERS:
        worst = max((result.worst[order] for result in results), key=lambda worst: worst["ulps"])
        where = f" at {np.float32(worst['x'])!s}" if worst["ulps"] else ""
        errors.append(_ulps([worst["ulps"]]) + where)
    return errors


def _function_row(case: Case, results: list[Result]) -> list[str]:
    single = [r for r in results if r.case == case and r.stage.inputs == EVERY_INPUT]
    double = [r for r in results if r.case.record is case.record and r.stage.dtype == "float64"]
    return [f"`{label(case)}`", *_float32_errors(single), ", ".join(_largest(double))]


def tables(results: list[Result]) -> str:
    by_stage = defaultdict(list)
    for result in results:
        by_stage[result.stage.name].append(result)
    stages = [_stage_row(group) for group in by_stage.values()]
    functions = [_function_row(result.case, results) for result in by_stage["every"]]
    exact = [row for row in functions if row[1:] == ["0", "0", "0", "0, 0, 0"]]
    return "\n\n".join(
        [
            _table(["stage", "inputs", "instruction sets", "cases", "f", "f′", "f″"], stages),
            _table(
                ["function", "f", "f′", "f″", "float64"],
                [row for row in functions if row not in exact],
            ),
            f"No error at all: {', '.join(row[0] for row in exact)}.",
        ]
    )


def worst_inputs(results: list[Result]) -> str:
    """Those of earlier runs stay, since another CPU may have found them."""
    known = json.loads(WORST_INPUTS.read_text())
    inputs = defaultdict(set, {key: set(x) for key, x in known.items()})
    for stage, case, worst in results:
        inputs[f"{stage.dtype} {case}"] |= {
            float(str(np.dtype(stage.dtype).type(item["x"]))) for item in worst if item["ulps"]
        }
    lines = [f"{json.dumps(key)}: {json.dumps(sorted(x))}" for key, x in inputs.items() if x]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def figures(errors: list[str]) -> str:
    """The three float32 columns of a row of the table, as a struct's comment gives them."""
    value, first, second = ("exact" if error == "0" else error for error in errors)
    if value == first == second == "exact":
        return "exact"
    return (
        f"{value.replace(' at ', ' ULP at x = ')}; f' {first.split()[0]}, f'' {second.split()[0]}"
    )


def with_errors(source: str, results: list[Result]) -> str:
    """A header, with the measured figures in each of its "Max error" lines."""

    def line(match: re.Match[str]) -> str:
        single = [r for r in results if label(r.case) == match[1] and r.stage.dtype == "float32"]
        every = [r for r in single if r.stage.inputs == EVERY_INPUT]
        case = match[1] if every else f"{match[1]}, sampled"
        return f"/// Max error of {case}: {figures(_float32_errors(every or single))}."

    return ERROR_LINE.sub(line, source)


def publish(results: list[Result]) -> None:
    before, _, after = PAGE.read_text().split(MARK)
    PAGE.write_text(f"{before}{MARK}\n{tables(results)}\n{MARK}{after}")
    WORST_INPUTS.write_text(worst_inputs(results))
    for header in STRUCTS.rglob("*.h"):
        source = header.read_text()
        if (measured := with_errors(source, results)) != source:  # Or it would be compiled again.
            header.write_text(measured)
