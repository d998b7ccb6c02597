"""Puts something around a module's forward, for `swap` and `optimize`.

A module without children keeps its class, by which many tools know it, and gets a `forward` of its
own. That ties it into a reference cycle, which must not hold a whole model. So any other module
gets a subclass of the same name.
"""

# mypy: disable-error-code="misc"

import copy
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex

from torch import fx, jit, nn

#: The attribute that holds a module's Replacement. Saved models have it, and the class of that.
_REPLACEMENT = "_nonlin_replacement"
_GENERATED = jit.ScriptModule, fx.GraphModule
_CHECKPOINTED = "GradientCheckpointingLayer"


class Replacement(ABC):
    @abstractmethod
    def __call__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Runs in the place of forward(module, *args, **kwargs)."""

    def scriptable(self, module: nn.Module) -> None:
        """Finishes a plain copy of its module, which TorchScript is about to compile."""
        return None


class Replaced(nn.Module):
    _former: ClassVar[type]

    def __init_subclass__(cls, **options: Any) -> None:
        """The former class's own might register ours, or reset what its options have set."""
        if "_former" not in vars(cls):
            super().__init_subclass__(**options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Something may have put a class of its own on top.
        if "_former" not in vars(type(self)) or type(self).__reduce__ is not object.__reduce__:
            return super().__reduce_ex__(protocol)
        return unpickled, (self._former,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        return scriptable(self)


@functools.cache
def _class_for(former: Any) -> type:
    @functools.wraps(former.forward)
    def forward(self: Replaced, *args: Any, **kwargs: Any) -> Any:
        if (replacement := getattr(self, _REPLACEMENT, None)) is None:
            return former.forward(self, *args, **kwargs)
        return replacement(self, former.forward, args, kwargs)

    # Tools find layers by their class's name, to shard, initialize or exempt them from decay.
    names = {name: getattr(former, name) for name in ("__module__", "__qualname__", "__doc__")}
    made = type(
        former.__name__, (Replaced, former), names | {"forward": forward, "_former": former}
    )
    # Hugging Face checkpoints a layer only in the wrapper that this hook gives to its very class.
    layer = getattr(sys.modules.get("transformers.modeling_layers"), _CHECKPOINTED, None)
    if layer and issubclass(former, layer) and (hook := vars(layer).get("__init_subclass__")):
        hook.__func__(made)
    return made


# Saved models name the next four functions.


def unpickled(former: type) -> nn.Module:
    return object.__new__(_class_for(former))


def leaf_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (replacement := getattr(module, _REPLACEMENT, None)) is None:
        return type(module).forward(module, *args, **kwargs)
    return replacement(module, type(module).forward, args, kwargs)


def replica(module: nn.Module) -> nn.Module:
    """DataParallel's would call the original's forward."""
    made: nn.Module = type(module)._replicate_for_data_parallel(module)
    _bind(made)
    return made


def scriptable(module: nn.Module) -> nn.Module:
    """A plain copy, with the same tensors. TorchScript puts what it gets into the parent."""
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else scriptable(child)
        for name, child in module._modules.items()
    }
    if replacement := replacement_of(module):
        restore(twin)
        replacement.scriptable(twin)
    return twin


_OF_A_LEAF = {
    "forward": leaf_forward,
    "_replicate_for_data_parallel": replica,
    "__prepare_scriptable__": scriptable,
}


def _bind(module: nn.Module) -> None:
    vars(module).update({name: functools.partial(f, module) for name, f in _OF_A_LEAF.items()})


def replacement_of(module: nn.Module) -> Replacement | None:
    replacement: Replacement | None = vars(module).get(_REPLACEMENT)
    return replacement


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def can_install(module: nn.Module) -> bool:
    """Parametrizations, TorchScript and torch.fx go on editing the class that they make."""
    if replacement_of(module):
        return True
    is_own_class = nn.utils.parametrize.is_parametrized(module) or isinstance(module, _GENERATED)
    return not (is_own_class or "forward" in vars(module))


def install(module: nn.Module, replacement: Replacement) -> None:
    if not (replacement_of(module) or isinstance(module, Replaced)):
        if is_leaf(module):
            _bind(module)
        else:
            former: Any = type(module)
            module.__class__ = _class_for(former)
    vars(module)[_REPLACEMENT] = replacement


def restore(module: nn.Module) -> None:
    """What another tool has built upon has to stay, and passes every call on."""
    own = vars(module)
    own.pop(_REPLACEMENT, None)
    for name, function in _OF_A_LEAF.items():
        if getattr(own.get(name), "func", None) is function:
            del own[name]
    module.__class__ = vars(type(module)).get("_former", type(module))
