"""A call of each function, for the tests of other libraries' arrays.

Each takes x of shape (4, 3), labels for it and a weight of shape (2, 3, 3), and gives a sequence.
"""

import nonlin as nl

CALLS = {
    "gelu": lambda x, labels, w: [nl.gelu(x), nl.gelu.backward(0.5, x=x)],
    "double_backward": lambda x, labels, w: nl.tanh.double_backward(x, x, x=x),
    "softmax": lambda x, labels, w: [nl.softmax(x, 0), nl.softmax.backward(x, y=x)],
    "cross_entropy": lambda x, labels, w: nl.cross_entropy.value_and_grad(x, labels),
    "linear loss": lambda x, labels, w: [
        nl.linear_cross_entropy(x, x, labels),
        *nl.linear_cross_entropy.backward(2, x, x, labels)[:2],
    ],
    "lrn": lambda x, labels, w: [nl.lrn(x, alpha=1), nl.lrn.backward(x, x, alpha=1)],
    "bilinear": lambda x, labels, w: [nl.bilinear(x, x, w), *nl.bilinear.backward(1, x, x, w)[:3]],
    "attention": lambda x, labels, w: [
        nl.attention(w, x, x, causal=True),
        *nl.attention.backward(w, w, w, w, bias=w, softcap=2),
    ],
    "scale": lambda x, labels, w: [nl.softmax(x, scale=-2), nl.softmax.backward(x, y=x, scale=3)],
    "norms": lambda x, labels, w: [nl.rms_norm(x), *nl.layer_norm.backward(x, x, x, x, axis=None)],
    "logsumexp": lambda x, labels, w: [
        *nl.logsumexp(x, 1, x, True, True),
        nl.logsumexp.backward(1, x, 0),
    ],
    "gated": lambda x, labels, w: [nl.gated(x, x), *nl.gated.backward(x, x, x, "tanh")],
    "prelu": lambda x, labels, w: [nl.prelu(x, 0.5), *nl.prelu.backward(x, x, 0.5)],
    "binary loss": lambda x, labels, w: nl.sigmoid_cross_entropy.value_and_grad(x, x),
}
