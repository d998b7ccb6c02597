"""An op in a program for several devices, each of which computes on its own shards.

XLA decides on the shards only as it compiles, and then asks us for one device's program.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir

from nonlin._array.types import DType
from nonlin._interop.jax import callback
from nonlin._interop.jax.meshes import mesh_and_specs
from nonlin._interop.jax.shards import Shards
from nonlin._ops.op import Op, Values
from nonlin._ops.signature import Axes, Signature, shapes_of

_COUNT = jax.ShapeDtypeStruct((), np.int32)


def applies_to(module: Any) -> bool:
    """Inside a shard_map the arrays are shards already."""
    context = module.axis_context
    return (
        isinstance(context, mlir.ShardingContext)
        and context.num_devices > 1
        and jax.config.jax_use_shardy_partitioner
    )


def lowered(ctx: Any, op: Op, operands: Values, numbers: Values) -> Any:
    """The op's results, for operands that are values of MLIR."""
    types = {name: aval.dtype for name, aval in zip(op.results, ctx.avals_out, strict=True)}

    def program(*arrays: Any) -> list[Any]:
        values = dict(zip(operands, arrays, strict=True), **numbers)
        results = op.in_blocks(_ShardsAsBlocks(ctx.module_context), values, types)
        return [results[name] for name in op.results]

    # custom_partitioning asks for the devices, but only counts them.
    count = ctx.module_context.axis_context.num_devices
    devices = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=devices))
    # A mean's divisor is a float64. No type here names a sharding, or it would hold XLA to that.
    with jax.enable_x64(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        return mlir.lower_fun(program)(ctx.replace(avals_in=plain), *operands.values())


class _ShardsAsBlocks:
    """The Blocks of _ops/op.py."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def map(self, op: Op, values: Values, types: Mapping[str, DType]) -> dict[str, Any]:
        if op.is_arithmetic:
            return {n: each.astype(types[n]) for n, each in op.formula(jnp, values).items()}
        numbers = {name: value for name, value in values.items() if not hasattr(value, "shape")}
        arrays = {name: value for name, value in values.items() if name not in numbers}
        signature = op.signature(shapes_of(values))
        step = _Step(self._module, op, signature, tuple(arrays), numbers, types)
        partitioned = custom_partitioning(lambda *whole: step.on_shards(None, *whole))
        rule = _rule(signature, tuple(arrays), op.results)
        partitioned.def_partition(step.partition, decode_shardings=False, sharding_rule=rule)
        return dict(zip(op.results, partitioned(*arrays.values()), strict=True))

    def checked(self, array: Any, check: Callable[[Any, Any], None]) -> Any:
        """The kernels check what they read."""
        return array


class _Step:
    """One op, whose operands are the arrays with these names."""

    def __init__(
        self, module: Any, op: Op, signature: Signature, names: Sequence[str], numbers: Values,
        types: Mapping[str, DType],
    ) -> None:  # fmt: skip
        self._op, self._signature, self._names, self._numbers = op, signature, names, numbers
        self._types, self._callback = types, callback.of_op(op, numbers)
        self._device_count = module.axis_context.num_devices
        # A device that raised for a bad label alone would leave the others waiting for its sums.
        self._fails_together = bool(signature.indices) and module.platforms[0] == "cpu"
        self._message = f"{op.function}: another process has a bad label"
        self._run = _registered(module, self._compute, len(names))
        self._stop = _registered(module, self._raise, len(op.results) + 1)

    def partition(self, _: Any, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        signature, names = self._signature, self._op.results
        axes = [signature.arguments[n] for n in self._names] + [signature.results[n] for n in names]
        mesh, specs = mesh_and_specs(self._device_count, [*operands, *results])
        shards = Shards(signature, mesh, zip(axes, specs, strict=True))
        of_results, of_operands = map(shards.of_result, names), map(shards.of_argument, self._names)
        return mesh, functools.partial(self.on_shards, shards), list(of_results), tuple(of_operands)

    def on_shards(self, shards: Shards | None, *operands: Any) -> list[Any]:
        with jax.enable_x64():
            return self._on_shards(shards, operands)

    def _on_shards(self, shards: Shards | None, operands: Sequence[Any]) -> list[Any]:
        op, arrays = self._op, dict(zip(self._names, operands, strict=True))
        summed = {name: shards.summed_over(name) if shards else () for name in op.results}
        types = callback.result_types(op, {**arrays, **self._numbers})
        # The shards' shares of a sum must not be rounded to 16 bits.
        if narrow := [
            name for name in op.results if summed[name] and types[name].dtype.itemsize == 2
        ]:
            for name in self._signature.to_widen(narrow, arrays):
                arrays[name] = arrays[name].astype(np.float32)
            types = callback.result_types(op, {**arrays, **self._numbers})

        in_order = [types[name] for name in op.results]
        *results, failures = self._run([*in_order, _COUNT], *arrays.values())
        if shards and self._fails_together:
            failures = jax.lax.psum(failures, shards.mesh.axis_names)
            in_place = {i: i for i in range(len(results))}
            results = self._stop(in_order, *results, failures, input_output_aliases=in_place)
        return [
            jax.lax.psum(result, summed[name]).astype(self._types[name])
            for name, result in zip(op.results, results, strict=True)
        ]

    def _compute(self, context: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        results = dict(zip(self._op.results, outputs, strict=False))
        arguments = context, results, dict(zip(self._names, inputs, strict=True))
        if not self._fails_together:
            return self._callback(*arguments)
        failures = np.asarray(outputs[-1])
        failures[...] = 0
        try:
            self._callback(*arguments)
        except ValueError as error:
            failures[...], self._message = 1, str(error)

    def _raise(self, context: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if np.asarray(inputs[-1]):
            raise ValueError(self._message)


def _registered(module: Any, function: Callable[..., None], inputs: int) -> Callable[..., Any]:
    """A buffer_callback for code that XLA adds to the module later, whose own would be lost."""
    index = np.uint64(len(module.host_callbacks))
    target = f"xla_buffer_python_{'cpu' if module.platforms[0] == 'cpu' else 'gpu'}_callback"

    def on_buffers(context: Any, *buffers: Any) -> tuple[()]:
        function(context, buffers[:inputs], buffers[inputs:])
        return ()

    def call(types: Sequence[Any], *arrays: Any, **options: Any) -> Any:
        return jax.ffi.ffi_call(target, types, **options)(*arrays, index=index)

    module.add_host_callback(on_buffers)
    return call


def _rule(signature: Signature, arguments: Sequence[str], results: Sequence[str]) -> Any:
    """The signature as Shardy takes it, to pass shardings through the call in both directions."""
    lengths, apart = signature.lengths(), map("apart{}".format, itertools.count())
    whole: dict[str, None] = {}  # Shardy wants them in the order in which they first come.

    def mapping(axes: Axes, shape: Sequence[int]) -> Any:
        factors = []
        for axis, length in zip(axes, shape, strict=True):
            factors.append(f"axis{axis}" if length == lengths.get(axis) else next(apart))
            if axis in signature.reduced:
                whole[factors[-1]] = None
        return ArrayMapping(*factors)

    of_results = map(signature.results.__getitem__, results)
    return SdyShardingRule(
        tuple(mapping(signature.arguments[name], signature.shapes[name]) for name in arguments),
        tuple(mapping(axes, [lengths.get(axis, 1) for axis in axes]) for axes in of_results),
        need_replication_factors=tuple(whole),
    )
