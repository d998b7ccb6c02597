"""Every module and function of nonlin.torch in every use, against the same program without it."""

import copy
import io
import warnings

import nonlin.torch as nt
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_support import needs_torch, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*(deprecated|not supported)", "ignore:There is a performance drop"
)
SHAPE = (2, 4, 4)
#: For each module that needs any, its arguments and its forward's further ones.
ARGUMENTS = {
    "Threshold": ([0.1, 0.0], []),
    "Softmax": ([1], []),
    "LogSoftmax": ([-1], []),
    "Softmin": ([0], []),
    "LocalResponseNorm": ([2, 0.5], []),
    "PReLU": ([4], []),
    "LayerNorm": ([4], []),
    "RMSNorm": ([4], []),
    "Bilinear": ([4, 4, 3], normal(SHAPE)),
    "CrossEntropyLoss": ([], [torch.tensor([[0, 1, 2, 3], [3, -100, 1, 1]])]),
    "LinearCrossEntropyLoss": ([4, 3], [torch.tensor([0, 1, 2, -100, 2, 0, 1, 1])]),
    "BCEWithLogitsLoss": ([], [normal(SHAPE)[0].sigmoid()]),
}
MODULES = [name for name in nt.__all__ if name[0].isupper()]
IN_PLACE = ["ReLU", "ELU", "SiLU", "Hardtanh"]


class Model(nn.Module):
    def __init__(self, library, name, **options):
        super().__init__()
        torch.manual_seed(0)
        arguments, further = ARGUMENTS.get(name, ([], []))
        self.layer = getattr(library, name)(*arguments, **options).double()
        self.register_buffer("further", further[0] if further else None)

    def forward(self, x):
        further = self.further
        if further is None:
            return self.layer(x * 2)
        return self.layer(self.shaped(x * 2), further)

    def shaped(self, x):
        return x.flatten(0, 1) if hasattr(self.layer, "linear") else x


def cubed(model):
    return lambda x: model(x).pow(3).sum()


def third_derivative(model, x):
    result = cubed(model)(x.requires_grad_())
    for _ in range(3):
        (gradient,) = torch.autograd.grad(result, x, create_graph=True)
        result = (gradient * x.detach().cos()).sum()
    return gradient


def forward_mode(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def per_sample_gradients(model, x):
    def loss(parameters, x):
        return func.functional_call(model, parameters, x).pow(3).sum()

    parameters = dict(model.named_parameters())
    return func.vmap(func.grad(loss, (0, 1)), (None, 0))(parameters, torch.stack([x, -x, x / 2]))


def jvp(function, x):
    return func.jvp(function, (x,), (x.detach().cos(),))[1]


def traced(model, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        torch.jit.save(torch.jit.trace(model, -x), file := io.BytesIO())
    file.seek(0)
    return jvp(torch.jit.load(file), x)


def through_an_export(model, x):
    exported = torch.export.export(model, (-x,)).module()
    return jvp(exported, x), forward_mode(exported, x), func.vmap(exported)(x[None])


def on_meta(model, x):
    y = copy.deepcopy(model).to("meta")(x.to("meta"))
    return y.shape, y.is_meta


def strides(model, x):
    views = x.transpose(1, 2), x.permute(1, 2, 0).contiguous().permute(2, 0, 1), x[:1].expand(SHAPE)
    further = [] if model.further is None else [model.further]
    return [model.layer(model.shaped(view), *further).stride() for view in views]


USES = {
    "third derivative": third_derivative,
    "forward mode": forward_mode,
    "grad": lambda model, x: func.grad(cubed(model))(x),
    "vmap": lambda model, x: func.vmap(func.vmap(model, 3), 0, 1)(
        torch.stack([x, -x], 3).expand(3, *SHAPE, 2)
    ),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "hessian": lambda model, x: func.hessian(cubed(model))(x),
    "jvp of jvp": lambda model, x: jvp(lambda x: jvp(cubed(model), x), x),
    "grad of jvp": lambda model, x: func.grad(lambda x: jvp(cubed(model), x))(x),
    "per-sample gradients": per_sample_gradients,
    "vectorized jacobian": lambda model, x: torch.autograd.functional.jacobian(
        model, x, vectorize=True
    ),
    "vectorized hessian": lambda model, x: torch.autograd.functional.hessian(
        cubed(model), x, vectorize=True
    ),
    "fx": lambda model, x: torch.fx.symbolic_trace(
        nn.Sequential(model.layer) if model.further is None else model
    )(x),
    "script": lambda model, x: torch.jit.script(model.layer)(model.shaped(x), *model.buffers()),
    "trace": traced,
    "export": through_an_export,
    "meta": on_meta,
    "strides": strides,
}


class ComposedLayerNorm(nn.LayerNorm):
    """PyTorch's own gives wrong results in these uses, and no error."""

    wrong_in = "third derivative", "jvp of jvp", "grad of jvp"

    def forward(self, x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


def compare(use, name, **options):
    theirs = Model(nn, name, **options)
    if name == "LayerNorm" and use in ComposedLayerNorm.wrong_in:
        theirs.layer.__class__ = ComposedLayerNorm
    try:
        expected = USES[use](theirs, *normal(SHAPE))
    except (RuntimeError, NotImplementedError, OSError) as error:
        pytest.skip(f"PyTorch itself cannot: {error}")
    assert_close(USES[use](Model(nt, name, **options), *normal(SHAPE)), expected)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("use", USES)
def test_every_module(use, name):
    compare(use, name)


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("use", [use for use in USES if use != "strides"])
def test_in_place(use, name):
    compare(use, name, inplace=True)


def test_the_transforms_keep_our_tails():
    x = torch.tensor([-10.0])
    slope = torch.tensor([-7.6184e-22])
    for found in (func.vmap(func.grad(nt.gelu))(x), func.jacfwd(nt.gelu)(x)[0]):
        assert_close(found, slope, rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|quantized|quantize_per)")
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f.gelu(torch.nested.nested_tensor([x, x[1:]])).unbind(),
        lambda f, x: f.silu(torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged)).unbind(),
        lambda f, x: f.relu(torch.quantize_per_tensor(x.float(), 0.1, 0, torch.qint8)).dequantize(),
        lambda f, x: f.relu(x.to_sparse()),
        lambda f, x: f.relu((x * 9).long()),
        lambda f, x: f.tanh(x * 1j),
        lambda f, x: f.hardshrink(x, -1.0),
        lambda f, x: f.local_response_norm(x[None], 2, -0.01),
    ],
)
def test_what_only_pytorch_takes(call):
    (x,) = normal((3, 4))
    assert_close(call(nt, x), call(nn.functional, x))


@pytest.mark.heavy
@needs_torch("2.5", "has DTensor in public")
def test_a_distributed_tensor(python, tmp_path):
    code = f"""
import torch, torch.distributed as dist, nonlin.torch as nt
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
x = torch.randn(4, 6)
sharded = distribute_tensor(x, DeviceMesh("cpu", [0]), [Shard(0)]).requires_grad_()
y = nt.softmax(nt.gelu(sharded), -1)
y.square().sum().backward()
print(torch.allclose(y.full_tensor(), torch.nn.functional.gelu(x).softmax(-1)))
dist.destroy_process_group()
"""
    assert python(code) == "True"


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=needs_torch("2.6", "has that exporter"))]
)
def test_onnx_export(dynamo, tmp_path):
    import onnxruntime

    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.SiLU(inplace=True), nn.Softmax(-1)).eval()
    x, path = torch.randn(2, 4), str(tmp_path / "model.onnx")
    expected = model(x)
    nt.swap(model)
    torch.onnx.export(
        model,
        (x,),
        path,
        input_names=["x"],
        **({"dynamo": dynamo} if torch.__version__ >= "2.5" else {}),
    )
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(found), expected)
