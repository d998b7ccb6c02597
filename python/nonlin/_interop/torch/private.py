"""Every private interface of PyTorch that nonlin uses, and why no public one will do."""

import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

#: The compiler, an export and a TorchDispatchMode must see each call as an operator, and nothing
#: public says whether one of them is listening.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
#: torch.jit.is_tracing() says the same, but its two Python frames would slow every small call.
is_jit_tracing = torch._C._is_tracing
#: Under torch.func, a tensor's memory lacks its batch or its tangent.
is_under_torch_func = torch._C._are_functorch_transforms_active
#: From 0 up, a tensor may have a tangent. Asking each with unpack_dual() takes far longer.
dual_level = functools.partial(getattr, forward_ad, "_current_level")
#: It is off while a custom function computes its tangents, though those may have tangents too.
forward_mode = forward_ad._set_fwd_grad_enabled
#: The older vmap behind `vectorize=True` and `is_grads_batched` takes no rule from Python.
is_legacy_batch = torch._C._functorch.is_legacy_batchedtensor
_is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
add_batch_axis, remove_batch_axis = torch._add_batch_dim, torch._remove_batch_dim
#: An operator's kernel for autograd has to pass its call on to the next.
below_autograd = torch._C._AutoDispatchBelowAutograd
#: Whether two tensors share a storage and a version counter. Comparing addresses would miss the
#: second, and empty tensors.
is_alias = torch._C._is_alias_of
#: Autograd may hand on a tensor of zeros that has no memory, and that looks like any other.
is_zero_tensor = torch.Tensor._is_zerotensor
#: The deprecated size_average and reduce as a reduction, with PyTorch's own warning.
legacy_reduction = torch.nn._reduction.legacy_get_string
#: A GPU's current stream as a number. torch.cuda.current_stream() takes as long as a whole call.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
#: It rises with each tensor on a storage. A weak reference would tell us too late. Old builds for
#: the CPU lack it.
_use_count = getattr(torch._C, "_storage_Use_Count", None)
HAS_USE_COUNT = _use_count is not None
#: A differentiable view with a version counter of its own, which autograd unpacks after any write.
unsafe_view = torch.ops.aten._unsafe_view.default


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it stands for another, as a transform's do even after that has ended."""
    return bool(_is_func_wrapper(tensor) or is_legacy_batch(tensor))


def legacy_vmap_level() -> int:
    torch._C._vmapmode_increment_nesting()
    return int(torch._C._vmapmode_decrement_nesting())


def script_as(ours: Any, theirs: Any) -> None:
    """TorchScript compiles PyTorch's function in the place of ours."""
    if builtin := torch.jit._builtins._find_builtin(theirs):
        torch.jit._builtins._register_builtin(ours, builtin)
    else:
        ours.__prepare_scriptable__ = lambda: theirs


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write. Autograd's own check of it cannot be caught for one tensor."""
    return int(tensor._version)


def use_count(storage: torch.UntypedStorage) -> int:
    return int(_use_count(storage._cdata)) if _use_count else 0


def is_being_compiled(value: object) -> bool:
    """Whether the compiler is tracing its backward. is_compiling() also holds in an export."""
    return isinstance(value, FunctionalTensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself. Autograd's rules for writes go by that."""
    return tensor if tensor._base is None else tensor._base
