"""A program that uses other array libraries. test_typing.py checks it and runs it."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import jax
import jax.numpy as jnp
import nonlin as nl
import nonlin.torch as nt
import numpy as np
import pandas as pd
import scipy.sparse
import torch
import xarray as xr
from typing_extensions import assert_type

x, labels = torch.ones(2, 3), torch.tensor([0, 2])
weight = torch.nn.Parameter(torch.ones(4, 3, 3))

assert_type(nl.gelu(x), torch.Tensor)
assert_type(nl.elu(weight, alpha=2), torch.Tensor)
assert_type(nl.gelu(x, out=x), torch.Tensor)
assert_type(nl.elu.backward(1.0, x=x), torch.Tensor)
assert_type(nl.elu.double_backward(x, x, x=x), tuple[torch.Tensor, torch.Tensor])
assert_type(nl.softmax(x), torch.Tensor)
assert_type(nl.softmax.backward(x, y=x), torch.Tensor)
assert_type(nl.cross_entropy(x, labels), torch.Tensor)
assert_type(nl.cross_entropy(x, np.array([0, 2])), torch.Tensor)
assert_type(nl.lrn(x), torch.Tensor)
assert_type(nl.bilinear(x, x, weight), torch.Tensor)
assert_type(nl.bilinear.backward(1.0, x, x, weight).x1, torch.Tensor | Any)
assert_type(nt.gelu(x, approximate="tanh"), torch.Tensor)
assert_type(nt.swap(torch.nn.Sequential(nt.ReLU(), torch.nn.GELU())), int)

array = np.ones((2, 3))
lazy: da.Array = da.ones((2, 3))
assert_type(nl.gelu(lazy), Any)
assert_type(nl.gelu.backward(array, x=lazy), Any)
assert_type(nl.gelu(jnp.ones(3)), Any)
assert_type(nl.softmax(xr.DataArray(array)), Any)
assert_type(nl.softmax(pd.DataFrame(array)), Any)
assert_type(nl.relu(scipy.sparse.csr_array(array)), Any)
# A function of ours can be passed where a library expects a callable.
jax.grad(nl.gelu)
torch.vmap(nl.gelu)
jax.jit(nl.softmax)
xr.DataArray(array).pipe(nl.elu, alpha=2)

MISTAKES: list[Callable[[], object]] = [
    lambda: nl.elu(x, alfa=1),  # type: ignore[call-overload]
    lambda: nl.gelu(x).astype(float),  # type: ignore[attr-defined]
    lambda: nt.elu(x, alfa=1),  # type: ignore[call-arg]
    lambda: nt.relu(array),  # type: ignore[arg-type]
]
