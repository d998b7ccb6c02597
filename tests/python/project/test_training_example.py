import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[3] / "examples/train_digits.py"


@pytest.mark.heavy
def test_the_digits_are_learned(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.match(r"([\d.]+)% of 449 held-out", done.stdout)[1]) >= 95
    assert "60/60" in done.stderr
    assert imread(tmp_path / "loss.png").std() > 0
