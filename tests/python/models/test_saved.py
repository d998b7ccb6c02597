"""What an optimized model keeps for the backward, and what its report says of that."""

import copy
import weakref

import nonlin.torch as nt
import pytest
import torch
from small_models import LABELS, TOKENS, assert_agree, gradients, pair, report_of, transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.heavy


class Allocations(TorchDispatchMode):
    """Follows the memory of every operator's results."""

    def __init__(self):
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                self.storages.add(tensor.untyped_storage())
        return result


def kept(model, loss_of):
    torch.manual_seed(0)
    with Allocations() as seen:
        loss = loss_of(model)
    own = {id(parameter.untyped_storage()) for parameter in model.parameters()}
    size = sum(storage.nbytes() for storage in seen.storages if id(storage) not in own)
    loss.backward()
    return size


def decoder_with_lora():
    import peft

    options = {"target_modules": "all-linear", "lora_dropout": 0.1, "init_lora_weights": False}
    model = peft.get_peft_model(pair()[1], peft.LoraConfig(r=2, **options))
    return model, lambda model: model(TOKENS, labels=LABELS).loss


def vision_transformer():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=3, image_size=32, patch_size=2, **sizes)
    return transformers.ViTModel(config), lambda model: model(torch.randn(8, 3, 32, 32))[0][
        :, 0, 0
    ].sum()


def convolutions():
    layers = [m for _ in range(6) for m in (nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 1))]
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *layers)
    return model, lambda model: model(torch.randn(8, 3, 32, 32)).mean()


def encoder_with_dropout():
    layer = nn.TransformerEncoderLayer(64, 1, 256, 0.1, "gelu", batch_first=True, norm_first=True)
    return layer, lambda model: model(torch.randn(256, 8, 64, requires_grad=True))[:, 0, 0].sum()


@pytest.mark.parametrize(
    ("make", "share"),
    [
        (decoder_with_lora, 0.5),
        (vision_transformer, 0.67),
        (convolutions, 0.4),
        (encoder_with_dropout, 0.55),
    ],
)
def test_it_keeps_less_and_claims_no_more_than_that(make, share):
    theirs, loss_of = make()
    report = nt.optimize(ours := copy.deepcopy(theirs))
    found, expected = kept(ours, loss_of), kept(theirs, loss_of)
    assert found < share * expected
    assert 0.3 * (expected - found) < report.saved_bytes <= 1.05 * (expected - found)
    assert_agree(gradients(ours), gradients(theirs))


def norm_and_layer():
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))
    nt.optimize(ours := copy.deepcopy(theirs))
    return ours, theirs


@pytest.mark.parametrize("written", ["input", "result", "weight"])
def test_autograds_errors_for_an_overwritten_tensor_stay(written):
    for model in norm_and_layer():
        x = torch.randn(4096, 64, requires_grad=True) * 1
        if written == "result":
            model[1].register_forward_hook(lambda _, args, __: args[0].add_(1).sum() * 0 + __)
        loss = model(x).sum()
        with torch.no_grad():
            {"input": x, "weight": model[1].weight}.get(written, torch.ones(1)).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_raw_write_to_the_input_changes_no_later_layers_gradient():
    def run(model):
        x = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        model[1].register_forward_hook(lambda *_: x.data.square_().sum() * 0 + _[-1])
        loss = model(x).square().sum()
        model[0].weight.data.mul_(2)
        return {"weight": torch.autograd.grad(loss, model[1].weight)[0]}

    assert_agree(*map(run, norm_and_layer()))


def test_a_result_that_is_still_held_is_kept_and_not_claimed():
    model, held = norm_and_layer()[0], []
    x = torch.randn(4096, 64, requires_grad=True)
    loss = model(x).sum()
    assert (report_of(model).replaced, report_of(model).saved_bytes) == (
        {"": "not kept: layer_norm"},
        x.nbytes,
    )
    model[0].register_forward_hook(lambda _, __, y: held.append(y))
    loss = model(x).sum()
    assert (report_of(model).replaced, report_of(model).saved_bytes) == ({}, 0)
    assert loss.requires_grad


def test_a_second_backward():
    def run(model):
        loss = model(torch.ones(4096, 64).cumsum(1).sin().requires_grad_()).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    assert_agree(*map(run, norm_and_layer()))


def test_the_report_follows_the_latest_step():
    model = pair()[0]
    report = report_of(model)
    assert (report.replaced, report.left) == ({}, {})
    assert "has not run yet" in str(report)
    outputs = model(TOKENS, labels=LABELS)
    assert "fused with cross_entropy; not kept: logits" in report.replaced[""]
    assert any(line.split()[:2] == ["model.layers.*.mlp", "2"] for line in str(report).splitlines())
    outputs.logits.std()
    assert report.left == {"": "its logits were built, as std needs them whole"}
    assert "logits" not in report.replaced[""]

    model.model(TOKENS)
    model.model(TOKENS)
    assert "" not in report.replaced
    assert "its caller computes any loss" in report.left[""]
    model(TOKENS[:1])
    assert (report.replaced, report.left) == ({}, {"": "its input is too small to gain"})


def test_the_report_follows_an_exchanged_output_layer():
    model = pair()[0]
    model.resize_token_embeddings(200, mean_resizing=False)
    model(TOKENS % 200, labels=TOKENS % 200)
    assert "output layer" not in str(report_of(model))
