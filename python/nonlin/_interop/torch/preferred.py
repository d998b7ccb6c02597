"""The tensors of Op.prefers, which a backward uses only if they have not been overwritten."""

from collections.abc import Callable

import torch

from nonlin._interop.torch import modes, private

_NOTHING = torch.empty(0, device="cpu")


class Watch:
    """Follows the writes to a tensor, and keeps none of its memory, which a hook may offload."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._twin = None
        if type(tensor) in modes.PLAIN_TYPES:  # Any other is saved as a copy.
            self._twin, self._version = tensor.detach(), private.version_of(tensor)
            self._twin.data = _NOTHING  # It goes on sharing the version counter.

    def is_intact(self, saved: torch.Tensor, gives_result: Callable[[], bool]) -> bool:
        """`gives_result` runs the forward again, and compares."""
        if self._twin is None:
            return True
        if private.version_of(self._twin) != self._version or type(saved) not in modes.PLAIN_TYPES:
            return False
        # A storage that NumPy can write to, which no version counts, is never resizable.
        storage = saved.untyped_storage()
        return bool(storage.nbytes()) if storage.resizable() else gives_result()


def to_save(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in autograd's graph, such that a later write to `tensor` is no error."""
    with torch.enable_grad():
        if type(tensor) in modes.PLAIN_TYPES:
            return private.unsafe_view(tensor, tensor.shape)
        return tensor.clone()


def to_use(saved: torch.Tensor) -> torch.Tensor:
    """A second backward would not notice a write that comes after the first."""
    return saved.clone() if torch.is_grad_enabled() else saved


def are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True))
