"""16-bit products in float32, for a CPU that has no instructions for them.

PyTorch's own loops are some ten times slower there. What is saved for the backward stays narrow.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin._interop.torch import private
from nonlin.torch._optimize.living import hold_with
from nonlin.torch._optimize.saved import Saved, has_memory

#: With fewer rows than this, widening the other factor takes longer than the product.
LEAST_ROWS = 4
_LEAST_WORK = 1 << 18
#: A larger weight is widened in blocks of so many elements.
_BLOCK = 1 << 22
_NARROW = (torch.bfloat16, torch.float16)
#: For one call of a model, each parameter that has been cast, and the cast.
Casts = dict[Any, tuple[Tensor, Tensor]]


def _matrices(a: Tensor, b: Tensor) -> tuple[int, int]:
    rows = a.shape[:-1].numel() if b.ndim < 3 else a.shape[-2:-1].numel()
    columns = b.shape[-1] if b.ndim > 1 else 1
    return min(rows, columns), a.numel() * columns


def _linear(x: Tensor, weight: Tensor, *_: object) -> tuple[int, int]:
    rows = x.shape[:-1].numel()
    return rows, rows * weight.numel()


def _convolution(x: Tensor, weight: Tensor, *_: object) -> tuple[int, int]:
    return LEAST_ROWS, x.numel() * weight.shape[1:].numel()


def _einsum(*tensors: Tensor) -> tuple[int, int]:
    sizes = [tensor.numel() for tensor in tensors]
    return LEAST_ROWS * (len(sizes) > 1), min(sizes) * 64


#: From a call's tensors, the rows that share the other factor, and roughly its multiplications.
PRODUCTS: dict[Any, Callable[..., tuple[int, int]]] = {
    functional.linear: _linear,
    torch.einsum: _einsum,
    **{getattr(at, n): _matrices for at in (torch, Tensor) for n in ("matmul", "mm", "bmm")},
    **{
        getattr(at, name): lambda _, a, b: _matrices(a, b)
        for at in (torch, Tensor)
        for name in ("addmm", "baddbmm")
    },
    **{
        getattr(torch, f"conv{kind}{n}d"): _convolution
        for kind in ("", "_transpose")
        for n in "123"
    },
}


def gains(rows: int, work: int) -> bool:
    return rows >= LEAST_ROWS and work >= _LEAST_WORK


def _contracts(equation: object) -> bool:
    """Whether an einsum is a product, and autocast would thus round its operands."""
    left, _, right = equation.partition("->") if isinstance(equation, str) else ("", "", "")
    terms = left.split(",")
    return any(c.isalpha() and c not in right and sum(c in t for t in terms) > 1 for c in left)


def product_type(x: Tensor) -> torch.dtype:
    """The type in which PyTorch would multiply it."""
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype in (torch.float32, *_NARROW)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def slow_type(x: Tensor) -> torch.dtype | None:
    """That type, if the CPU has no instructions for it."""
    if not x.is_cpu:
        return None
    dtype = product_type(x)
    return dtype if dtype in _NARROW and not private.cpu_multiplies(dtype) else None


def choose(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], casts: Casts) -> Any:
    """What makes this call of one of PRODUCTS faster, or None."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    if not tensors or (dtype := slow_type(tensors[0])) is None or "out" in kwargs:
        return None
    every = tensors + [value for value in kwargs.values() if isinstance(value, Tensor)]
    if not all(has_memory(t) and slow_type(t) is dtype for t in every):
        return None
    if function is torch.einsum and not _contracts(args[0]):
        return None
    try:
        rows, work = PRODUCTS[function](*tensors)
    except TypeError:  # Some factors are given by name.
        return None
    return functools.partial(_in_float32, function, dtype, casts) if gains(rows, work) else None


def call(function: Any, *args: Any) -> Tensor:
    return (choose(function, args, {}, {}) or function)(*args)


def _in_float32(
    function: Any, dtype: torch.dtype, casts: Casts, /, *args: Any, **kwargs: Any
) -> Tensor:
    copies = _WideCopies(dtype, casts)
    hooks = torch.autograd.graph.saved_tensors_hooks(copies.pack, copies.unpack)
    with torch.autocast("cpu", enabled=False), hooks, contextlib.closing(copies):
        if function is not functional.linear or kwargs or args[1].numel() <= _BLOCK:
            named = {name: copies.of(value) for name, value in kwargs.items()}
            return function(*map(copies.of, args), **named).to(dtype)
        x, weight, bias = copies.of(args[0]), copies.narrow(args[1]), (*args, None)[2]
        weights = weight.split(rows := max(_BLOCK // weight.shape[-1], 1))
        biases = [None] * len(weights) if bias is None else bias.expand(len(weight)).split(rows)
        blocks = zip(weights, biases, strict=True)
        return torch.cat([function(x, *map(copies.of, block)).to(dtype) for block in blocks], -1)


class _WideCopies:
    """Saves each as its source. Hooks do not nest, so it hands on to any others."""

    def __init__(self, dtype: torch.dtype, casts: Casts) -> None:
        self._dtype, self._casts = dtype, casts
        #: By the id of a living copy's storage: its source and its strides.
        self._sources: dict[int, tuple[weakref.ref[Any], tuple[Tensor, Any]]] = {}
        hooks: Any = private.saved_tensor_hooks() or (Saved, Saved.unpack)
        self._pack, self._unpack = hooks

    def of(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        wide = (value := self.narrow(value)).float()
        hold_with(wide.untyped_storage(), (value, wide.stride()), self._sources)
        return wide

    def narrow(self, tensor: Tensor) -> Tensor:
        """Autocast casts a parameter once, however often it is used."""
        if tensor.dtype is self._dtype or not (
            tensor.is_leaf and tensor.requires_grad and torch.is_grad_enabled()
        ):
            return tensor.to(self._dtype)
        key = id(tensor), private.version_of(tensor), self._dtype
        if key not in self._casts:
            self._casts[key] = tensor, tensor.to(self._dtype)
        return self._casts[key][1]

    def close(self) -> None:
        self._sources.clear()

    def pack(self, tensor: Tensor) -> tuple[Any, Any]:
        if found := self._sources.get(id(tensor.untyped_storage())):
            _, (source, strides) = found
            if source.ndim > 2 and not source.is_contiguous():
                source = source.detach().clone()  # As PyTorch does, so the model may overwrite it.
            return self._pack(source), (
                strides,
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset(),
            )
        # A product saves only copies of its factors.
        if tensor.dtype is not torch.float32:
            return self._pack(tensor), None
        return self._pack(tensor.detach().to(self._dtype)), ()

    def unpack(self, packed: tuple[Any, Any]) -> Tensor:
        tensor, layout = self._unpack(packed[0]), packed[1]
        if not layout:
            return tensor if layout is None else tensor.float()
        # Another hook may give it back in another layout.
        wide = tensor.new_empty_strided(tensor.shape, layout[0], dtype=torch.float32)
        return wide.copy_(tensor.detach()).as_strided(*layout[1:])
