"""The tensors of Op.prefers, which a backward uses only if they have not been overwritten."""

# mypy: disable-error-code="misc"

from collections.abc import Collection, Sequence
from typing import Any

import torch

from nonlin._interop.torch import memory, modes, private
from nonlin._ops import derivatives
from nonlin._ops.op import OUT, Op
from nonlin._ops.plans import keep_unplanned

_NOTHING = torch.empty(0, device="cpu")


class Watch:
    """Follows the writes to a tensor, and keeps none of its memory, which a hook may offload."""

    __slots__ = ("_twin", "_version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._twin, self._version = tensor.detach(), private.version_of(tensor)
        self._twin.data = _NOTHING  # It goes on sharing the version counter.

    def is_unchanged(self) -> bool:
        """No version counts a write through `.data`, NumPy or a fused optimizer."""
        return private.version_of(self._twin) == self._version


class Alias(torch.autograd.Function):
    """The same memory with a version counter of its own. aten._unsafe_view takes far longer."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.materialize_grads = False
        return tensor.data

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor | None) -> torch.Tensor | None:
        return dy


_alias = private.plain_apply(Alias)


def to_save(
    tensors: Sequence[Any], places: Sequence[int]
) -> tuple[tuple[Any, ...], tuple[Watch, ...]]:
    """For a node's forward. Those at these places become the same values in autograd's graph, such
    that a later write is no error. Each that is not a copy gets a watch."""
    every, watches = [*tensors], []
    private.set_grad_enabled(True)  # The node restores it, should anything raise.
    for place in places:
        if type(tensor := every[place]) in modes.PLAIN_TYPES:
            watches.append(Watch(tensor))
            every[place] = _alias(tensor)
        else:
            every[place] = tensor.clone()
    private.set_grad_enabled(False)
    return tuple(every), tuple(watches)


def to_use(
    op: Op, backend: str | None, saved: dict[str, Any], watched: Collection[str]
) -> dict[str, Any]:
    """What `op.gradients` should get of the saved result and values, if no write was counted."""
    result = saved[OUT]
    values = {name: value for name, value in saved.items() if name != OUT}
    if not watched:  # They are copies.
        return values
    for value in map(saved.__getitem__, watched):
        if type(value) not in modes.PLAIN_TYPES or not value.untyped_storage().nbytes():
            return {OUT: result}
    if not torch.is_grad_enabled():
        return saved
    keep_unplanned()
    # Autograd has to know which of the two the gradient depends on. A graph of CUDA's cannot wait
    # for that answer.
    if result.is_cuda and torch.cuda.is_current_stream_capturing():
        return {OUT: result}
    again = derivatives.settings_of(op, backend).run(memory.run, op, values, {})[OUT]
    if not (torch.equal(again, result) or torch.allclose(again, result, 0, 0, equal_nan=True)):
        return {OUT: result}
    # A second backward would not notice a write that comes after the first.
    return {name: value.clone() for name, value in values.items()}
