"""Puts a forward's results into the memory of earlier ones that have been freed.

glibc seldom does: PyTorch asks for aligned memory, and autograd's nodes settle in the gaps. So each
temporary would take new pages, and leave a hole in the heap.
"""

# mypy: disable-error-code="misc"

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import functional

from nonlin._interop.torch import modes, private, storages
from nonlin.torch._optimize import calls

aten = torch.ops.aten
#: In bytes. A smaller result costs less than our time in Python.
LEAST = 5 << 18
#: Of one size. An older result is most likely kept for the backward.
_MOST_HELD = 6


def _of_product(*factors: Tensor) -> int:
    return factors[-2].shape[:-1].numel() * factors[-1].shape[-1]  # type: ignore[no-any-return]


def _of_elementwise(*tensors: Tensor) -> int:
    shapes = [reversed(tensor.shape) for tensor in tensors]
    return math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))


#: For an operator, the form that takes `out`, and the number of elements from its tensors.
_OPERATORS: dict[Any, tuple[Any, Callable[..., int]]] = {
    aten.mm.default: (torch.mm, _of_product),
    aten.addmm.default: (torch.addmm, _of_product),
    aten.add.Tensor: (torch.add, _of_elementwise),
    aten.sub.Tensor: (torch.sub, _of_elementwise),
    aten.mul.Tensor: (torch.mul, _of_elementwise),
    aten.div.Tensor: (torch.div, _of_elementwise),
    aten.pow.Tensor_Scalar: (torch.pow, _of_elementwise),
    aten.neg.default: (torch.neg, _of_elementwise),
    aten.cat.default: (torch.cat, lambda *parts: sum(part.numel() for part in parts)),
    aten.gelu.default: (aten.gelu.out, _of_elementwise),
}
#: The functions that lead to those.
FUNCTIONS = {*calls.named("add addmm cat div gelu linear mul neg pow sub"), Tensor.__pow__}


def _is_large(function: Any, x: Tensor, *others: Tensor) -> bool:
    """Whether its result may be, and is a plain one on the CPU."""
    if not (
        x.is_cpu and all(type(t) in modes.PLAIN_TYPES and not t.is_nested for t in (x, *others))
    ):
        return False
    if function is functional.linear and others:
        weight = others[0]
        if not (x.ndim and weight.ndim):
            return False
        return bool(x.numel() * x.itemsize * weight.shape[0] >= LEAST * x.shape[-1])
    return bool(x.itemsize * max(map(Tensor.numel, (x, *others))) >= LEAST)


class Reuse(private.PlainDispatchMode):
    """For one call of a model. Below autograd, it changes nothing of the graph."""

    def __init__(self, before_reuse: Callable[[UntypedStorage], object]) -> None:
        super().__init__()
        self._before_reuse = before_reuse
        #: By size, the latest storages.
        self._held: dict[int, collections.deque[UntypedStorage]] = {}

    def call(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """function(*args, **kwargs), among whose arguments are these tensors."""
        if not (function in FUNCTIONS and tensors and _is_large(function, *tensors)):
            return function(*args, **kwargs)
        if private.dispatch_mode_count() or not private.use_count:
            return function(*args, **kwargs)
        try:
            private.push_dispatch_mode(self)
            return function(*args, **kwargs)
        finally:
            private.remove_dispatch_mode(self)

    def adopt(self, storage: UntypedStorage) -> None:
        """Memory that another has allocated."""
        held = self._held.get(storage.nbytes())
        if held is not None and storage not in held and storage.resizable():
            held.append(storage)

    def withdraw(self, storage: UntypedStorage) -> None:
        if storage in (held := self._held.get(storage.nbytes(), ())):
            held.remove(storage)  # type: ignore[union-attr]

    def release(self) -> None:
        self._held.clear()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (found := _OPERATORS.get(operator)) is None or types:
            return operator(*args, **kwargs)
        tensors = calls.tensors_in(args)
        dtype = tensors[0].dtype
        size = found[1](*tensors) * dtype.itemsize
        is_plain = all(t.dtype is dtype and t.is_cpu and t.layout is torch.strided for t in tensors)
        if size < LEAST or not (is_plain and dtype.is_floating_point) or complex in map(type, args):
            return operator(*args, **kwargs)
        # With no element, it takes the shape and the strides that the operator would choose.
        out = tensors[0].new_empty(0).set_(self._storage(size), 0, (0,), (1,))
        return found[0](*args, **kwargs, out=out)

    def _storage(self, size: int) -> UntypedStorage:
        held = self._held.setdefault(size, collections.deque(maxlen=_MOST_HELD))
        for storage in reversed(held):
            if storages.is_unused(storage):
                held.remove(storage)
                held.append(storage)
                self._before_reuse(storage)
                return storage
        storage = UntypedStorage(size, device="cpu")
        storages.ask_for_huge_pages(storage.data_ptr(), size)
        held.append(storage)
        return storage
