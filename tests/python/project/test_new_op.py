"""An op that the package has never heard of is right under every adapter, by its description.

It is y = weight * x / ||x|| along one axis, with a weight for each place along that axis.
"""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import nonlin as nl
import nonlin.torch
import numpy as np
import pytest
import torch
from arrays import assert_same_bits, normal
from nonlin._ops.dispatch import apply, call
from nonlin._ops.op import OUT, STORED, Gradient, Op
from nonlin._ops.signature import Signature
from nonlin._ops.tensor_math.arithmetic import Binary, Sum


@dataclass
class AlongAxis(Op):
    function: str
    axis: int

    def signature(self, shapes):
        axes = tuple(range(len(shapes["x"])))
        every = {"x": axes, "weight": (self.axis,), "dy": axes, OUT: axes}
        like = {name: "x" if name == OUT else name for name in self.results}
        return Signature(shapes, every, {n: every[n] for n in self.results}, (self.axis,), like)

    def spread(self, weight, x):
        return weight.reshape([-1 if axis == self.axis else 1 for axis in range(x.ndim)])


class Kernels:
    """The package's own arithmetic, which any device can run or record."""

    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        return lambda a, b: Binary(name).run(self.device, {"a": a, "b": b}, {})[OUT]

    def sum(self, x, axis, keepdims=True):
        return Sum("sum", x.shape, axis, keepdims).run(self.device, {"x": x}, {})[OUT]

    def norm(self, x, axis):
        sqrt = STORED["activation_ops.Forward"]("sqrt", nl.sqrt._declaration, {})
        return sqrt.run(self.device, {"x": self.sum(self.multiply(x, x), axis)}, {})[OUT]


class Normalize(AlongAxis):
    stored_name = "test.Normalize"

    def run(self, device, values, outs):
        (arrays, _), do = device.arrays(self.function, values), Kernels(device)
        x = arrays["x"]
        unit = do.divide(x, do.norm(x, self.axis))
        return {OUT: do.multiply(unit, self.spread(arrays["weight"], x))}

    def saves(self, values, need):
        return values

    def gradients(self, incoming, saved, need):
        return call(NormalizeBackward(**vars(self)), {"dy": incoming[OUT], **saved}, {})


class NormalizeBackward(AlongAxis, Gradient):
    stored_name = "test.NormalizeBackward"
    results = ("x", "weight")

    def run(self, device, values, outs):
        (arrays, _), do = device.arrays(self.function, values), Kernels(device)
        x, dy = arrays["x"], arrays["dy"]
        norm = do.norm(x, self.axis)
        unit, scaled = do.divide(x, norm), do.multiply(dy, self.spread(arrays["weight"], x))
        along = do.multiply(unit, do.sum(do.multiply(scaled, unit), self.axis))
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis)
        dweight = do.sum(do.multiply(dy, unit), others, keepdims=False)
        return {"x": do.divide(do.subtract(scaled, along), norm), "weight": dweight}

    def formula(self, xp, values):
        x, dy = values["x"], values["dy"]
        norm = xp.sqrt(xp.sum(x * x, axis=self.axis, keepdims=True))
        unit, scaled = x / norm, dy * self.spread(values["weight"], x)
        dx = (scaled - unit * xp.sum(scaled * unit, axis=self.axis, keepdims=True)) / norm
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis)
        return {"x": dx, "weight": xp.sum(dy * unit, axis=others)}


@torch.compiler.allow_in_graph
def normalize(x, weight):
    return apply(Normalize("normalize", 1), {"x": x, "weight": weight})


def backward(dy, x, weight):
    results = call(NormalizeBackward("backward", 1), {"dy": dy, "x": x, "weight": weight}, {})
    return results["x"], results["weight"]


X, WEIGHT, DY = (normal(s, np.float64, i) for i, s in enumerate([(4, 5, 3), (5,), (4, 5, 3)]))


def by_torch(function):
    """The value and both gradients."""
    x, weight = (torch.tensor(array, requires_grad=True) for array in (X, WEIGHT))
    y = function(x, weight)
    return y.detach(), *torch.autograd.grad(y, (x, weight), torch.tensor(DY))


def assert_right(*results):
    expected = by_torch(lambda x, w: torch.nn.functional.normalize(x, dim=1) * w[:, None])
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted.numpy(), 1e-12, 1e-14, strict=True)


def test_dask_joins_its_rows_and_adds_up_the_weights_gradient():
    da = pytest.importorskip("dask.array")
    x, dy = da.from_array(X, 2), da.from_array(DY, 3)
    results = normalize(x, WEIGHT), *backward(dy, x, WEIGHT)
    assert [result.chunks for result in results] == [((2, 2), (5,), (2, 1))] * 2 + [((5,),)]
    assert_right(*(result.compute(scheduler="sync") for result in results))


def test_xarray_pairs_the_weight_with_its_axis():
    xr = pytest.importorskip("xarray")
    x, dy = (xr.DataArray(a, {"c": list("vwxyz")}, ("n", "c", "t")) for a in (X, DY))
    weight = xr.DataArray(WEIGHT, {"c": list("vwxyz")}, "c")
    results = normalize(x, weight), *backward(dy, x, weight)
    assert [result.dims for result in results] == [("n", "c", "t")] * 2 + [("c",)]
    assert_right(*results)
    with pytest.raises(ValueError, match="axis 0 of weight has the label 'z'"):
        normalize(x, weight[::-1])


def test_autograd_to_second_order():
    assert_right(*by_torch(normalize))
    leaves = [torch.tensor(array, requires_grad=True) for array in (X, WEIGHT)]
    assert torch.autograd.gradgradcheck(normalize, leaves, fast_mode=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    compiled = torch.compile(
        lambda x, weight: normalize(x, weight), fullgraph=True, backend="aot_eager", dynamic=dynamic
    )
    assert_right(*by_torch(compiled))


def test_an_exported_program():
    model, file = (
        type("Model", (torch.nn.Module,), {"forward": staticmethod(normalize)}),
        io.BytesIO(),
    )
    torch.export.save(torch.export.export(model(), (torch.tensor(X), torch.tensor(WEIGHT))), file)
    assert_right(*by_torch(torch.export.load(file).module()))


def test_the_tape_and_capture(device):
    def step(x, weight, dy):
        y = normalize(x, weight)
        return y, *nl.grad(y, [x, weight], dy)

    tensors = [nl.Tensor(a, device=device, requires_grad=True) for a in (X, WEIGHT, DY)]
    results, captured = step(*tensors), nl.capture(step)
    assert_right(*(result.numpy() for result in results))
    for _ in range(2):
        for replayed, result in zip(captured(*tensors), results, strict=True):
            assert_same_bits(replayed.numpy(), result.numpy())


def test_an_op_must_be_described_whole():
    assert Op.__abstractmethods__ == {"stored_name", "signature", "run", "saves", "gradients"}
    with pytest.raises(TypeError, match="Twin has the stored name of Normalize"):
        type("Twin", (Normalize,), {"stored_name": "test.Normalize"})


def sources(folder):
    return {
        path: path.read_text() for path in (Path(nonlin.__file__).parent / folder).rglob("*.py")
    }


def test_no_adapter_imports_an_op():
    modules = {kind.__module__ for kind in STORED.values()}
    adapters = sources("_interop") | sources("_capture")
    assert len(adapters) > 20
    for path, text in adapters.items():
        for package, names in re.findall(r"^from ([\w.]+) import (.*)", text, re.M):
            imported = {package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))}
            assert not imported & modules, path


def test_one_file_has_pytorchs_private_interfaces():
    private = re.compile(r"\b(torch|nn|forward_ad|tensor|input|out|x)\._[A-Za-z]")
    texts = sources("_interop/torch") | sources("torch")
    found = [p.name for p, t in texts.items() if private.search(t.replace("nonlin.torch", ""))]
    assert found == ["private.py"]
