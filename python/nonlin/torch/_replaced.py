"""A module that `optimize` has replaced, which is still an instance of its former class."""

# mypy: disable-error-code="misc"

import copy
import functools
from abc import ABC, abstractmethod
from typing import Any, ClassVar, SupportsIndex

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from nonlin._interop.torch import modes

#: The attribute that holds a module's Replacement. Saved models have it, and the class of that.
_REPLACEMENT = "_nonlin_replacement"


class Replacement(ABC):
    """What runs in the place of a module's forward."""

    #: Whether torch.compile should see it. Otherwise it gets the module's own code, to fuse.
    is_compiled: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, module: nn.Module, x: Tensor, *others: Any) -> Tensor | None:
        """None leaves the call to the module's own forward."""

    @abstractmethod
    def __str__(self) -> str:
        """For the report."""


class Replaced(nn.Module):
    _former: ClassVar[type]
    #: An instance that someone makes by calling the class has none.
    _nonlin_replacement: Replacement | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if "_former" not in vars(type(self)):  # Something has put a class of its own on top.
            return super().__reduce_ex__(protocol)
        return unpickled, (self._former,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        original = copy.copy(self)
        restore(original)
        return original


def unpickled(former: type) -> nn.Module:
    """Saved models name this function."""
    return object.__new__(_class_for(former))


@functools.cache
def _class_for(former: Any) -> type:
    @functools.wraps(former.forward)
    def forward(self: Replaced, *args: Any, **kwargs: Any) -> Any:
        replacement = self._nonlin_replacement
        if (
            replacement is not None
            and (replacement.is_compiled or not is_dynamo_compiling())
            and args
            and not kwargs
            and type(args[0]) in modes.PLAIN_TYPES
            and (result := replacement(self, *args)) is not None
        ):
            return result
        return former.forward(self, *args, **kwargs)

    # Tools find layers by their class's name, to shard, initialize or exempt them from decay.
    names = {name: getattr(former, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(
        former.__name__, (Replaced, former), names | {"forward": forward, "_former": former}
    )


def replacement_of(module: nn.Module) -> Replacement | None:
    replacement: Replacement | None = vars(module).get(_REPLACEMENT)
    return replacement


def install(module: nn.Module, replacement: Replacement) -> None:
    if not isinstance(module, Replaced):
        former: Any = type(module)
        module.__class__ = _class_for(former)
    vars(module)[_REPLACEMENT] = replacement


def restore(module: nn.Module) -> None:
    vars(module).pop(_REPLACEMENT, None)
    # Under another tool's subclass ours has to stay, and passes every call on.
    module.__class__ = vars(type(module)).get("_former", type(module))
