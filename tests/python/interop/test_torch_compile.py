"""torch.compile, and whatever else has to see nonlin as an operator."""

import io
import json
from pathlib import Path

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from planning import often
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_support import CALLS, leaves, needs_torch, normal

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)",
    "ignore:Guards may run slower on Python 3.13.0",
)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class OperatorCalls(TorchDispatchMode):
    def __init__(self, text=None):
        super().__init__()
        self.calls, self.text = [], text

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "nonlin":
            args = (self.text or args[0], *args[1:])
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def opcheck(function, tensors, **options):
    with OperatorCalls() as seen:
        function(*tensors)
    ((operator, (text, arguments)),) = seen.calls
    arguments = [t.detach().requires_grad_(t.requires_grad) for t in arguments]
    torch.library.opcheck(operator, (text, arguments), **options)


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    function, shapes = CALLS[name]
    tensors = leaves(*shapes)
    opcheck(function, tensors)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last).bfloat16(),
        lambda x: x.chunk(2, -1)[1].permute(3, 0, 2, 1),
        lambda x: x[:1].expand(3, -1, -1, -1).permute(3, 2, 1, 0),
        lambda x: x[:, 1:2].transpose(1, 3).int(),
        lambda x: x[:, :0],
    ],
)
def test_the_operator_lays_its_result_out_as_promised(view):
    x = view(normal((2, 3, 4, 6))[0])
    with OperatorCalls():
        y = nl.gelu(x)
    assert torch.equal(y, nl.gelu(x))
    assert y.stride() == torch.empty_like(x).stride()


def assert_compiles_alike(compiled, function, *inputs):
    def results(f):
        y = f(*inputs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        return y, torch.autograd.grad(y.square().sum(), wanted)

    torch.testing.assert_close(results(compiled), results(function))


def network(x, weight, labels):
    h = nt.local_response_norm(nt.silu(x * 2, inplace=True), 2, alpha=0.5)
    a, b = nt.relu(nt.gelu(h, approximate="tanh") - 0.1, True).flatten(1).chunk(2, 1)
    logits = nt.bilinear(nl.elu(a, 0.5), nl.softmax(b), weight)
    return nt.cross_entropy(logits, labels) + nt.cross_entropy(logits, nt.softmax(logits, 1))


def network_inputs(batch):
    return *leaves((batch, 4, 3), (5, 6, 6)), torch.arange(batch)


@pytest.mark.heavy
def test_inductor():
    compiled = torch.compile(network, fullgraph=True)
    assert_compiles_alike(compiled, network, *network_inputs(3))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.heavy
def test_inductor_keeps_an_input_that_its_graph_overwrites():
    compiled = torch.compile(nt.ELU(inplace=True), fullgraph=True)
    assert_compiles_alike(lambda x: compiled(x * 1), nt.elu, *leaves((9,)))


@needs_torch("2.6", "set_stance is newer")
@pytest.mark.heavy
def test_one_graph_serves_every_batch_size():
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_compiles_alike(compiled, network, *network_inputs(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_alike(compiled, network, *network_inputs(4))


def test_every_module_compiles():
    arguments = {"Threshold": (0.1, 2.0), "Softmax": (1,), "LogSoftmax": (1,)}
    arguments |= {"LocalResponseNorm": (3,), "LayerNorm": (4,), "RMSNorm": (4,), "Softmin": (1,)}
    names = [n for n in nt.__all__ if n[0].isupper() and not n.endswith(("Bilinear", "Loss"))]
    modules = [getattr(nt, name)(*arguments.get(name, ())).double() for name in names]

    def model(x):
        return torch.cat([module(x) for module in modules], -1)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_compiles_alike(compiled, model, *leaves((2, 3, 4)))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_parameter_may_change(dynamic):
    def model(x, alpha):
        return nt.softplus(nt.elu(x * 1, alpha, inplace=True), alpha, threshold=alpha)

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    (x,) = normal((9,))
    for alpha in (0.5, 1.5, -2.5):
        torch.testing.assert_close(compiled(x.requires_grad_(), alpha), model(x, alpha))


def test_compiled_code_overwrites_its_input():
    (x,) = normal((9,))
    expected = nt.mish(x)
    with torch.inference_mode():
        torch.compile(nt.Mish(inplace=True), fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(x, expected)


def test_compiled_under_autocast():
    def model(x):
        return nt.cross_entropy(nt.gelu(x @ x.T), torch.arange(3))

    x = normal((3, 4))[0].float().requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        assert compiled(x).dtype is torch.float32
        assert_compiles_alike(compiled, model, x)


@pytest.mark.parametrize("library", [nt, nl])
def test_compiled_code_notices_that_it_is_given_another_function(library):
    (x,) = normal((2, 3))
    compiled = torch.compile(lambda f, x: f(x), fullgraph=True, backend="aot_eager")
    for function in (library.relu, library.gelu, library.tanh):
        assert torch.equal(compiled(function, x), function(x))


def test_a_mirrored_function_compiled_alone_follows_autocast():
    compiled = torch.compile(nt.cross_entropy, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        assert compiled(torch.ones(2, 3).bfloat16(), torch.tensor([0, 2])).dtype is torch.float32


def test_other_defaults_compile_once_allowed():
    activation = torch.compiler.allow_in_graph(nl.leaky_relu.with_params(alpha=0.3))
    compiled = torch.compile(lambda x: activation(x), fullgraph=True, backend="aot_eager")
    assert_compiles_alike(compiled, activation, *leaves((9,)))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_derivative_runs_outside_the_graph():
    def model(x):
        return nl.gelu.backward(x.sin(), x=x) + nl.softmax.backward(x, y=x)

    assert_compiles_alike(torch.compile(model, backend="aot_eager"), model, *leaves((9,)))


def small_model():
    return nn.Sequential(nt.ELU(0.5), nt.LogSoftmax(1))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace the builtin")
def test_a_call_that_has_a_plan_runs_between_graphs():
    def gradients(x):
        y = nt.tanh(nl.tanh.backward(x, x=x))
        return torch.autograd.grad(y.square().sum(), x)

    (x,) = leaves((9,))
    expected = often(lambda: gradients(x))
    torch.testing.assert_close(torch.compile(gradients, backend="eager")(x), expected)


def test_an_exported_program_can_be_saved_and_trained():
    x, other = leaves((2, 3), (2, 3))
    file = io.BytesIO()
    torch.export.save(torch.export.export(small_model(), (x.detach(),)), file)
    assert_compiles_alike(torch.export.load(file).module(), small_model(), other)


#: What saved programs hold, by the release that wrote it. Add to this file, and never change it.
STORED_CALLS = json.loads((Path(__file__).parents[1] / "data/stored_calls.json").read_text())


@pytest.mark.parametrize(
    ("name", "text"), [call for release in STORED_CALLS.values() for call in release.items()]
)
def test_a_call_from_a_saved_program_still_runs(name, text):
    function, shapes = CALLS[name]
    tensors = normal(*shapes)
    with OperatorCalls(text) as seen:
        results = function(*tensors)
    assert len(seen.calls) == 1
    torch.testing.assert_close(results, function(*tensors), rtol=0, atol=0)


def test_a_trace_does_not_take_the_result_for_a_constant():
    x, other = leaves((2, 3), (4, 3))
    assert_compiles_alike(torch.jit.trace(small_model(), x.detach()), small_model(), other)
