"""The mode that sees a model's calls, and decides who makes each."""

# mypy: disable-error-code="misc"

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nonlin._interop.torch import autograd, modes, private
from nonlin._ops.dispatch import apply
from nonlin._ops.op import OUT
from nonlin.torch._optimize import (
    attention,
    calls,
    dropout,
    formulas,
    kernels,
    output_layer,
    reuse,
    wide,
)
from nonlin.torch._optimize.report import Entry
from nonlin.torch._optimize.saved import Keeper, Saved, has_memory

#: A smaller result is not worth a recipe.
_LEAST = 1 << 15
_TAKEN = {
    *calls.CHEAP, *calls.KEEPING_RESULT, *kernels.MIRRORS, *wide.PRODUCTS,
    *reuse.FUNCTIONS, functional.dropout, functional.batch_norm, attention.FUNCTION,
}  # fmt: skip
_SEEN_INSIDE = functional.multi_head_attention_forward


class Watcher(TorchFunctionMode):
    """For one call of a model, on one thread. `scope.py` says what it is in."""

    def __init__(self) -> None:
        self.keeper, self.formulas = Keeper(), formulas.Formulas()
        self.reuse = reuse.Reuse(self.keeper.forget)
        self.output_layers, self.attention = output_layer.OutputLayers(), attention.Attention()
        #: Of the innermost module: its part of the report, the habits of its output layers if it
        #: may defer them, and the saved-tensor hooks that were there when it began.
        self.entry = Entry()
        self.habits: output_layer.Habits | None = None
        self.outer_hooks: Any = None
        self.is_over = False
        self._casts: wide.Casts = {}

    def run(self, call: Callable[[], Any]) -> Any:
        """From no mode of ours to this one, and back whatever happens."""
        self.outer_hooks = private.saved_tensor_hooks()
        try:
            private.push_function_mode(self)
            result = call()
        finally:
            self.is_over = True
            private.remove_function_mode(self)
            private.restore_saved_tensor_hooks(self.outer_hooks)
            self._close()
        return result

    def _close(self) -> None:
        for made, _ in list(self.formulas.steps.values()):
            if (y := made()) is not None:
                self._fuse(y)
        self.formulas.steps.clear()
        self.reuse.release()
        self._casts.clear()
        self.attention.close()
        self.keeper.close()
        self.output_layers.leave()

    def unwatched(self, call: Callable[[], Any]) -> Any:
        try:
            private.remove_function_mode(self)
            self.formulas.steps.clear()
            self.reuse.release()
            self.keeper.keep_all()
            self.output_layers.protect()
            return call()
        finally:
            private.remove_function_mode(self)
            private.push_function_mode(self)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or function in calls.DESCRIBING or self.is_over:
            return function(*args, **kwargs)
        if function is _SEEN_INSIDE and private.redispatch:
            with self:
                return private.redispatch(function, types, args, kwargs)
        steps, is_taken = self.formulas.steps, function in _TAKEN
        if function in calls.EXPOSING or function in calls.OBSERVING:
            return self._hand_out(function, args, kwargs)
        if not (is_taken or steps or self.keeper.recipes):
            return function(*args, **kwargs)

        tensors = calls.tensors_in((*args, *kwargs.values()))
        followed = [tensor for tensor in tensors if id(tensor) in steps] if steps else ()
        for tensor in followed:
            self._fuse(tensor)
        if (
            is_taken
            and (args or function is attention.FUNCTION)
            and tensors
            and has_memory(tensors[0])
            and not modes.is_transformed()
        ):
            result = self._take(function, args, kwargs, tensors)
        else:
            result = self._consume(function, args, kwargs, tensors)
        for tensor in followed:
            if result is not tensor:
                self.formulas.used(tensor)
        return result

    def _hand_out(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.formulas.steps.clear()
        if function in calls.EXPOSING:
            for tensor in filter(has_memory, calls.tensors_in((*args, *kwargs.values()))):
                storage = tensor.untyped_storage()
                self.reuse.withdraw(storage)
                self.keeper.expose(storage)
                self.output_layers.expose(storage)
        return function(*args, **kwargs)

    def _take(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        x, entry = tensors[0], self.entry
        if function is functional.linear:
            logits = self.output_layers.deferred(entry, self.habits, *args, **kwargs)
            if logits is not None:
                return logits
        run = self._faster(function, args, kwargs) or function
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        is_large, name = max(map(Tensor.numel, tensors)) >= _LEAST, calls.CHEAP.get(function)
        if not _may_hook():
            if is_large and name:
                entry.left["a checkpoint or other hooks decide what is kept"] = None
            return self.reuse.call(run, args, kwargs, tensors)
        if (name or function in calls.KEEPING_RESULT) and x is args[0]:
            if is_large or id(x) in self.formulas.steps:
                return self._cheap(name, run, args, kwargs, tensors)
        elif function is functional.dropout:
            if is_large and x.is_cpu and x.requires_grad and _drops_some(**kwargs):
                call = functools.partial(function, *args, **kwargs)
                return dropout.with_bits(self.keeper, call, x, kwargs["p"], entry.tally)
        elif function is functional.linear and self.keeper.recipe_of(x):
            return self._linear(run, *args, **kwargs)
        elif function is functional.batch_norm and is_large and x.requires_grad:
            entry.left["batch norm's results are kept"] = None
        return self._consume(run, args, kwargs, tensors)

    def _faster(self, function: Any, args: Any, kwargs: Any) -> Any:
        """It goes by shapes, types and the device alone, and a checkpoint will choose the same."""
        if function in kernels.MIRRORS:
            run, title = kernels.choose(function, args, kwargs), f"nonlin's {function.__name__}"
        elif function is attention.FUNCTION:
            run, title = self.attention.choose(args, kwargs, self.entry.tally), "nonlin's attention"
        elif function in wide.PRODUCTS and private.KNOWS_SAVED_TENSOR_HOOKS:
            run, title = wide.choose(function, args, kwargs, self._casts), "products in float32"
        else:
            return None
        if run is None or not self._will_see_it_again():
            return None
        self.entry.taken[title] = None
        return run

    def _will_see_it_again(self) -> bool:
        """In a checkpoint's second run a module of ours watches by itself, but no function does."""
        hooks = private.saved_tensor_hooks()
        if hooks is None or not torch.is_grad_enabled():
            return True
        if not private.KNOWS_SAVED_TENSOR_HOOKS:
            return False
        return hooks == self.outer_hooks or private.wrap_checkpoint(hooks, _watched_again)

    def _cheap(
        self, name: str | None, run: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        keeper, call = self.keeper, functools.partial(self.reuse.call, run, args, kwargs, tensors)
        saves_nothing = name in calls.SAVING_NOTHING or (name == "mul" and len(tensors) == 1)
        may_derive = not saves_nothing or any(map(keeper.has_source, tensors))
        result, packed = (call(), []) if saves_nothing else keeper.run(call)
        is_new = type(result) is Tensor and id(result) not in map(id, tensors)
        if (
            name
            and is_new
            and result.requires_grad
            and result.is_floating_point()
            and result.itemsize > 1
        ):
            if name in formulas.NAMES:
                self.formulas.follow(name, args, kwargs, result, self.entry)
            if name == "to":
                may_derive = may_derive and result.device == args[0].device
                run, args, kwargs, tensors = Tensor.to, (args[0], result.dtype), {}, tensors[:1]
            if may_derive and result.numel() >= _LEAST and has_memory(result):
                title, again = calls.TITLES.get(name, name), _with_holes(run, args, kwargs)
                keeper.derive(title, result, again, tensors, packed, self.entry.tally)
                self.reuse.adopt(result.untyped_storage())
        if packed:
            keeper.settle(packed, result if has_memory(result) else None)
        return result

    def _linear(self, run: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        """It would save a copy of x that we do not know, so we make that copy."""
        x, device = input, input.device.type
        if weight.requires_grad and torch.is_autocast_enabled(device) and x.dtype is torch.float32:
            x = self._cheap("to", Tensor.to, (x, torch.get_autocast_dtype(device)), {}, [x])
        if weight.requires_grad and x.ndim > 2 and not x.is_contiguous():
            x = self._cheap("contiguous", Tensor.contiguous, (x,), {}, [x])
        return self._consume(run, (x, weight, bias), {}, [x, weight])

    def _consume(self, run: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if not torch.is_grad_enabled() or modes.is_transformed():
            return run(*args, **kwargs)
        if not (any(map(self.keeper.recipe_of, tensors)) and _may_hook()):
            return self.reuse.call(run, args, kwargs, tensors)
        call = functools.partial(self.reuse.call, run, args, kwargs, tensors)
        result, packed = self.keeper.run(call)
        self.keeper.settle(packed)
        return result

    def _fuse(self, y: Tensor) -> None:
        """Gives the end of a written-out formula one node, which needs less and is faster."""
        found = self.formulas.call_for(y)
        if not (found and torch.is_grad_enabled() and _may_hook()) or modes.is_transformed():
            return
        (op, values, entry), dtype = found, y.dtype
        if not all(map(kernels.can_take, (y, *values.values()))):
            return
        names = list(values)

        def again(*tensors: Tensor) -> Tensor:
            return apply(op, dict(zip(names, tensors, strict=True))).to(dtype)

        _, packed = self.keeper.run(
            lambda: autograd.recorded(op, values, lambda _: {OUT: y.detach_()})
        )
        self.keeper.derive(op.function, y, again, list(values.values()), packed, entry.tally)
        self.keeper.settle(packed)
        entry.taken[f"fused backward of {op.function}"] = None
        self.formulas.fused(y)


def _watched_again(function: Callable[..., Any], *args: Any) -> Any:
    return Watcher().run(functools.partial(function, *args))


def _may_hook() -> bool:
    return (
        private.saved_tensor_hooks() is None
        and private.KNOWS_SAVED_TENSOR_HOOKS
        and private.are_saved_tensor_hooks_allowed()
    )


def _with_holes(run: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Tensor]:
    """The call as a function of its tensors, of which it holds none."""
    holes = [Saved if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]
    count, names = len(args), list(kwargs)

    def again(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        values = [next(given) if value is Saved else value for value in holes]
        return run(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return again


def _drops_some(p: float, training: bool, inplace: bool) -> bool:
    return training and not inplace and 0 < p < 1
