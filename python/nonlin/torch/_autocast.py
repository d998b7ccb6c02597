"""What autocast does to a function's input, where PyTorch has a rule for it."""

import torch

_NARROW = {torch.float16, torch.bfloat16}


def widened(x: torch.Tensor, *, on: tuple[str, ...]) -> torch.Tensor:
    """`on` has the types of device on which PyTorch has that rule for the function."""
    if x.dtype not in _NARROW:
        return x
    device = x.device.type
    return x.float() if device in on and torch.is_autocast_enabled(device) else x


def narrowed(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """For a function that runs in autocast's own type."""
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [tensor if tensor.dtype is torch.float64 else tensor.to(dtype) for tensor in tensors]
