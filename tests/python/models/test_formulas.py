"""`optimize` goes by the calls that a model makes, and leaves a formula that only looks right."""

import copy
import math

import nonlin.torch as nt
import pytest
import torch
from small_models import assert_agree, said
from torch import nn
from torch.nn import functional as F

WIDTH = 64


def scaled(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class LlamaRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(WIDTH)), 1e-6, formula
        self.seen = []

    def forward(self, x):
        return self.formula(self, x)


class LlamaMLP(nn.Module):
    def __init__(self, formula=lambda m, gate, up: m.act_fn(gate) * up):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48)
        self.down_proj, self.act_fn, self.formula = nn.Linear(48, WIDTH), nn.SiLU(), formula

    def forward(self, x):
        return self.down_proj(self.formula(self, self.gate_proj(x), self.up_proj(x)))


ROOT = math.sqrt(2 / math.pi)
#: Each with what has to be fused in it, if anything.
NORMS = {
    "llama": (lambda m, x: m.weight * scaled(x, m.eps), "rms_norm"),
    "offset": (lambda m, x: scaled(x, m.eps) * (1 + m.weight), "rms_norm"),
    "centred": (lambda m, x: m.weight * scaled(x - x.mean(-1, True), m.eps), "rms_norm"),
    "divided": (lambda m, x: x / ((x**2).mean([1], True) + 5.0).sqrt() * m.weight, "rms_norm"),
    "power": (lambda m, x: x * torch.pow((x * x).mean(-1, keepdim=True) + 1, -0.5), "rms_norm"),
    "wider": (lambda m, x: m.weight * scaled(x.double(), m.eps).float(), "rms_norm"),
    "weight first": (lambda m, x: scaled(m.weight * x, m.eps), "rms_norm"),
    "two weights": (lambda m, x: m.weight * (m.weight * scaled(x, m.eps)), "rms_norm"),
    "gelu": (lambda m, x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))), "gelu_tanh"),
    "fast gelu": (
        lambda m, x: 0.5 * x * (1.0 + (x * 0.7978845608 * (1.0 + 0.044715 * x * x)).tanh()),
        "gelu_tanh",
    ),
    "erf": (lambda m, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2))), "gelu"),
    "quick gelu": (lambda m, x: x * torch.sigmoid(1.702 * x), "swish"),
    "another cube": (lambda m, x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.05 * x**3))), None),
    "another offset": (lambda m, x: x * 0.5 * (2 + torch.erf(x / math.sqrt(2))), None),
    "normalize": (lambda m, x: F.normalize(x, dim=-1) * 8 * m.weight, None),
    "eps outside": (lambda m, x: x / ((x.square().mean(-1, True) + 1).sqrt() + 1), None),
    "eps twice": (lambda m, x: x * torch.add(x.square().mean(-1, True), 1, alpha=2).rsqrt(), None),
    "columns": (lambda m, x: x * (x.square().mean(0, True) + m.eps).rsqrt(), None),
    "another x": (lambda m, x: x.sin() * (x.square().mean(-1, True) + m.eps).rsqrt(), None),
    "detached": (lambda m, x: x * (x.detach().square().mean(-1, True) + 1).rsqrt(), None),
    "detached in place": (lambda m, x: x * (x.square().mean(-1, True) + 1).rsqrt().detach_(), None),
    "changed in place": (lambda m, x: x * (x.square().mean(-1, True) + 1).mul_(2).rsqrt(), None),
    "changed unseen": (lambda m, x: x * doubled(x.square().mean(-1, True) + 1).rsqrt(), None),
    "hooked": (lambda m, x: x * hooked((x.square().mean(-1, True) + 1).rsqrt()), None),
    "held": (
        lambda m, x: m.seen.append(r := (x.square().mean(-1, True) + 1).rsqrt()) or x * r,
        None,
    ),
}
GATES = {
    "silu": (lambda m, gate, up: m.act_fn(gate) * up, "gated"),
    "exchanged": (lambda m, gate, up: gate * F.gelu(up), "gated"),
    "tanh form": (lambda m, gate, up: F.gelu(gate, approximate="tanh") * (up + 1), "gated"),
    "other slope": (lambda m, gate, up: gate * torch.sigmoid(1.1 * gate) * up, "gated"),
    "clamped": (lambda m, gate, up: m.act_fn(gate.clamp(max=1)) * up, "gated"),
    "sum": (lambda m, gate, up: m.act_fn(gate) + up, None),
    "broadcast": (lambda m, gate, up: m.act_fn(gate) * up[:1], None),
    "detached": (lambda m, gate, up: m.act_fn(gate).detach() * up, None),
    "hooked": (lambda m, gate, up: hooked(m.act_fn(gate)) * up, None),
}


def doubled(tensor):
    tensor.data.mul_(2)
    return tensor


def hooked(tensor):
    tensor.register_hook(torch.neg)
    return tensor


def models(module):
    torch.manual_seed(0)
    theirs = nn.Sequential(module, nn.Linear(WIDTH, WIDTH))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.2)
    nt.optimize(ours := copy.deepcopy(theirs))
    return ours, theirs


def rows():
    x = torch.randn(4096, WIDTH, generator=torch.Generator().manual_seed(0))
    x[5] = 0
    return x.requires_grad_()


def derivatives(model):
    x = rows()
    y, inputs = model(x), {"x": x, **dict(model.named_parameters())}
    options = {"materialize_grads": True, "create_graph": True}
    first = torch.autograd.grad(y.sin().sum(), list(inputs.values()), **options)
    (second,) = torch.autograd.grad(first[-2].square().sum(), x)
    return {"y": y, **dict(zip(inputs, first, strict=True))}, {"second": second}


@pytest.mark.parametrize(
    ("kind", "formula", "fused"),
    [pytest.param(LlamaRMSNorm, *case, id=name) for name, case in NORMS.items()]
    + [pytest.param(LlamaMLP, *case, id=f"gate, {name}") for name, case in GATES.items()],
)
def test_a_formula_keeps_its_derivatives(kind, formula, fused):
    ours, theirs = models(kind(formula))
    for found, expected in zip(derivatives(ours), derivatives(theirs), strict=True):
        assert_agree(found, expected, 1e-4)
    assert fused in said(ours) if fused else "fused" not in said(ours)


def test_a_gradient_at_a_step_that_a_hook_has_caught():
    def at_activation(model):
        caught = []
        model[0].act_fn.register_forward_hook(lambda _, __, y: caught.append(y))
        return {"dy": torch.autograd.grad(model(rows()).square().sum(), caught)[0]}

    assert_agree(*map(at_activation, models(LlamaMLP())))


def test_it_works_in_any_mode_and_before_the_weights_exist():
    with torch.device("meta"):
        model = LlamaMLP()
        with torch.inference_mode(), torch.autocast("cpu"):
            nt.optimize(model)
    model.to_empty(device="cpu")(rows())
    assert "gated" in said(model)


def test_it_takes_a_module():
    with pytest.raises(TypeError, match=r"^optimize: model is a dict"):
        nt.optimize({})
