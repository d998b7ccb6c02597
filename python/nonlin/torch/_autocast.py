"""What autocast does to the input of a function that PyTorch runs in float32."""

import torch

_NARROW = {torch.float16, torch.bfloat16}


def widened(x: torch.Tensor, *, on: tuple[str, ...]) -> torch.Tensor:
    """`on` has the types of device on which PyTorch has that rule for the function."""
    if x.dtype not in _NARROW:
        return x
    device = x.device.type
    return x.float() if device in on and torch.is_autocast_enabled(device) else x
