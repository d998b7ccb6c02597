"""Unusual things in a model's own code, which `optimize` has to leave as they are."""

import copy
import random
import signal

import nonlin.torch as nt
import pytest
import torch
from nonlin._interop.torch.private import cpu_multiplies
from small_models import assert_agree, gradients, said
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.code, self.norm = code, nn.LayerNorm(64)
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.code(self, self.first(x))


def probed(m, h):
    y = m.last(m.norm(h).detach())
    h += 1
    return y + h


def negated(m, h):
    return torch.view_as_complex(F.gelu(h).unflatten(-1, (32, 2))).conj().imag * m.norm.weight[:32]


def through_float8(m, h):
    y = h * (h.square().mean(-1, True) + 1).rsqrt()
    return m.last(y.to(torch.float8_e4m3fn).float())


def shifted(m, h):
    h[:, :-1] += m.last(h[:, 1:])
    return h


def outer_product(m, h):
    return torch.einsum("bij,bij->bij", h.float() / 3, h.float())


@pytest.mark.parametrize(
    ("code", "is_cast"),
    [(c, False) for c in (probed, negated, through_float8)]
    + [(shifted, True), (outer_product, True)],
)
def test_the_same_results(code, is_cast):
    def run(model):
        with torch.autocast("cpu", enabled=is_cast):
            y = model(x)
        y.float().square().mean().backward()
        return {"y": y.detach(), **gradients(model)}

    theirs, x = Model(code), torch.randn(8 if is_cast else 64, 32, 64)
    nt.optimize(ours := copy.deepcopy(theirs))
    assert_agree(run(ours), run(theirs), 2e-2 if is_cast else 2e-5)


@pytest.mark.skipif(cpu_multiplies(torch.bfloat16), reason="PyTorch makes these products")
def test_autocast_keeps_one_cast_of_a_weight_that_is_used_often():
    nt.optimize(model := Model(lambda m, h: m.last(m.last(m.last(h)))))
    casts = set()

    def pack(tensor):
        if tensor.shape == (64, 64):
            casts.add(tensor.data_ptr())
        return tensor

    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        y = model(torch.randn(256, 64))
    assert (len(casts), y.dtype, "float32" in said(model)) == (1, torch.bfloat16, True)


def test_a_bad_label_gets_pytorchs_error():
    nt.optimize(model := Model(lambda m, h: F.cross_entropy(h, torch.full([len(h)], 64))))
    with pytest.raises(IndexError, match="out of bounds"):
        model(torch.randn(4096, 64))
    assert "cross_entropy" in said(model)


def test_the_classs_own_hook_for_subclasses_does_not_run_again():
    known = []

    class Base(nn.Sequential):
        def __init_subclass__(cls, scale):
            cls.scale = scale
            known.append(cls)

    class Scaled(Base, scale=8):
        pass

    nt.optimize(model := Scaled(nn.ReLU()))
    assert (model.scale, known) == (8, [Scaled])


@pytest.mark.heavy
def test_it_goes_on_working_after_ctrl_c_at_any_moment():
    nt.optimize(model := Model(lambda m, h: m.last(F.gelu(m.norm(h)))))
    x, draws = torch.randn(2048, 64), random.Random(0)
    former = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, draws.uniform(1e-4, 2e-3))
                for _ in range(1000):
                    model(x)
            model(x)
            assert not torch.overrides._get_current_function_mode_stack()
            assert {"gelu", "layer_norm"} <= said(model)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, former)
