"""The classes that an earlier release put on optimized modules, all of which load as a scope."""

import sys
from types import ModuleType

from nonlin.torch._optimize.scope import Scope

_FORMER = {"gates": "GatedMlp", "mirrors": "Mirror", "norms": "Norm", "output_layer": "OutputLayer"}


def pin() -> None:
    for place, name in _FORMER.items():
        path = f"nonlin.torch._optimize.{place}"
        setattr(sys.modules.setdefault(path, ModuleType(path)), name, Scope)
