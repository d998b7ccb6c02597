"""What the tests of PyTorch's tensors share."""

import nonlin as nl
import pytest
import torch

LABELS = [2, -100, 0, 1]
WEIGHTS = [0.5, 2.0, 1.0]
KEPT = [True, False, True]
LAYER = [(2, 2, 3), (2, 2, 2), (4, 3, 2), (4,)]


def needs_torch(version, reason):
    return pytest.mark.skipif(torch.__version__ < version, reason=reason)


def normal(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=torch.float64).to(device) for s in shapes]


def leaves(*shapes):
    return [tensor.requires_grad_() for tensor in normal(*shapes)]


def steps(tensor):
    """The strides that matter."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [step for step, length in pairs if length > 1 and tensor.numel()]


def _beside(logits, values):
    """A list, except on a GPU, to which nothing moves by itself."""
    is_on_gpu = getattr(logits, "is_cuda", False)
    return torch.tensor(values, device=logits.device) if is_on_gpu else values


def _loss(method, **options):
    def call(*arrays):
        logits = arrays[-1]
        labels, weight = _beside(logits, LABELS), _beside(logits, WEIGHTS)
        return method(*arrays, labels, weight=weight, label_smoothing=0.1, **options)

    return call


def _linear_loss(method, **options):
    def call(bias, *arrays):
        labels, weights = _beside(bias, LABELS), _beside(bias, WEIGHTS)
        return method(*arrays, labels, bias=bias, class_weight=weights, **options)

    return call


def _loss_and_gradients(*arrays, **options):
    loss, gradients = nl.linear_cross_entropy.value_and_grad(*arrays, reduction="sum", **options)
    return loss, *gradients


def _log_probs(bias, x, weight):
    return nl.linear_log_probs(x, weight, _beside(x, LABELS), bias=bias, softcap=3)[:3]


def _log_probs_backward(dy, x, weight):
    incoming = {"log_probs": dy, "entropy": dy * dy, "logsumexp": 2}
    return nl.linear_log_probs.backward(incoming, x, weight, _beside(x, LABELS), scale=2)


def _attention(method, **options):
    def call(bias, *arrays):
        where, keep = _beside(bias, KEPT), _beside(bias, [KEPT, [False, True, True]])
        return method(*arrays, bias=bias, where=where, keep=keep, dropout=0.25, **options)

    return call


def _listed(function):
    def call(*arrays):
        results = function(*arrays)
        return [r for r in results if r is not None] if isinstance(results, tuple) else [results]

    return call


#: Each kind of call, with its results as a list, and the shapes of its float arguments.
CALLS = {
    name: (_listed(function), shapes)
    for name, (function, shapes) in {
        "elu": (lambda x: nl.elu(x, 0.5), [(2, 3)]),
        "with_params": (nl.stanh.with_params(scale_a=2), [(2, 3)]),
        "backward": (lambda dy, x: nl.swish.backward(dy, x=x, beta=2), [(3,), (2, 3)]),
        "backward from y": (lambda dy, y: nl.tanh.backward(dy, y=y), [(2, 3), (2, 3)]),
        "backward from nothing": (lambda dy: nl.axpb.backward(dy, a=3), [(2, 3)]),
        "double_backward": (lambda a, b, x: nl.gelu.double_backward(a, b, x=x), [(3,)] * 3),
        "softmax": (lambda x: nl.softmax(x, (0, 2)), [(2, 2, 3)]),
        "softmax of 0-d": (nl.softmax, [()]),
        "log_softmax": (lambda x: nl.log_softmax(x, 1, coerce=True, safe=True), [(2, 2, 3)]),
        "softmax.backward": (lambda dy, y: nl.softmax.backward(dy, y=y), [(3,), (2, 3)]),
        "log_softmax.backward": (lambda dy, y: nl.log_softmax.backward(dy, y=y), [(2, 1), (2, 3)]),
        "passthrough.backward": (nl.softmax_passthrough.backward, [(2, 3)]),
        "loss": (_loss(nl.cross_entropy), [(4, 3)]),
        "losses": (_loss(nl.cross_entropy, axis=0, reduction="none"), [(3, 4)]),
        "loss.backward": (_loss(nl.cross_entropy.backward, reduction="none"), [(1,), (4, 3)]),
        "value_and_grad": (_loss(nl.cross_entropy.value_and_grad, reduction="sum"), [(4, 3)]),
        "probabilities": (
            lambda x, p: nl.cross_entropy(
                x, p, axis=1, weight=_beside(x, WEIGHTS), label_smoothing=0.2, reduction="none"
            ),
            [(2, 3, 2)] * 2,
        ),
        "probabilities, value_and_grad": (nl.cross_entropy.value_and_grad, [(2, 3)] * 2),
        "linear loss": (_linear_loss(nl.linear_cross_entropy), [(3,), (4, 2), (3, 2)]),
        "linear losses": (
            _linear_loss(nl.linear_cross_entropy, scale=2, softcap=3, reduction="none"),
            [(3,), (4, 2), (3, 2)],
        ),
        "linear loss.backward": (
            _linear_loss(nl.linear_cross_entropy.backward),
            [(3,), (), (4, 2), (3, 2)],
        ),
        "linear loss.value_and_grad": (_linear_loss(_loss_and_gradients), [(3,), (4, 2), (3, 2)]),
        "linear log_probs": (_log_probs, [(3,), (4, 2), (3, 2)]),
        "linear log_probs.backward": (_log_probs_backward, [(4,), (4, 2), (3, 2)]),
        "lrn": (lambda x: nl.lrn(x, 4, 0.5), [(2, 5)]),
        "lrn, too wide": (lambda x: nl.lrn(x, 9, 2, axis=0, pad_before=7), [(3, 2)]),
        "lrn within": (lambda x: nl.lrn(x, 2, 0.5, 0.6, 2, mode="within"), [(1, 2, 2, 3)]),
        "lrn.backward": (lambda dy, x: nl.lrn.backward(dy, x, 3, 0.5), [(4,), (2, 4)]),
        "bilinear": (nl.bilinear, LAYER[:3]),
        "bilinear of one x": (lambda x, w: nl.bilinear(x, x, w), [(3,), (2, 3, 3)]),
        "bilinear, tanh": (lambda *a: nl.bilinear(*a, activation="tanh"), LAYER),
        "bilinear, elu": (
            lambda *a: nl.bilinear(*a, activation=nl.elu.with_params(alpha=2)),
            LAYER,
        ),
        "bilinear.backward": (nl.bilinear.backward, [(4,), *LAYER]),
        "attention": (lambda x: nl.attention(x, x, x, causal=True), [(3, 2)]),
        "attention, grouped": (
            _attention(nl.attention, softcap=3),
            [(4, 1, 3), (4, 2, 2), (2, 1, 3, 2), (2, 3, 1)],
        ),
        "attention.backward": (
            _attention(nl.attention.backward, scale=0.5),
            [(2, 3), (2,), (2, 2, 2), (3, 2), (2, 1, 3, 2)],
        ),
        "masked softmax": (lambda x: nl.softmax(x, scale=-2, where=_beside(x, KEPT)), [(2, 3)]),
        "masked backward": (
            lambda dy, y: nl.log_softmax.backward(dy, y=y, scale=3, where=_beside(y, KEPT)),
            [(3,), (2, 3)],
        ),
        "rms_norm": (nl.rms_norm, [(2, 3), (3,)]),
        "layer_norm": (lambda *a: nl.layer_norm(*a, axis=(0, 2)), [(2, 2, 3), (2, 3), (2, 3)]),
        "layer_norm.backward": (nl.layer_norm.backward, [(3,), (2, 3), (3,), (3,)]),
        "logsumexp": (
            lambda a: nl.logsumexp(a, 1, keepdims=True, where=_beside(a, KEPT)),
            [(2, 3)],
        ),
        "logsumexp with b": (lambda a: nl.logsumexp(a, 1, _beside(a, WEIGHTS)), [(2, 1)]),
        "logsumexp.backward": (lambda ds, a: nl.logsumexp.backward(ds, a, 0), [(3,), (2, 3)]),
        "gated": (nl.gated, [(2, 3), (2, 3)]),
        "gated, elu": (lambda a, b: nl.gated(a, b, nl.elu.with_params(alpha=2)), [(2, 1), (3,)]),
        "prelu": (nl.prelu, [(2, 3, 2), (3, 1)]),
        "prelu.backward": (nl.prelu.backward, [(2, 3), (2, 3), (1,)]),
        "logaddexp": (nl.logaddexp, [(2, 3), ()]),
        "xlogy": (lambda x, y: nl.xlogy(x, y * y + 1), [(3,), (2, 3)]),
        "binary loss": (
            lambda x, p: nl.sigmoid_cross_entropy(
                x, p, weight=_beside(x, WEIGHTS), pos_weight=_beside(x, WEIGHTS)
            ),
            [(2, 3)] * 2,
        ),
        "binary loss.backward": (nl.sigmoid_cross_entropy.backward, [(), (2, 3), (2, 3)]),
        "binary losses": (
            lambda x, p: nl.sigmoid_cross_entropy.value_and_grad(x, p, reduction="none"),
            [(2, 3)] * 2,
        ),
    }.items()
}
