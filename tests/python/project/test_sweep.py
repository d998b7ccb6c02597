"""tools/sweep finds an error that is planted at one input, and measures as the tests do."""

import json
import re
import sys
from pathlib import Path

import nonlin as nl
import numpy as np
import pytest
from accuracy import ULP_BOUNDS, formulas, rounded_args, share_of_allowed, wide
from records import CASES as EVERY_CASE
from records import DEFAULT_CASES

sys.path.append(str(Path(__file__).parents[3]))
from tools.sweep import __main__ as command
from tools.sweep import contract, every, products, report, sample, stages

CASES = {case.record.name: case for case in DEFAULT_CASES}


def real(name):
    return products.installed(CASES[name], nl.info()["isa"])


def spoiled(name, order, x, spoil):
    product = real(name)

    def evaluate(inputs):
        results = product(inputs)
        bits = f"u{x.itemsize}"
        here = inputs.view(bits) == x.view(bits)
        results[order][here] = spoil(results[order][here])
        return results

    return evaluate


def moved(steps):
    return lambda y: (y.view(f"i{y.itemsize}") + steps).view(y.dtype)


def bits_around(x):
    count = 2 * every.BATCH * every.CELL
    start = int(x.view(np.uint32)) // count * count
    return range(start, start + count)


@pytest.mark.parametrize(
    ("name", "order", "x", "spoil"),
    [
        ("gelu", 0, -9.87654, moved(8)),
        ("tanh", 1, 0.123456, moved(12)),
        ("mish", 2, 5.4321, moved(-28)),
        ("sin", 0, 1.2345e20, moved(7)),
        ("floor", 0, 54321.5, moved(1)),
        ("relu", 0, -1.2345, moved(1)),
        ("identity", 0, 1.2345e-40, moved(1)),
        ("sigmoid", 0, -1234.5, lambda y: 2e-38),
        ("exp", 0, 123.45, lambda y: np.nan),
        ("exp", 0, 123.45, lambda y: 3e38),
        ("log", 1, -1.2345, lambda y: np.inf),
        ("tanh", 2, np.nan, lambda y: 0),
    ],
)
def test_one_wrong_result_among_every_input(name, order, x, spoil):
    x, case = np.float32(x), CASES[name]
    worst = every.sweep(case, spoiled(name, order, x, spoil), bits_around(x))
    failed = [item.ulps > contract.bound(case, n) for n, item in enumerate(worst)]
    assert failed == [n == order for n in range(3)]
    np.testing.assert_equal(worst[order].x, x)


@pytest.mark.parametrize(("name", "near"), [("gelu", -9), ("swish", -1.28), ("cos", 1e12)])
def test_the_shortcuts_find_what_a_plain_comparison_does(name, near):
    case, bits = CASES[name], bits_around(np.float32(near))
    x = np.array(bits, np.uint32).view(np.float32)
    worst = every.sweep(case, real(name), bits)
    for order, got in enumerate(real(name)(x)):
        share = share_of_allowed(case, order, x, got, wide(formulas(case)[order], x, case.args))
        plain = float(share.max()) * ULP_BOUNDS[order]
        assert worst[order].ulps == pytest.approx(plain, abs=contract.SLACK)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_wrong_result_in_a_sample(dtype):
    case = CASES["gelu"]
    x = next(x for x in next(sample.blocks(case, dtype, 1000)) if -9 < x < -4)
    worst = sample.sweep(case, [real("gelu"), spoiled("gelu", 1, x, moved(13))], dtype, 1000)
    assert [item.ulps > ULP_BOUNDS[n] for n, item in enumerate(worst)] == [False, True, False]
    assert worst[1].x == x


def test_every_activation_has_a_reference_in_long_double():
    for name, case in CASES.items():
        worst = sample.sweep(case, [real(name)], np.float64, 100)
        assert all(item.ulps <= contract.bound(case, n) for n, item in enumerate(worst)), name


def test_resuming_and_the_exit_status(tmp_path, monkeypatch):
    small = [stages.Stage("few", "float32", 1000, ["portable"], [CASES["exp"], CASES["log"]])]
    published, progress = [], tmp_path / "progress.json"
    monkeypatch.setattr(command, "stages", lambda: small)
    monkeypatch.setattr(report, "publish", published.append)

    def run(*arguments):
        return command.main([*arguments, "--progress", str(progress)])

    assert (run("exp"), published) == (0, [])
    done = json.loads(progress.read_text())
    done["few exp()"]["worst"][0]["ulps"] = 4.1
    progress.write_text(json.dumps(done))
    assert (run(), len(published)) == (1, 1)
    assert run("exp", "--again") == 0


def error_lines():
    headers = sorted(report.STRUCTS.rglob("*.h"))
    return [line for header in headers for line in report.ERROR_LINE.finditer(header.read_text())]


def test_each_activation_has_the_published_errors_beside_its_struct():
    page = report.PAGE.read_text()
    rows = re.findall(r"^\| `(.+?)` \| ([\d.]+ .*) \| .* \|$", page, re.M)
    published = {case: report.figures(errors.split(" | ")) for case, errors in rows}
    exact = re.findall(r"`(.+?)`", re.search(r"^No error at all: .*", page, re.M)[0])
    published |= dict.fromkeys(exact, "exact")
    stated = {line[1]: line[3] for line in error_lines() if not line[2]}
    assert stated == {case: published[case] for case in stated}
    named = {line[1].split("(")[0] for line in error_lines()}
    assert named >= {case.split("(")[0] for case in published}


@pytest.mark.parametrize("line", [line for line in error_lines() if line[2]], ids=lambda m: m[1])
def test_a_sampled_error_is_that_of_the_stored_worst_inputs(line):
    case = next(case for case in EVERY_CASE if report.label(case) == line[1])
    x = np.float32(json.loads(report.WORST_INPUTS.read_text()).get(f"float32 {case}", [1.5]))
    worst = [contract.Worst() for _ in contract.ORDERS]
    for order, got in enumerate(products.installed(case, "portable")(x)):
        expected = wide(formulas(case)[order], x, rounded_args(case, x.dtype))
        worst[order].compare(case, order, x, got, expected)
    stage = stages.Stage("stored", "float32", x.size, ["portable"], [case])
    result = report.Result(stage, case, [vars(item) for item in worst])
    assert report.with_errors(line[0], [result]) == line[0]
