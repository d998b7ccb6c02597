"""Fast, accurate nonlinear layers of neural networks, for NumPy arrays."""

# Type checkers read __init__.pyi, which tools/write_stub.py writes from what is exported here.

import types as _types

from nonlin import _core, _stored_names
from nonlin._capture.function import capture as capture
from nonlin._core import BackendError as BackendError
from nonlin._device.backends import use_backend as use_backend
from nonlin._interop.sparse.selected_rows import SelectedRows as SelectedRows
from nonlin._ops.activations.activation import DECLARED as _DECLARED
from nonlin._ops.activations.catalog import *  # noqa: F403
from nonlin._ops.attention.attention import attention as attention
from nonlin._ops.bilinear.bilinear import bilinear as bilinear
from nonlin._ops.flush import flush_subnormals as flush_subnormals
from nonlin._ops.losses.cross_entropy import cross_entropy as cross_entropy
from nonlin._ops.losses.linear_cross_entropy import linear_cross_entropy as linear_cross_entropy
from nonlin._ops.losses.linear_log_probs import linear_log_probs as linear_log_probs
from nonlin._ops.losses.sigmoid_cross_entropy import sigmoid_cross_entropy as sigmoid_cross_entropy
from nonlin._ops.norms.lrn import lrn as lrn
from nonlin._ops.norms.norms import layer_norm as layer_norm
from nonlin._ops.norms.norms import rms_norm as rms_norm
from nonlin._ops.softmax.logsumexp import logsumexp as logsumexp
from nonlin._ops.softmax.softmax import log_softmax as log_softmax
from nonlin._ops.softmax.softmax import softmax as softmax
from nonlin._ops.softmax.softmax import softmax_passthrough as softmax_passthrough
from nonlin._ops.two_arrays.two_arrays import gated as gated
from nonlin._ops.two_arrays.two_arrays import logaddexp as logaddexp
from nonlin._ops.two_arrays.two_arrays import prelu as prelu
from nonlin._ops.two_arrays.two_arrays import xlogy as xlogy
from nonlin._runtime import settings as _settings
from nonlin._runtime import threadpool as _threadpool
from nonlin._runtime.info import backends as backends
from nonlin._runtime.info import info as info
from nonlin._runtime.settings import empty_cache as empty_cache
from nonlin._runtime.settings import get_num_threads as get_num_threads
from nonlin._runtime.settings import set_num_threads as set_num_threads
from nonlin._tensor.grad import grad as grad
from nonlin._tensor.tape import no_grad as no_grad
from nonlin._tensor.tensor import Tensor as Tensor
from nonlin._tensor.tensor import from_dlpack as from_dlpack

__version__ = _core.version
ACTIVATIONS = _types.MappingProxyType(_DECLARED)

_stored_names.pin()
_settings.apply_environment()
_threadpool.register_when_imported()
