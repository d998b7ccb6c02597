"""Prepares a call to each peer, so that only the work itself is timed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import nonlin as nl
import numpy as np
import onnxruntime
import torch
import torch._inductor.config
from onnx import helper, numpy_helper, parser
from onnxruntime.capi import onnxruntime_pybind11_state as onnx_errors
from openvino_peer import openvino_call
from timing import Call

Function = Callable[..., Any]
COMPILED = "torch.compile"
#: What ONNX Runtime raises for a type that an operator, or its binding, does not have.
_ORT_REFUSALS = (
    onnx_errors.NotImplemented,
    onnx_errors.InvalidGraph,
    onnx_errors.Fail,
    RuntimeError,
)
_ONLY_FOR_ORT = ("SimplifiedLayerNormalization", "Attention")

# Handing a call to another thread only adds latency when we wait for it at once.
jax.config.update("jax_cpu_enable_async_dispatch", False)
onnxruntime.set_default_logger_severity(4)
# A pool of compiler processes would start up while something is being timed.
torch._inductor.config.compile_threads = 1


@dataclass(frozen=True)
class OnnxNode:
    op: str
    attributes: dict[str, Any] = field(default_factory=dict)
    constants: tuple[float, ...] = ()
    domain: str = ""
    opset: int = 21
    is_in_openvino: bool = True


def jax_call(function: Function, *arrays: Any) -> Call:
    # JAX has no strides, so packing such an array is part of its work.
    on_device = [jax.device_put(a) if a.flags.forc else a for a in arrays]
    compiled = jax.jit(function)
    if isinstance(compiled(*on_device), tuple):
        return lambda: jax.block_until_ready(compiled(*on_device))
    return lambda: compiled(*on_device).block_until_ready()


def torch_call(function: Function, *arrays: Any) -> Call:
    tensors = [torch.from_dlpack(nl.Tensor(array)) for array in arrays]
    return lambda: function(*tensors)


def torch_autograd_call(function: Function, dy: Any, x: Any) -> Call:
    leaf, gradient = (torch.from_dlpack(nl.Tensor(array)) for array in (x, dy))
    y = function(leaf.requires_grad_())
    return lambda: torch.autograd.grad(y, leaf, gradient, retain_graph=True)[0]


def compiled_call(function: Function, *arrays: Any, dynamic: bool = False) -> Call:
    """This forgets the functions that were compiled before, whose guards would slow a call down."""
    torch.compiler.reset()
    return torch_call(torch.compile(function, fullgraph=True, dynamic=dynamic), *arrays)


def torch_vjp(function: Function) -> Function:
    """The backward as a function of (dy, x), for the compiler."""
    return lambda dy, x: torch.func.vjp(function, x)[1](dy)[0]


def onnx_calls(node: OnnxNode, x: Any, threads: int) -> dict[str, Call]:
    """For those of the two runtimes that have this operator, type and layout."""
    model, calls = _onnx_model(node, x), {}
    try:
        calls["ort"] = _ort_call(model, {"x": x}, threads)
    except _ORT_REFUSALS:
        if x.dtype == np.float32:
            raise
    if node.is_in_openvino and x.dtype == np.float32 and x.flags.c_contiguous:
        calls["openvino"] = openvino_call(model, [x], threads)
    return calls


def onnx_graph_calls(
    body: str, threads: int, constants: dict[str, Any], opset: int = 21, **inputs: Any
) -> dict[str, Call]:
    """For float32 statements in ONNX's text format, of which the last gives y."""
    listed = (
        f"{a.dtype.name.replace('float32', 'float')}{list(a.shape)} {n}" for n, a in inputs.items()
    )
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        f"graph ({', '.join(listed)}) => (float[] y) {{ {body} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in constants.items())
    data = bytes(model.SerializeToString())
    calls = {"ort": _ort_call(data, inputs, threads)}
    if not any(operator in body for operator in _ONLY_FOR_ORT):
        calls["openvino"] = openvino_call(data, list(inputs.values()), threads)
    return calls


def _onnx_model(node: OnnxNode, x: Any) -> bytes:
    constants = [
        numpy_helper.from_array(np.array(value, x.dtype), f"constant{i}")
        for i, value in enumerate(node.constants)
    ]
    inputs = ["x", *(constant.name for constant in constants)]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    x_info, y_info = (helper.make_tensor_value_info(name, kind, x.shape) for name in "xy")
    op = helper.make_node(node.op, inputs, ["y"], domain=node.domain, **node.attributes)
    model = helper.make_model(
        helper.make_graph([op], node.op, [x_info], [y_info], constants),
        opset_imports=[
            helper.make_opsetid("", node.opset),
            helper.make_opsetid("com.microsoft", 1),
        ],
        ir_version=10,
    )
    return bytes(model.SerializeToString())


def _ort_call(model: bytes, feed: dict[str, Any], threads: int) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    outputs = ["y"]
    session.run(outputs, feed)
    return lambda: session.run(outputs, feed)[0]
