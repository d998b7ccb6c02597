"""ONNX's own test cases, from the installed package, for each operator that nonlin has."""

import warnings

import nonlin as nl
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


def last_axes(x, axis):
    return tuple(range(axis % x.ndim, x.ndim))


def reduce_logsumexp(x, axes=(), keepdims=1, noop_with_empty_axes=0):
    axis = tuple(axes) or (() if noop_with_empty_axes else None)
    return nl.logsumexp(x, axis, keepdims=keepdims)


def softmax_loss(x, labels, weight=None, **options):
    return nl.cross_entropy(x, labels, axis=1, weight=weight, **options), nl.log_softmax(x, 1)


def selu(x, alpha=1.6732632, gamma=1.050701):
    return nl.elu(x, alpha) * np.float32(gamma)


SAME_NAME = (
    "Abs Acos Asin Atan Ceil Celu Cos Elu Erf Exp Floor Log Mish Reciprocal Relu Round Sigmoid"
)
OPERATORS = {
    name: nl.ACTIVATIONS[name.lower()]
    for name in f"{SAME_NAME} Sin Softplus Softsign Sqrt Tanh".split()
} | {
    "Gelu": lambda x, approximate="none": (nl.gelu if approximate == "none" else nl.gelu_tanh)(x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: nl.hard_sigmoid(x, alpha, beta),
    "HardSwish": nl.hard_swish,
    "LayerNormalization": lambda x, *affine, axis=-1, epsilon=1e-5: nl.layer_norm(
        x, *affine, eps=epsilon, axis=last_axes(x, axis)
    ),
    "LeakyRelu": nl.leaky_relu,
    "LogSoftmax": nl.log_softmax,
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: nl.lrn(x, size, alpha, beta, bias),
    "PRelu": nl.prelu,
    "ReduceLogSumExp": reduce_logsumexp,
    "RMSNormalization": lambda x, weight, axis=-1, epsilon=1e-5: nl.rms_norm(
        x, weight, eps=epsilon, axis=last_axes(x, axis)
    ),
    "Selu": selu,
    "Softmax": nl.softmax,
    "SoftmaxCrossEntropyLoss": softmax_loss,
    "Swish": lambda x, alpha=1.0: nl.swish(x, alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: nl.thresholded_relu(x, alpha),
}


@pytest.mark.heavy
def test_the_node_tests_pass():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    seen = []
    for case in cases:
        node, *others = case.model.graph.node
        if others or node.op_type not in OPERATORS or "expanded" in case.name:
            continue
        seen.append(node.op_type)
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        options = {name: v.decode() if isinstance(v, bytes) else v for name, v in options.items()}
        for inputs, outputs in case.data_sets:
            found = OPERATORS[node.op_type](*inputs, **options)
            # nonlin does not return a layer norm's mean and inverse deviation.
            for got, expected in zip(
                found if isinstance(found, tuple) else [found], outputs, strict=False
            ):
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case.name
                np.testing.assert_allclose(
                    np.float64(got), np.float64(expected), case.rtol, case.atol, err_msg=case.name
                )
    assert set(seen) == set(OPERATORS)
