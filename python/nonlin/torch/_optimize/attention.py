"""The calls of scaled_dot_product_attention for which nonlin's kernel is faster or keeps less."""

# mypy: disable-error-code="misc"

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nonlin._interop.torch import private
from nonlin._ops.attention.problem import heads_of
from nonlin.torch._attention import fits_flash, pytorch_fuses
from nonlin.torch._attention import scaled_dot_product_attention as ours
from nonlin.torch._optimize import kernels, wide
from nonlin.torch._optimize.saved import has_memory

FUNCTION = functional.scaled_dot_product_attention
#: Where PyTorch would build the scores, we gain from so many on.
_LEAST_SCORES = 1 << 17
#: Against its flash kernel it takes so many multiplications, and so many queries and keys: with a
#: causal mask, with another, and with none. Without a mask, wide heads gain nothing.
_LEAST_WORK = 1 << 25
_LEAST_IF_CAUSAL, _LEAST_IF_MASKED, _LEAST_IF_PLAIN = 64, 128, 192
_MOST_FEATURES = 96
#: A pass over a mask is cheap if each of its elements serves so many scores.
_SHARED = 4
Tally = Callable[[str, int], None]


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def scores(self) -> int:
        lengths: list[int] = [*self.query.shape[:-1], self.key.shape[-2]]
        return math.prod(lengths)


class Attention:
    """For one call of a model."""

    def __init__(self) -> None:
        #: The latest copies. A model's layers share a mask, or take turns between two.
        self._masks = collections.deque[Tensor](maxlen=2)

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        """What makes this call better, or None."""
        try:
            call = Call(*args, **kwargs)
        except TypeError:  # A later PyTorch has another argument.
            return None
        tensors = [tensor for tensor in call[:4] if tensor is not None]
        if not all(has_memory(t) and t.is_cpu and t.ndim > 1 for t in tensors):
            return None
        if heads_of(call.key.shape) != heads_of(call.value.shape):
            return None
        is_taken = _gains(call) and kernels.can_take(call.query)
        return functools.partial(self._run, tally) if is_taken else None

    def close(self) -> None:
        self._masks.clear()

    def _run(self, tally: Tally, /, *args: Any, **kwargs: Any) -> Tensor:
        call = Call(*args, **kwargs)
        q, k, v, mask = (t if t is None else _as_under_autocast(t) for t in call[:4])
        is_kept = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (q, k, v, mask)
        )
        # What PyTorch does not keep as it is, the model may overwrite.
        is_fused = pytorch_fuses(q, k, v, mask, call.dropout_p, call.enable_gqa)
        if is_kept and not is_fused:
            q, k, v = map(_copy, (q, k, v))
        if mask is not None:
            values = _with_infinities(call, _distinct(mask))
            if values is None and is_kept and (mask.dtype is torch.bool or not is_fused):
                values = _distinct(mask).clone()
            if values is not None:
                mask = _StandIn.apply(mask, self._shared(values) if is_kept else values)
        options = {"scale": call.scale, **({"enable_gqa": True} if call.enable_gqa else {})}
        y: Tensor = kernels.with_their_errors(ours, FUNCTION, q, k, v, mask, *call[4:6], **options)
        if is_kept and not is_fused and private.saved_tensor_hooks() is None:
            tally("scores", _bytes_of_scores(call))
        return y

    def _shared(self, values: Tensor) -> Tensor:
        if private.saved_tensor_hooks() is not None:  # A checkpoint has to repeat its calls.
            return values
        for earlier in self._masks:
            if earlier.dtype is values.dtype and torch.equal(earlier, values):
                return earlier
        self._masks.append(values)
        return values


def _gains(call: Call) -> bool:
    """It goes by shapes and types, and not by whether a bias is being learned just now."""
    q, k, v, mask = call[:4]
    (queries, features), scores = q.shape[-2:], call.scores
    if wide.slow_type(q) and wide.gains(queries, scores * features):
        return True
    if call.dropout_p or not fits_flash(q, k, v, mask, call.enable_gqa):
        return scores >= _LEAST_SCORES
    if wide.product_type(q).itemsize == 2:  # The CPU has instructions for them, which we lack.
        return False
    if mask is not None and mask.is_floating_point() and heads_of(mask.shape) > 1:
        return scores >= _LEAST_SCORES  # PyTorch builds them to learn such a bias.
    return _beats_flash(call)


def _beats_flash(call: Call) -> bool:
    (queries, features), keys = call.query.shape[-2:], call.key.shape[-2]
    if call.is_causal or call.attn_mask is not None:
        least = _LEAST_IF_CAUSAL if call.is_causal else _LEAST_IF_MASKED
    elif features <= _MOST_FEATURES:
        least = _LEAST_IF_PLAIN
    else:
        return False
    return bool(queries >= least and keys >= least and call.scores * features >= _LEAST_WORK)


def gains_when_compiled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The compiler draws other numbers for a dropout, and fuses the casts of 16-bit types."""
    if not all(name in Call._fields for name in kwargs):
        return False
    call = Call(*args, **kwargs)
    q, k, v, mask = call[:4]
    return (
        all(type(t) is Tensor and t.device.type == "cpu" for t in call[:4] if t is not None)
        and q.dtype is torch.float32
        and not (call.dropout_p or torch.is_autocast_enabled("cpu"))
        and (call.is_causal if mask is None else mask.dtype is torch.bool)
        and fits_flash(q, k, v, mask, call.enable_gqa)
        and _beats_flash(call)
    )


def _bytes_of_scores(call: Call) -> int:
    """PyTorch keeps the probabilities, dropout's mask and their product, if a gradient needs it."""
    q, k, v, mask = (tensor is not None and tensor.requires_grad for tensor in call[:4])
    arrays = 2 * (q or k or mask) + v if call.dropout_p else 1
    return arrays * call.scores * max(call.query.itemsize, 4)


def _as_under_autocast(tensor: Tensor) -> Any:
    dtype = wide.product_type(tensor)
    return tensor if tensor.dtype is dtype else _StandIn.apply(tensor, _distinct(tensor).to(dtype))


def _copy(tensor: Tensor) -> Any:
    return _StandIn.apply(tensor, _distinct(tensor).clone(memory_format=torch.contiguous_format))


def _distinct(tensor: Tensor) -> Tensor:
    """Its values, with a length of 1 where it has been expanded."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _with_infinities(call: Call, bias: Tensor) -> Tensor | None:
    """A copy with -inf for its type's lowest number, so that the kernel skips those keys.

    A row of nothing else weighs all keys alike, and so has to stay.
    """
    if call.is_causal or bias.dtype in (torch.bool, torch.float16):
        return None
    lowest = torch.finfo(bias.dtype).min
    if not 0 < bias.numel() * _SHARED <= call.scores or bias.amin() != lowest:
        return None
    return bias.masked_fill((bias == lowest) & (bias.amax(-1, True) > lowest / 2), -torch.inf)


class _StandIn(torch.autograd.Function):
    """Other memory for a tensor, which gets all of its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.expand(tensor.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
