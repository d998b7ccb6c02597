"""Puts a scope around the forward of a model, and of each part of it that may be called alone."""

from torch import nn

from nonlin.torch import _replaced, _swap
from nonlin.torch._optimize.report import Report
from nonlin.torch._optimize.scope import Scope


def optimize(model: nn.Module, *, fuse_loss: bool = True) -> Report:
    """Make `model` smaller and faster in place, and return a report of its latest step.

    The model's own code goes on running, and nonlin takes over the calls that gain from it. The
    results stay the same to rounding, and `unswap` undoes it all.

    With `fuse_loss`, a large output layer computes its logits only if something needs them whole.
    """
    _swap.modules_of("optimize", model)
    earlier = _replaced.replacement_of(model)
    report = earlier.report if isinstance(earlier, Scope) else Report()
    report._unseen = {}
    for name, module in model.named_modules():
        replacement = _replaced.replacement_of(module)
        is_inside = module is not model and _replaced.is_leaf(module) and not replacement
        has_forward = type(module).forward is not nn.Module.forward
        if is_inside or not has_forward or isinstance(replacement, _swap.Swapped):
            continue
        if _replaced.can_install(module):
            _replaced.install(module, Scope(name, report, fuse_loss))
        elif module is model:
            report._unseen[name] = "another tool has taken its forward, so only its parts gain"
    return report
