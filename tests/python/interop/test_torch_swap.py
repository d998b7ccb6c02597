"""swap(), on PyTorch's modules, Hugging Face's activations and two pretrained models."""

import copy
import io
import pickle

import nonlin.torch as nt
import pytest
import torch
from torch import nn
from torch_support import leaves, normal


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_is_replaced():
    shared, patched = nn.GELU(), nn.Tanh()
    patched.forward = torch.sin
    inner = nn.Sequential(nn.ELU(0.5, inplace=True), shared, nn.CELU())
    model = nn.Sequential(shared, nn.Linear(3, 3).double(), inner, Doubled(), patched).eval()
    (x,) = normal((5, 3))
    expected = model(x)
    assert nt.swap(model) == 3
    assert [type(m) for m in (*inner, *model[3:])] == [nn.ELU, nn.GELU, nn.CELU, Doubled, nn.Tanh]
    assert ["Nonlin" in m(x.requires_grad_() * 1).grad_fn.name() for m in (*inner, model[4])] == [
        1,
        1,
        1,
        0,
    ]
    assert (model[0], inner[0].training) == (shared, False)
    torch.testing.assert_close(model(x), expected)
    assert nt.swap(model) == 0


def test_parameters_hooks_and_keys_stay():
    model = nn.ModuleList([nn.Bilinear(2, 3, 4).double(), nn.CrossEntropyLoss(torch.ones(4))])
    parameters, keys, seen = list(model.parameters()), list(model.state_dict()), []
    handle = model[0].register_forward_hook(lambda *_: seen.append("forward"))
    model[0].register_full_backward_hook(lambda *_: seen.append("backward"))
    assert nt.swap(model) == 2
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys

    model[0](*leaves((2,), (3,))).sum().backward()
    handle.remove()
    model[0](*leaves((2,), (3,)))
    assert seen == ["forward", "backward"]
    assert all(parameter.grad is not None for parameter in parameters)


def test_the_model_itself_may_be_the_module():
    model = nn.SiLU()
    assert (nt.swap(model), type(model)) == (1, nn.SiLU)
    assert "Nonlin" in model(*leaves((2,))).grad_fn.name()


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_stays_swapped():
    model, (x,) = nn.Sequential(nn.GELU(), nn.Softmax(0)), leaves((5,))
    nt.swap(model)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))
    assert "Nonlin" in model(x).grad_fn.name()
    assert nt.unswap(model) == 2


@pytest.mark.heavy
def test_hugging_faces_activations(transformers):
    from transformers.activations import ACT2FN

    x = torch.linspace(-12, 12, 100, dtype=torch.float64, requires_grad=True)
    left = set()
    for name in ACT2FN.keys() - {"xielu", "prelu"}:  # These have parameters.
        theirs, ours = ACT2FN[name], ACT2FN[name]
        if not nt.swap(ours):
            left.add(name)
            continue
        results = [module(x) for module in (pickle.loads(pickle.dumps(ours)), theirs)]
        assert (type(ours), results[0].grad_fn.name()) == (type(theirs), "NonlinBackward")
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
    assert left >= {"laplace", "linear"}
    assert not any("elu" in name or name in ("silu", "mish", "tanh") for name in left)


@pytest.mark.heavy
def test_a_swapped_sqrt_of_softplus_keeps_its_tail(transformers):
    from transformers.activations import ACT2FN

    module, x = ACT2FN["sqrtsoftplus"], torch.tensor([-110.0], requires_grad=True)
    assert nt.swap(module) == 1
    y = module(x)
    (dx,) = torch.autograd.grad(y, x)
    assert [y.item(), dx.item()] == pytest.approx([1.2995814e-24, 6.4979071e-25], rel=4e-7, abs=0)


def logits_and_gradients(model):
    tokens = torch.randint(1000, 20000, (1, 12), generator=torch.Generator().manual_seed(0))
    output = model(tokens, labels=tokens)
    return [output.logits.detach(), *torch.autograd.grad(output.loss, list(model.parameters()))]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", 19),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", 22),
    ],
)
def test_pretrained_models(transformers, tmp_path, name, kind, count):
    load = getattr(transformers, kind).from_pretrained
    try:
        model = load(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")
    keys, expected = list(model.state_dict()), logits_and_gradients(model)
    assert nt.swap(model) == count
    assert list(model.state_dict()) == keys

    found = logits_and_gradients(model)
    assert not torch.equal(found[0], expected[0])
    largest = max(gradient.abs().max() for gradient in expected[1:])
    for ours, theirs in zip(found, expected, strict=True):
        # The gradient of a key's bias is 0 but for rounding, and so has no scale of its own.
        scale = max(theirs.abs().max(), 1e-2 * largest)
        assert (ours - theirs).abs().max() <= 1e-4 * scale
    del found[1:], expected

    def reloaded():
        model.save_pretrained(tmp_path)
        loaded = load(tmp_path)
        assert nt.swap(loaded) == count
        return loaded

    def unpickled():
        torch.save(model, tmp_path / "whole.pt")
        return torch.load(tmp_path / "whole.pt", weights_only=False)

    for make in (reloaded, unpickled, lambda: copy.deepcopy(model)):
        assert torch.equal(logits_and_gradients(make())[0], found[0])
    for file in tmp_path.iterdir():
        file.unlink()  # pytest would keep these hundreds of megabytes.


def state_of(module):
    """A method of the module's own is given by its function, so that two modules can be equal."""
    return type(module), {
        name: value.__func__ if getattr(value, "__self__", None) is module else value
        for name, value in vars(module).items()
    }


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("between", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_unswap_gives_back_the_classes_and_attributes(between):
    model = nn.Sequential(nn.ELU(0.5, True), nn.GELU("tanh"), nn.Softmax(0), nn.CELU(), Doubled())
    before = [copy.deepcopy(state_of(module)) for module in model]
    assert nt.swap(model) == 4
    model = between(model)
    assert nt.unswap(model) == 4
    assert [state_of(module) for module in model] == before
    assert nt.unswap(model) == 0


@pytest.mark.heavy
@pytest.mark.parametrize("between", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_unswap_of_hugging_faces_activations(transformers, between):
    from transformers.activations import ACT2FN

    (x,) = normal((7,))
    for name in ACT2FN.keys() - {"xielu", "prelu"}:
        theirs, module = ACT2FN[name], ACT2FN[name]
        count = nt.swap(module)
        module = between(module)
        assert nt.unswap(module) == count
        assert (type(module), vars(module).keys()) == (type(theirs), vars(theirs).keys())
        assert torch.equal(module(x), theirs(x))


def test_unswap_without_a_record_gives_the_base_class():
    model = nn.Sequential(nt.ELU(0.5), nt.LayerNorm(3))
    assert nt.unswap(model) == 2
    assert ([type(module) for module in model], model[0].alpha) == ([nn.ELU, nn.LayerNorm], 0.5)
