"""What is measured on this machine: which cases, on which inputs and instruction sets."""

import dataclasses
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import nonlin as nl
import numpy as np

from . import every, sample
from .contract import Case, records
from .products import LOOKUP_STRUCTS, NEON_COMMAND, product

EVERY_INPUT = len(every.EVERY_INPUT)


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    dtype: str
    #: For each case.
    inputs: int
    isas: Sequence[str]
    cases: list[Case]

    def measure(self, case: Case) -> dict[str, Any]:
        start = time.process_time()
        with ExitStack() as stack:
            products = [stack.enter_context(product(case, isa)) for isa in self.isas]
            if self.inputs == EVERY_INPUT:
                worst = every.sweep(case, products[0])
            else:
                worst = sample.sweep(case, products, np.dtype(self.dtype).type, self.inputs)
        return {
            "seconds": time.process_time() - start,
            "worst": [dataclasses.asdict(item) for item in worst],
        }


def swept_cases() -> list[Case]:
    """Those that get every float32 input."""
    return [
        records.Case(case.record, args)
        for case in records.DEFAULT_CASES
        for args in (case.args, *case.record.swept)
    ]


def stages() -> list[Stage]:
    best, isas, swept = nl.info()["isa"], nl.info()["isas"], swept_cases()
    found = [Stage("every", "float32", EVERY_INPUT, [best], swept)]
    if best == "avx512":
        found.append(Stage("every-avx2", "float32", EVERY_INPUT, ["avx2"], swept))
    elif best == "avx2":
        fitted = [case for case in records.DEFAULT_CASES if case.record.name in LOOKUP_STRUCTS]
        found.append(Stage("lookup", "float32", EVERY_INPUT, ["lookup"], fitted))
    for dtype, inputs in {"float32": 1 << 22, "float64": 1 << 19}.items():
        found.append(Stage(dtype, dtype, inputs, isas, records.CASES))
        if NEON_COMMAND:
            found.append(Stage(f"{dtype}-neon", dtype, 1 << 17, ["neon"], records.CASES))
    return [*found, Stage("float64-deep", "float64", 1 << 23, isas, swept)]
