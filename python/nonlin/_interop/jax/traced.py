"""An op under JAX's transformations, with nonlin's own derivatives."""

# mypy: disable-error-code="untyped-decorator"

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from nonlin import _core
from nonlin._array.snapshots import with_own_fields
from nonlin._interop.jax import callback
from nonlin._interop.jax.linear import transpose_of
from nonlin._ops import derivatives
from nonlin._ops.broadcast_sums import summed_formula
from nonlin._ops.op import OUT, Op, Values


def call(op: Op, arrays: Values, numbers: Values) -> dict[str, Any]:
    op, backend = with_own_fields(op), _core.backend_choice.get()

    def with_settings(function: Callable[..., Any], *args: Any) -> Any:
        return derivatives.settings_of(op, backend).run(function, *args)

    @jax.custom_jvp
    def function(arrays: Values) -> dict[str, Any]:
        results: dict[str, Any] = with_settings(callback.run, op, arrays, numbers)
        return results

    def with_tangents(primals: tuple[Values], given: tuple[Values]) -> tuple[Values, Values]:
        (arrays,), results = primals, function(*primals)
        tangents = {
            name: t
            for name, t in given[0].items()
            if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
        }
        if not tangents:
            return results, jax.tree.map(jnp.zeros_like, results)
        types = {name: (tangent.shape, tangent.dtype) for name, tangent in tangents.items()}
        names = derivatives.saves(op, {**arrays, **numbers}, types)
        names = op.prefers() or names
        saved = {
            name: results[OUT] if name == OUT else arrays[name]
            for name in names
            if name not in numbers
        }
        constants = {name: numbers[name] for name in names if name in numbers}

        def gradients(saved: Values, incoming: Values) -> Values:
            found = with_settings(
                derivatives.gradients,
                op,
                incoming,
                {**saved, **constants},
                list(types),
                _of_formula,
            )
            return {
                name: _summed(found[name], shape).astype(dtype)
                if name in found
                else jnp.zeros(shape, dtype)
                for name, (shape, dtype) in types.items()
            }

        return results, transpose_of(gradients, saved, tangents, results)

    function.defjvp(with_tangents, symbolic_zeros=True)
    results: dict[str, Any] = function(dict(arrays))
    return {name: results[name] for name in op.results}


def _summed(gradient: Any, shape: tuple[int, ...]) -> Any:
    """It may have the shape that its value was broadcast to, or broadcast to that itself."""
    return summed_formula(
        jnp, jnp.broadcast_to(gradient, jnp.broadcast_shapes(gradient.shape, shape)), shape
    )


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
