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


def attention(q, k, v, mask=None, past_k=None, past_v=None, lengths=None, **options):
    """Heads are split, and caches are joined, here. What `causal` cannot say becomes `where`."""
    if is_flat := q.ndim == 3:
        heads = options["q_num_heads"], *[options["kv_num_heads"]] * 2
        q, k, v = (
            array.reshape(*array.shape[:2], count, -1).swapaxes(1, 2)
            for array, count in zip((q, k, v), heads, strict=True)
        )
    first, where, bias = 0, True, None
    if past_k is not None:
        first, k, v = past_k.shape[2], np.append(past_k, k, 2), np.append(past_v, v, 2)
    queries, keys = q.shape[2], k.shape[2]
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        first, where = lengths - queries, np.arange(keys) < lengths
    if mask is not None:
        hidden = False if mask.dtype == bool else -np.inf
        padding = np.full((*mask.shape[:-1], keys - mask.shape[-1]), hidden, mask.dtype)
        mask = np.append(mask, padding, -1)
        where, bias = (where & mask, None) if mask.dtype == bool else (where, mask)
    lag = first + np.arange(queries)[:, None] - np.arange(keys)
    causal = options.get("is_causal", 0) == 1 and np.all(first == keys - queries)
    if options.get("is_causal") and not causal:
        where = where & (lag >= 0)
    for side, sign in (("left_window_size", 1), ("right_window_size", -1)):
        if options.get(side, -1) >= 0:
            where = where & (sign * lag <= options[side])
    scale, cap = options.get("scale"), options.get("softcap") or None
    y = nl.attention(q, k, v, scale=scale, causal=causal, where=where, bias=bias, softcap=cap)
    return y.swapaxes(1, 2).reshape(len(y), queries, -1) if is_flat else y


SAME_NAME = (
    "Abs Acos Asin Atan Ceil Celu Cos Elu Erf Exp Floor Log Mish Reciprocal Relu Round Sigmoid"
)
OPERATORS = {
    name: nl.ACTIVATIONS[name.lower()]
    for name in f"{SAME_NAME} Sin Softplus Softsign Sqrt Tanh".split()
} | {
    "Attention": attention,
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
            present = iter(inputs)
            inputs = [next(present) if name else None for name in node.input]
            found = OPERATORS[node.op_type](*inputs, **options)
            # nonlin returns neither a layer norm's moments, nor attention's cache and scores.
            for got, expected in zip(
                found if isinstance(found, tuple) else [found], outputs, strict=False
            ):
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case.name
                # As in ONNX's own runner. Its reference rounds to bfloat16 after every step.
                rtol = max(case.rtol, 2**-6 * (got.dtype.name == "bfloat16"))
                np.testing.assert_allclose(
                    np.float64(got), np.float64(expected), rtol, case.atol, err_msg=case.name
                )
    assert set(seen) == set(OPERATORS)
