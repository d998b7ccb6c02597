"""Has a linear layer's backward compute its input again, where that is cheaper than keeping it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nonlin._interop.torch import private

#: From a linear layer's result back to its product: perhaps a bias, and a view.
_MOST_NODES = 3
#: For a result that is on its way to another module, its version and how to compute it.
_offers = WeakIdKeyDictionary()


def offer(y: Tensor, x: Tensor, compute: Callable[[Tensor], Tensor]) -> None:
    """`y` is compute(x), and its backward keeps `x` in any case."""
    version = private.version_of(x)

    def again() -> Tensor:
        if private.version_of(x) != version:
            raise RuntimeError("a norm's input has been overwritten, and the backward needs it")
        return compute(x)

    _offers[y] = private.version_of(y), again


def offered(y: Tensor) -> Callable[[], Tensor] | None:
    version, again = _offers.get(y, (None, None))
    return again if again and version == private.version_of(y) else None


def forget_input(x: Tensor, y: Tensor, compute_x: Callable[[], Tensor]) -> None:
    """`y` is what a linear layer has just made of `x`."""
    node = y.grad_fn
    if node is None or private.has_saved_tensor_hooks():
        return
    rows = x.shape[:-1].numel(), x.shape[-1]
    for _ in range(_MOST_NODES):
        if factor := private.first_factor(node):
            saved, tensor = factor
            is_x = private.is_alias(tensor, x) and tensor.shape == rows
            if is_x and tensor.is_contiguous() and x.is_contiguous():
                unpack = torch.no_grad()(lambda _: compute_x().view(rows))
                saved.register_hooks(lambda _: None, unpack)
            return
        if not node.next_functions or (node := node.next_functions[0][0]) is None:
            return
