import enum
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nonlin._array.remote import RemoteArray

_Array = NDArray[Any] | RemoteArray

version: str
BLAS_FILE: str
MAX_THREADS: int
MAX_LINKS: int
MOMENTS: int
#: For each call of a backend, whether it writes the arrays in each argument.
IS_WRITTEN: dict[str, tuple[bool, ...]]
#: The number of each struct of cpp/ops/rows/list.h, by its name.
ROW_OPS: dict[str, int]
CALLS_BEFORE_PLANNING: int
backend_choice: ContextVar[str | None]
flush_choice: ContextVar[bool | None]

class BackendError(RuntimeError): ...

def usable_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def selected_isa() -> str: ...
def set_num_threads(count: int, /) -> None: ...
def num_threads() -> int: ...
def limit_threads(limit: int, /) -> int: ...
def openmp_cpus() -> int: ...
def share_openmp_team() -> None: ...
def set_cache_limit(size: int, /) -> None: ...
def share_cache(held: int, make_room: Callable[[int], None], /) -> None: ...
def empty_cache() -> None: ...
def cached_bytes() -> int: ...
def replace_allocator(allocate: int, release: int, /) -> None: ...
def new_result(like: _Array, dtype: np.dtype[Any] | None, /) -> NDArray[Any]: ...
def empty(shape: Sequence[int], dtype: np.dtype[Any], /) -> NDArray[Any]: ...
def address_of(array: _Array, /) -> int: ...
def array_at(
    owner: object,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: np.dtype[Any],
    writable: bool,
    /,
) -> NDArray[Any]: ...
def from_capsule(
    capsule: object, /
) -> tuple[object, int, tuple[int, int], tuple[int, int, int], list[int], list[int] | None, bool]:
    """The owner, address, device, type, shape, strides in elements, and whether it is writable."""

def to_capsule(
    array: _Array,
    device: tuple[int, int],
    type_code: int,
    versioned: bool,
    read_only: bool,
    copied: bool,
    /,
) -> object: ...
def load_openblas(path: str, /) -> None: ...

class Pass(enum.Enum):
    forward = 0
    first = 1
    second = 2
    first_from_y = 3
    second_from_y = 4
    binary = 5
    ternary = 6
    partials = 7
    first_checked = 8

@final
class Kernel:
    def __init__(self, name: str, params: Sequence[float], which: Pass, /) -> None: ...
    def unrounded(self) -> Kernel: ...
    def flushing(self, out: _Array, /) -> Kernel: ...

class Backend:
    def elementwise(
        self,
        links: Sequence[tuple[Kernel, tuple[_Array | None, ...]]],
        outs: Sequence[_Array | tuple[_Array | None, _Array | None] | None],
        /,
    ) -> None: ...
    def __getattr__(self, call: str) -> Callable[..., None]:
        """The other calls of cpp/core/backend.h, which take their struct's fields in order."""

cpu: Backend

@final
class Graph(Backend):
    def __init__(self, target: Backend, slots: Sequence[tuple[int, int]], /) -> None: ...
    def run(self, addresses: Sequence[int], /) -> None: ...
    @property
    def finished(self) -> int: ...

class Shortcuts:
    def __call__(self, x: Any, *args: Any, out: Any = None, **params: Any) -> Any: ...
    def backward(
        self, dy: Any, *, x: Any = None, y: Any = None, out: Any = None, **params: Any
    ) -> Any: ...

def set_routes(shortcuts: Shortcuts, routes: Sequence[Sequence[Kernel | None]], /) -> None: ...

@final
class Planned:
    def __new__(cls, function: Callable[..., Any], planner: Callable[..., Any], /) -> Planned: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def gil_releases() -> int: ...
def key_by_identity(kind: type, /) -> None: ...
def key_by_attributes(kind: type, names: Sequence[str], /) -> None: ...
def key_as_tensor(
    kind: type,
    usual: Sequence[tuple[Callable[[], object], object]],
    describe_modes: Callable[[], tuple[Any, ...] | None],
    describe_device: Callable[[Any], tuple[Any, ...] | None],
    is_grad_enabled: Callable[[], bool],
    /,
) -> None: ...
def key_by_setting(setting: ContextVar[Any], /) -> None: ...
