"""An op under torch.func, forward-mode autograd and vmap."""

# mypy: disable-error-code="misc"

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from nonlin import _core
from nonlin._interop.torch import autograd, memory, private
from nonlin._interop.torch.derivatives import by_torch_func
from nonlin._ops import batching, derivatives, dispatch
from nonlin._ops.op import OUT, Op, Values

Tensors = tuple[torch.Tensor, ...]


def run(op: Op, values: Values) -> Sequence[torch.Tensor]:
    """The results, in the op's order."""
    # A list or an array may have to be given a batch axis, or be saved.
    values = {
        name: value
        if type(value) in (int, float, bool)
        else memory.as_tensor(op.function, name, value)
        for name, value in values.items()
    }
    if any(map(_is_legacy_batch, values.values())):
        return _of_legacy_batch(op, values)
    # A backward in here cannot look at a batch to see whether it has been overwritten.
    for name in op.prefers() if torch.is_grad_enabled() else ():
        if values[name].requires_grad or private.dual_level() >= 0:
            values[name] = values[name].clone()
    call, tensors = autograd.split(op, values)
    results: Tensors = Transformed.apply(_Opaque(call), *tensors)
    return results


def applies_to(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether reading their memory would drop a tangent or a batch."""
    return bool(
        private.is_under_torch_func()
        or any(map(private.is_wrapper, tensors))
        or (
            private.dual_level() >= 0
            and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)
        )
    )


def _is_legacy_batch(value: object) -> bool:
    return isinstance(value, torch.Tensor) and private.is_legacy_batch(value)


def _results(op: Op, values: Values) -> dict[str, Any]:
    return derivatives.settings_of(op, _core.backend_choice.get()).run(_call, op, values)


def _call(op: Op, values: Values) -> dict[str, Any]:
    _core.flush_choice.set(None)  # The op has taken the setting along.
    return dispatch.call(op, values, {})


def _mapped(op: Op, values: Values, mapped: Values) -> Tensors:
    values = {**values, **mapped}
    return tuple(batching.batched("torch", op, values, mapped, _results, torch.broadcast_to))


def _of_legacy_batch(op: Op, values: Values) -> Tensors:
    """The vmap of torch.autograd.functional and of is_grads_batched, which has no rules for us."""
    for level in range(private.legacy_vmap_level(), 0, -1):
        # A tensor that is not batched at this level gets an axis of the length that is asked for.
        batches = {
            n: private.remove_batch_axis(v, level, 0, 0)
            for n, v in values.items()
            if _is_legacy_batch(v)
        }
        if mapped := {name: batch for name, batch in batches.items() if len(batch)}:
            results = _mapped(op, values, mapped)
            return tuple(private.add_batch_axis(result, 0, level) for result in results)
    raise NotImplementedError(f"{op.function}: a batched tensor has outlived its vmap")


class _Opaque:
    """torch.func would look into a tuple."""

    def __init__(self, call: autograd.Call) -> None:
        self.call = call


class Transformed(torch.autograd.Function):
    @staticmethod
    def forward(opaque: _Opaque, *tensors: torch.Tensor) -> Tensors:
        results = _results(opaque.call.op, opaque.call.values(tensors))
        return tuple(results[name] for name in opaque.call.op.results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.call, ctx.backend = inputs[0].call, _core.backend_choice.get()
        ctx.layouts = [(result.shape, result.dtype) for result in output]
        # What is needed is known only later, since it differs between the transforms.
        ctx.save_for_backward(*inputs[1:], output[0])
        ctx.save_for_forward(*inputs[1:], output[0])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        names, results = ctx.call.names, ctx.call.op.results
        need = [
            name
            for name, is_needed in zip(names, ctx.needs_input_grad[1:], strict=True)
            if is_needed
        ]
        given = {name: dy for name, dy in zip(results, incoming, strict=True) if dy is not None}
        found = _gradients(ctx, given, ctx.saved_tensors, need) if given else {}
        return None, *map(found.get, names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Tensors:
        """The gradients are linear in those that come in, and the transpose of that is this."""
        given = {n: t for n, t in zip(ctx.call.names, tangents, strict=True) if t is not None}
        # PyTorch has turned forward mode off here, and an outer jvp would find 0.
        with private.forward_mode(True):
            saved = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            zeros = {
                name: torch.zeros(shape, dtype=dtype, device=saved[-1].device)
                for name, (shape, dtype) in zip(ctx.call.op.results, ctx.layouts, strict=True)
                if dtype.is_floating_point
            }
            found, transposed = torch.func.vjp(
                lambda dy: _gradients(ctx, dy, saved, list(given)), zeros
            )[:2]
            spread = {name: given[name].to(dx.dtype).expand_as(dx) for name, dx in found.items()}
            moved: Any = transposed(spread)[0] if found else zeros
            return tuple(map(moved.get, ctx.call.op.results))

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], opaque: _Opaque, *tensors: torch.Tensor
    ) -> tuple[Tensors, int]:
        call = opaque.call
        mapped = {
            name: tensor.movedim(axis, 0)
            for name, tensor, axis in zip(call.names, tensors, axes[1:], strict=True)
            if axis is not None
        }
        return _mapped(call.op, call.values(tensors), mapped), 0


def _gradients(
    ctx: Any, incoming: Values, tensors: Sequence[torch.Tensor], need: list[str]
) -> dict[str, Any]:
    op, values = ctx.call.op, ctx.call.values(tensors[:-1])
    names = derivatives.saves(op, values, need)
    saved = {name: tensors[-1] if name == OUT else values[name] for name in op.prefers() or names}
    settings = derivatives.settings_of(op, ctx.backend)
    return dict(settings.run(derivatives.gradients, op, incoming, saved, need, by_torch_func))
