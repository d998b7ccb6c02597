"""Tensor: an array on a device, which may remember how it was computed."""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nonlin import _core
from nonlin._array.axes import Axis
from nonlin._array.layouts import owner_of
from nonlin._array.shapes import Shape, reshaped
from nonlin._array.types import Array, DType, checked_type, is_float_type, real_array
from nonlin._array.units import may_have_unit
from nonlin._core import BackendError
from nonlin._device import dlpack
from nonlin._device.device import HOST
from nonlin._device.gpu import LEGACY_STREAM, checked_device, device_name, device_named, transfer
from nonlin._ops.dispatch import apply
from nonlin._ops.op import OUT
from nonlin._ops.plans import planned
from nonlin._ops.tensor_math.arithmetic import Binary, Matmul, Sum, negate
from nonlin._ops.tensor_math.moves import Cast, Copy, Move, Reshape, Transpose
from nonlin._runtime.arguments import Flag, flag
from nonlin._runtime.names import refuse_unknown
from nonlin._tensor import numpy_functions, tracing
from nonlin._tensor.tape import Node, is_taping, no_grad, note_shared


def _operator(
    op: Binary | Matmul, *, reflected: bool = False
) -> Callable[["Tensor", Any], "Tensor"]:
    @planned
    def method(self: "Tensor", other: Any) -> "Tensor":
        result: Tensor = apply(
            op, {"a": other, "b": self} if reflected else {"a": self, "b": other}
        )
        return result

    return method


class Tensor:
    """An array on the CPU or a GPU, whose device picks the backend.

    It shares the memory of `data` unless `dtype`, `device` or the byte order calls for a copy.
    Every function takes Tensors and then returns Tensors. With `requires_grad`, what is computed
    from it is taped for `grad`. It is always a new leaf, even if `data` is a Tensor: to cast one
    on the tape, use `astype`.
    """

    __module__ = "nonlin"
    __slots__ = ("__weakref__", "_array", "_node", "_views")
    #: So that `other * tensor` is ours to compute, for a DataFrame too.
    __array_priority__, __pandas_priority__ = 1000, 5000
    __array_ufunc__ = numpy_functions.NoneOnObjects()
    __array_function__ = numpy_functions.ShownIfTaped()

    def __init__(
        self,
        data: Any,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        requires_grad: Flag = False,
    ) -> None:
        is_tensor = isinstance(data, Tensor)
        self._array: Array = data._array if is_tensor else _array_of(data)
        self._node: Node | None = None
        #: The tensors that `T` and `reshape` have put on the same memory, with this one.
        self._views: weakref.WeakSet[Tensor] | None = None
        if dtype is not None:
            self._array = self._converted("Tensor", dtype, is_constant=not is_tensor)
        if device is not None:
            target = checked_device("Tensor", device)
            if is_tensor:
                self._array = self.to(device)._array
            elif target.name != self.device:
                self._array = transfer(self._array, target)
        if not is_tensor:
            self._array = tracing.constant(self._array)
            note_shared(self._array, is_new=True)
        if flag("Tensor", "requires_grad", requires_grad):
            if not is_float_type(self.dtype):
                raise TypeError(f"Tensor: requires_grad with dtype {self.dtype}; expected a float")
            self._node = Node(self._array)

    @staticmethod
    def _of(array: Array, node: Node | None = None) -> "Tensor":
        tensor = object.__new__(Tensor)
        tensor._array, tensor._node, tensor._views = array, node, None
        return tensor

    def _converted(self, function: str, asked: DTypeLike, *, is_constant: bool) -> Array:
        dtype = checked_type(function, asked)
        if dtype == self.dtype:
            return self._array
        if isinstance(self._array, np.ndarray) and not is_float_type(dtype):
            return (self._array if is_constant else self.numpy()).astype(dtype)
        op = Copy(function, dtype, ("data", "data"))
        if is_constant:  # Nothing that a captured function would have to do again.
            device = device_named(self.device)
            return op.run(device, {"value": self._array, "like": self._array}, {})[OUT]
        converted: Tensor = apply(op, {"value": self, "like": self})
        return converted._array

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def device(self) -> str:
        """Either "cpu", or "cuda:0" and so on."""
        return device_name(self._array)

    @property
    def requires_grad(self) -> bool:
        return self._node is not None

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self._apply(Transpose())

    def reshape(self, *shape: Any, allowzero: Flag = False) -> "Tensor":
        """A view if the tensor is in C order, and otherwise a copy.

        One length may be -1. As in ONNX, 0 keeps that dimension, unless `allowzero`.
        """
        keeps = not flag("reshape", "allowzero", allowzero)
        return self._apply(Reshape(reshaped(self.shape, shape, zero_keeps=keeps), self.shape))

    def to(self, device: str) -> "Tensor":
        """A copy on that device, or this tensor if it is there."""
        target = checked_device("to", device).name
        if target == self.device:
            return self
        tracing.refuse_move(self._array, target)
        return self._apply(Move(self.device, target))

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """A copy in that type. A gradient flows through it if that is a float type."""
        target = checked_type("astype", dtype)
        if is_float_type(target) or target == self.dtype:
            return self._apply(Cast(target))
        return Tensor._of(self._converted("astype", target, is_constant=False))

    def detach(self) -> "Tensor":
        """The same memory, off the tape."""
        return Tensor._of(self._array)

    def assign(self, value: Any) -> "Tensor":
        """Write `value` in place, broadcast and in this tensor's type. It is never taped."""
        with no_grad():
            apply(Copy("assign", self.dtype), {"value": value, "like": self}, self.detach())
        return self

    @planned
    def sum(self, axis: Axis = None, keepdims: Flag = False, **unknown: NoReturn) -> "Tensor":
        if unknown:
            refuse_unknown("sum", self.sum, unknown)
        return self._apply(Sum("sum", self.shape, axis, keepdims))  # type: ignore[arg-type]

    @planned
    def mean(self, axis: Axis = None, keepdims: Flag = False, **unknown: NoReturn) -> "Tensor":
        if unknown:
            refuse_unknown("mean", self.mean, unknown)
        return self._apply(Sum("mean", self.shape, axis, keepdims))  # type: ignore[arg-type]

    def numpy(self) -> NDArray[Any]:
        """A view on the CPU. From a GPU, a copy, which waits for the work that is queued."""
        array = self._readable("numpy")
        return np.asarray(array if self.device == HOST.name else transfer(array, HOST)).view()

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"item: the tensor has shape {self.shape}; expected one element")
        self._readable("item")
        return self.numpy().item()

    def _apply(self, op: Transpose | Reshape | Move | Cast | Sum) -> "Tensor":
        result: Tensor = apply(op, {"x": self})
        if is_taping.get() and owner_of(result._array) is owner_of(self._array):
            result._views = self._views = self._views or weakref.WeakSet([self])
            self._views.add(result)
        return result

    def _as_constant(self, subject: str) -> "Tensor":
        """For a call that is about to take it as plain numbers."""
        if numpy_functions.is_taped(self):
            raise numpy_functions.cut_off(f"{subject} is or holds")
        return self

    def _readable(self, function: str) -> Array:
        tracing.refuse_read(function, self._array)
        note_shared(self._array)
        return self._array

    __add__, __radd__ = _operator(Binary("add")), _operator(Binary("add"), reflected=True)
    __sub__, __rsub__ = _operator(Binary("subtract")), _operator(Binary("subtract"), reflected=True)
    __mul__, __rmul__ = _operator(Binary("multiply")), _operator(Binary("multiply"), reflected=True)
    __truediv__ = _operator(Binary("divide"))
    __rtruediv__ = _operator(Binary("divide"), reflected=True)
    __matmul__, __rmatmul__ = _operator(Matmul()), _operator(Matmul(), reflected=True)

    @planned
    def __neg__(self) -> "Tensor":
        result: Tensor = negate(self)
        return result

    def _refuse_in_place(self, other: Any) -> NoReturn:
        raise TypeError("a Tensor has no += or its kin; write t.assign(t + x), or t = t + x")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __imatmul__ = _refuse_in_place

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: the tensor is 0-d; expected at least one axis")
        return self.shape[0]

    def __repr__(self) -> str:
        is_readable = self.device == HOST.name and tracing.is_readable(self._array)
        values = (
            np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
            if is_readable
            else f"shape={self.shape}"
        )
        device = "" if self.device == HOST.name else f", device={self.device!r}"
        gradient = ", requires_grad=True" * self.requires_grad
        return f"Tensor({values}, dtype={self.dtype}{device}{gradient})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Only public names go into a pickle, so that it outlives any change in here.
        make = functools.partial(Tensor, device=self.device, requires_grad=self.requires_grad)
        return make, (self.numpy(),)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        self._readable("__array__")
        if self.device != HOST.name:
            raise BackendError(
                f"__array__: the tensor is on {self.device}, and data never moves by itself; "
                "call its numpy() or to('cpu')"
            )
        array = self.numpy()
        if copy is False and dtype is not None and np.dtype(dtype) != array.dtype:
            raise ValueError(f"__array__: copy is False, but dtype {dtype} needs a copy")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return dlpack.exported(self._readable("__dlpack__"), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._array)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == HOST.name:
            raise AttributeError("a Tensor on the CPU has no __cuda_array_interface__")
        array = self._readable("__cuda_array_interface__")
        dlpack.lend(array)
        return {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (_core.address_of(array) if array.size else 0, not array.flags.writeable),
            "strides": None if array.flags.c_contiguous else array.strides,
            "stream": LEGACY_STREAM,
            "version": 3,
        }


_core.key_by_attributes(Tensor, ["_array", "_node"])
# A pickle finds these by name.
for _name, _method in vars(Tensor).items():
    if isinstance(_method, _core.Planned):
        vars(_method).update(__module__="nonlin", __name__=_name, __qualname__=f"Tensor.{_name}")


def _array_of(data: Any) -> Array:
    if hasattr(data, "__dlpack__") and not (isinstance(data, np.ndarray) or may_have_unit(data)):
        return dlpack.imported("Tensor", data)
    # A new leaf takes no gradient from the Tensors in a list.
    with nullcontext() if isinstance(data, np.ndarray) else no_grad():
        array = real_array("Tensor", "data", data)
    # A view of our own, whose shape nobody else can set.
    return np.asarray(array, np.dtype(array.dtype.type)).view()


def from_dlpack(array: Any) -> Tensor:
    """A Tensor on the memory of any array that has `__dlpack__`, on the CPU or a GPU."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"from_dlpack: got a {type(array).__name__}; expected one with __dlpack__")
    return Tensor(array)
