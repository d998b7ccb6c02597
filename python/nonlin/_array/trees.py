"""Values nested in tuples, named tuples, lists and dicts."""

from collections.abc import Callable, Hashable
from typing import Any


def _children(tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return tree
    if kind is dict:
        return tree.values()
    return tree if isinstance(tree, tuple) and hasattr(tree, "_make") else None


def leaves(tree: Any) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children for leaf in leaves(child)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree with the function's result for each leaf."""
    if (children := _children(tree)) is None:
        return function(tree)
    items = [mapped(function, child) for child in children]
    if type(tree) is dict:
        return dict(zip(tree, items, strict=True))
    return getattr(tree, "_make", type(tree))(items)


def frozen(function: Callable[[Any], Hashable], tree: Any) -> Hashable:
    """A key that has the tree's form, and the function's result for each leaf."""
    if (children := _children(tree)) is None:
        return function(tree)
    form: Any = tuple(tree) if type(tree) is dict else type(tree)
    return form, *[frozen(function, child) for child in children]
