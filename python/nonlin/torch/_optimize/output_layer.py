"""The linear layer that makes a model's logits, which it defers if they go to a loss."""

import inspect
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from nonlin._interop.torch import private
from nonlin.torch._optimize import kernels, logits, probe
from nonlin.torch._replaced import Replacement


@dataclass
class OutputLayer(Replacement):
    is_compiled = True

    def __call__(self, module: nn.Module, x: Tensor, *others: Any) -> Tensor | None:
        if others or not (module.training and torch.is_grad_enabled()) or private.has_hooks(module):
            return None
        # Deferred logits cannot leave a compiled graph, so the graph has to end here.
        if torch.compiler.is_dynamo_compiling() and not private.may_break_graph():
            return None
        return _deferred(module, x)

    def __str__(self) -> str:
        return "output layer, fused with the loss in training"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _deferred(layer: nn.Module, x: Tensor) -> Tensor | None:
    if x.ndim < 2 or not layer.weight.numel() or not _is_called_with_labels(layer):
        return None
    tensors = [t for t in (x, layer.weight, layer.bias) if t is not None]
    if not all(map(kernels.can_take, tensors)) or not any(t.requires_grad for t in tensors):
        return None
    return logits.deferred(*tensors, is_sharded=private.is_sharded(layer))


def _is_called_with_labels(layer: nn.Module) -> bool:
    """Asks the forward that has called the layer, as nothing else knows.

    A hook on the model would miss peft, which calls `forward` itself. A `forward` set on the
    instance would run the wrong replica under DataParallel.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, nn.Module) and caller is not layer:
            return frame.f_locals.get("labels") is not None
        frame = frame.f_back
    return False


def layer_of(model: nn.Module) -> nn.Module | None:
    """For a model of Hugging Face's that computes a loss from `labels`."""
    if not hasattr(type(model), "get_output_embeddings"):
        return None
    if "labels" not in inspect.signature(type(model).forward).parameters:
        return None
    layer = model.get_output_embeddings()
    return layer if isinstance(layer, nn.Module) else None


def find(model: nn.Module, layer: nn.Module) -> OutputLayer:
    usual = "so the loss is computed the usual way"
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        raise probe.MismatchError(f"the model does not call its loss_function, {usual}")
    if getattr(layer, "_former", type(layer)).forward is not nn.Linear.forward:
        raise probe.MismatchError(f"it has an adapter or is no plain linear layer, {usual}")
    if not any(child is layer for child in model.children()):
        raise probe.MismatchError(f"the model does not call it directly, {usual}")

    classes = 11
    x, weight = probe.normal(2, 5, 7).requires_grad_(), probe.normal(classes, 7)
    labels, deferred = torch.randint(classes, (2, 5)), logits.deferred(x, weight)
    found, expected = (
        model.loss_function(logits=scores, labels=labels, vocab_size=classes)
        for scores in (deferred, x @ weight.T)
    )
    if logits.is_computed(deferred) or not probe.are_close(found[None], expected[None]):
        raise probe.MismatchError(f"the loss_function is no plain cross-entropy, {usual}")
    return OutputLayer()
