"""A call as JSON, which a graph can hold, and which means the same in another process.

Users save such graphs, so the names of the ops and their fields are a stored format.
"""

import functools
import json
import numbers
from typing import Any

import numpy as np
import torch

from nonlin._interop.torch.autograd import Call
from nonlin._ops import bilinear, cross_entropy_ops, lrn, softmax
from nonlin._ops.activations import ops as activation_ops
from nonlin._ops.activations.activation import DECLARED, Activation
from nonlin._ops.op import Op

_FAMILIES = {
    "activation_ops": activation_ops,
    "bilinear": bilinear,
    "cross_entropy_ops": cross_entropy_ops,
    "lrn": lrn,
    "softmax": softmax,
}
_OPS = {
    f"{prefix}.{name}": kind
    for prefix, family in _FAMILIES.items()
    for name, kind in vars(family).items()
    # In this order, since Python 3.10 takes an alias such as list[int] for a type.
    if isinstance(kind, type) and kind.__module__ == family.__name__ and issubclass(kind, Op)
}
_NAMES = {kind: name for name, kind in _OPS.items()}


def text_of(call: Call) -> str:
    parts = _NAMES[type(call.op)], vars(call.op), call.names, call.others
    return json.dumps(parts, default=functools.partial(_plain, call.op.function))


@functools.lru_cache(1024)
def call_of(text: str) -> Call:
    kind, fields, names, others = json.loads(text)
    if fields.get("activation"):
        name, params = fields["activation"]
        usual = DECLARED[name]
        fields["activation"] = usual if params == usual.params else usual.with_params(**params)
    return Call(_OPS[kind](**fields), names, others)


def _plain(function: str, value: Any) -> object:
    """Reading a symbolic number makes the compiler specialize on it."""
    if isinstance(value, Activation):
        return value.__name__, value.params
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, torch.SymInt):
        return int(value)
    if isinstance(value, torch.SymFloat | numbers.Real):
        return float(value)
    raise TypeError(f"{function}: a parameter is a {type(value).__name__}; expected a number")
