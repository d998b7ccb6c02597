"""The uses of the logits that nonlin's fused functions serve without building them."""

# mypy: disable-error-code="misc"

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import nonlin as nl
from nonlin._interop.torch import modes, private
from nonlin._ops.losses import cross_entropy_ops
from nonlin._ops.op import Op, Values
from nonlin.torch._optimize import kernels
from nonlin.torch._optimize.logits.product import Form, Tape, Uses

#: A DeferredLogits that can wait.
Logits = Any


def fused(name: str, function: Any, logits: Logits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """function(logits, *args, **kwargs), or None if that needs the logits."""
    use = _USES.get(name)
    if use is None or not any(function is getattr(at, name, None) for at in _PLACES):
        return None
    if any(
        isinstance(v, Tensor) and not _is_constant(v, logits) for v in (*args, *kwargs.values())
    ):
        return None
    return _routed(logits, name, use, function, args, kwargs)


def fused_op(op: Op, values: Values) -> Tensor | None:
    """The same for one of nonlin's own ops."""
    logits, target = values.get("logits"), values.get("target")
    if type(op) is not cross_entropy_ops.Forward or not hasattr(logits, "_form"):
        return None
    given: Any = logits
    is_usual = given._values.tensor is None and op.dtype is None and isinstance(target, Tensor)
    if not is_usual or op.axis not in (given._form.axis, given._form.axis - given.ndim):
        return None
    options = {n: getattr(op, n) for n in ("ignore_index", "reduction", "label_smoothing")}
    with torch.autocast(given.device.type, enabled=False):
        logits = given.movedim(op.axis, 1) if given.ndim > 1 else given
        weight = values.get("weight")
        return fused("cross_entropy", functional.cross_entropy, logits, target, weight, **options)


def _is_constant(tensor: Tensor, logits: Logits) -> bool:
    return (
        type(tensor) in modes.PLAIN_TYPES
        and tensor.device == logits.device
        and not tensor.requires_grad
    )


def _routed(logits: Logits, name: str, use: Any, function: Any, args: Any, kwargs: Any) -> Any:
    product = logits._product
    is_taped = name != "argmax" and logits.requires_grad and torch.is_grad_enabled()
    tape = logits._tape if is_taped else None
    if (
        (is_taped and not (tape and tape.weight.is_set_to(product.live) and product.is_current()))
        or logits.device != product.x.device
        or not kernels.can_take(product.x)
        or modes.is_transformed()
        # It would run this again, and we might then choose otherwise.
        or private.is_checkpoint(private.saved_tensor_hooks())
    ):
        return None
    with torch.set_grad_enabled(is_taped):
        result = use(_Pass(logits, tape), *args, **kwargs)
    if result is None:
        return None
    product.entry.taken[f"output layer, fused with {name}"] = None
    if not tape:
        return result
    args, kwargs = private.map_only(Tensor, Tensor.clone, (args, kwargs))
    device = logits.device.type
    autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    form, types = logits._form, (product.dtype, logits.dtype)
    plain = functools.partial(
        _plain_gradient, form, types, autocast, lambda z: function(z, *args, **kwargs)
    )
    return _Route.apply(product.uses, plain, result, logits, tape.x, tape.weight, tape.bias)


class _Route(torch.autograd.Function):
    """The gradient goes round the logits, unless by then anyone has asked to see it there."""

    @staticmethod
    def forward(
        ctx: Any, uses: Uses, plain: Any, result: Tensor, _: Tensor, *factors: Any
    ) -> Tensor:
        ctx.uses, ctx.plain = uses, plain
        ctx.save_for_backward(*factors)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.uses.is_observed:
            return None, None, dy, None, None, None, None
        return None, None, None, ctx.plain(dy, *ctx.saved_tensors), None, None, None


def _plain_gradient(
    form: Form,
    types: Any,
    autocast: Any,
    use: Callable[[Tensor], Tensor],
    dy: Tensor,
    *factors: Any,
) -> Tensor:
    keeps_graph = torch.is_grad_enabled()
    x, weight, bias = factors
    z = form.compute(x, weight, bias, types[0]).to(types[1])
    with torch.enable_grad(), torch.autocast(*autocast):
        result = use(z.requires_grad_())
    return torch.autograd.grad(result, z, dy, create_graph=keeps_graph)[0]


class _Pass:
    """One use, which goes through the product or takes what an earlier use has found there."""

    def __init__(self, logits: Logits, tape: Tape | None) -> None:
        self.logits, self.form, self.product = logits, logits._form, logits._product
        self.factors: Any = tape or self.product
        form = self.form
        self._key = form.scale, form.cap, *((id(b.untyped_storage()), f) for b, f in form.biases)

    def is_along_classes(self, dim: object) -> bool:
        axes = self.form.axis, self.form.axis - self.logits.ndim
        return any(dim in (axis, (axis,), [axis]) for axis in axes)

    def has_labels(self, target: object, ignore_index: int | None = None) -> bool:
        """PyTorch raises its own error for bad ones."""
        if not isinstance(target, Tensor) or target.dtype is not torch.int64:
            return False
        if target.shape != self.form.index.shape:
            return False
        is_bad = (target < 0) | (target >= len(self.product.live))
        return not (
            target.is_cpu
            and (is_bad if ignore_index is None else is_bad & (target != ignore_index)).any()
        )

    def is_shared(self) -> bool:
        return self.product.expects_several or self._key in self.factors.passes

    def result(self, tensor: Tensor, is_widened_by_autocast: bool) -> Tensor:
        logits = self.logits
        is_widened = is_widened_by_autocast and torch.is_autocast_enabled(logits.device.type)
        return tensor if is_widened else tensor.to(logits.dtype)

    def call(self, function: Any, x: Tensor, target: Tensor, **options: Any) -> Any:
        form, dtype, weight = self.form, self.product.dtype, self.factors.weight
        is_cast = {x.dtype, weight.dtype} != {dtype}
        with torch.autocast(x.device.type, dtype if is_cast else None, is_cast):
            return function(
                x,
                weight,
                target,
                bias=form.with_biases(self.factors.bias),
                scale=form.scale * (form.cap or 1),
                softcap=form.cap,
                dtype="float64" if self.logits.dtype is torch.float64 else "float32",
                **options,
            )

    def statistics(self, target: Tensor | None = None) -> tuple[Tensor, Any]:
        """Of all the product's rows: the classes that were asked for, and linear_log_probs."""
        if self._key not in self.factors.passes:
            x = self.factors.x.flatten(0, -2)
            asked = torch.zeros(len(x), dtype=torch.int64, device=x.device)
            if target is not None:
                asked[self.form.index] = target
            found = self.call(nl.linear_log_probs, x, asked)
            # Each holds the biases, so that no other has their id.
            self.factors.passes[self._key] = asked, found, self.form.biases
            constant = type(found)(*(each.detach() for each in found))
            biases = [bias.detach() for bias, _ in self.form.biases]
            self.product.passes[self._key] = asked, constant, biases
        return self.factors.passes[self._key][:2]  # type: ignore[no-any-return]

    def log_probs(self, target: Tensor) -> Tensor:
        (asked, found), form = self.statistics(target), self.form
        if torch.equal(asked[form.index], target):
            return found.log_probs[form.index]
        # The pass was for other classes, but one logit of each row is little work.
        wide, classes = found.logsumexp.dtype, target.flatten()
        x, weight = form.rows_of(self.factors.x), self.factors.weight[classes]
        z = (x.to(self.product.dtype).to(wide) * weight.to(self.product.dtype).to(wide)).sum(-1)
        if (bias := form.with_biases(self.factors.bias)) is not None:
            z = z + bias[classes]
        z = z * form.scale if form.cap is None else (z * form.scale).tanh() * form.cap
        return z.view(target.shape) - found.logsumexp[form.index]


def _cross_entropy(
    use: _Pass,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    classes = use.logits.shape[use.form.axis]
    if (
        use.form.axis != 1
        or (size_average, reduce) != (None, None)
        or reduction not in ("mean", "sum", "none")
        or not 0 <= label_smoothing <= 1
        or (weight is not None and getattr(weight, "shape", None) != (classes,))
        or not use.has_labels(target, ignore_index)
    ):
        return None
    use.product.uses.passes += 1
    if use.is_shared() and weight is None and not label_smoothing:
        is_scored = target != ignore_index
        losses = torch.where(is_scored, -use.log_probs(target * is_scored), 0)
        loss = losses if reduction == "none" else losses.sum()
        return use.result(loss / is_scored.sum() if reduction == "mean" else loss, True)
    loss = use.call(
        nl.linear_cross_entropy,
        use.form.rows_of(use.factors.x),
        target.flatten(),
        class_weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return use.result(loss.view(target.shape) if reduction == "none" else loss, True)


def _nll_loss(use: _Pass, *args: Any, **kwargs: Any) -> Tensor | None:
    return _cross_entropy(use, *args, **kwargs) if use.form.is_log_softmax else None


def _gather(use: _Pass, dim: object = None, index: Any = None, **others: object) -> Tensor | None:
    axis = use.form.axis
    if others or not (use.form.is_log_softmax and use.is_along_classes(dim)):
        return None
    if index.ndim != use.logits.ndim or index.shape[axis] != 1:
        return None
    if not use.has_labels(target := index.squeeze(axis)):
        return None
    use.product.uses.passes += 1
    return use.result(use.log_probs(target).unsqueeze(axis), False)


def _reduction(
    name: str, use: _Pass, dim: object = None, keepdim: bool = False, **others: object
) -> Tensor | None:
    if others or not use.is_along_classes(dim) or (use.form.is_log_softmax and name != "argmax"):
        return None
    use.product.uses.passes += 1
    found = getattr(use.statistics()[1], name)[use.form.index]
    found = found.unsqueeze(use.form.axis) if keepdim else found
    return found.long() if name == "argmax" else use.result(found, found.is_cuda)


_PLACES = torch, Tensor, functional
_USES: dict[str, Callable[..., Tensor | None]] = {
    "cross_entropy": _cross_entropy,
    "nll_loss": _nll_loss,
    "gather": _gather,
    "logsumexp": functools.partial(_reduction, "logsumexp"),
    "argmax": functools.partial(_reduction, "argmax"),
}
