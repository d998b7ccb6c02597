"""PyTorch's own dropout, of whose mask one bit for each element is kept."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.torch._optimize.saved import Keeper, bits_of

_BITS_OF_A_BYTE = torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, 8))


def with_bits(
    keeper: Keeper, call: Callable[[], Tensor], x: Tensor, p: float, tally: Callable[..., None]
) -> Tensor:
    """On a CPU, `call` multiplies x by a mask of its type, whose elements are 0 or 1 / (1 - p)."""
    result, packed = keeper.run(call)
    mask: Any = packed[0].tensor if len(packed) == 1 else None
    if mask is not None and (mask.shape, mask.dtype) == (x.shape, x.dtype):
        count, dtype, layout = mask.numel(), mask.dtype, (mask.shape, mask.stride())
        words = bits_of(mask.as_strided((count,), (1,)))
        bits = torch.from_numpy(np.packbits(words.numpy() != 0))

        def unpacked() -> Tensor:
            eights = _BITS_OF_A_BYTE.to(dtype).div_(1 - p)
            return eights.index_select(0, bits.int()).as_strided(*layout)

        keeper.derive("dropout's mask", mask, unpacked, (), (), tally)
        keeper.derive("dropout", result, torch.mul, (x, mask), (), tally)
    keeper.settle(packed)
    return result
