"""PyTorch's tensors: the op runs on their memory, as a node of autograd or of a traced graph."""

from collections.abc import Collection
from typing import Any

import torch

from nonlin._array.layouts import may_overlap, overlaps_itself
from nonlin._core import BackendError
from nonlin._interop.checks import out_name
from nonlin._interop.torch import autograd, custom_op, memory, modes, private, transforms
from nonlin._ops import derivatives
from nonlin._ops.activations.catalog import identity
from nonlin._ops.in_place import KeepingInput
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.plans import planned
from nonlin._tensor.tensor import Tensor


def call(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    if torch.compiler.is_dynamo_compiling():  # It would take our NumPy for its own to translate.
        return dict(torch.compiler.disable(call)(op, values, outs))
    tensors = _checked_tensors(op.function, values, outs)
    if op.is_arithmetic:
        if len(tensors) < len(values) + len(outs):
            values = {n: memory.as_tensor(op.function, n, value) for n, value in values.items()}
        return dict(op.formula(torch, values))

    for tensor in () if outs else tensors:  # A subclass may know a shorter way.
        if (own := getattr(type(tensor), "_nonlin_call", None)) and (found := own(op, values)):
            return dict(found)
    if op.uses_library_products:
        op = _with_autocast(op, tensors)
    if transforms.applies_to(tensors):
        return _transformed(op, values, outs)
    needs_operator = modes.is_traced() or any(type(t) not in modes.PLAIN_TYPES for t in tensors)
    is_taped = modes.is_taping() and any(tensor.requires_grad for tensor in tensors)
    for name, out in outs.items():
        _check_writable(op, name, out, by_torch=needs_operator or is_taped)

    if not (needs_operator or is_taped or any(_is_negated(out) for out in outs.values())):
        return memory.run(op, values, outs)
    if outs:
        return _write(op, values, outs, needs_operator)
    return _new_results(op, values, needs_operator)


def _checked_tensors(function: str, values: Values, outs: Values) -> list[torch.Tensor]:
    tensors = []
    for name, value in (*values.items(), *outs.items()):
        if isinstance(value, torch.Tensor):
            memory.check_tensor(function, name, value)
            tensors.append(value)
        elif isinstance(value, Tensor):  # Neither tape could follow the other's.
            raise TypeError(
                f"{function}: {name} is a nonlin.Tensor, beside a torch.Tensor; expected one kind, "
                "so convert one with nonlin.from_dlpack() or torch.from_dlpack()"
            )
    return tensors


def _with_autocast(op: Op, tensors: list[torch.Tensor]) -> Op:
    device = "cpu" if all(tensor.is_cpu for tensor in tensors) else "cuda"
    if not torch.is_autocast_enabled(device) or any(t.dtype is torch.float64 for t in tensors):
        return op
    return op.under_autocast(str(torch.get_autocast_dtype(device)).removeprefix("torch."))


def _transformed(op: Op, values: Values, outs: Values) -> dict[str, Any]:
    for name, out in outs.items():
        _check_writable(op, name, out, by_torch=True)
    if outs:  # The transform saves the values, which the writes may change.
        values = {n: v.clone() if isinstance(v, torch.Tensor) else v for n, v in values.items()}
    results = dict(zip(op.results, transforms.run(op, values), strict=True))
    return _stored(op, results, outs, traced=True)


def _new_results(op: Op, values: Values, needs_operator: bool) -> dict[str, Any]:
    if not needs_operator:
        return _recorded(op, values)
    results = custom_op.run(op, {**values, **_copies_to_save(op, values)})
    return dict(zip(op.results, results, strict=True))


@planned
def _recorded(op: Op, values: Values) -> dict[str, Any]:
    """It has plans of its own, for the calls that go on to copy its results."""
    return autograd.recorded(op, values, lambda op: memory.run(op, values, {}))


def _copies_to_save(op: Op, values: Values) -> Values:
    """A compiled backward cannot fall back on the result, and no version counts NumPy's writes."""
    compiled = {n: v for n, v in values.items() if private.is_being_compiled(v)}
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in compiled.values())):
        return {}
    copies = {name: identity(compiled[name]) for name in op.prefers()}  # It may drop a clone.
    to_save = _to_save(custom_op.specialized(op), values)
    for name, tensor in compiled.items():
        if name in to_save and not tensor.requires_grad and private.may_come_from_numpy(tensor):
            copies[name] = torch.ops.nonlin.copy(tensor)
    return copies


def _write(op: Op, values: Values, outs: Values, needs_operator: bool) -> dict[str, Any]:
    """PyTorch's copy_() and add_() enter the write into autograd or the graph."""
    to_save = _to_save(custom_op.specialized(op) if needs_operator else op, values)
    x: Any = values.get("x")
    is_in_place = len(values) == 1 and x is outs.get(OUT) and not op.by_formula
    # Autograd refuses some views, and would do so only after the write.
    if is_in_place and not (needs_operator or private.base_of(x) is not x or x.is_neg()):
        op = KeepingInput(op, op.function, flush=op.flush) if "x" in to_save else op
        return {OUT: autograd.recorded(op, values, lambda op: memory.run(op, values, outs))[OUT]}

    kept = {
        name: _preserved(op.function, name, value, outs.values(), needs_operator)
        for name, value in values.items()
        if name in to_save
    }
    return _stored(
        op, _new_results(op, {**values, **kept}, needs_operator), outs, traced=needs_operator
    )


def _stored(op: Op, results: Values, outs: Values, *, traced: bool) -> dict[str, Any]:
    for name, out in outs.items():
        _check_fits(op, name, out, results[name], traced)
    for name, out in outs.items():
        if op.adds_to_outs:
            out.add_(results[name])
        else:
            out.copy_(results[name])
    return {**results, **outs}


def _to_save(op: Op, values: Values) -> Collection[str]:
    need = autograd.item_sizes(values) if modes.is_taping() else {}
    return derivatives.saves(op, values, need) if need else ()


def _preserved(
    function: str, name: str, value: Any, outs: Collection[torch.Tensor], needs_operator: bool
) -> Any:
    """A value that the backward needs, or a copy if it shares memory or a version with an out."""
    if not isinstance(value, torch.Tensor):  # It is saved as a copy.
        return value
    if needs_operator:
        # The compiler may drop a clone, and then save an input that its graph overwrites.
        is_written = any(private.base_of(value) is private.base_of(out) for out in outs)
        return identity(value) if is_written else value.clone()
    if any(private.is_alias(value, out) for out in outs):
        return value.clone()
    array = memory.array_of(function, name, value)
    overlaps = any(may_overlap(array, memory.array_of(function, OUT, out)) for out in outs)
    return value.clone() if overlaps else value


def _is_negated(out: object) -> bool:
    return isinstance(out, torch.Tensor) and out.is_neg()


def _check_writable(op: Op, name: str, out: object, *, by_torch: bool) -> None:
    """A breach of PyTorch's own rules is a RuntimeError, as it is there."""
    subject = f"{op.function}: {out_name(op, name)}"
    if not isinstance(out, torch.Tensor):
        if by_torch:
            raise TypeError(
                f"{subject} is a {type(out).__name__}, which autograd and the compiler "
                "cannot follow; expected a tensor"
            )
        return
    if modes.is_taping() and out.requires_grad and private.base_of(out).is_leaf:
        raise RuntimeError(
            f"{subject} is a leaf that requires a gradient, or a view of one, and so "
            "cannot be written in place; expected another tensor, or torch.no_grad()"
        )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{subject} is an inference tensor, and so cannot be written outside "
            "inference mode; expected its clone()"
        )


def _check_fits(op: Op, name: str, out: torch.Tensor, result: torch.Tensor, traced: bool) -> None:
    """copy_() would convert, broadcast and move."""
    subject = f"{op.function}: {out_name(op, name)}"
    for error, what in ((TypeError, "dtype"), (ValueError, "shape"), (BackendError, "device")):
        if (found := getattr(out, what)) != (wanted := getattr(result, what)):
            raise error(f"{subject} has {what} {found}; expected the result's, {wanted}")
    if not traced and overlaps_itself(memory.array_of(op.function, name, out)):
        raise ValueError(f"{subject} overlaps itself; expected memory of its own for each element")
