"""The values of the logits and of the tensors that derive from them, once they are computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nonlin.torch._optimize.living import Living


class Values:
    """All that derive from one source are computed with it, since any may then be overwritten."""

    def __init__(self, compute: Callable[..., Tensor], source: "Values | None" = None) -> None:
        self.tensor: Tensor | None = None
        self._compute: Any = compute
        self._source, self._derived = source, Living[Values]()
        if source:
            source._derived.add(self)

    def get(self) -> Tensor:
        if self.tensor is None:
            pending = [self]
            while pending[0]._source and pending[0]._source.tensor is None:
                pending[0] = pending[0]._source
            with torch.inference_mode(False), torch.no_grad():
                while pending:
                    pending += pending.pop()._fill()
        return self.tensor

    def _fill(self) -> Living["Values"]:
        """It lets go of its source, which may then be freed."""
        source = [self._source.tensor] if self._source else []
        self.tensor, self._compute, self._source = self._compute(*source), None, None
        return self._derived
