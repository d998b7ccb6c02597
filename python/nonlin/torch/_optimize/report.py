"""What `optimize` has done in a model's latest step."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

_NUMBER = re.compile(r"\b\d+\b")


@dataclass
class Entry:
    """Of the calls that one module has made itself, or through children that have no children."""

    #: Whether it is one of several numbered modules.
    is_repeated: bool = False
    taken: dict[str, None] = field(default_factory=dict)
    #: By what was not kept for the backward or not built, its bytes.
    saved: dict[str, int] = field(default_factory=dict)
    left: dict[str, None] = field(default_factory=dict)

    def tally(self, name: str, size: int) -> None:
        self.saved[name] = self.saved.get(name, 0) + size

    def __str__(self) -> str:
        names = sorted(name for name, size in self.saved.items() if size)
        return "; ".join([*self.taken, *([f"not kept: {', '.join(names)}"] if names else [])])


class Report:
    """It follows the model, and so describes the latest step whenever you look.

    Printing it gives a table, in which modules that differ only in a number share a line.
    """

    def __init__(self) -> None:
        #: By a module's name: those that have run in this step, and why `optimize` cannot see one.
        self._entries: dict[str, Entry] = {}
        self._unseen: dict[str, str] = {}

    def _enter(self, name: str, is_outermost: bool) -> Entry:
        """A step ends where a call from outside the model comes to a part that has run."""
        inside = f"{name}.".lstrip(".")
        if is_outermost and any(f"{other}.".startswith(inside) for other in list(self._entries)):
            self._entries = {}
        if name not in self._entries:
            self._entries[name] = Entry(_NUMBER.search(name) is not None)
        return self._entries.get(name) or Entry()  # Another thread may have begun a step.

    def _restart(self, name: str) -> Entry:
        """Of a compiled step we see only the output layer."""
        why = "torch.compile has all else than the output layer and any masked attention that gains"
        self._entries = {"": Entry(left={why: None})}
        return self._enter(name, False)

    @property
    def replaced(self) -> dict[str, str]:
        """By a module's name, what nonlin did there."""
        return {name: text for name, entry in self._entries.copy().items() if (text := str(entry))}

    @property
    def left(self) -> dict[str, str]:
        """By a module's name, what nonlin left to PyTorch there, and why."""
        entries = self._entries.copy()
        left = self._unseen | {name: "; ".join(e.left) for name, e in entries.items() if e.left}
        if entries and "" not in entries:
            left.setdefault("", "its own forward did not run, so its caller computes any loss")
        return left

    @property
    def saved_bytes(self) -> int:
        """Of the arrays that PyTorch would have kept or built, and nonlin did not."""
        return sum(sum(entry.saved.values()) for entry in list(self._entries.values()))

    def __str__(self) -> str:
        tables = [
            [(title, "count", head), *_lines(entries)]
            for title, head, entries in (
                ("replaced", "by", self.replaced),
                ("left", "because", self.left),
            )
            if entries
        ]
        width = max((len(name) for name, *_ in itertools.chain(*tables)), default=0)
        texts = [
            "\n".join(f"{n:{width}}  {count:>5}  {text}" for n, count, text in t) for t in tables
        ]
        if not self._entries:
            texts.append("The model has not run yet without a compiler. Print this after a step.")
        elif self.saved_bytes:
            texts.append(
                f"The latest step did without {self.saved_bytes / 2**20:,.0f} MiB of arrays."
            )
        return "\n\n".join(texts) or "The latest step had no call that nonlin could take."

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self.__getstate__() == other.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {"replaced": self.replaced, "left": self.left}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = [*state["replaced"], *state["left"]]
        self._entries, self._unseen = {name: Entry() for name in ["", *names] if names}, {}
        for name, text in state["replaced"].items():
            self._entries[name].taken[text] = None
        for name, text in state["left"].items():
            self._entries[name].left[text] = None


def _lines(entries: dict[str, str]) -> list[tuple[str, str, str]]:
    groups = defaultdict(list)
    for name, text in entries.items():
        groups[_NUMBER.sub("*", name), text].append(name or "(the model)")
    return [
        (pattern if len(names) > 1 else names[0], str(len(names)), text)
        for (pattern, text), names in groups.items()
    ]
