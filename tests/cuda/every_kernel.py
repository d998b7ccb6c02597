"""Launches each tier of each kind of kernel at a ragged size, for compute-sanitizer to watch."""

from itertools import product

import ml_dtypes
import nonlin as nl
import numpy as np

ROWS = [(37, 3), (9, 131), (5, 1000), (70, 96), (3, 4100), (2, 32772), (2, 70001), (1, 300_004)]


def results(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return nl.Tensor(rng.normal(size=shape), dtype=dtype, device="cuda")

    for x in (normal(4099), normal(33, 7).T):
        yield nl.gelu(x)
        yield nl.relu6.backward(2.0, y=x)
        yield nl.tanh.double_backward(x, x, x=x)[1]
        yield nl.capture(lambda x: nl.tanh(nl.relu(x) * x))(x)
        for activation in ("swish", "tanh"):
            yield from nl.gated.backward(x, x, x, activation)
    yield normal(33, 16) + normal(16)
    yield from nl.prelu.backward(1.0, normal(33, 16), normal(16))
    yield from nl.logaddexp.backward(*[normal(33, 16)] * 3)

    inner = [(normal(2, 21, 35), 1), (normal(9000, 9), 0)]
    for x, axis in [(normal(*shape), 1) for shape in ROWS] + inner:
        labels = nl.Tensor(np.zeros(np.delete(x.shape, axis), int), device="cuda")
        for softmax in (nl.softmax, nl.log_softmax):
            yield softmax.backward(x, y=softmax(x, axis), axis=axis)
        yield from nl.cross_entropy.value_and_grad(x, labels, axis=axis, label_smoothing=0.1)
        yield x.mean(axis)
        kept = nl.Tensor(rng.random(x.shape) < 0.9, device="cuda")
        y = nl.softmax(x, axis, scale=0.3, where=kept)
        yield nl.softmax.backward(x, y=y, axis=axis, scale=0.3, where=kept)
        yield nl.logsumexp.backward(1.0, x, axis, where=kept)
        yield from nl.sigmoid_cross_entropy.value_and_grad(x, kept)
        weight = normal(x.shape[axis])
        yield nl.rms_norm(x, weight, axis=axis)
        yield from nl.layer_norm.backward(x, x + 9, weight, weight, axis=axis)

    for images, size in product((normal(2, 19, 9, 35), normal(2, 3, 5, 24)), (3, 4, 5, 40)):
        for options in ({}, {"axis": 3}, {"mode": "within"}):
            yield nl.lrn.backward(images, nl.lrn(images, size, **options), size, **options)

    layer = normal(37, 5), normal(37, 33), normal(3, 5, 33), normal(3)
    y = nl.bilinear(*layer, activation="gelu")
    yield from nl.bilinear.backward(y, *layer, activation="gelu")
    yield y.T @ y


def main():
    for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16):
        for index, result in enumerate(results(dtype)):
            assert not np.isnan(result.numpy().astype(float)).any(), (dtype, index)
        # A run that reaches its time limit then shows how far it came.
        print(f"{np.dtype(dtype)}: {index + 1} results")


if __name__ == "__main__":
    main()
