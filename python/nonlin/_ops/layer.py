"""The base of the layers that are objects because they have a `backward`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection
from typing import Annotated, Any, NoReturn

from nonlin import _core
from nonlin._ops.plans import planned
from nonlin._runtime.names import known_signature, refuse_unknown

#: As a result's annotation. tools/write_stub.py takes a plain Any for an array.
Loss = Annotated[Any, "a NumPy scalar once it is reduced"]
Varied = Annotated[Any, "a scalar, an array or a pair, as the options say"]


class Layer:
    """Its page in `help` is `doc` or the class's docstring, each method's, and then `example`."""

    def __init__(self, name: str, doc: str | None = None, *, example: str = "") -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "nonlin"
        sections = [inspect.cleandoc(doc or self.__doc__ or "")]
        for method_name, method in methods_of(self).items():
            called = name if method_name == "__call__" else f"{name}.{method_name}"
            sections.append(section(_usage(called, method), method.__doc__ or ""))
        self.__doc__ = "\n\n".join([*sections, example_section(example)] if example else sections)

    def __init_subclass__(cls) -> None:
        _core.key_by_identity(cls)
        for name, method in list(vars(cls).items()):
            if _is_public(name) and inspect.isfunction(method):
                # For `help` and the stub, which must not offer `**unknown`.
                method.__signature__ = known_signature(method)  # type: ignore[attr-defined]
                setattr(cls, name, planned(method))

    def _refuse(self, method: Callable[..., Any], unknown: Collection[str]) -> NoReturn:
        function = f"{self.__name__}.{method.__name__}".removesuffix(".__call__")
        refuse_unknown(function, method, unknown)

    def __repr__(self) -> str:
        return f"<nonlin layer {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__


def methods_of(layer: Layer) -> dict[str, Callable[..., Any]]:
    return {name: getattr(type(layer), name) for name in dir(type(layer)) if _is_public(name)}


def _is_public(name: str) -> bool:
    return name == "__call__" or name[0] != "_"


def section(heading: str, text: str) -> str:
    return f"{heading}\n{textwrap.indent(inspect.cleandoc(text), '    ')}"


def example_section(lines: str) -> str:
    imports = ">>> import numpy as np\n>>> import nonlin as nl"
    return section("Example", f"\n{imports}\n{inspect.cleandoc(lines)}")


def _usage(name: str, method: Callable[..., Any]) -> str:
    _, *parameters = inspect.signature(method).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    lines = [f"{name}("]
    for word in re.split(r"(?<=,) (?=[\w*])", str(bare)[1:]):
        if len(lines[-1] + word) > 92:
            lines.append(" " * (len(name) + 1))
        lines[-1] += f"{word} "
    return "\n".join(map(str.rstrip, lines))
