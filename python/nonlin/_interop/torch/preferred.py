"""The tensors of Op.prefers, which a backward uses only if they have not been overwritten."""

from collections.abc import Mapping
from typing import Any

import torch

from nonlin._interop.torch import memory, modes, private
from nonlin._ops import derivatives
from nonlin._ops.op import OUT, Op

_NOTHING = torch.empty(0, device="cpu")


class Watch:
    """Follows the writes to a tensor, and keeps none of its memory, which a hook may offload."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.is_copy = type(tensor) not in modes.PLAIN_TYPES
        if not self.is_copy:
            self._twin, self._version = tensor.detach(), private.version_of(tensor)
            self._twin.data = _NOTHING  # It goes on sharing the version counter.

    def is_unchanged(self) -> bool:
        return private.version_of(self._twin) == self._version

    def has_seen_write(self, saved: torch.Tensor) -> bool:
        """No version counts one through `.data`, NumPy or a fused optimizer."""
        return not self.is_copy and (
            not self.is_unchanged()
            or type(saved) not in modes.PLAIN_TYPES
            or not saved.untyped_storage().nbytes()
        )


def to_save(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in autograd's graph, such that a later write to `tensor` is no error."""
    with torch.enable_grad():
        if type(tensor) in modes.PLAIN_TYPES:
            return private.unsafe_view(tensor, tensor.shape)
        return tensor.clone()


def to_use(
    op: Op, backend: str | None, saved: dict[str, Any], watches: Mapping[str, Watch]
) -> dict[str, Any]:
    """What `op.gradients` should get of the saved result and the watched values."""
    result, values, are_copies = saved[OUT], {}, True
    for name, watch in watches.items():
        if watch.has_seen_write(saved[name]):
            return {OUT: result}
        values[name], are_copies = saved[name], are_copies and watch.is_copy
    if are_copies:
        return values
    if not torch.is_grad_enabled():
        return saved
    # Autograd has to know which of the two the gradient depends on. A graph of CUDA's cannot wait
    # for that answer.
    if result.is_cuda and torch.cuda.is_current_stream_capturing():
        return {OUT: result}
    again = derivatives.settings_of(op, backend).run(memory.run, op, values, {})[OUT]
    if not (torch.equal(again, result) or torch.allclose(again, result, 0, 0, equal_nan=True)):
        return {OUT: result}
    # A second backward would not notice a write that comes after the first.
    return {name: value.clone() for name, value in values.items()}
