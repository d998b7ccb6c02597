"""`optimize` goes by what a module computes, and leaves one that only looks right."""

import copy
import weakref
from unittest import mock

import nonlin.torch as nt
import pytest
import torch
from nonlin.torch._optimize import gates
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

WIDTH = 16


def scaled(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class LlamaRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(WIDTH)), 1e-6, formula
        self.seen, self.dropout = [], 0.0

    def forward(self, x):
        return self.formula(self, x)


class Whitener(LlamaRMSNorm):
    pass


class LlamaMLP(nn.Module):
    def __init__(self, formula=lambda m, gate, up: m.act_fn(gate) * up):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24)
        self.down_proj, self.act_fn, self.formula = nn.Linear(24, WIDTH), nn.SiLU(), formula
        self.dropout = 0.0

    def forward(self, x):
        return self.down_proj(self.formula(self, self.gate_proj(x), self.up_proj(x)))


WRONG_NORMS = {
    "eps outside": lambda m, x: m.weight * x / (x.square().mean(-1, True).sqrt() + m.eps),
    "another eps": lambda m, x: m.weight * scaled(x, 2 * m.eps),
    "unbiased": lambda m, x: (
        m.weight * (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + m.eps).sqrt()
    ),
    "weight squared": lambda m, x: m.weight**2 * scaled(x, m.eps),
    "weight first": lambda m, x: scaled(m.weight * x, m.eps),
    "clamp": lambda m, x: m.weight * scaled(x.clamp(-9e3, 9e3), m.eps),
    "groups": lambda m, x: m.weight * scaled(x.unflatten(-1, (2, -1)), m.eps).flatten(-2),
    "detached": lambda m, x: m.weight * x * (x.detach().square().mean(-1, True) + m.eps).rsqrt(),
    "dropout": lambda m, x: F.dropout(m.weight * scaled(x, m.eps), 0.1, m.training),
    "only in training": lambda m, x: m.weight * (scaled(x, m.eps) if m.training else x),
    "keeps a record": lambda m, x: m.seen.append(x.shape) or m.weight * scaled(x, m.eps),
    "raises": lambda m, x: m.weight * scaled(x, m.eps).view(2, 5, WIDTH),
}
WRONG_GATES = {
    "clamped gate": lambda m, gate, up: m.act_fn(gate.clamp(max=7)) * up,
    "clamped value": lambda m, gate, up: m.act_fn(gate) * up.clamp(-9e3, 9e3),
    "sets a penalty": lambda m, gate, up: setattr(m, "penalty", up.sum()) or m.act_fn(gate) * up,
    "shifted": lambda m, gate, up: m.act_fn(gate) * (up + 1),
    "sum": lambda m, gate, up: m.act_fn(gate) + up,
    "other slope": lambda m, gate, up: gate * torch.sigmoid(1.001 * gate) * up,
    "detached": lambda m, gate, up: m.act_fn(gate).detach() * up,
    "dropout": lambda m, gate, up: F.dropout(m.act_fn(gate) * up, 0.1, m.training),
}


def outcome(module, x):
    torch.manual_seed(0)
    y = module(x.requires_grad_())
    return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()], materialize_grads=True)


def optimized(module):
    """Returns the report, once the module has been seen to compute the same."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    before, x = copy.deepcopy(module), torch.randn(2, 5, WIDTH)
    report = nt.optimize(module)
    assert_close(outcome(module, x), outcome(before, x), rtol=1e-4, atol=1e-4)
    return report


@pytest.mark.parametrize(
    ("kind", "formula"),
    [pytest.param(LlamaRMSNorm, f, id=f"norm, {name}") for name, f in WRONG_NORMS.items()]
    + [pytest.param(LlamaMLP, f, id=f"gate, {name}") for name, f in WRONG_GATES.items()],
)
def test_it_is_left_with_a_reason(kind, formula):
    report = optimized(module := kind(formula))
    assert type(module) is kind
    assert report.left[""] in str(report)


@pytest.mark.parametrize(
    ("module", "replacement"),
    [
        (Whitener(lambda m, x: m.weight * scaled(x, m.eps)), "rms_norm"),
        (Whitener(lambda m, x: (1 + m.weight) * scaled(x, m.eps)), "rms_norm with 1 + weight"),
        (Whitener(lambda m, x: m.weight * scaled(x - x.mean(-1, True), m.eps)), "layer_norm"),
        (LlamaMLP(lambda m, gate, up: gate * F.gelu(up)), "gated MLP with gelu"),
        (LlamaMLP(lambda m, gate, up: up * gate.sigmoid()), "gated MLP with sigmoid"),
        (nn.RMSNorm(WIDTH), "nonlin's RMSNorm"),
        (nn.PReLU(), "nonlin's PReLU"),
    ],
)
def test_it_is_found_under_any_name(module, replacement):
    assert optimized(module).replaced[""] == replacement


def test_later_changes_to_a_module_take_effect():
    norm, mlp = Whitener(lambda m, x: m.weight * scaled(x, m.eps)), LlamaMLP()
    nt.optimize(nn.Sequential(norm, mlp))
    norm.eps, mlp.act_fn, x = 5.0, nn.Tanh(), torch.randn(3, WIDTH)
    assert_close(norm(x), scaled(x, 5.0))
    assert_close(mlp(x), mlp.down_proj(mlp.gate_proj(x).tanh() * mlp.up_proj(x)))


@pytest.mark.parametrize(
    "module",
    [
        Whitener(lambda m, x: F.dropout(m.weight * scaled(x, m.eps), m.dropout)),
        LlamaMLP(lambda m, gate, up: F.dropout(m.act_fn(gate) * up, m.dropout)),
    ],
)
def test_a_setting_that_had_no_effect_may_get_one(module):
    untouched, x = copy.deepcopy(module), torch.randn(3, WIDTH)
    assert "" in nt.optimize(module).replaced
    module.dropout = untouched.dropout = 0.5
    assert_close(outcome(module, x), outcome(untouched, x))


def test_the_check_leaves_no_trace_in_a_list():
    nt.optimize(norm := LlamaRMSNorm(WRONG_NORMS["keeps a record"]))
    assert norm.seen == []


def test_the_check_fires_no_hook_and_a_call_fires_all():
    mlp, called = LlamaMLP(), []
    for name, child in mlp.named_children():
        child.register_forward_hook(lambda *_, name=name: called.append(name))
    everywhere = nn.modules.module.register_module_forward_hook(lambda *_: called.append("any"))
    with everywhere:
        assert "gated" in nt.optimize(mlp).replaced[""]
    assert not called
    mlp(torch.randn(3, WIDTH))
    assert called == ["gate_proj", "up_proj", "act_fn", "down_proj"]


def test_a_patched_forward_and_a_swapped_module_are_left():
    model = nn.Sequential(nn.LayerNorm(WIDTH), nt.GELU())
    model[0].forward = torch.neg
    report = nt.optimize(model)
    assert (report.replaced, list(report.left)) == ({}, ["0", "1"])


def test_it_works_in_any_mode_and_before_the_weights_exist():
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert "gated" in nt.optimize(LlamaMLP().half()).replaced[""]


def test_the_report_groups_the_layers():
    model = nn.Sequential(nn.GELU(), nn.GELU(), LlamaRMSNorm(WRONG_NORMS["clamp"]))
    assert str(nt.optimize(model)).splitlines() == [
        "replaced  count  by",
        "*             2  nonlin's GELU",
        "",
        "left      count  because",
        "2             1  it computes neither an RMS norm nor a layer norm",
    ]


def test_it_takes_a_module():
    with pytest.raises(TypeError, match=r"^optimize: model is a dict"):
        nt.optimize({})


@pytest.mark.parametrize("bias", [False, True])
def test_a_gated_mlp_does_not_keep_its_product(bias):
    theirs, x, products = LlamaMLP(), torch.randn(2, 5, WIDTH, requires_grad=True), []
    theirs.down_proj = nn.Linear(24, WIDTH, bias)
    nt.optimize(ours := copy.deepcopy(theirs))

    def gated(*arguments, run=gates._gated):
        products.append(weakref.ref((product := run(*arguments)).untyped_storage()))
        return product

    def second_derivatives(mlp):
        loss = mlp(x).square().sum()
        assert not any(product() for product in products[:1])
        first = torch.autograd.grad(loss, list(mlp.parameters()), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), x)

    with mock.patch.object(gates, "_gated", gated):
        assert_close(second_derivatives(ours), second_derivatives(theirs), rtol=1e-4, atol=1e-5)
    assert len(products) > 1


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_gated_mlp_does_not_keep_the_result_of_a_norm(is_overwritten):
    theirs = nn.Sequential(Whitener(lambda m, x: m.weight * scaled(x, m.eps)), LlamaMLP())
    nn.init.normal_(theirs[0].weight)
    nt.optimize(ours := copy.deepcopy(theirs))
    x = torch.randn(2, 5, WIDTH, requires_grad=True)

    def derivatives(model):
        y = model[0](x)
        loss = model[1](y.mul_(2) if is_overwritten else y).square().sum()
        storage = weakref.ref(y.untyped_storage())
        del y
        assert (storage() is None) == (model is ours and not is_overwritten)
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), x)

    assert_close(derivatives(ours), derivatives(theirs), rtol=1e-4, atol=1e-4)


def test_a_norm_is_not_computed_again_from_an_overwritten_input():
    norm, mlp = Whitener(lambda m, x: m.weight * scaled(x, m.eps)), LlamaMLP()
    nt.optimize(nn.Sequential(norm, mlp))
    x = torch.randn(3, WIDTH, requires_grad=True).clone()
    x += mlp(norm(x))
    with pytest.raises(RuntimeError, match="overwritten"):
        torch.autograd.grad(x.sum(), mlp.up_proj.weight)
