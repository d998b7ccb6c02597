"""Under torch.compile, which fuses and recomputes by itself, we take only two calls.

They are a model's output layer, and the masked attention of a model that has one.
"""

# mypy: disable-error-code="misc,untyped-decorator"

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nonlin._interop.torch import private
from nonlin.torch._attention import scaled_dot_product_attention
from nonlin.torch._optimize import attention, output_layer
from nonlin.torch._optimize.logits.tensor import DeferredLogits


def forward(scope: Any, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Deferred logits cannot leave a compiled graph, so that has to end at the layer."""
    if not (scope.fuses_loss and _has_output_layer(module) and private.may_break_graph()):
        return run(module, *args, **kwargs)
    with _Mode(scope):
        return run(module, *args, **kwargs)


def _has_output_layer(module: nn.Module) -> bool:
    for child in module.children():
        if isinstance(child, nn.Linear) and output_layer.has_many_classes(child.weight):
            return True
    return False


class _Mode(TorchFunctionMode):
    def __init__(self, scope: Any) -> None:
        self.scope = scope

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_linear = function is functional.linear and not kwargs
        if (
            is_linear
            and output_layer.has_many_classes(args[1])
            and output_layer.is_large(*args[:2])
        ):
            return _deferred(self.scope, *args)
        kwargs = kwargs or {}
        if function is attention.FUNCTION and attention.gains_when_compiled(args, kwargs):
            return scaled_dot_product_attention(*args, **kwargs)
        return function(*args, **kwargs)


@torch.compiler.disable
def _deferred(scope: Any, *factors: Any) -> Tensor:
    with private.no_function_modes():
        layers, entry = output_layer.OutputLayers(DeferredLogits), scope.report._restart(scope.name)
        logits = layers.deferred(entry, scope.habits, *factors)
        layers.leave()
        return functional.linear(*factors) if logits is None else logits
