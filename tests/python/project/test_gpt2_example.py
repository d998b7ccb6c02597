import subprocess
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[3] / "examples/gpt2.py"


@pytest.mark.heavy
def test_the_logits_are_those_of_transformers(tmp_path):
    """On a small model with random weights, so that the tests download nothing."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, n_positions=64)
    model = transformers.GPT2LMHeadModel(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLE, "--model", tmp_path, "--tokens", "50", "--passes", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, plain, ours, _ = done.stdout.splitlines()
    assert ours.startswith("with nonlin")
    assert max(float(line.split()[-1]) for line in (plain, ours)) < 1e-4
