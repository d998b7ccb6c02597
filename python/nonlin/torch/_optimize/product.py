"""An output layer's matrix product, kept for later."""

# mypy: disable-error-code="misc"

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin._interop.torch import private

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Product:
    """linear(x, weight, bias), for as long as those keep their values."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, is_sharded: bool) -> None:
        self.x, self.weight, self.bias = x, weight, bias
        device = x.device.type
        self.is_autocast = torch.is_autocast_enabled(device) and x.dtype is not torch.float64
        self.dtype = torch.get_autocast_dtype(device) if self.is_autocast else x.dtype
        #: Only the model's own loss is fused. By a later one the weight may have changed.
        self.awaits_loss = True
        self._version = private.version_of(x)
        self._parameters = [p.detach() for p in (weight, bias) if p is not None]
        if is_sharded:  # The whole weight may be freed as soon as the forward ends.
            self._parameters = [p.clone() for p in self._parameters]
        self._checksums = list(map(_checksums, self._parameters))

    def is_valid(self) -> bool:
        """Whether PyTorch would take these factors."""
        x, parameters = self.x, self._parameters
        return x.shape[-1:] == self.weight.shape[1:] and all(
            p.device == x.device and (self.is_autocast or p.dtype is x.dtype) for p in parameters
        )

    def compute(self) -> Tensor:
        if private.version_of(self.x) != self._version or not all(
            p.untyped_storage().nbytes() and torch.equal(_checksums(p), sums)
            for p, sums in zip(self._parameters, self._checksums, strict=True)
        ):
            raise RuntimeError(
                "logits: they are computed when first read, and the output layer's weight or input "
                "has changed since the forward; read them before the optimizer's step, or call "
                "nonlin.torch.optimize with fuse_loss=False"
            )
        with torch.autocast(self.x.device.type, enabled=False):
            return functional.linear(
                *(t.to(self.dtype) for t in (self.x.detach(), *self._parameters))
            )


def _checksums(parameter: Tensor) -> Tensor:
    """No version counts a fused optimizer's step, or a write through `.data`.

    The sum wraps around, and so may miss a change of sign or of scale, which the maximum shows.
    """
    integers = _INTEGERS[parameter.element_size()]
    sums = parameter.view(integers).sum(-1, dtype=integers)
    return torch.stack([sums, parameter.amax(-1).view(integers)])


class ProductNode(torch.autograd.Function):
    """Gives the tensor that `make` returns the gradients of the product."""

    @staticmethod
    def forward(ctx: Any, make: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        (x, weight), (_, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.flatten(0, -2)
        return (
            None,
            dy @ weight.to(dy.dtype) if needs[0] else None,
            rows.T @ x.flatten(0, -2).to(dy.dtype) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )
