"""On a machine with only the packages that docs/gpu-development.md lists, ./dev gpu gets going."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
NEEDED = "numpy torch pytest pytest-xdist mpmath scipy ml_dtypes jax onnx onnxruntime matplotlib"
ON_SUCH_A_MACHINE = f"""
import json, os, sys, pytest
from importlib.metadata import PackageNotFoundError, distribution, packages_distributions
from packaging.requirements import Requirement

def with_requirements(name):
    try:
        package = distribution(name)
    except PackageNotFoundError:
        return
    yield package.name
    for required in map(Requirement, package.requires or ()):
        if not required.marker or required.marker.evaluate({{"extra": ""}}):
            yield from with_requirements(required.name)

present = {{name for needed in "nonlin {NEEDED}".split() for name in with_requirements(needed)}}
for module, packages in packages_distributions().items():
    if present.isdisjoint(packages):
        sys.modules.setdefault(module, None)

outcomes = {{}}
def pytest_collectreport(report):
    outcomes[report.nodeid] = report.outcome, report.longreprtext

os.chdir({str(ROOT)!r})
options = "--collect-only -qq -m gpu -p no:cacheprovider --assert=plain"
pytest.main(options.split(), [sys.modules[__name__]])
sys.path[:0] = "benchmarks", "."
import run, on_gpu, tools.sweep.on_gpu
print(json.dumps(outcomes))
"""
#: The ways in which a test gets the mark.
USES_THE_GPU = re.compile(r"mark\.gpu|gpu\.CUDA|def test_\w+\([^)]*\b(kernels|device)\b")


@pytest.mark.heavy
def test_every_gpu_test_is_collected_without_the_optional_packages(python):
    output = python(ON_SUCH_A_MACHINE, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    outcomes = json.loads(output.splitlines()[-1])
    assert not {path: why for path, (outcome, why) in outcomes.items() if outcome == "failed"}
    skipped = {path for path, (outcome, _) in outcomes.items() if outcome == "skipped"}
    assert "tests/python/interop/test_dask.py" in skipped
    files = (file for path in skipped for file in [ROOT / path, *(ROOT / path).glob("test_*.py")])
    lost = {file.name for file in files if file.is_file() and USES_THE_GPU.search(file.read_text())}
    assert lost <= {"test_cupy.py"}
