"""OpenVINO's runtime, without the rest of its package."""

import functools
import sys
from importlib import import_module
from typing import Any

from timing import Call

#: Importing the converter sends a report of usage. The package does without it if that fails.
_KEPT_OUT = ("openvino.tools.ovc", "openvino_telemetry")


@functools.cache
def _runtime() -> tuple[Any, Any]:
    blocked: dict[str, Any] = dict.fromkeys(_KEPT_OUT)
    sys.modules.update(blocked)
    openvino = import_module("openvino")
    return openvino, openvino.Core()


def openvino_call(onnx_model: bytes, inputs: list[Any], threads: int) -> Call:
    return _call(_runtime()[1].read_model(onnx_model), inputs, threads)


def openvino_attention(inputs: list[Any], is_causal: bool, threads: int) -> Call:
    """Its own operator, of q, k, v and perhaps a mask."""
    openvino, operators = _runtime()[0], import_module("openvino.opset13")
    parameters = [operators.parameter(array.shape, array.dtype.type) for array in inputs]
    y = operators.scaled_dot_product_attention(*parameters, causal=is_causal)
    return _call(openvino.Model([y], parameters), inputs, threads)


def _call(graph: Any, inputs: list[Any], threads: int) -> Call:
    """Reads the inputs where they lie, and writes each result into the same memory."""
    openvino, core = _runtime()
    settings = {
        # It would otherwise compute in bfloat16 where the CPU can.
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    model = core.compile_model(graph, "CPU", settings)
    request = model.create_infer_request()
    for index, array in enumerate(inputs):
        request.set_input_tensor(index, openvino.Tensor(array, shared_memory=True))
    return lambda: request.infer(share_outputs=True)[0]
