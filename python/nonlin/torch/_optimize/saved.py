"""What autograd saves: a cheap result is not kept, but computed again from what is kept anyway.

Saved-tensor hooks are on only during single calls, so they meet neither torch.func nor a custom
function. Saving a cheap result holds none of its memory, which goes when the model's code lets go.
Memory that the code still has at the end, or that it could write to unnoticed, is kept after all.
"""

import contextvars
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nonlin._interop.torch import modes, private, storages
from nonlin._interop.torch.preferred import Watch
from nonlin.torch._optimize.living import Living, hold_with

#: The most calls that computing one result again may take.
_MOST_CALLS = 6
#: An operand that is so many times smaller than the result is simply copied.
_SMALL = 16
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Saved:
    """One tensor. With hooks, autograd leaves it to us to notice that it has been overwritten."""

    __slots__ = ("__weakref__", "is_taped", "layout", "recipe", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # A parameter may be given other memory meanwhile, and a result must not hold its own node.
        self.tensor: Tensor | None = tensor if tensor.is_leaf else tensor.detach()
        self.version = private.version_of(tensor)
        self.recipe: Recipe | None = None
        self.is_taped = not tensor.is_leaf

    def defer_to(self, recipe: "Recipe") -> "Saved":
        tensor: Any = self.tensor
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        self.tensor, self.recipe = None, recipe
        recipe.uses += 1
        return self

    def value(self) -> Tensor:
        """As it was when it was saved."""
        if self.recipe and self.tensor is None:
            return self.recipe.value().as_strided(*self.layout)
        return self.unpack()

    def unpack(self) -> Tensor:
        recipe, tensor = self.recipe, self.tensor
        if not recipe.is_current() if recipe else private.version_of(tensor) != self.version:
            shape = tuple(self.layout[0] if tensor is None else tensor.shape)
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {shape}"
            )
        return self.value() if tensor is None else tensor


class Recipe:
    """How to compute a result again."""

    def __init__(
        self, name: str, result: Tensor, compute: Callable[..., Tensor], operands: Sequence[Saved]
    ) -> None:
        self.name, self.size, self.dtype = name, result.nbytes, result.dtype
        self.is_constant = not result.requires_grad
        self.calls: int = 1 + sum(each.recipe.calls for each in operands if each.recipe)
        #: Those that autograd has, and how many there have been with other recipes' operands.
        self.saves, self.uses = Living[Saved](), 0
        self.is_current = Watch(result).is_unchanged
        self._compute, self._operands, self._cached = compute, operands, None
        self._strides, device = result.stride(), result.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._settings = contextvars.copy_context()

    def value(self) -> Tensor:
        if self._cached is not None:
            return self._cached
        operands = [operand.value() for operand in self._operands]
        with torch.no_grad(), torch.autocast(*self._autocast):
            result: Any = self._settings.copy().run(self._compute, *operands)
            if result.stride() != self._strides or result.storage_offset():
                result = result.new_empty_strided(result.shape, self._strides).copy_(result)
        if self.uses > 1:
            self._cached = result
        return result


class Keeper:
    """Decides what is saved during one call of a model."""

    def __init__(self) -> None:
        #: By the id of its storage, for each result whose memory is alive.
        self.recipes: dict[int, tuple[weakref.ref[UntypedStorage], Recipe]] = {}
        #: By the id of their storage, the results that their own node has saved.
        self._self_saved = Living[Saved]()
        #: The operands that recipes hold as they are.
        self._sources = Living[Saved]()
        self._made: list[tuple[weakref.ref[Recipe], Callable[[str, int], None]]] = []

    def recipe_of(self, tensor: Tensor, is_taped: bool = False) -> Recipe | None:
        """A detached tensor has none, as its backward does not check the recipe's operands."""
        if not self.recipes or type(tensor) is not Tensor:
            return None
        try:
            _, recipe = self.recipes.get(id(tensor.untyped_storage()), (None, None))
        except RuntimeError:  # It is sparse, or a transform's.
            return None
        if not recipe or (tensor.is_leaf and not (is_taped or recipe.is_constant)):
            return None
        is_same = recipe.dtype is tensor.dtype and not tensor.is_neg()
        return recipe if is_same and recipe.is_current() else None

    def has_source(self, tensor: Tensor) -> bool:
        """Whether a backward could have it without keeping more."""
        if self.recipe_of(tensor):
            return True
        return bool(self._self_saved) and has_memory(tensor) and self._is_self_saved(tensor)

    def forget(self, storage: UntypedStorage) -> None:
        """Its result has been freed, and it is about to hold another."""
        self.recipes.pop(id(storage), None)

    def run(self, call: Callable[[], Any]) -> tuple[Any, list[Saved]]:
        """What the call returns and what it has saved, which has to go to `settle`."""
        packed: list[Saved] = []

        def pack(tensor: Tensor) -> Saved:
            packed.append(saved := Saved(tensor))
            return saved

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, Saved.unpack):
                return call(), packed.copy()
        finally:
            packed.clear()  # Each saved tensor holds the hook.

    def settle(self, packed: Iterable[Saved], result: Tensor | None = None) -> None:
        """With a result, it notes whether the call has saved that."""
        own = None if result is None else result.untyped_storage()
        for saved in packed:
            if recipe := self.recipe_of(saved.tensor, saved.is_taped):
                recipe.saves.add(saved.defer_to(recipe))
            elif own is not None and _has_storage(saved.tensor, own):
                self._self_saved.add(saved, id(own))

    def derive(
        self,
        name: str,
        result: Tensor,
        compute: Callable[..., Tensor],
        operands: Sequence[Tensor],
        packed: Sequence[Saved],
        tally: Callable[[str, int], None],
    ) -> None:
        """`result` is compute(*operands). It gets a recipe if that keeps nothing large."""
        storage = result.untyped_storage()
        if storage.nbytes() != result.nbytes or not all(map(has_memory, operands)):
            return
        recipes = list(map(self.recipe_of, operands))
        for tensor, recipe in zip(operands, recipes, strict=True):
            memory = tensor.untyped_storage()
            if memory is storage:
                return
            if recipe or _is_small(tensor, result) or self._is_self_saved(tensor):
                continue
            if not any(_has_storage(each.tensor, memory) for each in packed):
                return
        if sum(recipe.calls for recipe in recipes if recipe) >= _MOST_CALLS:
            return
        held = []
        for tensor, recipe in zip(operands, recipes, strict=True):
            if recipe:
                held.append(Saved(tensor).defer_to(recipe))
            elif _is_small(tensor, result):  # An optimizer or a sharded model may change it.
                held.append(Saved(tensor.detach().clone()))
            else:
                held.append(Saved(tensor.detach()))
                self._sources.add(held[-1])
        storages.forget(storage)
        recipe = Recipe(name, result, compute, held)
        hold_with(storage, recipe, self.recipes)
        self._made.append((weakref.ref(recipe), tally))

    def _is_self_saved(self, tensor: Tensor) -> bool:
        saved = self._self_saved.get(id(tensor.untyped_storage()))
        return saved is not None and saved.version == private.version_of(tensor)

    def expose(self, storage: UntypedStorage) -> None:
        """From now on it may be written to without a version counting that."""
        self._keep(storage)
        self._self_saved.discard(id(storage))
        for source in self._sources:
            tensor: Any = source.tensor
            if tensor.untyped_storage() is storage and private.version_of(tensor) == source.version:
                source.tensor = tensor.clone()
                source.version = private.version_of(source.tensor)
                self._sources.discard(id(source))

    def keep_all(self) -> None:
        """For when we stop seeing what the code does with the results that it has."""
        for held, _ in list(self.recipes.values()):
            if (storage := held()) is not None:
                self._keep(storage)

    def _keep(self, storage: UntypedStorage) -> None:
        _, recipe = self.recipes.pop(id(storage), (None, None))
        if recipe:
            for saved in recipe.saves:
                shape, strides, offset = saved.layout
                empty = torch.empty(0, dtype=recipe.dtype, device=storage.device)
                saved.tensor = empty.set_(storage, offset, shape, strides)
            recipe.saves.clear()

    def close(self) -> None:
        self.keep_all()
        for made, tally in self._made:
            if (recipe := made()) and recipe.saves:
                tally(recipe.name, recipe.size)


def has_memory(value: object) -> bool:
    tensor: Any = value
    return (
        type(tensor) in modes.PLAIN_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or private.is_wrapper(tensor))
    )


def bits_of(tensor: Tensor) -> Tensor:
    """A view of its floats as integers."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def _has_storage(tensor: Any, storage: UntypedStorage) -> bool:
    return has_memory(tensor) and tensor.untyped_storage() is storage


def _is_small(operand: Tensor, result: Tensor) -> bool:
    return bool(operand.numel() * _SMALL <= result.numel())
