"""An output layer's matrix product, kept for later."""

# mypy: disable-error-code="misc"

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin._interop.torch import private
from nonlin.torch._optimize import wide
from nonlin.torch._optimize.report import Entry
from nonlin.torch._optimize.saved import bits_of

#: By the id of a weight, its latest copy, which the products of several calls may share.
_copies = weakref.WeakValueDictionary[int, Tensor]()


@dataclass
class Uses:
    """What has been done with one call's logits. It holds no tensor, so a later call can ask it."""

    passes: int = 0
    is_built: bool = False
    has_left_the_model: bool = False
    #: Whether anyone may look at their gradient.
    is_observed: bool = False


class Product:
    """The factors' values. It holds nothing of autograd's graph."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, entry: Entry
    ) -> None:
        """`x` and `bias` are copies that nobody else has."""
        self.x, self.bias = x.detach(), None if bias is None else bias.detach()
        self.dtype, self.entry, self.uses = dtype, entry, Uses()
        self.size = x.shape[:-1].numel() * len(weight) * dtype.itemsize
        #: Whether the previous call's logits had several uses, and the passes that uses can share.
        self.expects_several, self.passes = False, dict[Any, Any]()
        self.live, self._key = weight.detach(), id(weight)
        self._version = None if weight.is_inference() else private.version_of(weight)
        self._copy: Tensor | None = None
        #: For the report: whether it may be no output layer after all, and the latest function.
        self.may_be_hidden, self.latest_use = False, "a use"
        entry.tally("logits", self.size)

    def protect(self) -> None:
        """For when we stop seeing writes. No version counts those of a fused optimizer."""
        if self._copy is None and not self.uses.is_built and self.is_current():
            copy = _copies.get(self._key)
            if copy is None or not _have_same_bits(copy, self.live):
                with torch.inference_mode(False):
                    copy = _copies[self._key] = self.live.clone()
            self._copy = copy

    def is_current(self) -> bool:
        """Whether the model's weight is still the one that made the logits."""
        if self._copy is not None:
            return _have_same_bits(self._copy, self.live)
        return self._version is None or self._version == private.version_of(self.live)

    @property
    def weight(self) -> Tensor:
        if self._copy is None and not self.is_current():
            raise RuntimeError(
                "logits: they are computed when first read, and the model has overwritten the "
                "output layer's weight; call nonlin.torch.optimize with fuse_loss=False"
            )
        return self.live if self._copy is None else self._copy

    def compute(self) -> Tensor:
        if self.is_current():  # The copy need not lie beside the logits.
            self._copy, self._version = None, None
        logits = linear(self.x, self.weight, self.bias, self.dtype)
        self.uses.is_built, self._copy = True, None
        self.entry.tally("logits", -self.size)
        if self.uses.passes or self.uses.has_left_the_model or not self.may_be_hidden:
            self.entry.left[f"its logits were built, as {self.latest_use} needs them whole"] = None
        return logits


@dataclass(frozen=True, eq=False)
class Tape:
    """The factors as autograd knows them, and the passes that have been made with these."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    passes: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Form:
    """scale * (product + biases), or cap * tanh of that. Then perhaps its log_softmax."""

    #: Of the tensor's shape, with each element's row of the product. The classes' stride is 0.
    rows: Tensor
    axis: int
    #: Each with its factor.
    biases: tuple[tuple[Tensor, float], ...] = ()
    scale: float = 1.0
    cap: float | None = None
    is_log_softmax: bool = False

    def times(self, factor: float) -> "Form":
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)

    @property
    def index(self) -> Tensor:
        return self.rows.select(self.axis, 0)

    def rows_of(self, x: Tensor) -> Tensor:
        index, x = self.index.flatten(), x.reshape(-1, x.shape[-1])
        return x if torch.equal(index, torch.arange(len(x), device="cpu")) else x[index]

    def with_biases(self, bias: Tensor | None) -> Tensor | None:
        for other, factor in self.biases:
            term = other.flatten() * factor
            bias = term if bias is None else bias + term
        return bias

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """These rows alone."""
        z = linear(self.rows_of(x), weight, self.with_biases(bias), dtype)
        z = z if self.scale == 1 else z * self.scale
        z = z if self.cap is None else z.tanh() * self.cap
        z = z.log_softmax(-1) if self.is_log_softmax else z
        return z.view(*self.index.shape, len(weight)).movedim(-1, self.axis)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        factors = [tensor.to(dtype) for tensor in (x, weight, bias) if tensor is not None]
        return wide.call(functional.linear, *factors)


def _have_same_bits(copy: Tensor, live: Tensor) -> bool:
    """A sharded model frees the whole weight."""
    is_alike = (copy.dtype, copy.device) == (live.dtype, live.device)
    if not (is_alike and live.untyped_storage().nbytes()):
        return False
    return bool(torch.equal(bits_of(copy), bits_of(live)))


class ProductNode(torch.autograd.Function):
    """Gives the tensor that `make` returns the gradients of the product."""

    @staticmethod
    def forward(ctx: Any, make: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        (x, weight), rows = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        return (
            None,
            None if weight is None else linear(dy, weight.T, None, dy.dtype),
            None if x is None else linear(rows.T, x.flatten(0, -2).T, None, dy.dtype),
            rows.sum(0) if ctx.needs_input_grad[3] else None,
        )
