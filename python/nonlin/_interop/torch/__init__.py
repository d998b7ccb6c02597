"""PyTorch's tensors."""

from nonlin import _core

_core.share_openmp_team()
