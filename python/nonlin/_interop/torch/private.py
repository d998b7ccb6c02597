"""Every private interface of PyTorch that nonlin uses, and why no public one will do."""

import functools
import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing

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
use_count: Any = getattr(torch._C, "_storage_Use_Count", None)
handle_of = operator.attrgetter("_cdata")
#: A differentiable view with a version counter of its own, which autograd unpacks after any write.
unsafe_view = torch.ops.aten._unsafe_view.default
#: What PyTorch's own manual on subclasses of Tensor builds them from.
tensor_without_memory = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C.DisableTorchFunctionSubclass
follow_reshaping = return_and_correct_aliasing
map_only = torch.utils._pytree.tree_map_only
#: The compiler looks at real tensors while its mode, which takes only stand-ins, is on.
no_dispatch_modes = _disable_current_modes
#: On any device. Asking for each would slow every small call.
is_under_autocast = torch._C._is_any_autocast_enabled
#: They show a result's type with no kernel run. Autocast leaves meta tensors alone.
stand_in_tensors = FakeTensorMode


def plain_apply(function: type) -> Any:
    """An autograd.Function's apply() without its look for transforms, which takes as long again."""
    return super(torch.autograd.Function, function).apply


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions for products in this type, and PyTorch uses them."""
    if dtype is torch.float16:
        return bool(
            torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
        )
    if dtype is not torch.bfloat16:
        return True
    # With any AVX-512, oneDNN emulates them.
    is_emulated = torch.cpu._is_avx2_supported() and not torch.cpu._is_avx512_bf16_supported()
    return (
        not is_emulated
        and torch.backends.mkldnn.is_available()
        and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it stands for another, as a transform's do even after that has ended."""
    return bool(_is_func_wrapper(tensor) or is_legacy_batch(tensor))


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """As a distributed tensor has. The compiler's stand-ins know our operator, and do not count."""
    is_own = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_own and not isinstance(tensor, FakeTensor | FunctionalTensor)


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


def is_being_compiled(value: object) -> bool:
    """Whether the compiler is tracing its backward. is_compiling() also holds in an export."""
    return isinstance(value, FunctionalTensor)


def may_come_from_numpy(tensor: torch.Tensor) -> bool:
    """For one that is being compiled, which is all that we see of a NumPy array.

    What is computed in a graph with such an input counts too, as the backward may compute it again.
    """
    context = torch._guards.TracingContext.try_get()
    fake = torch._from_functional_tensor(tensor.elem)
    if not (context and isinstance(fake, FakeTensor) and tensor.is_cpu):
        return False
    has_numpy = False
    for real, described in context.tensor_to_context.items():
        stand_in = fake.fake_mode.fake_tensor_converter._get_memo(real)
        if isinstance(described.tensor_source, torch._dynamo.source.NumpyTensorSource):
            has_numpy = True
        elif stand_in is not None and is_alias(stand_in, fake):
            return False
    return has_numpy


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself. Autograd's rules for writes go by that."""
    return tensor if tensor._base is None else tensor._base


def is_recording_graph() -> bool:
    """Whether one of the dispatch modes is that of make_fx, or makes stand-in tensors."""
    keys = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)))


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own or global ones, on its forward or its backward."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def is_sharded(module: torch.nn.Module) -> bool:
    """By FSDP, whose parameters look like any others during a forward."""
    return getattr(module, "_is_fsdp_managed_module", False)


def may_break_graph() -> bool:
    """While the compiler reads code: whether it is neither an export nor given fullgraph=True."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False))


# The compiler then calls it, and does not read it.
torch.compiler.assume_constant_result(may_break_graph)


def has_saved_tensor_hooks() -> bool:
    """Such as a checkpoint's. A release that cannot say is taken to have them."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is None or top(False) is not None


def first_factor(node: Any) -> tuple[Any, torch.Tensor] | None:
    """If it is a matrix product's node that has saved it: a handle for hooks, and the tensor."""
    name = {"MmBackward0": "self", "AddmmBackward0": "mat1"}.get(node.name())
    tensor = name and getattr(node, f"_saved_{name}")
    return None if tensor is None else (getattr(node, f"_raw_saved_{name}"), tensor)
