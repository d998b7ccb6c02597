"""The modules that nonlin.torch mirrors, where its kernels are the faster."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from nonlin.torch import _modules, _swap
from nonlin.torch._optimize import kernels, probe
from nonlin.torch._replaced import Replacement

_BY_FORWARD = {
    getattr(nn, name).forward: getattr(_modules, name)
    for name in _modules.__all__
    if "forward" in vars(getattr(nn, name))
}
#: The least number of elements, by the module's class. Below that, the time that a call spends
#: in Python outweighs the kernel's gain, which is largest where PyTorch makes many calls.
_LEAST = {
    name: least
    for least, names in {
        0: """AccurateGELUActivation Bilinear FastGELUActivation LinearCrossEntropyLoss
            LocalResponseNorm NewGELUActivation""",
        1 << 17: "ClippedGELUActivation GELUTanh Mish QuickGELUActivation Softplus Tanh",
        1 << 19: "CrossEntropyLoss GELU GELUActivation RMSNorm",
        1 << 22: "Hardshrink Hardtanh LeakyReLU ReLU ReLU6 Softshrink Threshold",
    }.items()
    for name in names.split()
}
_USUAL_LEAST = 1 << 20
_PROBED_WIDTH = 256


@dataclass
class Mirror(Replacement):
    kind: Any
    #: Those that `kind` reads, if the module does not have them.
    attributes: dict[str, Any]

    def __call__(self, module: nn.Module, x: Tensor, *others: Any) -> Tensor | None:
        if x.numel() < _LEAST.get(type(module).__name__, _USUAL_LEAST) or not kernels.can_take(x):
            return None
        return self.compute(module, x, *others)

    def compute(self, module: nn.Module, x: Tensor, *others: Any) -> Tensor:
        settings = SimpleNamespace(**self.attributes) if self.attributes else module
        return self.kind.forward(settings, x, *others)

    def __str__(self) -> str:
        form = " in its tanh form" if self.attributes.get("approximate") == "tanh" else ""
        return f"nonlin's {self.kind.__name__}{form}"


def find(module: nn.Module) -> Mirror | None:
    if kind := _BY_FORWARD.get(type(module).forward):
        return Mirror(kind, {})
    if not (replacement := _swap.replacement_for(type(module))):
        return None
    mirror, twin = Mirror(*replacement), probe.twin(module)
    if not probe.agree(twin, lambda x: mirror.compute(twin, x), _PROBED_WIDTH):
        raise probe.MismatchError("it does not compute what its name says")
    return mirror
