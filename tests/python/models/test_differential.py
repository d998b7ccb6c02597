"""Models crossed with what people do to them, before `optimize` and after it."""

import contextlib
import copy
import functools
import threading
from unittest import mock

import nonlin.torch as nt
import pytest
import torch
from small_models import LABELS, TOKENS, assert_agree, gradients, report_of, said, small_model
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


class Block(nn.Module):
    """Hand-written, with functions in the place of modules."""

    def __init__(self, norm, first, last):
        super().__init__()
        self.norm, self.first, self.last = norm, first, last
        self.register_buffer("mask", None)
        self.run = lambda function, h: function(h)

    def forward(self, h):
        return h + self.run(self.branch, h)

    def branch(self, h):
        y = F.silu(self.first(self.norm(h)))
        y = y if self.mask is None else y * self.mask
        return self.last(F.dropout(y, 0.1, self.training))


class Subject:
    """A model, its loss, a block of it, a norm in that, and the layer that takes its result."""

    def __init__(self, kind):
        torch.manual_seed(0)
        if kind == "llama":
            self.model = model = small_model(num_hidden_layers=1, use_cache=False)
            self.block = model.model.layers[0]
            self.norm, self.layer = self.block.post_attention_layernorm, self.block.mlp.up_proj
            self.head, self.loss = model.lm_head, lambda: self.model(TOKENS, labels=LABELS).loss
            return
        if kind == "gpt":
            self.block = Block(nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64))
            parts, x = (nn.Embedding(601, 64), self.block, nn.Linear(64, 601)), TOKENS
            self.loss = lambda: F.cross_entropy(self.model(x).transpose(1, 2), LABELS)
        else:
            self.block = Block(nn.GroupNorm(4, 16), *(nn.Conv2d(16, 16, 1) for _ in range(2)))
            parts, x = (
                (nn.Conv2d(3, 16, 1), self.block, nn.Conv2d(16, 3, 1)),
                torch.randn(8, 3, 32, 32),
            )
            self.loss = lambda: F.mse_loss(self.model(x), x)
        self.model, self.head = nn.Sequential(*parts), parts[-1]
        self.norm, self.layer = self.block.norm, self.block.first

    def around(self, context):
        """The forward runs in it."""
        loss = self.loss

        def within():
            with context():
                return loss()

        self.loss = within


def on_result(change):
    def hook(module, args, y):
        change(y)

    return lambda subject: subject.norm.register_forward_hook(hook)


def on_input(change):
    """Of the norm, once its result has been used."""

    def install(subject):
        held = []
        subject.norm.register_forward_pre_hook(lambda _, args: held.append(args[0]))
        subject.layer.register_forward_hook(lambda *_: change(held.pop()) and None)

    return install


def late_write(subject):
    held = []
    subject.norm.register_forward_hook(lambda _, __, y: held.append(y))
    loss = subject.loss
    subject.loss = lambda: (loss(), held.pop().data.mul_(2))[0]


def checkpointed(of_function=False, **options):
    def install(subject):
        block = subject.block
        if of_function and isinstance(block, Block):
            block.run = functools.partial(checkpoint, **options)
        else:
            call = block._call_impl
            block._compiled_call_impl = lambda h, **k: checkpoint(
                functools.partial(call, **k), h, **options
            )

    return install


def keeping(*operators):
    return lambda: checkpoints.create_selective_checkpoint_contexts(list(operators))


def patched_class(subject):
    kind = type(subject.norm)
    subject.around(lambda: mock.patch.object(kind, "forward", lambda self, x: x.sin()))


def patched_instance(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 2


def parametrized_and_not(subject):
    subject.block.gain = nn.Parameter(torch.ones(1))
    for module, name in ((subject.norm, "weight"), (subject.block, "gain")):
        parametrize.register_parametrization(module, name, nn.Tanh())
    loss = subject.loss

    def removed():
        for module, name in ((subject.norm, "weight"), (subject.block, "gain")):
            if parametrize.is_parametrized(module):
                parametrize.remove_parametrizations(module, name)
        return loss()

    subject.loss = removed


def with_lora(subject):
    import peft

    names = [name for name, module in subject.model.named_modules() if module is subject.layer]
    options = {"init_lora_weights": False, "lora_dropout": 0.1, "target_modules": names}
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, **options), subject.model)
    next(subject.model.parameters()).requires_grad_()


def in_a_thread(subject):
    loss = subject.loss

    def run():
        found = []
        thread = threading.Thread(target=lambda: found.append(loss()))
        thread.start()
        thread.join()
        return found[0]

    subject.loss = run


def interrupted_once(subject):
    def interrupt(*_):
        raise KeyboardInterrupt

    loss = subject.loss

    def run():
        with subject.layer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            loss()
        assert_nothing_is_on()
        return loss()

    subject.loss = run


def with_a_penalty(subject):
    """torch.func and autograd inside the forward."""

    def hook(module, args, y):
        slope = torch.func.grad(lambda z: F.silu(z).sum())(y)
        return y + slope * torch.autograd.grad(y.square().sum(), args[0], create_graph=True)[0] / 9

    subject.norm.register_forward_hook(hook)


def stepped_before_the_backward(subject):
    loss = subject.loss
    subject.loss = lambda: (loss(), subject.layer.weight.data.mul_(2))[0]


def compiled(part):
    def install(subject):
        torch.compiler.reset()
        getattr(subject, part).compile(backend="aot_eager")

    return install


DOINGS = {
    "nothing": lambda subject: None,
    "a hook that replaces": lambda s: s.norm.register_forward_hook(lambda _, __, y: y.sin()),
    "a pre-hook": lambda s: s.layer.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "a backward hook": lambda s: s.norm.register_full_backward_hook(lambda _, dx, __: (-dx[0],)),
    "a hook on the head": lambda s: s.head.register_full_backward_hook(lambda _, dx, __: (-dx[0],)),
    "a tensor's hook": on_result(lambda y: y.register_hook(torch.neg)),
    "a write in place": on_result(lambda y: y[..., :8].mul_(2)),
    "a write to data": on_result(lambda y: y.data[..., :8].zero_()),
    "a write by NumPy": on_result(lambda y: y.detach().numpy().__imul__(2)),
    "a write to the storage": on_result(lambda y: y.untyped_storage()[:4096].fill_(0)),
    "a write after the forward": late_write,
    "a look at the input's memory": on_input(lambda x: x.data_ptr()),
    "a write to a weight": stepped_before_the_backward,
    "a patched class": patched_class,
    "a patched norm": lambda subject: patched_instance(subject.norm),
    "a patched block": lambda subject: patched_instance(subject.block),
    "a buffer": lambda subject: subject.block.register_buffer("mask", torch.tensor(0.5)),
    "a dropped weight": lambda s: parametrize.register_parametrization(
        s.head, "weight", nn.Dropout()
    ),
    "spectral_norm": lambda subject: nn.utils.parametrizations.spectral_norm(subject.head),
    "parametrizations removed": parametrized_and_not,
    "a checkpoint": checkpointed(use_reentrant=False),
    "a reentrant checkpoint": checkpointed(use_reentrant=True),
    "a function's checkpoint": checkpointed(True, use_reentrant=False),
    "a function's reentrant checkpoint": checkpointed(True, use_reentrant=True),
    "a selective checkpoint": checkpointed(
        True,
        use_reentrant=False,
        context_fn=keeping(torch.ops.aten.mul.Tensor, torch.ops.aten.mm.default),
    ),
    "offloading": lambda subject: subject.around(torch.autograd.graph.save_on_cpu),
    "a dispatch mode": lambda subject: subject.around(lambda: FlopCounterMode(display=False)),
    "a default device": lambda subject: subject.around(lambda: torch.device("cpu")),
    "swap": lambda subject: nt.swap(subject.model),
    "peft": with_lora,
    "a thread": in_a_thread,
    "Ctrl-C": interrupted_once,
    "derivatives inside": with_a_penalty,
    "a compiled block": compiled("block"),
    "a compiled norm": compiled("norm"),
}


def assert_nothing_is_on():
    assert not torch.overrides._get_current_function_mode_stack()
    torch.func.grad(torch.sum)(torch.ones(1))  # It refuses saved-tensor hooks.


def outcome(kind, changes):
    subject = Subject(kind)
    for change in changes:
        change(subject)
    torch.manual_seed(1)
    loss = subject.loss()
    assert_nothing_is_on()
    loss.backward()
    return subject.model, {"loss": loss.detach(), **gradients(subject.model)}, torch.get_rng_state()


def optimize(subject):
    nt.optimize(subject.model)


@pytest.mark.parametrize("doing", DOINGS)
@pytest.mark.parametrize("kind", ["llama", "gpt", "unet"])
def test_the_same_loss_gradients_and_random_state(kind, doing):
    _, expected, random_state = outcome(kind, [DOINGS[doing]])
    for changes in ([DOINGS[doing], optimize], [optimize, DOINGS[doing]]):
        model, found, state = outcome(kind, changes)
        assert_agree(found, expected, 1e-4)
        assert torch.equal(state, random_state)
        assert report_of(model).replaced or (kind, doing) == ("unet", "a compiled block")


SIXTEEN_BITS = {
    "weights": lambda subject: subject.model.bfloat16(),
    "autocast": lambda subject: subject.around(lambda: torch.autocast("cpu")),
}


@pytest.mark.parametrize("how", SIXTEEN_BITS)
@pytest.mark.parametrize(
    "doing", [name for name in DOINGS if "checkpoint" in name or name == "offloading"]
)
def test_in_16_bits_the_forward_has_the_same_bits_with_any_checkpoint(how, doing):
    _, expected, _ = outcome("gpt", [SIXTEEN_BITS[how], optimize])
    model, found, _ = outcome("gpt", [SIXTEEN_BITS[how], optimize, DOINGS[doing]])
    assert torch.equal(found["loss"], expected["loss"])
    assert_agree(found, expected, 2e-2)
    assert "silu" in said(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_forward_has_the_same_bits_in_any_mode(dtype):
    model, found = small_model(num_hidden_layers=1).model.to(dtype), []
    nt.optimize(model)
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        for is_training in (True, False):
            with mode():
                found.append(model.train(is_training)(TOKENS).last_hidden_state)
            assert "silu" in said(model)
    assert all(torch.equal(each, found[0]) for each in found)


@pytest.mark.parametrize("norm", ["written out", "PyTorch's"])
def test_an_input_that_the_plain_model_does_not_keep_may_be_overwritten(norm):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layer = small_model(num_hidden_layers=1).model.layers[0]
            self.norm = layer.input_layernorm if norm == "written out" else nn.RMSNorm(64)
            self.linear = nn.Linear(64, 4)

        def forward(self, x):
            h = x * 1
            h += self.linear(self.norm(h)).repeat(1, 16)
            return h

    def run(model):
        model(x).float().square().mean().backward()
        return gradients(model)

    theirs, x = Model().bfloat16(), torch.randn(4096, 64).bfloat16().requires_grad_()
    nt.optimize(ours := copy.deepcopy(theirs))
    assert_agree(run(ours), run(theirs), 5e-2)
    assert "rms_norm" in said(ours)


def test_two_threads_share_a_model():
    subject, found = Subject("llama"), {}
    optimize(subject)

    def run(name):
        parameters = dict(subject.model.named_parameters())
        grads = torch.autograd.grad(subject.loss(), list(parameters.values()))
        found[name] = dict(zip(parameters, grads, strict=True))

    threads = [threading.Thread(target=run, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = outcome("llama", [])[1]
    del expected["loss"]
    for name in "ab":
        assert_agree(found[name], expected, 1e-4)
