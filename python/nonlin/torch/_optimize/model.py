"""Goes through a model's modules, and replaces those that pass their check."""

from collections.abc import Iterator

from torch import nn

from nonlin.torch import _replaced, _swap
from nonlin.torch._optimize import gates, kernels, mirrors, norms, output_layer, probe
from nonlin.torch._optimize.report import Report
from nonlin.torch._replaced import Replacement


def optimize(model: nn.Module, *, fuse_loss: bool = True) -> Report:
    """Make `model` smaller and faster in place, and return a report of what was replaced and left.

    It takes the modules that nonlin.torch mirrors, and finds norms, gated MLPs and the output layer
    by what they compute. Each keeps its parameters and hooks, and `unswap` undoes it all.

    With `fuse_loss`, a Hugging Face model that is given labels in training computes its logits only
    if you read them, which you must do before the weights change.
    """
    modules = _swap.modules_of("optimize", model)
    # An outer model may hand on the output layer of an inner one, which then comes later and wins.
    owners = {layer: m for m in modules if (layer := output_layer.layer_of(m)) is not None}
    found: dict[nn.Module, Replacement] = {}
    left: dict[nn.Module, str] = {}
    with probe.isolated():
        for module in modules:
            try:
                if module in owners and not fuse_loss:
                    raise probe.MismatchError("fuse_loss is False")
                if replacement := _replacement(module, owners.get(module)):
                    found[module] = replacement
            except probe.MismatchError as reason:
                left[module] = str(reason)
            except Exception as error:  # It is the module's own code, and may raise anything.
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                left[module] = f"it could not be checked ({cause})"

    for module in filter(_replaced.replacement_of, left):
        _replaced.restore(module)
    for module, replacement in found.items():
        _replaced.install(module, replacement)
    names = {module: name for name, module in model.named_modules()}
    return Report(
        {names[module]: "; ".join([str(r), *_idle_because(module)]) for module, r in found.items()},
        {names[module]: reason for module, reason in left.items()},
    )


def _replacement(module: nn.Module, owner: nn.Module | None) -> Replacement | None:
    """`owner` is the model whose output layer it is, if any."""
    if _swap.is_ours(module):
        raise probe.MismatchError("it is nonlin's already")
    replacement = _replaced.replacement_of(module)
    if owner is not None:
        replacement = output_layer.find(owner, module)
    replacement = replacement or mirrors.find(module) or norms.find(module) or gates.find(module)
    if replacement and "forward" in vars(module):
        raise probe.MismatchError("its forward has been patched")
    return replacement


def _idle_because(module: nn.Module) -> Iterator[str]:
    weight = next(module.parameters(), None)
    is_placed = weight is not None and weight.is_floating_point() and not weight.is_meta
    if weight is not None and is_placed and (why := kernels.refusal(weight.device, weight.dtype)):
        yield f"for now PyTorch computes it, as {why}"
