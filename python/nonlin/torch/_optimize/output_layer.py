"""Which linear layers are output layers, and whether to defer their logits."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nonlin._interop.torch import private
from nonlin.torch._optimize import heap, kernels, wide
from nonlin.torch._optimize.living import Living
from nonlin.torch._optimize.logits import tensor
from nonlin.torch._optimize.logits.product import Product, Uses
from nonlin.torch._optimize.report import Entry

#: Hardly any hidden layer is this wide, or widens by more than this factor.
_MANY, _MOST_GROWTH = 30_000, 8
#: A narrower input is that of an adapter's second half.
_LEAST_CLASSES, _LEAST_FEATURES = 512, 32
#: The most calls in a row that build their logits at once, because earlier ones were needed whole.
_LONGEST_PAUSE = 63


@dataclass
class Habit:
    """How the logits of one layer have been used lately."""

    latest: Uses = field(default_factory=Uses)
    built_in_a_row: int = 0
    pause: int = 0

    def pauses(self) -> bool:
        """Building them after a fused use costs one more product."""
        if self.pause:
            self.pause -= 1
            return self.pause > 0
        self.built_in_a_row = self.built_in_a_row + 1 if self.latest.is_built else 0
        if self.built_in_a_row > 1:
            self.pause = min(4 ** min(self.built_in_a_row - 1, 4), _LONGEST_PAUSE)
        return self.pause > 0


#: By the weight's shape and the grad mode.
Habits = dict[Any, Habit]


def has_many_classes(weight: Tensor) -> bool:
    if weight.ndim != 2:
        return False
    classes, features = weight.shape
    is_wide = classes >= _MANY or (classes >= _LEAST_CLASSES and classes > _MOST_GROWTH * features)
    return bool(is_wide and features >= _LEAST_FEATURES)


def is_large(x: Tensor, weight: Tensor) -> bool:
    """Whether the result is larger than both factors together."""
    size = x.numel() // max(weight.shape[1], 1) * weight.shape[0]
    return bool(x.ndim > 1 and size > x.numel() + weight.numel())


class OutputLayers:
    """Those of one call of a model."""

    def __init__(self, kind: type = tensor.LogitsForCompilers) -> None:
        self._kind = kind
        self._products = Living[Product]()

    def deferred(
        self, entry: Entry, habits: Habits | None, input: Tensor, weight: Any, bias: Any = None
    ) -> Tensor | None:
        """linear(input, weight, bias), or None if PyTorch should compute that."""
        if not (isinstance(weight, Tensor) and has_many_classes(weight)):
            return None
        # In a repeated block it is more likely a hidden layer, and we make no claim about it.
        may_be_hidden = len(weight) < _MANY and entry.is_repeated
        why: str | None
        if habits is None:
            why = "fuse_loss is False"
        else:
            habit = habits.setdefault((weight.shape, torch.is_grad_enabled()), Habit())
            uses = habit.latest
            if may_be_hidden and uses.is_built and not (uses.passes or uses.has_left_the_model):
                return None
            why = _why_not(input, weight, bias)
            why = why or ("recent steps have needed them whole" if habit.pauses() else None)
        if why:
            if not may_be_hidden:
                entry.left[f"its logits are built, as {why}"] = None
            return None
        x, bias = (
            input.clone(memory_format=torch.contiguous_format),
            None if bias is None else bias.clone(),
        )
        product = Product(x, weight, bias, wide.product_type(x), entry)
        product.expects_several, habit.latest = habit.latest.passes > 1, product.uses
        product.may_be_hidden = may_be_hidden
        if x.is_cpu:  # For the weight's gradient, and a loss's scratch or the weight's copy.
            heap.make_room(weight.nbytes * (1 + weight.requires_grad))
        self._products.add(product)
        return tensor.deferred(self._kind, product, x, weight, bias)

    def expose(self, storage: torch.UntypedStorage) -> None:
        for product in self._products:
            if product.live.untyped_storage() is storage:
                product.protect()

    def protect(self) -> None:
        for product in self._products:
            product.protect()

    def leave(self) -> None:
        for product in self._products:
            product.uses.has_left_the_model = not product.uses.is_built
            product.protect()


def _why_not(x: Tensor, weight: Tensor, bias: Any) -> str | None:
    if not is_large(x, weight):
        return "they are smaller than the layer's weight; more tokens in a step would gain"
    if private.is_checkpoint(private.saved_tensor_hooks()):
        return "the layer is inside a checkpoint"
    factors = [t for t in (x, weight, bias) if t is not None]
    if not all(map(kernels.can_take, factors)):
        return (
            kernels.refusal(x.device, x.dtype) or "nonlin's kernels cannot take the layer's tensors"
        )
    is_valid = x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    if not is_valid or len({(t.device, wide.product_type(t)) for t in factors}) > 1:
        return "the layer's tensors do not fit one another"
    return None
