"""Logits that are computed when first read.

They are a node of autograd like any other tensor. Casts, views, scales, a bias and a tanh give more
such tensors, so a model's own code and its own loss function run as they are.
"""

# mypy: disable-error-code="misc,untyped-decorator"

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nonlin._interop.torch import modes, private
from nonlin._ops.op import OUT, Op
from nonlin._ops.op import Values as Arguments
from nonlin.torch._optimize import calls
from nonlin.torch._optimize.logits import uses
from nonlin.torch._optimize.logits.operators import form_after, layout_of
from nonlin.torch._optimize.logits.product import Form, Product, ProductNode, Tape
from nonlin.torch._optimize.logits.values import Values

aten = torch.ops.aten
#: The functions and attributes that need no values, among them those about autograd's graph.
_DESCRIBING = {
    *calls.DESCRIBING.values(), "__hash__", "_backward_hooks", "_base", "_is_view", "_version",
    "grad", "is_inference", "output_nr", "retains_grad",
}  # fmt: skip
#: After these, a loss's gradient has to pass through the logits.
_OBSERVING = {"backward", "grad_fn", "register_hook", "retain_grad"}
#: Those that may lead only to operators that can wait.
_WAITING = {
    "__getitem__", "add", "bfloat16", "clone", "contiguous", "cpu", "cuda", "detach", "div",
    "double", "flatten", "float", "half", "log_softmax", "movedim", "mT", "mul", "narrow",
    "permute", "reshape", "select", "squeeze", "swapaxes", "tanh", "to", "transpose", "type",
    "type_as", "unflatten", "unsqueeze", "view", "view_as",
}  # fmt: skip


class DeferredLogits(Tensor):
    _product: Product
    _form: Form
    #: None if autograd takes them for a constant, or for a custom function's result.
    _tape: Tape | None
    _values: Values
    #: On the meta device, with their layout.
    _like: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(operator, args, kwargs or {})

    @property
    def _built(self) -> Tensor:
        return self._values.get()

    @staticmethod
    def _nonlin_call(op: Op, values: Arguments) -> Arguments | None:
        """nonlin's own functions ask this first."""
        with private.no_torch_function():
            loss = uses.fused_op(op, values)
        return None if loss is None else {OUT: loss}


class LogitsForCompilers(DeferredLogits):
    """Those that a compiled function takes as its argument, and builds.

    Inside a compiled model we want the graph to end at each use, and have the base class.
    """

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with private.no_torch_function():
                return function(*args, **kwargs or {})
        return _call(function, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_built"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Tensor:
        built = inner["_built"]
        logits = private.tensor_without_memory(LogitsForCompilers, built, built.device)
        logits._values = Values(lambda: built)
        logits._values.tensor = built
        return logits


@torch.compiler.disable
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with private.no_torch_function():
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        if name in _OBSERVING or function is torch.autograd.grad:
            if not (name == "register_hook" and private.is_sharding_hook(args[1])):
                private.map_only(DeferredLogits, _observe, (args, kwargs))
            return function(*args, **kwargs)
        if name in _DESCRIBING:
            return function(*args, **kwargs)
        if name == "add" and list(kwargs) == ["other"]:
            args, kwargs = (*args, kwargs["other"]), {}
        if name == "add" and len(args) == 2 and not kwargs:
            args = _with_own_bias(*args)
        if waits := bool(args) and _waits(args[0]):
            args[0]._product.latest_use = name.strip("_")
        if name == "share_memory_":
            args[0]._built.share_memory_()
            return args[0]
        if function == Tensor.data.__set__ and isinstance(args[0], DeferredLogits):
            return _assign(*args)
        # A plain view would not pass on a change of its shape, or of its place in the graph.
        if name == "__set__" or (name.endswith("_") and not name.endswith("__")):
            return function(*args, **kwargs)
        if waits:
            if name in _WAITING:
                return function(*args, **kwargs)
            if _is_small(args[0]._product, args[0]._like):
                if (result := _on_a_copy(name, function, *args, **kwargs)) is not NotImplemented:
                    return result
            elif (result := uses.fused(name, function, *args, **kwargs)) is not None:
                return result
        args, kwargs = private.map_only(DeferredLogits, _plain_view, (args, kwargs))
    return function(*args, **kwargs)


@torch.compiler.disable
def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with private.no_torch_function():
        if _waits(args[0]):
            # Inference mode hands on the operators that autograd would have taken apart.
            later = operator.decompose(*args, **kwargs) if _is_inference() else NotImplemented
            if later is NotImplemented:
                later = _after(operator, *args, **kwargs)
            if later is not None:
                return later
        plain, named = private.map_only(DeferredLogits, lambda z: z._values.get(), (args, kwargs))
        result = operator(*plain, **named)
        if torch.Tag.inplace_view in operator.tags and isinstance(args[0], DeferredLogits):
            return private.follow_reshaping(operator, args, kwargs, result)
        return result


_is_inference = torch.is_inference_mode_enabled


def _waits(value: object) -> bool:
    return isinstance(value, DeferredLogits) and value._values.tensor is None


def _is_small(product: Product, like: Tensor) -> bool:
    """Whether it is a part that is smaller than the factors."""
    size = like.numel()
    is_part = size * product.dtype.itemsize < product.size
    return bool(is_part and size <= product.x.numel() + product.live.numel())


def _on_a_copy(name: str, function: Any, part: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented for a function that writes to it or gives a view, and so needs the whole."""
    may_write = name == "__setitem__" or name in calls.EXPOSING.values() or "out" in kwargs
    if may_write or kwargs.get("inplace"):
        return NotImplemented
    copy = part.clone()
    args, kwargs = private.map_only(DeferredLogits, _plain_view, (args, kwargs))
    result = function(copy, *args, **kwargs)
    results = result if isinstance(result, (tuple, list)) else [result]
    is_view = any(type(each) is Tensor and private.is_alias(each, copy) for each in results)
    return NotImplemented if is_view else result


def _assign(logits: DeferredLogits, data: Tensor) -> None:
    """logits.data = data."""
    values = data._built if isinstance(data, DeferredLogits) else data.data
    logits.data = values
    logits._values = Values(lambda: values)
    logits._values.get()


def _observe(logits: DeferredLogits) -> None:
    logits._product.uses.is_observed = True


def _with_own_bias(a: Any, b: Any) -> tuple[Any, Any]:
    """The logits first, and then a copy of what may be a bias, since that may change."""
    logits, bias = (a, b) if isinstance(a, DeferredLogits) else (b, a)
    is_bias = (
        _waits(logits)
        and type(bias) in modes.PLAIN_TYPES
        and bias.numel() == logits.shape[-1:].numel()
    )
    return (logits, bias.clone()) if is_bias else (a, b)


def _plain_view(logits: DeferredLogits) -> Tensor:
    """Autograd follows a write to it, or to a view of it, back to the logits."""
    values = logits._values.get()
    if logits.is_inference():
        return values
    with torch.inference_mode(False), torch.enable_grad(), private.no_dispatch_modes():
        return aten.alias.default(logits)


def deferred(
    kind: type, product: Product, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The product of these factors."""
    shape = *x.shape[:-1], len(weight)
    rows = torch.arange(x.shape[:-1].numel(), device="cpu").view(*shape[:-1], 1).expand(shape)
    is_taped = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weight, bias)
    )
    tape, like = Tape(x, weight, bias) if is_taped else None, layout_of(shape, product.dtype)

    def make() -> Tensor:
        return _new(
            kind, product, Form(rows, x.ndim - 1), tape, Values(product.compute), like, x.device
        )

    return ProductNode.apply(make, x, weight, bias)


def _new(
    kind: type,
    product: Product,
    form: Form,
    tape: Tape | None,
    values: Values,
    like: Tensor,
    device: Any,
) -> Tensor:
    logits = private.tensor_without_memory(kind, like, device)
    logits._product, logits._form, logits._tape, logits._values = product, form, tape, values
    logits._like = like
    return logits


def _after(operator: Any, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    """The operator's result, if that can wait or is a small part."""
    if _is_inference() != logits.is_inference():  # It could not be a view of them.
        return None
    like = logits._like
    if operator is aten.index.Tensor:
        args = ([None if index is None else index.clone() for index in args[0]],)
    if (found := form_after(operator, logits._form, like, args, kwargs)) is None:
        return None
    (form, like), product, tape = found, logits._product, logits._tape
    device = kwargs.get("device") or logits.device
    if operator is aten.detach.default or not torch.is_grad_enabled():
        form, tape = replace(form, biases=tuple((b.detach(), f) for b, f in form.biases)), None
    if operator is aten.add.Tensor:
        if args[0].device != device or (
            args[0].requires_grad and not tape and torch.is_grad_enabled()
        ):
            return None
        args = (args[0].detach(),)

    def compute(source: Tensor) -> Tensor:
        return operator(source, *args, **kwargs)

    if operator.is_view or not _is_small(product, like):
        values = Values(compute, logits._values)
        return _new(type(logits), product, form, tape, values, like, device)
    with torch.no_grad():
        part = form.compute(product.x, product.weight, product.bias, product.dtype)
        return torch.empty_like(like, device=device).copy_(part)
