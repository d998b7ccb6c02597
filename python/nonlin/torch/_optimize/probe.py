"""Runs a module and its replacement on the same made-up numbers, with no effect on the model."""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

#: Of a row's length. A variance over n - 1 elements is 3e-5 off at a width of 16,384.
_TOLERANCE = 1e-5
#: Each row of a probe has one. Small ones show eps, and large ones a clamp.
_MAGNITUDES = (1.0, 1e4, 3.0, 1e-2, 30.0, 1e-3, 300.0, 0.3, 1e-4, 3e3, 1e-6, 1e-8)
#: The leading axes, for one rank and another.
_ROWS = ((3, 4), (12,), (2, 3, 2))

_CONTAINERS = list, dict, set
_SETTINGS = bool, int, float, str, type(None)

Function = Callable[[Tensor], Any]


class MismatchError(Exception):
    """Why a module is left alone."""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The same state wherever it is called, and afterwards the random numbers are as they were."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def inputs(width: int) -> Iterator[Tensor]:
    """Their rows have a mean, so that it shows whether that is taken away."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32)[:, None]
    for rows in _ROWS:
        yield ((normal(len(_MAGNITUDES), width) + 0.5) * magnitudes).view(*rows, width)


def twin(module: nn.Module, **parts: Any) -> nn.Module:
    """It has the module's class and settings, no hooks, and only these parameters and children."""
    copy: nn.Module = object.__new__(type(module))
    own = {name: v.copy() for name, v in vars(module).items() if type(v) in _CONTAINERS}
    vars(copy).update(vars(module) | own | vars(nn.Module()))
    absent = {**module._parameters, **module._buffers, **module._modules}
    vars(copy).update(dict.fromkeys(absent) | parts)
    return copy


def run(module: nn.Module, x: Tensor) -> Any:
    """The forward of a twin, which must do nothing that a replacement would leave undone."""

    def state() -> list[object]:
        values = list(vars(module).values())
        for container in [value for value in values if type(value) in _CONTAINERS]:
            values += container.values() if isinstance(container, dict) else container
        return values

    before, result, after = state(), module.forward(x), state()
    if len(before) != len(after) or any(map(operator.is_not, before, after)):
        raise MismatchError("its forward changes its attributes")
    return result


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that a check has taken for granted, such as a dropout's probability of 0."""
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) or (type(value) in _SETTINGS and name[0] != "_" and name != "training")
    }


def still_has(module: nn.Module, settings: dict[str, Any]) -> bool:
    for name, value in settings.items():
        now = getattr(module, name, None)
        if now is not value and (type(now) not in _SETTINGS or now != value):
            return False
    return True


def takes_one_tensor(module: nn.Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return sum(p.default is p.empty and p.kind not in variadic for p in parameters) == 2


def agree(module: nn.Module, ours: Function, width: int, weights: Sequence[Tensor] = ()) -> bool:
    """In the values and the gradients, in training and in evaluation. `module` is a twin."""
    for x in inputs(width):
        for module.training in (False, True):
            leaves = x.requires_grad_(), *weights
            expected, found = run(module, x.clone()), ours(x.clone())
            if not (are_close(found, expected) and expected.requires_grad):
                return False
            # No row's share of a weight's gradient is lost beside another's.
            dy = normal(*found.shape) / found.detach().norm(dim=-1, keepdim=True).clamp_min(1e-20)
            gradients = (
                torch.autograd.grad(y, leaves, dy, materialize_grads=True)
                for y in (found, expected)
            )
            if not all(map(are_close, *gradients)):
                return False
    return True


def are_close(found: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor):
        return False
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    exact = expected.detach().double()
    errors = (found.detach() - exact).norm(dim=-1)
    return bool((errors <= _TOLERANCE * exact.norm(dim=-1)).all())
