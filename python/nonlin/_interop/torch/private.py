"""Every private interface of PyTorch that nonlin uses, and why no public one will do."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

#: The compiler, an export and a TorchDispatchMode must see each call as an operator, and nothing
#: public says whether one of them is listening.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
#: That leaves out the mode of make_fx(pre_dispatch=True), which comes with a function mode.
is_before_dispatch = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
)
#: torch.jit.is_tracing() says the same, but its two Python frames would slow every small call.
is_jit_tracing = torch._C._is_tracing
#: None unless the compiler would take over the next Python function. Old releases cannot say.
compiler_hook: Any = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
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
#: As the compiler's code makes its tensors, from tuples of sizes and strides: with a type on new
#: memory, or with an offset on a tensor's storage but as no view. The public ways take three times
#: as long.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu
reinterpret = torch._C._dynamo.guards._reinterpret_tensor
#: It rises with each write. Autograd's own check of it cannot be caught for one tensor.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
#: A `with` takes ten times as long.
set_grad_enabled = torch._C._set_grad_enabled
#: What PyTorch's own manual on subclasses of Tensor builds them from.
no_torch_function = torch._C.DisableTorchFunctionSubclass
follow_reshaping = return_and_correct_aliasing
map_only = torch.utils._pytree.tree_map_only
#: The compiler looks at real tensors while its mode, which takes only stand-ins, is on.
no_dispatch_modes = _disable_current_modes
#: On any device. Asking for each would slow every small call.
is_under_autocast = torch._C._is_any_autocast_enabled
#: They show a result's type with no kernel run. Autocast leaves meta tensors alone.
stand_in_tensors = FakeTensorMode


def plain_apply(function: Any) -> Any:
    """An autograd.Function's apply() without its look for transforms, which takes as long again.

    Autograd then also calls its backward() without first looking for a vjp().
    """
    function._backward_cls.apply = function.backward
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


def may_break_graph() -> bool:
    """While the compiler reads code: whether it is neither an export nor given fullgraph=True."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False))


# The compiler then calls it, and does not read it.
torch.compiler.assume_constant_result(may_break_graph)


#: Saved-tensor hooks do not nest, so we have to know of those that are on. Old releases cannot say.
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
KNOWS_SAVED_TENSOR_HOOKS = _top_hooks is not None
#: torch.func and the compiler forbid them.
are_saved_tensor_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled


def saved_tensor_hooks() -> Any:
    """The pair that is on, or None. A release that cannot say gives True for any."""
    if _top_hooks:
        return _top_hooks(False)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return True


def restore_saved_tensor_hooks(outer: Any) -> None:
    """Ctrl-C can come between a `with` and its body."""
    while _top_hooks and (hooks := _top_hooks(False)) and hooks != outer:
        if not getattr(hooks[0], "__module__", "").startswith("nonlin."):
            return
        torch._C._autograd._pop_saved_tensors_default_hooks()


def is_checkpoint(hooks: Any) -> bool:
    """Whether they may be those of a checkpoint's first run or of its second."""
    return (
        hooks is True or getattr(hooks and hooks[0], "__module__", "") == "torch.utils.checkpoint"
    )


def wrap_checkpoint(hooks: Any, wrapper: Callable[..., Any]) -> bool:
    """If they are a checkpoint's, its second run becomes wrapper(function, *its arguments)."""
    frame = is_checkpoint(hooks) and inspect.getclosurevars(hooks[0]).nonlocals.get("frame")
    if frame and getattr(frame.recompute_fn, "func", None) is not wrapper:
        frame.recompute_fn = functools.partial(wrapper, frame.recompute_fn)
    return bool(frame)


def tensor_without_memory(kind: type, like: torch.Tensor, device: torch.device) -> Any:
    """Its class needs `_built`, a tensor with its values."""
    _watch_assignments_to_data()
    layout = like.shape, like.stride(), like.storage_offset()
    tensor = torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # For to_dlpack() and extensions.
    return tensor


@functools.cache
def _watch_assignments_to_data() -> torch.library.Library:
    """`other.data = it` asks no subclass, and takes its memory. But it first calls this operator,
    and only tensors with a dispatch of their own have this key."""
    key, ask = (
        torch._C.DispatchKey.PythonTLSSnapshot,
        torch.ops.aten._has_compatible_shallow_copy_type,
    )

    def with_memory(other: torch.Tensor, new: Any) -> bool:
        if hasattr(type(new), "_built"):
            built = new._built
            with (
                no_torch_function(),
                torch._C._DisableTorchDispatch(),
                torch._C._AutoDispatchBelowADInplaceOrView(),
            ):
                new.set_(
                    built.untyped_storage(), built.storage_offset(), built.shape, built.stride()
                )
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)), no_function_modes():
            return bool(ask(other, new))

    library = torch.library.Library("aten", "IMPL")
    library.impl(ask.default, with_memory, key.name)
    return library


def is_sharding_hook(hook: Any) -> bool:
    """FSDP has one on every output, to learn when the backward begins."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.")


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class PlainDispatchMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise each operator would pay for turning the compiler off."""
        return False


#: A `with` takes ten times as long.
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack


def remove_dispatch_mode(mode: object) -> None:
    if (count := dispatch_mode_count()) and torch._C._get_dispatch_stack_at(count - 1) is mode:
        torch._C._pop_torch_dispatch_stack(None)


#: A `with` would take off whichever mode is on top.
push_function_mode = torch._C._push_on_torch_function_stack
no_function_modes = torch._C.DisableTorchFunction
#: Lets a mode see the calls that one of PyTorch's Python functions makes. It is new.
redispatch: Any = getattr(torch.overrides, "redispatch_function", None)
function_mode_count = torch._C._len_torch_function_stack


def function_mode(kind: type) -> Any:
    """The innermost that is on and of this class, or None."""
    for index in reversed(range(function_mode_count())):
        if isinstance(mode := torch._C._get_function_stack_at(index), kind):
            return mode
    return None


def remove_function_mode(mode: object) -> None:
    above = []
    while function_mode(type(mode)) is mode:
        above.append(torch._C._pop_torch_function_stack())
    for other in reversed(above[:-1]):
        push_function_mode(other)
