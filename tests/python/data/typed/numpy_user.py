"""A program that needs only NumPy. test_typing.py checks it and runs it."""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import nonlin as nl
import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

Array = NDArray[Any]
Scalar = np.floating[Any]

x: Array = np.ones((2, 3))
single: NDArray[np.float32] = np.ones((2, 3), np.float32)
labels: NDArray[np.int64] = np.array([0, 2])
weight: Array = np.ones((4, 3, 3))
t = nl.Tensor(x, requires_grad=True)

# What goes in comes out.
assert_type(nl.gelu(x), Array)
assert_type(nl.gelu(x=single), Array)
assert_type(nl.gelu(labels), Array)
assert_type(nl.gelu(nl.gelu(np.zeros(3))), Array)
assert_type(nl.gelu(t), nl.Tensor)
assert_type(nl.gelu([[1, 2.5]]), Array)
assert_type(nl.gelu(2), np.float64)
assert_type(nl.gelu(np.float32(2)), Scalar)
assert_type(nl.relu(nl.SelectedRows([0, 4], x, 5)), nl.SelectedRows)
assert_type(nl.gelu(range(3)), Any)
assert_type(nl.gelu(x, out=None), Array)
assert_type(nl.gelu(x, out=x), Array)
assert_type(nl.gelu(single, out=single), NDArray[np.float32])
assert_type(nl.gelu(x, out=nl.Tensor(x.copy())), nl.Tensor)

# Parameters.
assert_type(nl.elu(x, 2), Array)
assert_type(nl.silu(t, beta=np.float32(2)), nl.Tensor)
assert_type(nl.axpb(x, np.array(2.0), Fraction(1, 2), b=np.int64(1)), Array)
assert_type(nl.round(x, "away"), Array)
assert_type(nl.elu.with_params(alpha=2)(t, alpha=3), nl.Tensor)
options = {"alpha": 2.0}
nl.elu(x, **options)
nl.elu.backward(x, x=x, **options)

# In a mixed call, the tensor decides.
assert_type(nl.elu.backward(x, x=x, alpha=2), Array)
assert_type(nl.elu.backward(1.0, x=x), Array)
assert_type(nl.tanh.backward(dy=x, y=t), nl.Tensor)
assert_type(nl.tanh.backward(t, y=x), nl.Tensor)
assert_type(nl.tanh.backward(x, y=x, out=x.copy()), Array)
assert_type(nl.tanh.backward(1.0, y=0.5), Any)
assert_type(nl.identity.backward(x), Array)
assert_type(nl.elu.double_backward(1, x, x=x, alpha=2), tuple[Array, Array])
assert_type(nl.elu.double_backward(x, x, x=t), tuple[nl.Tensor, nl.Tensor])

assert_type(nl.softmax(x, (0, 1), safe=np.True_), Array)
assert_type(nl.softmax(x, np.int64(0)), Array)
assert_type(nl.log_softmax(t, [0, 1]), nl.Tensor)
assert_type(nl.softmax.backward(1.0, y=x, axis=None), Array)
assert_type(nl.softmax_passthrough.backward(t), nl.Tensor)
assert_type(nl.softmax(x, scale=0.5, where=x > 0), Array)
assert_type(nl.layer_norm(x, np.ones(3), [0, 1, 2]), Array)
assert_type(nl.rms_norm(t, np.ones(3)), nl.Tensor)
assert_type(nl.gated(x, t, nl.gelu), nl.Tensor)

assert_type(nl.sigmoid_cross_entropy(x, x), Scalar)
assert_type(nl.cross_entropy(x, labels), Scalar)
assert_type(nl.cross_entropy(x, [0, 1], weight=[1, 2, 3], reduction="none"), Array)
assert_type(nl.cross_entropy(t, labels), nl.Tensor)
assert_type(nl.cross_entropy.backward(1.0, x, labels), Array)
assert_type(nl.cross_entropy.value_and_grad(x, labels), tuple[Scalar, Array])
assert_type(nl.cross_entropy.value_and_grad(t, labels), tuple[nl.Tensor, nl.Tensor])

assert_type(nl.lrn(x, 3, k=2, pad_before=1), Array)
assert_type(nl.lrn.backward(x, t, size=3), nl.Tensor)

assert_type(nl.bilinear(x, x, weight, activation=nl.tanh), Array)
assert_type(nl.bilinear(x, x, weight, nl.Tensor(np.ones(4)), activation="tanh"), nl.Tensor)
assert_type(nl.bilinear.backward(1.0, x, x, weight).weight, Array | Any)
assert_type(nl.bilinear.backward(1.0, t, x, weight, need=["x1"])[0], nl.Tensor | Any)

assert_type(nl.attention(x, x, x, causal=True, softcap=30, where=True), Array)
assert_type(nl.attention(x, x, x, bias=nl.Tensor(np.zeros(1))), nl.Tensor)
assert_type(nl.attention.backward(1.0, x, t, x, need=["k"]).k, nl.Tensor | Any)

# As values.
assert_type(nl.ACTIVATIONS["elu"](t, 2), nl.Tensor)
assert_type(nl.ACTIVATIONS["elu"].with_params(alpha=2).backward(x, x=x), Array)
for each in (nl.relu, nl.elu):
    assert_type(each(x), Array)
function: Callable[[Array], Array] = nl.gelu
assert_type(list(map(nl.gelu, [x, x])), list[Array])
functools.partial(nl.elu, alpha=2)(x)


@nl.capture
def step(inputs: nl.Tensor, rate: float = 0.1) -> tuple[nl.Tensor, float]:
    loss = nl.cross_entropy(nl.gelu(inputs * t), labels)
    return nl.grad(loss, [t])[0].sum(np.int64(0)), rate


class Model:
    @nl.capture
    def forward(self, inputs: nl.Tensor) -> nl.Tensor:
        return nl.relu(inputs)


assert_type(step(x, rate=0.5), tuple[nl.Tensor, float])
assert_type(step.stats().kernels, int)
assert_type(Model().forward(x), nl.Tensor)
assert_type(nl.capture(nl.tanh)(x), nl.Tensor)
assert_type(nl.capture(nl.softmax)(x), nl.Tensor)

assert_type(nl.__version__, str)
assert_type(nl.info()["threads"], int)
assert_type(nl.tanh.saves, Literal["x", "y"] | None)

# Each of these fails when it is run, too.
MISTAKES: list[Callable[[], object]] = [
    lambda: nl.elu(x, alfa=1),  # type: ignore[call-overload]
    lambda: nl.elu(x, "1"),  # type: ignore[call-overload]
    lambda: nl.elu(x, 1, 2),  # type: ignore[call-overload]
    lambda: nl.relu(x, 2),  # type: ignore[call-overload]
    lambda: nl.relu(),  # type: ignore[call-overload]
    lambda: nl.round(x, ties="up"),  # type: ignore[call-overload]
    lambda: nl.round.backward(x, ties="up"),  # type: ignore[call-overload]
    lambda: nl.elu.backward(x, x=x, alfa=1),  # type: ignore[call-overload]
    lambda: nl.elu.backward(x, x),  # type: ignore[call-overload]
    lambda: nl.elu.double_backward(x, x, x=x, beta=1),  # type: ignore[call-overload]
    lambda: nl.elu.with_params(alfa=1),  # type: ignore[call-arg]
    lambda: nl.elu.with_params(2),  # type: ignore[call-arg]
    lambda: nl.elu.with_params(alpha=2)(x, beta=1),  # type: ignore[call-overload]
    lambda: nl.softmax(x, dim=1),  # type: ignore[call-overload]
    lambda: nl.softmax.backward(x),  # type: ignore[call-overload]
    lambda: nl.cross_entropy(x, labels, reduction="max"),  # type: ignore[call-overload]
    lambda: nl.lrn(x, 2.5),  # type: ignore[call-overload]
    lambda: nl.bilinear.backward(1.0, x, x, weight).dx,  # type: ignore[attr-defined]
    lambda: nl.attention(x, x, x, is_causal=True),  # type: ignore[call-overload]
    lambda: nl.gelu(t).flags,  # type: ignore[attr-defined]
    lambda: nl.info()["cores"],  # type: ignore[typeddict-item]
    lambda: nl.geloo,  # type: ignore[attr-defined]
]
