"""What PyTorch's functions mean to `optimize`."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.torch import _functions, _layers


def named(names: str, *places: Any) -> dict[Any, str]:
    """Every spelling of these functions, with its name."""
    found = {}
    for name in names.split():
        for place in places or (torch, Tensor, functional, _functions, _layers):
            member = getattr(place, name, None)
            if member is not None and not isinstance(member, ModuleType):
                found[member if callable(member) else member.__get__] = name
    return found


#: They tell nothing of a tensor's values, and cannot reach its memory or its node.
DESCRIBING = named(
    """__len__ device dim dtype element_size get_device is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_leaf is_meta is_nested is_sparse itemsize layout nbytes ndim ndimension
    nelement numel requires_grad shape size storage_offset stride""",
    Tensor,
) | {torch.is_floating_point: "is_floating_point"}

#: They hand out a tensor's memory, in which no version then counts a write.
EXPOSING = named(
    """__array__ __cuda_array_interface__ __deepcopy__ __dlpack__ __reduce_ex__ _typed_storage data
    data_ptr numpy set_ share_memory_ storage unsafe_chunk unsafe_split untyped_storage""",
    Tensor,
    torch,
) | {Tensor.data.__set__: "data"}

#: They let a program see a tensor's gradient, or stop it.
OBSERVING = named("detach_ grad_fn register_hook requires_grad_ retain_grad", Tensor) | {
    Tensor.requires_grad.__set__: "requires_grad_",
    torch.autograd.grad: "grad",
    torch.autograd.backward: "backward",
}

#: They give the same result each time, in about one pass through memory.
CHEAP = (
    named(
        """add celu div elu erf gelu glu group_norm hardsigmoid hardswish hardtanh layer_norm
        leaky_relu logsigmoid mean mish mul pow prelu reciprocal relu relu6 rms_norm rsqrt selu
        sigmoid silu softplus softsign sqrt square sub tanh"""
    )
    | dict.fromkeys(named("bfloat16 float half to type_as", Tensor), "to")
    | {Tensor.__pow__: "pow"}
    | named("contiguous", Tensor)
)
SAVING_NOTHING = {"add", "contiguous", "mean", "sub", "to"}
#: For the report.
TITLES = {"add": "sums", "sub": "sums", "mul": "products", "div": "quotients", "to": "casts",
          "contiguous": "copies"}  # fmt: skip

#: They keep their result, from which a cheap one can thus be computed again.
KEEPING_RESULT = named("softmax exp")


def tensors_in(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors
