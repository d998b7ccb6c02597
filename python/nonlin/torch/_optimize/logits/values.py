"""The values of the logits and of the tensors that derive from them, once they are computed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Values:
    """All that derive from one source are computed with it, since any may then be overwritten."""

    def __init__(self, compute: Callable[..., Tensor], source: "Values | None" = None) -> None:
        self.tensor: Tensor | None = None
        self._compute: Any = compute
        self._source, self._derived = source, weakref.WeakSet[Values]()
        if source:
            source._derived.add(self)

    def get(self) -> Tensor:
        if self._source:
            self._source.get()
        elif self.tensor is None:
            with torch.inference_mode(False), torch.no_grad():
                self._fill()
        return self.tensor

    def _fill(self, *source: Tensor) -> None:
        self.tensor, self._compute, self._source = self._compute(*source), None, None
        for derived in list(self._derived):
            derived._fill(self.tensor)
