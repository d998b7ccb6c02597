"""The paths under which pickles find our functions and classes, wherever these move."""

import pkgutil
import sys
from types import ModuleType

#: For each module that a pickle may name, what it has in it and where that really is.
#: Only add to this. Neither _ops.flush nor what is stored of nonlin.torch has moved.
_MOVED = {
    "_activation": ["_ops.activations.activation:Activation"],
    "_backends": ["_runtime.info:backends", "_device.backends:use_backend"],
    "_bilinear": ["_ops.bilinear.bilinear:Bilinear", "_ops.bilinear.bilinear:BilinearGradients"],
    "_capture": ["_capture.function:capture", "_capture.function:Captured"],
    "_cross_entropy": ["_ops.losses.cross_entropy:CrossEntropy"],
    "_grad": ["_tensor.grad:grad"],
    "_gradients": [
        "_ops.attention.attention:AttentionGradients",
        "_ops.losses.linear_cross_entropy:LinearCrossEntropyGradients",
        "_ops.losses.linear_log_probs:LinearLogProbsGradients",
        "_ops.norms.norms:LayerNormGradients",
        "_ops.norms.norms:RmsNormGradients",
        "_ops.two_arrays.two_arrays:GatedGradients",
        "_ops.two_arrays.two_arrays:LogAddExpGradients",
        "_ops.two_arrays.two_arrays:PreluGradients",
        "_ops.two_arrays.two_arrays:XLogYGradients",
    ],
    "_graph": ["_capture.graph:Stats"],
    "_lrn": ["_ops.norms.lrn:Lrn"],
    "_attention": ["_ops.attention.attention:Attention"],
    "_ops.linear_cross_entropy": ["_ops.losses.linear_cross_entropy:LinearCrossEntropy"],
    "_ops.linear_log_probs": [
        "_ops.losses.linear_log_probs:LinearLogProbs",
        "_ops.losses.linear_log_probs:LogProbs",
    ],
    "_ops.logsumexp": ["_ops.softmax.logsumexp:LogSumExp"],
    "_ops.norms": ["_ops.norms.norms:LayerNorm", "_ops.norms.norms:RmsNorm"],
    "_ops.sigmoid_cross_entropy": ["_ops.losses.sigmoid_cross_entropy:SigmoidCrossEntropy"],
    "_ops.two_arrays": [
        "_ops.two_arrays.two_arrays:Gated",
        "_ops.two_arrays.two_arrays:LogAddExp",
        "_ops.two_arrays.two_arrays:Prelu",
        "_ops.two_arrays.two_arrays:XLogY",
    ],
    "_selected_rows": ["_interop.sparse.selected_rows:SelectedRows"],
    "_settings": [
        "_runtime.info:info",
        "_runtime.settings:empty_cache",
        "_runtime.settings:get_num_threads",
        "_runtime.settings:set_num_threads",
    ],
    "_softmax": ["_ops.softmax.softmax:Softmax", "_ops.softmax.softmax:SoftmaxPassthrough"],
    "_tape": ["_tensor.tape:no_grad"],
    "_tensor": ["_tensor.tensor:from_dlpack", "_tensor.tensor:Tensor"],
}


def pin() -> None:
    """Old pickles find each at its old path. New ones get its public name, or else that path."""
    for old, places in _MOVED.items():
        module = sys.modules.setdefault(f"nonlin.{old}", ModuleType(f"nonlin.{old}"))
        for place in places:
            member = pkgutil.resolve_name(f"nonlin.{place}")
            setattr(module, member.__name__, member)
            is_public = hasattr(sys.modules["nonlin"], member.__name__)
            member.__module__ = "nonlin" if is_public else module.__name__
