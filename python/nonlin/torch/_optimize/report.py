"""What `optimize` has done to a model."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Report:
    """Printing it gives a table, in which modules that differ only in a number share a line."""

    #: By a module's name, what it now is.
    replaced: dict[str, str]
    #: By a module's name, why it was left as it was.
    left: dict[str, str]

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
        texts = (
            "\n".join(f"{n:{width}}  {count:>5}  {text}" for n, count, text in t) for t in tables
        )
        return "\n\n".join(texts) or "The model has no module that nonlin could replace."

    __repr__ = __str__


def _lines(entries: dict[str, str]) -> list[tuple[str, str, str]]:
    groups = defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"\b\d+\b", "*", name), text].append(name or "(the model)")
    return [
        (pattern if len(names) > 1 else names[0], str(len(names)), text)
        for (pattern, text), names in groups.items()
    ]
