"""What runs around the forward of each module that has children."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from nonlin._interop.torch import modes, private
from nonlin.torch._optimize import compiled, heap, wide
from nonlin.torch._optimize.output_layer import Habits
from nonlin.torch._optimize.report import Entry, Report
from nonlin.torch._optimize.watcher import Watcher
from nonlin.torch._replaced import Replacement

#: With fewer elements in its input, watching a module costs more than it can gain. Slow 16-bit
#: products gain much sooner.
_LEAST, _LEAST_IF_SLOW = 1 << 17, 1 << 11
#: So many features will probably come of a token, and of a pixel or a row at least.
_OF_A_TOKEN, _OF_A_PIXEL = 512, 32
#: Any mode turns their fused path off, which would change their padded positions.
_WITH_FUSED_PATH = nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer
_TOO_SMALL = "its input is too small to gain"


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


@dataclass
class Scope(Replacement):
    """It goes by its own input, so that a checkpoint of it does the same when it runs again."""

    name: str = ""
    report: Report = field(default_factory=Report)
    fuses_loss: bool = True
    habits: Habits = field(default_factory=dict)

    def __call__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if is_dynamo_compiling():
            return compiled.forward(self, module, forward, args, kwargs)
        depth, why_not = _nesting.depth, _why_not(module, args, kwargs)
        if why_not and depth and not private.function_mode_count():  # As in generating a token.
            return forward(module, *args, **kwargs)
        while (watcher := private.function_mode(Watcher)) and watcher.is_over:
            private.remove_function_mode(watcher)  # Ctrl-C has come just as it was taken off.
        # A backward runs a checkpoint's modules again, which is no step.
        entry = Entry() if private.is_in_backward() else self.report._enter(self.name, not depth)
        if why_not and (watcher or not depth):
            entry.left[why_not] = None
        try:
            _nesting.depth = depth + 1
            if why_not and not watcher:
                return forward(module, *args, **kwargs)
            call = functools.partial(forward, module, *args, **kwargs)
            if watcher:
                return watcher.unwatched(call) if why_not else self._within(watcher, entry, call)
            watcher = Watcher()
            return watcher.run(functools.partial(self._within, watcher, entry, call))
        finally:
            _nesting.depth = depth

    def _within(self, watcher: Watcher, entry: Entry, call: Callable[[], Any]) -> Any:
        outer = watcher.entry, watcher.habits, watcher.outer_hooks
        try:
            watcher.entry, watcher.outer_hooks = entry, private.saved_tensor_hooks()
            watcher.habits = self.habits if self.fuses_loss else None
            result = call()
        finally:
            watcher.entry, watcher.habits, watcher.outer_hooks = outer
        heap.after_module(result)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"habits": {}}

    def __new__(cls, *_: Any) -> "Scope":
        """One that an earlier release has stored may have no state."""
        cls.__init__(self := super().__new__(cls))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release stored what it had found out about a module, which we do not need."""
        vars(self).update({name: state[name] for name in vars(self).keys() & state.keys()})


def _why_not(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if modes.is_transformed():
        return "it ran under a transform, a trace or an export"
    with private.no_function_modes():
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and value.ndim > 1:
                if not _is_large(module, value):
                    return _TOO_SMALL
                break
        if isinstance(module, _WITH_FUSED_PATH) and not module.training:
            is_taped = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
            return None if is_taped else "PyTorch has a fused path for it"
    return None


def _is_large(module: nn.Module, x: Tensor) -> bool:
    size = x.numel()
    if x.is_nested:
        return False
    if not x.is_floating_point():
        size *= _OF_A_TOKEN
    elif (features := x.shape[1 if x.ndim > 3 else -1]) < _OF_A_PIXEL:
        size = size // max(features, 1) * _OF_A_PIXEL
    if not _LEAST_IF_SLOW <= size < _LEAST:
        return bool(size >= _LEAST)
    like = x if x.is_floating_point() else next(module.parameters(), x)
    return (
        x.shape[:-1].numel() + x.shape[-1] * (like is not x) >= wide.LEAST_ROWS
        and wide.slow_type(like) is not None
    )
