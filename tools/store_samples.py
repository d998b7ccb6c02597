"""Store a sample of all that users can store, with the installed release, for later ones to load.

Run it once for each release that changes what is stored. tests/python/project/test_stored.py loads
every folder that it has written.
"""

import argparse
import copy
import pickle
from pathlib import Path
from typing import Any

import nonlin as nl
import nonlin.torch as nt
import numpy as np
import torch
from nonlin._ops.layer import Layer, methods_of
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.models.t5.modeling_t5 import T5DenseGatedActDense

DATA = Path(__file__).parents[1] / "tests/python/data/stored"
#: Those of transformers that `swap` gives a class of nonlin's own, and one that it does not.
FROM_TRANSFORMERS = ("quick_gelu", "gelu_10", "relu2", "sqrtsoftplus", "gelu_new")
NEWEST = ("nt.linear_cross_entropy", "nt.LinearCrossEntropyLoss")
#: The norm and the gated MLP of each have another form.
FAMILIES = ("llama", "gemma2", "cohere", "olmo", "phi3")


def public_names() -> dict[str, Any]:
    """Each function, class and method, under the expression that gives it."""
    named = {
        f"{prefix}.{name}": value
        for prefix, module in (("nl", nl), ("nt", nt))
        for name, value in vars(module).items()
        # Not every PyTorch that runs the tests has what those two mirror.
        if callable(value) and not name.startswith("_") and f"{prefix}.{name}" not in NEWEST
    }
    methods = [
        "nl.gelu.backward", "nl.gelu.double_backward", "nl.elu.with_params", "nl.elu.infer_shape",
        "nl.Tensor.sum", "nl.SelectedRows.to_dense", "type(nl.gelu)", "type(nl.capture(abs))",
    ]  # fmt: skip
    for name, layer in named.items():
        if isinstance(layer, Layer):
            methods += [f"type({name})", *(f"{name}.{m}" for m in methods_of(layer) if m[0] != "_")]
    return named | {expression: eval(expression) for expression in methods}


def objects() -> dict[str, Any]:
    step = nl.capture(lambda x: nl.tanh(x) + x)
    step(np.ones(3))
    return {
        "with_params": nl.elu.with_params(alpha=2),
        "its backward": nl.round.with_params(ties="away").backward,
        "tensor": nl.Tensor(np.array([[1, 2], [3, 4]], np.float32), requires_grad=True),
        "labels": nl.Tensor([3, 1]),
        "selected_rows": nl.SelectedRows([2, 0], [[1.0], [2.0]], 3),
        "gradients": nl.bilinear.backward(1.0, [2.0], [3.0], [[[5.0]]]),
        "more gradients": {
            name: getattr(nl, name).backward(1.0, [2.0], [3.0])
            for name in ("gated", "layer_norm", "logaddexp", "prelu", "rms_norm", "xlogy")
        },
        "linear gradients": nl.linear_cross_entropy.backward(1.0, [[0.0]], [[1.0], [3.0]], [0]),
        "attention gradients": nl.attention.backward(1.0, [[2.0]], [[3.0]], [[5.0]]),
        "stats": step.stats(),
        "error": nl.BackendError("no GPU"),
        "info": nl.info(),
    }


def model() -> nn.Module:
    """It takes (2, 3). Every module of it has an effect on the result."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 4),
        nn.ELU(0.5),
        *(ACT2FN[name] for name in FROM_TRANSFORMERS),
        nn.Unflatten(1, (4, 1)),
        nn.LocalResponseNorm(2, 1.0),
        nn.LogSoftmax(1),
    ).double()


class WithLoss(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = model(), nn.Bilinear(4, 3, 5).double()
        self.loss = nn.CrossEntropyLoss(label_smoothing=0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.loss(self.head(self.body(x).flatten(1), x), torch.tensor([4, 0]))


class Layers(nn.Module):  # type: ignore[misc]
    """Norms, gates and losses, from torch.nn or from nonlin.torch. It takes (2, 3)."""

    def __init__(self, library: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Linear(3, 8), library.LayerNorm(8), library.GLU(), library.PReLU(4),
            library.RMSNorm(4), library.CELU(0.5), library.Hardsigmoid(), library.Softmin(1),
        )  # fmt: skip
        self.binary = library.BCEWithLogitsLoss(pos_weight=torch.arange(4.0))
        self.fused = library.LinearCrossEntropyLoss(4, 5, label_smoothing=0.1)
        self.logsumexp = nt.logsumexp if library is nt else torch.logsumexp
        self.double()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.body(x) * 9
        losses = self.binary(h, torch.full_like(h, 0.25)) + self.fused(h, torch.tensor([4, 0]))
        return losses + self.logsumexp(h, 1)


def store_torch(folder: Path) -> None:
    """Beside each, the value and the gradient that PyTorch gives for it before the swap."""
    x = torch.tensor([[1.0, -2, 0.5], [3, 0.25, -1]], dtype=torch.float64, requires_grad=True)
    originals = {"model": model(), "program": WithLoss(), "layers": Layers(nn)}
    expected = {"x": x.detach()}
    for name, original in originals.items():
        y = original(x)
        expected[name] = y.detach(), torch.autograd.grad(y.square().sum(), x)[0]
        nt.swap(original)
    torch.save(expected, folder / "expected.pt")
    torch.save(originals["model"], folder / "model.pt")
    layers = Layers(nt)
    newest = {name: eval(name) for name in NEWEST}
    torch.save((*layers.children(), newest), folder / "layers.pt")

    for name, module in (("program", originals["program"]), ("layers", layers)):
        program = torch.export.export(module, (x.detach(),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It names this machine's files.
        torch.export.save(program, folder / f"{name}.pt2")


def store_optimized(folder: Path) -> None:
    """What `optimize` adds to each kind of module. The rest of a pickle is transformers' own."""
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 7}
    sizes |= {
        "num_hidden_layers": 1,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    models = [AutoModelForCausalLM.from_config(AutoConfig.for_model(n, **sizes)) for n in FAMILIES]
    parts = nn.Sequential(
        *(part for whole in models for part in (whole.model.norm, whole.model.layers[0].mlp)),
        T5DenseGatedActDense(AutoConfig.for_model("t5", d_model=8, d_ff=12, dropout_rate=0.0)),
        nn.LayerNorm(8),
        nn.GELU(),
        *(ACT2FN[name] for name in FROM_TRANSFORMERS),
        models[0].lm_head,
    )
    for part in parts:
        vars(part).pop("config", None)
    for parameter in parts.parameters():
        nn.init.normal_(parameter, std=0.5)
    x = torch.randn(2, 8, requires_grad=True)
    expected = parts(x)
    (gradient,) = torch.autograd.grad(expected.square().sum(), x)
    report = nt.optimize(parts)
    parts(x.repeat(8192, 1))
    stored = {"model": parts, "x": x, "expected": expected.detach(), "gradient": gradient}
    count = nt.unswap(copy.deepcopy(parts))
    torch.save(stored | {"count": count, "report": report}, folder / "optimized.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="the name of the new folder")
    folder = DATA / parser.parse_args().release
    folder.mkdir(parents=True)
    (folder / "names.pickle").write_bytes(pickle.dumps(public_names()))
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))
    store_torch(folder)
    store_optimized(folder)


if __name__ == "__main__":
    main()
