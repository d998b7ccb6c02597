"""Weak collections with no callbacks in Python, where Ctrl-C would be swallowed."""

import functools
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
Owner = TypeVar("Owner")


def hold_with(owner: Owner, item: Item, table: dict[int, tuple[weakref.ref[Owner], Item]]) -> None:
    """The table has the item under the owner's id, for as long as the owner lives."""
    table[id(owner)] = weakref.ref(owner, functools.partial(table.pop, id(owner))), item


class Living(Generic[Item]):
    """The items that are still alive, each under a number."""

    def __init__(self) -> None:
        self._items: dict[int, weakref.ref[Item]] = {}

    def add(self, item: Item, key: int | None = None) -> None:
        key = id(item) if key is None else key
        self._items[key] = weakref.ref(item, functools.partial(self._items.pop, key))

    def get(self, key: int) -> Item | None:
        found = self._items.get(key)
        return found() if found else None

    def discard(self, key: int) -> None:
        self._items.pop(key, None)

    def clear(self) -> None:
        self._items.clear()

    def __iter__(self) -> Iterator[Item]:
        return iter([item for held in list(self._items.values()) if (item := held()) is not None])

    def __len__(self) -> int:
        return len(self._items)
