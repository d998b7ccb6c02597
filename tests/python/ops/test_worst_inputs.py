"""The inputs at which tools/sweep found the largest errors, against mpmath."""

import json
from pathlib import Path

import numpy as np
import pytest
from accuracy import assert_accurate, exact, formulas, rounded_args
from arrays import activation_of, derivative
from folding import looped
from records import CASES, RECORDS, Case

WORST_INPUTS = json.loads((Path(__file__).parents[1] / "data/worst_inputs.json").read_text())
# Here the terms of an uncentred Mills polynomial cancel, and cost more than the bound.
WORST_INPUTS["float64 gelu()"].append(-31.957366625447854)
SWEPT = [Case(record, args) for record in RECORDS for args in record.swept]
BY_NAME = {str(case): case for case in CASES + SWEPT}


@pytest.mark.usefixtures("kernels")
@looped("key", WORST_INPUTS)
def test_worst_inputs(key):
    dtype, name = key.split()
    case, x = BY_NAME[name], np.array(WORST_INPUTS[key], dtype)
    for order, formula in enumerate(formulas(case)):
        expected = exact(formula, x.tolist(), rounded_args(case, x.dtype))
        got = derivative(activation_of(case), order, case.params, x=x)
        assert_accurate(case, order, x, got, expected)
