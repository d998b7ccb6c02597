"""`capture`: record a function once for each signature, and replay it afterwards."""

import functools
import os
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from nonlin import _core
from nonlin._array import trees
from nonlin._array.remote import RemoteArray
from nonlin._array.types import Array
from nonlin._capture.graph import GpuGraph, Graph, HostGraph, Stats
from nonlin._capture.trace import Trace
from nonlin._device.device import HOST
from nonlin._device.gpu import device_named
from nonlin._device.recording import PACK_BYTES
from nonlin._ops.activations.activation import Activation
from nonlin._ops.layer import Layer
from nonlin._tensor import tracing
from nonlin._tensor.tape import Node, is_taping
from nonlin._tensor.tensor import Tensor

_MAX_SIGNATURES = 32
_MAX_LAYOUTS = 4

Result = TypeVar("Result")


class _Latest(OrderedDict[Hashable, Result]):
    """Keeps the entries that were used last."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def find(self, key: Hashable) -> Result | None:
        if (found := self.get(key)) is not None:
            self.move_to_end(key)
        return found

    def keep(self, key: Hashable, value: Result) -> Result:
        self[key] = value
        if len(self) > self._most:
            self.popitem(last=False)
        return value


class _Output(int):
    """Stands in a result for the graph's output of this number."""


class _Recorded:
    """The trace for one signature, with a graph for each layout of the arguments."""

    def __init__(self, trace: Trace, result: Any) -> None:
        def numbered(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            trace.add_output(leaf._array)
            return _Output(len(trace.outputs) - 1)

        self._trace, self._result = trace, trees.mapped(numbered, result)
        self._graphs: _Latest[Graph] = _Latest(_MAX_LAYOUTS)

    def graph(self, inputs: Sequence[Array]) -> Graph:
        for saved in self._trace.saved_outside:
            saved.check()
        graph = self._graph(inputs, [])
        return self._graph(inputs, fixed) if (fixed := graph.aliased_inputs(inputs)) else graph

    def result(self, outputs: Sequence[Array]) -> Any:
        return trees.mapped(
            lambda leaf: Tensor._of(outputs[leaf]) if type(leaf) is _Output else leaf, self._result
        )

    def _graph(self, inputs: Sequence[Array], fixed: list[int]) -> Graph:
        layouts = [(array.strides, array.flags.writeable) for array in inputs]
        kind = HostGraph if self._trace.device is HOST else GpuGraph
        skews = [] if kind is HostGraph else [_core.address_of(a) % PACK_BYTES for a in inputs]
        key = *layouts, *skews, *[(index, _core.address_of(inputs[index])) for index in fixed]
        return self._graphs.find(key) or self._graphs.keep(key, kind(self._trace, inputs, fixed))


class Captured(Generic[Result]):
    def __init__(self, function: Callable[..., Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        #: By process, since a forked child may inherit one that another thread holds.
        self._locks: dict[int, threading.RLock] = {}
        self._recorded: _Latest[_Recorded] = _Latest(_MAX_SIGNATURES)
        #: The leaves that the function reaches other than through its arguments.
        self._closed_over: weakref.WeakSet[Node] = weakref.WeakSet()
        self._stats: Stats | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        if tracing.current.get():
            return self._function(*args, **kwargs)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            tensors: list[Tensor] = []
            describe = functools.partial(self._describe, tensors)
            try:
                form = trees.frozen(describe, [args, kwargs] if kwargs else args)
            except RecursionError:
                raise ValueError(f"{self._name}: an argument is nested too deep") from None
            if any(isinstance(tensor._array, RemoteArray) for tensor in tensors):
                self._bring_numbers((args, kwargs), tensors)
            recorded = self._recorded.find((form, self._context(tensors)))
            if recorded is None:
                recorded = self._record(args, kwargs, tensors)
                self._recorded.keep((form, self._context(tensors)), recorded)
            inputs = [tensor._array for tensor in tensors]
            graph = recorded.graph(inputs)
            self._stats = graph.stats
            result: Result = recorded.result(graph.run(inputs))
            return result

    def __get__(self, instance: object, owner: type | None = None) -> "Captured[Result]":
        # A bound method passes `stats` on.
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[return-value]

    def stats(self) -> Stats:
        """`ops`, `kernels`, `peak_bytes` and `unplanned_bytes` of the last call."""
        if self._stats is None:
            raise RuntimeError(f"{self._name}.stats: there has been no call yet; expected one")
        return self._stats

    def _describe(self, tensors: list[Tensor], leaf: Any) -> Hashable:
        """An argument's part of the signature. An array is added to `tensors`."""
        if _is_array(leaf):
            tensor = leaf if isinstance(leaf, Tensor) else Tensor(leaf)
            tensors.append(tensor)
            if isinstance(array := tensor._array, np.ndarray):
                return array.shape, array.dtype
            tracing.refuse_stray(self._name, array)
            return array.shape, array.dtype, array.device
        kind: Any = type(leaf)
        if isinstance(leaf, (float, np.floating)):  # NaN has to equal itself, and -0 not 0.
            return kind, float(leaf).hex()
        try:
            hash(leaf)
        except TypeError:
            raise TypeError(
                f"{self._name}: an argument is a {type(leaf).__name__}; expected an array, a "
                "hashable value, or a tuple, list or dict of those"
            ) from None
        return kind, leaf

    def _bring_numbers(self, arguments: Any, tensors: list[Tensor]) -> None:
        """Beside data on a GPU, a 0-d NumPy array is a number, as it is in a plain call."""
        gpu = device_named(max(tensor.device for tensor in tensors))
        for index, leaf in enumerate(filter(_is_array, trees.leaves(arguments))):
            if isinstance(leaf, np.ndarray) and leaf.ndim == 0:
                tensors[index] = Tensor._of(
                    gpu.admit(self._name, "a number", tensors[index]._array)
                )

    def _context(self, tensors: list[Tensor]) -> Hashable:
        """What else decides the ops: which arguments have gradients, and are one tensor."""
        first: dict[Node, int] = {}
        nodes = [
            node if node is None or node in self._closed_over else first.setdefault(node, index)
            for index, node in enumerate(tensor._node for tensor in tensors)
        ]
        return _core.backend_choice.get(), is_taping.get(), *nodes

    def _record(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> _Recorded:
        trace, remaining = Trace(self._name), iter(tensors)
        leaves: dict[Node, Node] = {}

        def placeholder(leaf: Any) -> Any:
            if not _is_array(leaf):
                return leaf
            tensor = next(remaining)
            array, node = trace.add_input(tensor._array), tensor._node
            if node and node not in self._closed_over:
                node = leaves.setdefault(node, Node(array))
            return Tensor._of(array, node)

        inner_args, inner_kwargs = trees.mapped(placeholder, (args, kwargs))
        token = tracing.current.set(trace)
        try:
            result = self._function(*inner_args, **inner_kwargs)
        finally:
            tracing.current.reset(token)
        used, trace.nodes = trace.nodes, set()
        self._closed_over.update(used)
        # A tensor that came in both ways has one gradient, so it has to be one leaf.
        if used.intersection(leaves):
            return self._record(args, kwargs, tensors)
        return _Recorded(trace, result)


def _is_array(value: object) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        return True
    is_array_like = hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")
    return is_array_like and not isinstance(value, np.generic)


@overload
def capture(function: Activation | Layer) -> Captured[Tensor]: ...
@overload
def capture(function: Callable[..., Result]) -> Captured[Result]: ...
def capture(function: Any) -> Captured[Any]:
    """Run `function` once for each signature, and replay its ops natively from then on.

    The signature is the arrays' shapes, types and devices, and the other arguments' values. Arrays
    arrive inside as Tensors, and Tensors that it closes over are used by reference.
    """
    if not callable(function):
        raise TypeError(f"capture: got a {type(function).__name__}; expected a function")
    return Captured(function)
