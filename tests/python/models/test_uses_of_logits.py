"""The uses of an output layer's result that do not build it, in a model of one's own."""

import copy
import weakref
from unittest import mock

import nonlin as nl
import nonlin.torch as nt
import pytest
import torch
from nonlin.torch._optimize.logits import tensor
from nonlin.torch._optimize.logits.product import Product
from nonlin.torch._optimize.report import Entry
from small_models import (
    LABELS,
    TOKENS,
    VOCABULARY,
    assert_agree,
    counting_reads,
    gradients,
    report_of,
)
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

BIAS, WEIGHTS = torch.linspace(-1, 1, VOCABULARY), torch.linspace(0.5, 2, VOCABULARY)
ROWS, TARGETS = (-1, VOCABULARY), LABELS.flatten()


def models(bias=True):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY, bias))
    nt.optimize(ours := copy.deepcopy(theirs))
    return ours, theirs


def log_probs(logits, tokens=TOKENS):
    return logits.log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)


USES = {
    "view": lambda z: F.cross_entropy(z.view(ROWS), TARGETS),
    "transpose": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS, reduction="none"),
    "permute": lambda z: nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)(
        z.permute(0, 2, 1), LABELS
    ),
    "shift": lambda z: F.cross_entropy(z[:, :-1].contiguous().view(ROWS), LABELS[:, 1:].flatten()),
    "mask": lambda z: F.cross_entropy(z[LABELS > 0], LABELS[LABELS > 0], reduction="sum"),
    "cast": lambda z: F.cross_entropy(z.double().reshape(ROWS).clone(), TARGETS),
    "bias, scale and cap": lambda z: F.cross_entropy((3 * ((z / 2 + BIAS) / 3).tanh()).mT, LABELS),
    "nonlin.torch": lambda z: nt.cross_entropy(z.flatten(0, 1), TARGETS),
    "nonlin": lambda z: nl.cross_entropy(z, LABELS, axis=-1, reduction="none"),
    "nll_loss": lambda z: F.nll_loss(F.log_softmax(z.view(ROWS), dim=1), TARGETS),
    "gather": lambda z: log_probs(z.float() / 0.7),
    "gather from a slice": lambda z: log_probs(z[::2, 1:], TOKENS[::2, :-1]),
    "logsumexp": lambda z: torch.logsumexp(z + BIAS, -1, keepdim=True),
    "two biases": lambda z: sum(z.add(other=b).logsumexp(-1) for b in torch.stack([BIAS, WEIGHTS])),
    "argmax": lambda z: z.argmax(-1) + z.mT.argmax(1, keepdim=True)[:, 0] + 0.0,
    "several": lambda z: z.logsumexp(-1) * log_probs(z) + log_probs(z, TOKENS.flip(0)),
    "several, capped": lambda z: (y := z.tanh() * 2).logsumexp(-1) * log_probs(y),
    "detached": lambda z: F.cross_entropy(z.detach().mT, LABELS),
    "last position": lambda z: z[:, -1].softmax(-1),
    "a few rows": lambda z: z[torch.arange(4), torch.tensor([3, 1, 4, 1])] / 2,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_use_gives_the_plain_result_and_builds_nothing(use, mode):
    def run(model):
        with mode():
            result = USES[use](model(TOKENS))
        if result.requires_grad:
            result.square().sum().backward()
        assert type(result) is torch.Tensor
        return {"result": result.detach(), **gradients(model)}

    with counting_reads() as reads:
        assert_agree(*map(run, models()))
    assert not reads.call_count


def test_a_bias_that_is_added_later_gets_its_gradient():
    def run(model):
        model.extra = nn.Parameter(BIAS.clone())
        logits = model.extra + model(TOKENS) * 2
        model.extra.data.zero_()
        F.cross_entropy(logits.mT, LABELS).backward()
        return gradients(model)

    with counting_reads() as reads:
        assert_agree(*map(run, models(bias=False)))
    assert not reads.call_count


@pytest.mark.parametrize("use", ["view", "gather"])
def test_second_derivatives(use):
    def run(model):
        first = torch.autograd.grad(
            USES[use](model(TOKENS)).sum(), model[0].weight, create_graph=True
        )
        first[0].square().sum().backward()
        return gradients(model)

    assert_agree(*map(run, models()), 1e-4)


def test_the_weight_may_be_given_other_memory_before_the_loss():
    def run(model):
        logits = model(TOKENS)
        model[1].weight.data = model[1].weight.data * 2
        return {"loss": USES["view"](logits).detach()}

    assert_agree(*map(run, models()))


def test_a_batch_of_gradients():
    def run(model):
        y, dy = model(TOKENS).std((1, 2))[:2], torch.eye(2)
        return {"dw": torch.autograd.grad(y, model[0].weight, dy, is_grads_batched=True)[0]}

    assert_agree(*map(run, models()))


def test_building_capped_logits_holds_two_arrays_at_most():
    alive, tanh = [], torch.ops.aten.tanh.default

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator in (tanh, torch.ops.aten.mul.Tensor) and type(result) is torch.Tensor:
                alive.append(weakref.ref(result.untyped_storage()))
                assert sum(each() is not None for each in alive) <= 2
            return result

    with torch.no_grad():
        logits = (models()[0](TOKENS) * 0.5).tanh() * 2 * 3
        with Counter():
            logits.max(-1)
    assert len(alive) == 4


def test_bad_labels_get_pytorchs_error():
    with pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(models()[0](TOKENS).view(ROWS), TARGETS + VOCABULARY)


def passes_in_steps(model, use, count):
    """For each step: fused losses, passes for the rows' statistics, and deferred logits built."""
    found = []
    for _ in range(count):
        with (
            mock.patch.object(nl, "linear_cross_entropy", wraps=nl.linear_cross_entropy) as losses,
            mock.patch.object(nl, "linear_log_probs", wraps=nl.linear_log_probs) as statistics,
            counting_reads() as reads,
        ):
            use(model(TOKENS)).sum().backward()
        found.append((losses.call_count, statistics.call_count, reads.call_count))
    return found


def test_in_a_steady_loop_several_uses_share_one_pass():
    def use(z):
        return USES["view"](z) + z.logsumexp(-1).square().mean() + z.argmax(-1).float().mean()

    ours, theirs = models()
    assert passes_in_steps(ours, use, 3) == [(1, 1, 0), (0, 1, 0), (0, 1, 0)]
    passes_in_steps(theirs, use, 3)
    assert_agree(gradients(ours), gradients(theirs))
    assert passes_in_steps(ours, USES["view"], 2)[-1] == (1, 0, 0)


def test_logits_that_each_step_reads_are_soon_built_at_once_and_later_deferred_again():
    model = models()[0]
    found = passes_in_steps(model, lambda z: USES["view"](z) + z.std(), 4)
    assert found == [(1, 0, 1), (1, 0, 1), (0, 0, 0), (0, 0, 0)]
    assert "recent steps have needed them whole" in report_of(model).left[""]
    assert passes_in_steps(model, USES["view"], 5)[-2:] == [(1, 0, 0)] * 2


def test_logits_that_are_kept_share_one_copy_of_the_weight_and_hold_no_graph():
    model, inputs = models()[0], []
    model[0].register_forward_hook(
        lambda _, __, y: inputs.append(y.grad_fn.metadata.setdefault("mark", Mark()))
    )
    kept = [model(TOKENS).detach() for _ in range(3)]
    marks = list(map(weakref.ref, inputs))
    inputs.clear()
    assert not any(mark() for mark in marks)
    assert len({logits._product.weight.data_ptr() for logits in kept}) == 1


class Mark:
    pass


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_samples_of_its_operators_take_them_as_a_plain_tensor():
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    ran = 0
    for info in database:
        if not info.supports_dtype(torch.float32, "cpu") or not info.supports_autograd:
            continue
        sample = next(
            (s for s in info.sample_inputs("cpu", torch.float32) if is_usable(s.input)), None
        )
        if sample is None:
            continue
        results = []
        for make in (as_logits, lambda x: x @ torch.eye(x.shape[-1])):
            torch.manual_seed(0)
            args, kwargs = copy.deepcopy((sample.args, sample.kwargs))
            leaf = sample.input.detach().contiguous().requires_grad_()
            try:
                found = info.op(make(leaf), *args, **kwargs)
            except Exception as error:
                results.append(type(error).__name__)
                continue
            y = found[0] if isinstance(found, (tuple, list)) and found else found
            y = y.to_dense() if isinstance(y, torch.Tensor) else torch.zeros(())
            can_derive = y.requires_grad and y.is_floating_point()
            dx = torch.autograd.grad(y.sum(), leaf, materialize_grads=True)[0] if can_derive else 0
            results.append((y.detach() + 0, dx))
        if isinstance(results[0], str) or isinstance(results[1], str):
            assert results[0] == results[1], info.name
        else:
            torch.testing.assert_close(
                *results, equal_nan=True, msg=lambda m, i=info: f"{i.name}: {m}"
            )
            ran += 1
    assert ran > 400


def is_usable(x):
    is_dense = (
        isinstance(x, torch.Tensor) and x.layout is torch.strided and x.dtype is torch.float32
    )
    return (
        is_dense and x.ndim > 0 and x.numel() > 1 and x.shape[-1] > 1 and bool(x.isfinite().all())
    )


def as_logits(x):
    """Its product with a unit matrix. No sample is large enough for `optimize` to defer it."""
    rows, weight = x.view(-1, x.shape[-1]).clone(), torch.eye(x.shape[-1])
    logits = tensor.deferred(
        tensor.LogitsForCompilers, Product(rows, weight, None, x.dtype, Entry()), rows, weight, None
    )
    return logits if x.ndim == 2 else logits.view(x.shape)
