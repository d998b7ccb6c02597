"""What users stored with a release still loads. tools/store_samples.py wrote the files."""

import pickle
from pathlib import Path

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from torch_support import needs_torch

RELEASES = sorted((Path(__file__).parents[1] / "data/stored").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def test_every_function_and_class_is_found(release):
    loaded = pickle.loads((release / "names.pickle").read_bytes())
    assert len(loaded) > 130
    for expression, value in loaded.items():
        assert value == eval(expression, {"nl": nl, "nt": nt}), expression


def test_objects_come_back_whole(release):
    loaded = pickle.loads((release / "objects.pickle").read_bytes())
    assert loaded["with_params"](-np.inf) == -2
    assert loaded["its backward"].__self__(2.5) == 3

    tensor, labels = loaded["tensor"], loaded["labels"]
    assert (tensor.dtype, tensor.numpy().tolist()) == (np.float32, [[1, 2], [3, 4]])
    assert nl.grad((tensor * tensor).sum(), [tensor])[0].numpy().tolist() == [[2, 4], [6, 8]]
    assert (labels.dtype, labels.numpy().tolist(), labels.requires_grad) == (int, [3, 1], False)
    assert loaded["selected_rows"].to_dense().tolist() == [[2], [0], [1]]

    gradients, step = loaded["gradients"], nl.capture(nl.tanh)
    assert type(gradients) is type(nl.bilinear.backward(1, [1], [1], [[[1]]]))
    assert (gradients.x1, gradients.x2, gradients.weight, gradients.bias) == (15, 10, 6, None)
    for name, stored in loaded.get("more gradients", {}).items():
        fresh = getattr(nl, name).backward(1.0, [2.0], [3.0])
        assert type(stored) is type(fresh)
        assert stored[0] == pytest.approx(fresh[0])
    step(np.ones(1))
    assert type(loaded["stats"]) is type(step.stats())
    assert loaded["stats"]._asdict() == dict(ops=2, kernels=1, peak_bytes=0, unplanned_bytes=64)
    assert (type(loaded["error"]), loaded["error"].args) == (nl.BackendError, ("no GPU",))


def assert_computes_as_expected(model, release, name):
    expected = torch.load(release / "expected.pt")
    x = expected["x"].requires_grad_()
    y = model(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.square().sum(), x)), expected[name])


def test_a_swapped_model_loads_and_trains(release):
    model = torch.load(release / "model.pt", weights_only=False)
    assert sum(type(module).__module__.startswith("nonlin.") for module in model) == 8
    assert_computes_as_expected(model, release, "model")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "file", [f for r in RELEASES for f in r.glob("optimized.pt")], ids=lambda f: f.parent.name
)
def test_an_optimized_model_loads(file):
    pytest.importorskip("transformers")
    from small_models import kernels_at_every_size

    stored = torch.load(file, weights_only=False)
    with kernels_at_every_size():
        torch.testing.assert_close(stored["model"](stored["x"]), stored["expected"])
    assert nt.unswap(stored["model"]) == 5


@needs_torch("2.13", "an older PyTorch cannot read the archive")
def test_an_exported_program_loads_and_trains(release):
    program = torch.export.load(release / "program.pt2")
    assert sum("nonlin" in str(node.target) for node in program.graph.nodes) >= 10
    assert_computes_as_expected(program.module(), release, "program")


@pytest.mark.heavy
def test_loading_needs_no_import_beforehand(release, python):
    code = f"""import pickle, pathlib
for file in sorted(pathlib.Path({str(release)!r}).glob("*.pickle")):
    print(len(pickle.loads(file.read_bytes())) > 0)"""
    assert python(code).split() == ["True", "True"]
