"""The logits of a model whose loss is fused, which are computed when first read."""

import copy
import functools
import gc
import pickle
import weakref

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from small_models import (
    LABELS,
    TOKENS,
    VOCABULARY,
    assert_agree,
    assert_fused,
    counting_reads,
    gradients,
    pair,
    small_model,
    step,
)
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.heavy


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, dy: dy * 2)


def overwritten(logits):
    earlier, view = logits * 3, logits.view(-1, VOCABULARY)
    logits[..., 0] = 1
    return earlier + logits + view.view_as(logits)


def past_the_subclass(write):
    """These calls hand the tensor itself to autograd, and ask no subclass."""

    def use(logits):
        write(logits)
        squared = checkpoint(torch.square, logits, use_reentrant=True)
        return Doubled.apply(logits) + squared + torch.vmap(torch.sin)(logits)

    return use


def with_other_data(logits):
    logits.data = logits.data / 2
    return logits + F.cross_entropy(logits.mT, LABELS)


def written_part(logits):
    earlier, last, again = logits * 2, logits[0, -1], logits[0, -2:]
    last.div_(3)
    return earlier + logits * 3 + again.sum(0)


def gradient_at_them(logits):
    logits.retain_grad()
    result = (logits * 2).sin() + logits.cos()
    [gradient] = torch.autograd.grad(result.sum(), logits, retain_graph=True)
    return result * gradient


def as_a_leaf(logits):
    leaf, parameter = logits.detach().requires_grad_(), torch.nn.Parameter(logits.detach())
    (leaf * parameter).sin().sum().backward()
    return logits * leaf.grad * parameter.grad


def reshaped_in_place(logits):
    logits.unsqueeze_(0)
    logits.transpose_(1, 2)
    return logits.reshape(logits.shape[1], -1).cumsum(0) / 10


def in_inference_mode(logits):
    with torch.inference_mode():
        rows = logits.detach().view(-1, VOCABULARY) * 2
    return logits * rows.clone().view_as(logits)


def compiled(logits):
    whole = torch.compile(lambda x: x.cos() * 2, backend="aot_eager", fullgraph=True)
    sine = torch.compile(lambda x: x[:, 1:].sin().sum(1, True), backend="aot_eager")
    return sine(logits) + whole(logits[:, -1:]) + whole(logits)


USES = {
    "index": lambda logits: logits[..., -1],
    "list": lambda logits: torch.cat([logits, logits.float()]),
    "custom function": Doubled.apply,
    "overwritten": overwritten,
    "divided, then a custom function": past_the_subclass(lambda logits: logits.div_(2)),
    "masked, then a custom function": past_the_subclass(lambda logits: logits[..., 5].zero_()),
    "gradient at them": gradient_at_them,
    "as a leaf": as_a_leaf,
    "reshaped in place": reshaped_in_place,
    "in inference mode": in_inference_mode,
    "compiled": compiled,
    "shared": lambda logits: logits * logits.detach().share_memory_(),
    "a scaled sum": lambda logits: torch.add(torch.ones(VOCABULARY), logits, alpha=2).sin(),
    "other data": with_other_data,
    "a long chain": lambda logits: functools.reduce(lambda z, _: z[:], range(1200), logits).sin(),
    "a part, written to": written_part,
    "nonlin": lambda logits: nl.softmax(logits)[..., 0] + nt.gelu(logits).sum(),
    "first without a gradient": lambda logits: logits * torch.no_grad()(torch.mean)(logits),
    "numpy": lambda logits: logits * torch.tensor(logits.detach().numpy()),
    "list of numbers": lambda logits: logits * logits.tolist()[1][2][3],
    "pickle": lambda logits: logits * pickle.loads(pickle.dumps(logits.detach())),
    "deepcopy": lambda logits: logits * copy.deepcopy(logits.detach()),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("family", ["phi", "granite"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_they_behave_as_a_plain_tensor(use, family):
    def run(model):
        outputs = model(TOKENS, labels=LABELS)
        result = use(outputs.logits)
        (outputs.loss + result.mean()).backward()
        return {"result": result.detach() + 0, **gradients(model)}

    with counting_reads() as reads:
        assert_agree(*map(run, pair(family, num_hidden_layers=0)))
    assert reads.call_count == 1


def test_a_hook_on_them_sees_what_is_computed_from_them():
    def run(model):
        logits = model(TOKENS, labels=LABELS).logits
        logits.register_hook(torch.neg)
        logits.double().tanh().mean().backward()
        return gradients(model)

    assert_agree(*map(run, pair()))


def test_their_description_and_casts_compute_nothing():
    from accelerate.utils import convert_to_fp32

    model = pair("gemma2")[0].bfloat16()
    with counting_reads() as reads:
        outputs = model(TOKENS[:3], labels=LABELS[:3])
        assert (outputs.logits.dtype, outputs.logits.requires_grad) == (torch.bfloat16, True)
        logits = convert_to_fp32(outputs).logits.to("cpu", torch.float64).detach()
        assert (logits.shape, logits.dtype, len(logits)) == ((3, 32, VOCABULARY), torch.float64, 3)
        outputs.loss.backward()
        assert reads.call_count == 0
        assert repr(logits).startswith("tensor([[[")
        assert reads.call_count == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model.lm_head.weight.data[5, 5].neg_(),
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: model.lm_head.weight.data.mul_(2.0**16),
    ],
    ids=["sgd", "fused", "data", "sign", "scale"],
)
@pytest.mark.parametrize("is_trained", [True, False])
def test_they_can_be_read_after_the_weight_has_changed(change, is_trained):
    def run(model):
        model(TOKENS, labels=LABELS).loss.backward()
        with torch.set_grad_enabled(is_trained):
            outputs = model(TOKENS, labels=LABELS)
        kept = outputs.logits.detach().cpu().clone()
        if is_trained:
            outputs.loss.backward()
        change(model)
        return {"loss": F.cross_entropy(kept.mT, LABELS), "kept": kept + 0}

    assert_agree(*map(run, pair(num_hidden_layers=0)))


@pytest.mark.parametrize("way", ["grad", "inputs", "retain_grad", "hook"])
def test_the_gradient_of_the_loss_at_them(way):
    def run(model):
        outputs, seen = model(TOKENS, labels=LABELS), []
        logits, loss = outputs.logits, outputs.loss + outputs.logits.logsumexp(-1).square().mean()
        if way == "grad":
            return {"dz": torch.autograd.grad(loss, logits)[0]}
        if way == "hook":
            logits.register_hook(lambda dz: seen.append(dz) or -dz)
        elif way == "retain_grad":
            logits.retain_grad()
        loss.backward(inputs=[logits] if way == "inputs" else None)
        return {"dz": seen[0] if seen else logits.grad, **gradients(model)}

    for family in ("gemma2", "phi"):
        assert_agree(*map(run, pair(family, num_hidden_layers=0)))


@pytest.mark.parametrize("of", [torch.detach, lambda z: z, lambda z: z.double()[1:].mT])
def test_another_tensor_may_take_their_memory(of):
    def run(model):
        logits, kept = of(model(TOKENS).logits), torch.zeros(1)
        kept.data = logits
        kept.mul_(2)
        return {"kept": kept.clone(), "logits": logits.detach() + 0}

    assert_agree(*map(run, pair(num_hidden_layers=0)))


def test_fuse_loss_false_builds_them():
    report = nt.optimize(model := small_model(), fuse_loss=False)
    assert type(model(TOKENS, labels=LABELS).logits) is torch.Tensor
    assert report.left == {"": "its logits are built, as fuse_loss is False"}


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": TOKENS.flip(0).contiguous()},
        {"return_dict": False},
        {"ignore_index": int(TOKENS[0, 5]), "labels": TOKENS},
        {"logits_to_keep": 25, "labels": LABELS[:, -25:]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_arguments_of_the_loss(arguments):
    ours, theirs = pair()
    assert_fused(ours, step(theirs, **arguments), **arguments)


def test_twice_the_scored_tokens_halve_the_loss():
    model, scored = pair()[0], int((LABELS[:, 1:] != -100).sum())
    assert_close(step(model, num_items_in_batch=2 * scored)["loss"] * 2, step(model)["loss"])


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_a_loss_function_of_ones_own(is_before):
    def with_z_loss(logits, labels, **_):
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        return loss + logits.logsumexp(-1).square().mean()

    ours, theirs = small_model(), small_model()
    if not is_before:
        nt.optimize(ours)
    ours.loss_function = theirs.loss_function = with_z_loss
    if is_before:
        nt.optimize(ours)
    with counting_reads() as reads:
        assert_agree(step(ours), step(theirs))
    assert not reads.call_count


@pytest.mark.parametrize("part", ["lm_head", "model.layers.0.mlp.act_fn", "model.norm"])
@pytest.mark.parametrize(
    "add_hook",
    [
        lambda module: module.register_forward_hook(lambda _, __, y: y.sin()),
        lambda module: module.register_forward_pre_hook(lambda _, args: args[0].sin()),
        lambda module: module.register_full_backward_hook(lambda _, dx, __: (-dx[0],)),
    ],
    ids=["forward", "pre", "backward"],
)
def test_a_hook_on_a_fused_part_takes_effect(part, add_hook):
    models = pair()
    for model in models:
        add_hook(model.get_submodule(part))
    assert_agree(*map(step, models))


def test_the_outputs_hold_no_reference_cycle():
    model = pair("gemma2")[0]
    gc.disable()
    try:
        logits = model(TOKENS, labels=LABELS).logits
        product = weakref.ref(logits._product)
        logits.sum()
        del logits
        assert product() is None
    finally:
        gc.enable()
