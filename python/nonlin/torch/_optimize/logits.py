"""Logits that are computed when first read, and that cross_entropy takes without reading them.

They are a node of autograd like any other tensor. Casts, views, scales and a tanh give more such
tensors, so a model's own code and its own loss function run as they are.
"""

# mypy: disable-error-code="misc,untyped-decorator"

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import nonlin as nl
from nonlin._interop.torch import private
from nonlin.torch._optimize import kernels
from nonlin.torch._optimize.product import Product, ProductNode

aten = torch.ops.aten
#: The functions and attributes that need no values, among them those about autograd's graph.
_DESCRIBING = {
    "__len__", "__hash__", "_backward_hooks", "_base", "_is_view", "_version", "backward", "device",
    "dim", "dtype", "element_size", "get_device", "grad", "grad_fn", "is_complex", "is_contiguous",
    "is_cpu", "is_cuda", "is_floating_point", "is_leaf", "is_meta", "is_nested", "is_sparse",
    "itemsize", "layout", "nbytes", "ndim", "ndimension", "nelement", "numel", "output_nr",
    "register_hook", "requires_grad", "retain_grad", "retains_grad", "shape", "size", "stride",
}  # fmt: skip
#: Those that lead only to operators that can wait.
_WAITING = {
    "__mul__", "__rmul__", "__truediv__", "bfloat16", "clone", "contiguous", "cpu", "cuda",
    "detach", "div", "double", "flatten", "float", "half", "mul", "reshape", "tanh", "to", "type",
    "type_as", "view", "view_as",
}  # fmt: skip


@dataclass(frozen=True)
class _Form:
    """scale * product, or with a cap, cap * tanh(scale * product)."""

    product: Product
    scale: float = 1.0
    cap: float | None = None
    #: Whether autograd takes it for that, and neither for a constant nor for a custom function.
    has_its_gradient: bool = True

    def times(self, factor: float) -> "_Form":
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)


class _Values:
    """Those that derive from them are computed with them, since they may then be overwritten."""

    def __init__(self, compute: Callable[..., Tensor], source: "_Values | None" = None) -> None:
        self.tensor: Tensor | None = None
        self._compute: Any = compute
        self._source, self._derived = source, weakref.WeakSet[_Values]()
        if source:
            source._derived.add(self)

    def get(self) -> Tensor:
        if self._source:
            self._source.get()
        elif self.tensor is None:
            with torch.inference_mode(False), torch.no_grad():
                self._fill()
        return self.tensor

    def _fill(self, *source: Tensor) -> None:
        self.tensor, self._compute, self._source = self._compute(*source), None, None
        for derived in list(self._derived):
            derived._fill(self.tensor)


class DeferredLogits(Tensor):
    _form: _Form
    _values: _Values

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with private.no_torch_function():
            if (
                function is functional.cross_entropy
                and (loss := _fused(*args, **kwargs)) is not None
            ):
                return loss
            name = getattr(function, "__name__", "")
            # A plain view would not pass on a change of its shape, or of its place in the graph.
            is_in_place = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
            if name == "__get__":
                name = function.__self__.__name__
            if name == "register_hook":  # A fused loss would go around it.
                args[0]._form.product.awaits_loss = False
            if is_in_place or name in _DESCRIBING:
                return function(*args, **kwargs)
            if name in _WAITING and isinstance(args[0], cls) and not is_computed(args[0]):
                return function(*args, **kwargs)
            args, kwargs = private.map_only(cls, _plain_view, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        waits = isinstance(args[0], cls) and not is_computed(args[0])
        if waits and (later := _after(operator, *args, **kwargs)) is not None:
            return later
        plain, named = private.map_only(cls, lambda logits: logits._values.get(), (args, kwargs))
        result = operator(*plain, **named)
        if torch.Tag.inplace_view in operator.tags and isinstance(args[0], cls):
            return private.follow_reshaping(operator, args, kwargs, result)
        return result


def _plain_view(logits: DeferredLogits) -> Tensor:
    """Autograd follows a write to it, or to a view of it, back to the logits."""
    with torch.inference_mode(False), torch.enable_grad(), private.no_dispatch_modes():
        return aten.alias.default(logits)


def deferred(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, is_sharded: bool = False
) -> Tensor | None:
    """linear(x, weight, bias), or None if that would raise an error."""
    product = Product(x, weight, bias, is_sharded)
    if not product.is_valid():
        return None
    shape = *x.shape[:-1], weight.shape[0]

    def make() -> Tensor:
        return _new(_Form(product), _Values(product.compute), shape, product.dtype, x.device)

    return ProductNode.apply(make, x, weight, bias)


def is_computed(logits: Any) -> bool:
    return logits._values.tensor is not None


def _new(form: _Form, values: _Values, shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
    logits = private.tensor_without_memory(DeferredLogits, shape, dtype=dtype, device=device)
    logits._form, logits._values = form, values
    return logits


def _after(operator: Any, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    """The operator's result, if that can wait."""
    if torch.is_inference_mode_enabled():  # What is made there cannot be a view of the logits.
        return None
    form, shape = logits._form, logits.shape
    dtype = kwargs.get("dtype") or logits.dtype
    if operator in (aten.mul.Tensor, aten.div.Tensor):
        if not (isinstance(args[0], (int, float)) and 0 < args[0] < math.inf):
            return None
        form = form.times(args[0] if operator is aten.mul.Tensor else 1 / args[0])
    elif operator is aten.tanh.default and form.cap is None:
        form = replace(form, cap=1.0)
    elif operator in (aten.view.default, aten._unsafe_view.default):
        shape = torch.empty(shape, device="meta").view(args[0]).shape
    elif operator not in (aten._to_copy.default, aten.clone.default, aten.detach.default):
        return None
    layouts = None, torch.preserve_format, torch.contiguous_format
    if not dtype.is_floating_point or kwargs.get("memory_format") not in layouts:
        return None
    if operator is aten.detach.default or not torch.is_grad_enabled():
        form = replace(form, has_its_gradient=False)
    values = _Values(lambda source: operator(source, *args, **kwargs), logits._values)
    return _new(form, values, shape, dtype, kwargs.get("device") or logits.device)


def _fused(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """cross_entropy, if it is of unread logits and their rows' labels."""
    if not isinstance(input, DeferredLogits) or is_computed(input):
        return None
    logits = input
    form, product = logits._form, logits._form.product
    x, device = product.x, product.x.device
    rows = x.shape[:-1].numel()
    if (
        input.shape != (rows, product.weight.shape[0])
        or (target.shape, target.dtype) != ((rows,), torch.int64)
        or not input.device == target.device == device
        or (size_average, reduce) != (None, None)
        or not (form.has_its_gradient and product.awaits_loss and kernels.can_take(x))
    ):
        return None
    product.awaits_loss = False
    is_widened = torch.is_autocast_enabled(device.type) and input.dtype is not torch.float64
    with torch.autocast(
        device.type, product.dtype if product.is_autocast else None, product.is_autocast
    ):
        loss = nl.linear_cross_entropy(
            x.flatten(0, -2),
            product.weight,
            target,
            bias=product.bias,
            class_weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            scale=form.scale * (form.cap or 1),
            softcap=form.cap,
            reduction=reduction,
            dtype="float64" if input.dtype is torch.float64 else "float32",
        )
    return loss if is_widened else loss.to(input.dtype)
