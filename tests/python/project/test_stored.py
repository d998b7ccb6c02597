"""What users stored with a release still loads. tools/store_samples.py wrote the files."""

import pickle
from pathlib import Path

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pytest
import torch
from nonlin.torch._replaced import replacement_of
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
    if "linear gradients" in loaded:
        fresh = nl.linear_cross_entropy.backward(1.0, [[0.0]], [[1.0], [3.0]], [0])
        assert (type(loaded["linear gradients"]), loaded["linear gradients"].x) == (type(fresh), 1)
    if stored := loaded.get("attention gradients"):
        assert (type(stored), stored.v) == (type(nl.attention.backward(1, [[1]], [[1]], [[1]])), 1)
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
    assert_computes_as_expected(model, release, "model")
    assert nt.unswap(model) == 8


def every(name):
    files = [file for release in RELEASES for file in release.glob(name)]
    return pytest.mark.parametrize("file", files, ids=lambda file: file.parent.name)


@needs_torch("2.13", "an older PyTorch has no linear_cross_entropy")
@every("layers.pt")
def test_the_norms_gates_and_losses_load_and_train(file):
    body, binary, fused, newest = torch.load(file, weights_only=False)
    assert all(value is eval(name, {"nt": nt}) for name, value in newest.items())
    assert {type(module).__module__ for module in (*body[1:], binary, fused)} == {"nonlin.torch"}

    def model(x):
        h = body(x) * 9
        losses = binary(h, torch.full_like(h, 0.25)) + fused(h, torch.tensor([4, 0]))
        return losses + h.logsumexp(1)

    assert_computes_as_expected(model, file.parent, "layers")


@pytest.mark.heavy
@every("optimized.pt")
def test_an_optimized_model_loads(file):
    pytest.importorskip("transformers")
    stored = torch.load(file, weights_only=False)
    model, x = stored["model"], stored["x"]
    assert "report" not in stored or "gated" in str(stored["report"])
    torch.testing.assert_close(y := model(x), stored["expected"])
    if "gradient" in stored:
        (gradient,) = torch.autograd.grad(y.square().sum(), x)
        torch.testing.assert_close(gradient, stored["gradient"], rtol=1e-4, atol=1e-5)

    # It is still optimized, which shows on a large input.
    many = x.detach().flatten(0, -2).repeat(4096, 1).requires_grad_()
    y = model(many)
    torch.testing.assert_close(y[: len(many) // 4096], stored["expected"].flatten(0, -2))
    scopes = filter(None, map(replacement_of, model.modules()))
    assert "gated" in "".join(str(scope.report) for scope in scopes)
    assert nt.unswap(stored["model"]) == stored.get("count", 5)


@needs_torch("2.13", "an older PyTorch cannot read the archive")
@every("*.pt2")
def test_an_exported_program_loads_and_trains(file):
    program = torch.export.load(file)
    assert sum("nonlin" in str(node.target) for node in program.graph.nodes) >= 10
    assert_computes_as_expected(program.module(), file.parent, file.stem)


@pytest.mark.heavy
def test_loading_needs_no_import_beforehand(python):
    """Each release gets a fork of its own, in which only PyTorch's slow import is done."""
    code = f"""import os, pickle, pathlib, sys, torch._dynamo
assert "nonlin" not in sys.modules
for release in map(pathlib.Path, {list(map(str, RELEASES))}):
    if os.fork() == 0:
        sizes = [len(pickle.loads(file.read_bytes())) for file in sorted(release.glob("*.pickle"))]
        print(release.name, len(sizes), all(sizes), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, release"""
    assert python(code).splitlines() == [f"{release.name} 2 True" for release in RELEASES]
