"""nonlin under the names of torch.nn and torch.nn.functional, and ways to put it into a model.

Importing this also lets torch.compile take nonlin's own functions, such as `nonlin.gelu`.
"""

import torch as _torch

import nonlin as _nl
from nonlin._interop.torch import adapter as _adapter  # noqa: F401  A saved graph needs its operator.
from nonlin._ops.layer import Layer as _Layer
from nonlin.torch import _attention, _functions, _layers, _modules, _swap
from nonlin.torch._attention import *  # noqa: F403
from nonlin.torch._functions import *  # noqa: F403
from nonlin.torch._layers import *  # noqa: F403
from nonlin.torch._modules import *  # noqa: F403
from nonlin.torch._optimize import stored as _stored
from nonlin.torch._optimize.model import optimize as optimize
from nonlin.torch._swap import swap as swap
from nonlin.torch._swap import unswap as unswap

__all__ = ["optimize", "swap", "unswap"]
__all__ += _attention.__all__
__all__ += _functions.__all__
__all__ += _layers.__all__
__all__ += _modules.__all__

# Only public names go into a pickle, so that it outlives any change in here.
for _name in __all__:
    globals()[_name].__module__ = __name__

_stored.pin()

# The compiler then runs these on its stand-in tensors, and finds the adapter's operator.
_torch.compiler.allow_in_graph(
    [
        _functions._apply,
        _attention.scaled_dot_product_attention,
        *_swap.FUNCTIONS,
        *(getattr(_functions, name) for name in _functions.__all__),
        *(getattr(_layers, name) for name in _layers.__all__),
        *(layer for layer in vars(_nl).values() if isinstance(layer, _Layer)),
        *_nl.ACTIVATIONS.values(),
    ]
)
