"""An op as a primitive of JAX, with nonlin's own derivatives.

A custom_jvp would not do, since JAX drops its rule where it splits a scan for a second derivative.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nonlin import _core
from nonlin._array.shapes import Shape
from nonlin._array.snapshots import with_own_fields
from nonlin._array.types import is_float_type
from nonlin._interop.jax import callback, partitioned
from nonlin._interop.jax.linear import transpose_of
from nonlin._interop.jax.shards import Shards, repeated, resharded
from nonlin._ops import derivatives
from nonlin._ops.batching import batched
from nonlin._ops.broadcast_sums import summed_formula
from nonlin._ops.op import OUT, Op, Values
from nonlin._ops.signature import Shapes, shapes_of

_CALL = Primitive("nonlin_call")
_CALL.multiple_results = True


@dataclass(frozen=True, eq=False)
class _Call:
    """The primitive's parameter. Its operands are the arrays with these names."""

    op: Op
    names: tuple[str, ...]
    numbers: Values
    backend: str | None
    #: The shapes that a vmap broadcasts some operands to. We take a view, where XLA would copy.
    stretched: Shapes = field(default_factory=dict)

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, operands, strict=True))

    def bind(self, arrays: Values) -> list[Any]:
        operands = [arrays[name] for name in self.names]
        if shards := self.shards(list(map(jax.typeof, operands))):
            operands = [resharded(arrays[name], shards.of_argument(name)) for name in self.names]
        return list(_CALL.bind(*operands, call=self))

    def broadcast(self, arrays: Values) -> dict[str, Any]:
        shapes = self.stretched
        return {n: jnp.broadcast_to(x, shapes[n]) if n in shapes else x for n, x in arrays.items()}

    def bind_broadcast(self, *operands: Any) -> list[Any]:
        """With nothing left to stretch, for a rule that has to see the whole arrays."""
        return replace(self, stretched={}).bind(self.broadcast(self.named(operands)))

    def shards(self, types: Sequence[Any]) -> Shards | None:
        """Where the operands' types name a sharding, as they do on a mesh of explicit axes."""
        sharded = {n: t.sharding for n, t in self.named(types).items() if any(t.sharding.spec)}
        if not sharded:
            return None
        signature = self.op.signature(shapes_of({**self.named(types), **self.numbers}))
        specs = [(axes, sharded[n].spec) for n, axes in signature.arguments.items() if n in sharded]
        return Shards(signature, next(iter(sharded.values())).mesh, specs)

    def with_settings(self, function: Any, *args: Any) -> Any:
        return derivatives.settings_of(self.op, self.backend).run(function, *args)


def call(op: Op, arrays: Values, numbers: Values) -> dict[str, Any]:
    bound = _Call(with_own_fields(op), tuple(arrays), numbers, _core.backend_choice.get())
    return dict(zip(op.results, bound.bind(_varying_alike(arrays)), strict=True))


def _varying_alike(arrays: Values) -> Values:
    """Inside shard_map, each array is said to vary along all the mesh's axes that any does.

    That moves no data. Its transpose adds up the shards' gradients for an array that they share.
    """
    own = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    axes = frozenset().union(*own.values())
    return {n: jax.lax.pcast(x, tuple(axes - own[n]), to="varying") for n, x in arrays.items()}


def _run(*operands: Any, call: _Call) -> list[Any]:
    results = call.with_settings(
        callback.run, call.op, call.named(operands), call.numbers, call.stretched
    )
    return [results[name] for name in call.op.results]


def _eager(*operands: Any, call: _Call) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *arrays: _CALL.bind(*arrays, call=call))(*operands)


def _lowered(ctx: Any, *operands: Any, call: _Call) -> Any:
    if not partitioned.applies_to(ctx.module_context):
        return mlir.lower_fun(_run)(ctx, *operands, call=call)
    if call.stretched:
        return mlir.lower_fun(call.bind_broadcast)(ctx, *operands)
    return call.with_settings(partitioned.lowered, ctx, call.op, call.named(operands), call.numbers)


def _result_types(*operands: Any, call: _Call) -> list[Any]:
    values = {**call.named(operands), **call.numbers}
    types = call.with_settings(callback.result_types, call.op, values, call.stretched)
    first = operands[0]
    shards, whole = call.shards(operands), first.sharding.update(spec=jax.P())
    return [
        first.update(
            types[name].shape,
            types[name].dtype,
            weak_type=False,
            sharding=shards.of_result(name) if shards else whole,
        )
        for name in call.op.results
    ]


class _Stretched(NamedTuple):
    array: Any
    shape: Shape


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> Any:
    if call.stretched:
        return jax.vmap(call.bind_broadcast, tuple(axes))(*operands), [0] * len(call.op.results)
    arrays = call.named(operands)
    mapped = {
        name: jnp.moveaxis(arrays[name], axis, 0)
        for name, axis in call.named(axes).items()
        if axis is not None
    }

    def bind(op: Op, values: Values) -> Values:
        stretched = {n: v.shape for n, v in values.items() if isinstance(v, _Stretched)}
        given = {**values, **{name: values[name].array for name in stretched}}
        results = replace(call, op=op, stretched=stretched).bind(given)
        return dict(zip(op.results, results, strict=True))

    def broadcast_to(array: Any, shape: Shape) -> Any:
        if any(any(jax.typeof(operand).sharding.spec) for operand in operands):
            return repeated(array, shape, jax.typeof(next(iter(mapped.values()))).sharding, 0)
        return _Stretched(array, shape)

    values = {**arrays, **mapped, **call.numbers}
    results = batched("jax", call.op, values, mapped, bind, broadcast_to)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], given: Sequence[Any], *, call: _Call) -> Any:
    op, numbers, arrays = call.op, call.numbers, call.named(primals)
    results = dict(zip(op.results, call.bind(arrays), strict=True))
    tangents = {
        name: t
        for name, t in call.named(given).items()
        if not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0
    }
    if not tangents:
        return list(results.values()), list(map(_zero, results.values()))
    arrays, tangents = call.broadcast(arrays), call.broadcast(tangents)
    types = {name: jax.typeof(tangent) for name, tangent in tangents.items()}
    names = derivatives.saves(op, {**arrays, **numbers}, types)
    names = op.prefers() or names
    saved = {n: results[OUT] if n == OUT else arrays[n] for n in names if n not in numbers}
    constants = {name: numbers[name] for name in names if name in numbers}

    def gradients(saved: Values, incoming: Values) -> Values:
        incoming = {name: dy for name, dy in incoming.items() if dy is not None}
        found = call.with_settings(
            derivatives.gradients, op, incoming, {**saved, **constants}, list(types), _of_formula
        )
        return {
            name: _of_type(found[name], aval) if name in found else ad.zeros_like_aval(aval)
            for name, aval in types.items()
        }

    floats = {name: each for name, each in results.items() if is_float_type(each.dtype)}
    moved = transpose_of(gradients, saved, tangents, floats)
    return list(results.values()), [moved.get(name, _zero(each)) for name, each in results.items()]


def _zero(result: Any) -> Any:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def _of_type(gradient: Any, aval: Any) -> Any:
    """It may have the shape that its value was broadcast to, or broadcast to that itself."""
    whole = jnp.broadcast_to(gradient, jnp.broadcast_shapes(gradient.shape, aval.shape))
    return resharded(summed_formula(jnp, whole, aval.shape).astype(aval.dtype), aval.sharding)


def _of_formula(op: Op, incoming: Values, saved: Values, need: Collection[str]) -> Values:
    dtype = jnp.result_type(jnp.float32, *incoming.values())
    indices = op.signature({name: jnp.shape(value) for name, value in saved.items()}).indices
    arrays = {n: jnp.asarray(value, None if n in indices else dtype) for n, value in saved.items()}

    def formula(varied: Values) -> Values:
        results = op.formula(jnp, {**arrays, **varied})
        return {name: results[name] for name in incoming}

    results, backward = jax.vjp(formula, {name: arrays[name] for name in need})
    found: Values = backward(
        {name: dy.astype(results[name].dtype) for name, dy in incoming.items()}
    )[0]
    return found


_CALL.def_impl(_eager)
_CALL.def_abstract_eval(_result_types)
mlir.register_lowering(_CALL, _lowered)
ad.primitive_jvps[_CALL] = _jvp
batching.primitive_batchers[_CALL] = _batch
