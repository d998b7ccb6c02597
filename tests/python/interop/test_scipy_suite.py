"""SciPy's own tests, from the installed package, run against nonlin.special."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import scipy.special

SUPPORT = Path(__file__).parents[1] / "support"
FILES = ["test_logsumexp.py", "test_logit.py", "test_basic.py"]
OURS = (
    "test_logsumexp or test_logit or softplus or xlogy or log1p or expm1 "
    "or (test_erf and not erfc and not erfi)"
)
#: What docs/logsumexp.md lists as refused.
REFUSED = r"TypeError: .*has dtype (complex\d+|float128)"


@pytest.mark.heavy
def test_only_what_we_refuse_fails(tmp_path):
    files = [Path(scipy.special.__file__).parent / "tests" / name for name in FILES]
    options = ["-p", "special_in_scipy", "-p", "no:cacheprovider", "--tb=no", "--junitxml=report"]
    # With SciPy under .venv, pytest would find our settings, which make its warnings errors.
    (tmp_path / "pytest.ini").touch()
    options += ["-c", "pytest.ini"]
    path = os.pathsep.join([str(SUPPORT), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", OURS, *files],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    report = ElementTree.parse(tmp_path / "report")
    assert not list(report.iter("error")), done.stdout
    failures = [failure.get("message") for failure in report.iter("failure")]
    assert failures, "SciPy's own functions were tested"
    assert [message for message in failures if not re.match(REFUSED, message)] == []
    assert sum(len(case) == 0 for case in report.iter("testcase")) >= 60
