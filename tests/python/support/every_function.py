"""A call of each function, for the tests of other libraries' arrays.

Each takes x of shape (4, 3), labels for it and a weight of shape (2, 3, 3), and gives a sequence.
"""

import nonlin as nl

CALLS = {
    "gelu": lambda x, labels, w: [nl.gelu(x), nl.gelu.backward(0.5, x=x)],
    "double_backward": lambda x, labels, w: nl.tanh.double_backward(x, x, x=x),
    "softmax": lambda x, labels, w: [nl.softmax(x, 0), nl.softmax.backward(x, y=x)],
    "cross_entropy": lambda x, labels, w: nl.cross_entropy.value_and_grad(x, labels),
    "lrn": lambda x, labels, w: [nl.lrn(x, alpha=1), nl.lrn.backward(x, x, alpha=1)],
    "bilinear": lambda x, labels, w: [nl.bilinear(x, x, w), *nl.bilinear.backward(1, x, x, w)[:3]],
}
