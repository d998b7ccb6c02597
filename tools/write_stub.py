"""Writes python/nonlin/__init__.pyi, which type checkers read in the place of __init__.py.

No annotation says "the kind of whichever argument is a tensor", and ParamSpec cannot add `out=` to
an activation's parameters or make them keyword-only. So we spell out overloads from the signatures.
In a layer's signature, `Any` stands for an array and `Loss` for one that `reduction` may reduce.
"""

import inspect
import re
import types
import typing
from collections.abc import Iterator, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any, get_args, get_origin

import nonlin as nl
from nonlin._ops.activations.activation import Activation
from nonlin._ops.layer import Layer, Loss, Varied, methods_of

HEAD = """\
# Written by tools/write_stub.py. Do not edit.
# fmt: off
# ruff: noqa: E501, F401, I001
# mypy: disable-error-code="override, overload-overlap, overload-cannot-match"

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, NamedTuple, Protocol, overload
from typing import SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self, TypeVar

from nonlin._ops.activations.activation import Activation
from nonlin._runtime.arguments import Flag
{imports}

__version__: str
ACTIVATIONS: MappingProxyType[str, _Activation]

_T = TypeVar("_T", default=Any)
_T_co = TypeVar("_T_co", covariant=True)

# Ours or PyTorch's. It goes by the methods, so that a checker neither needs torch nor reads it,
# and a Parameter gives a plain tensor.
class _Tensor(Protocol[_T_co]):
    @property
    def requires_grad(self) -> bool: ...
    def detach(self) -> _T_co: ...

class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...

# Each array has a type variable, so that every overload that matches sees it as the same type.
# Otherwise mypy finds the Any in NDArray[Any] ambiguous, and makes the result Any.
_Out = TypeVar("_Out", bound=_Shaped)
_Array = TypeVar("_Array", bound=NDArray[Any] | list[Any] | tuple[Any, ...])
_Plain = NDArray[Any] | list[Any] | tuple[Any, ...] | np.generic | float | None
"""
MOST_ARRAYS = 8

#: What the checks of arguments take, for what a signature says.
WIDER = {float: "SupportsFloat", int: "SupportsIndex", bool: "Flag", type(None): "None", ...: "..."}


def spelled(annotation: Any) -> str:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is None:
        return WIDER.get(annotation) or annotation.__name__
    if origin is typing.Annotated:
        return spelled(args[0])
    if origin is typing.Literal:
        return f"Literal{list(args)}"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(spelled, args))
    return f"{origin.__name__}[{', '.join(map(spelled, args))}]"


def is_named_tuple(annotation: Any) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "_fields")


def result(annotation: Any, kind: str, loss: str) -> str:
    if get_origin(annotation) is tuple:
        return f"tuple[{', '.join(result(each, kind, loss) for each in get_args(annotation))}]"
    if is_named_tuple(annotation):
        return f"_{annotation.__name__}[{kind}]"
    return "Any" if annotation is Varied else loss if annotation is Loss else kind


def definition(name: str, parameters: Sequence[Parameter], given: dict[str, str], to: str) -> str:
    """`given` has the types that differ from the annotations. One that ends in ! is required."""
    words = ["self"]
    for index, each in enumerate(parameters):
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        # What comes before a required argument by position is required too.
        later = [p for p in parameters[index + 1 :] if p.kind is p.POSITIONAL_OR_KEYWORD]
        required = any(given.get(p.name, "").endswith("!") for p in (each, *later))
        stars = "*" * (each.kind is each.VAR_POSITIONAL) + "**" * (each.kind is each.VAR_KEYWORD)
        kind = given.get(each.name, "").rstrip("!") or spelled(each.annotation)
        default = "" if required or each.default is each.empty else " = ..."
        words.append(f"{stars}{each.name}: {kind}{default}")
    return f"    def {name}({', '.join(words)}) -> {to}: ..."


def overloads(
    name: str, parameters: Sequence[Parameter], returns: Any, *same: tuple[str, str]
) -> Iterator[str]:
    """In the order in which a checker tries them. `same` has more types of x and their results."""
    arrays = [p.name for p in parameters if p.annotation is Any and "VAR" not in p.kind.name]
    anything = {array: f"_Any{index}" for index, array in enumerate(arrays)}
    plain = {array: f"_Plain{index}" for index, array in enumerate(arrays)}
    no_out = {"out": "None"} if "out" in arrays else {}
    inputs = [array for array in arrays if array != "out"]

    def case(given: dict[str, str], kind: str, loss: str | None = None) -> str:
        dtype = {"dtype": "DTypeLike | None"}  # NumPy's union is too long to spell out.
        line = definition(name, parameters, dtype | given, result(returns, kind, loss or kind))
        return f"    @overload\n{line}"

    for array in inputs:
        yield case(anything | no_out | {array: "_Tensor[_T]!"}, "_T")
    for array in inputs:
        given = plain | no_out | {array: "_Array!"}
        if Loss in (returns, *get_args(returns)):
            reduced = given | {"reduction": "Literal['mean', 'sum']"}
            yield case(reduced, "NDArray[Any]", "np.floating[Any]")
            given["reduction"] = "Literal['none']!"
        yield case(given, "NDArray[Any]")
    for x, y in same:
        yield case(no_out | {"x": x}, y)
    if no_out:
        yield case(anything | {"out": "_Out!"}, "_Out")
    yield case(anything, "Any")


def own_parameters(method: Any) -> list[Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]


def activation_class(name: str, base: str, params: Sequence[Parameter]) -> Iterator[str]:
    def array(name: str) -> Parameter:
        return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=Any)

    def keyword(name: str) -> Parameter:
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Any)

    by_position = [each for each in params if each.kind is not each.VAR_KEYWORD]
    rest = [each for each in params if each.kind is each.VAR_KEYWORD]
    named = [p.replace(kind=p.KEYWORD_ONLY) for p in params if "VAR" not in p.kind.name] + rest
    saved, out = [keyword("x"), keyword("y")], keyword("out")
    same = ("float", "np.float64"), ("np.floating[Any]",) * 2, ("SelectedRows",) * 2
    yield f"\nclass {name}({base}):"
    yield from overloads("__call__", [array("x"), *by_position, out, *rest], Any, *same)
    yield from overloads("backward", [array("dy"), *saved, out, *named], Any)
    twice = [array("ddx"), array("dy"), *saved, *named]
    yield from overloads("double_backward", twice, tuple[Any, Any])
    yield definition("with_params", named, {}, "Self")


def classes_of(value: Activation | Layer) -> Iterator[tuple[str, list[str]]]:
    """The name and lines of each class that it needs, its own last."""
    if isinstance(value, Activation):
        params = list(inspect.signature(value._declaration._choose).parameters.values())
        # Those with the same parameters share a class.
        name = "_With" + ("".join(p.name.title().replace("_", "") for p in params) or "NoParams")
        yield name, list(activation_class(name, "_Activation", params))
        return
    lines = [f"\nclass _{type(value).__name__}({type(value).__name__}):"]
    for name, method in methods_of(value).items():
        returns = inspect.signature(method).return_annotation
        lines += overloads(name, own_parameters(method), returns)
        for each in filter(is_named_tuple, (returns, *get_args(returns))):
            # A field may be None. With Any in its place, a caller who knows better need not check.
            fields = [f"    {field}: _T | Any" for field in each._fields]
            yield each.__name__, [f"\nclass _{each.__name__}(NamedTuple, Generic[_T]):", *fields]
    yield f"_{type(value).__name__}", lines


def stub() -> str:
    objects = {n: v for n, v in sorted(vars(nl).items()) if isinstance(v, Activation | Layer)}
    source = Path(nl.__file__).read_text()
    imports = []
    for module, name in re.findall(r"^from (\S+) import (\w+) as \2$", source, re.M):
        if name not in objects:
            imports.append(f"from {module} import {name} as {name}")
        elif isinstance(objects[name], Layer):
            imports.append(f"from {module} import {type(objects[name]).__name__}")

    lines = [HEAD.format(imports="\n".join(dict.fromkeys(imports))).rstrip()]
    for index in range(MOST_ARRAYS):
        lines.append(f'_Any{index} = TypeVar("_Any{index}")')
        lines.append(f'_Plain{index} = TypeVar("_Plain{index}", bound=_Plain)')
    unknown = [
        Parameter("args", Parameter.VAR_POSITIONAL, annotation=Any),
        Parameter("params", Parameter.VAR_KEYWORD, annotation=Any),
    ]
    lines += activation_class("_Activation", "Activation", unknown)

    classes: dict[str, list[str]] = {}
    members = [""]
    for name, value in objects.items():
        for kind, body in classes_of(value):
            if classes.setdefault(kind, body) != body:
                raise ValueError(f"{name} differs from another {kind}; expected a class of its own")
        members += [f"{name}: {kind}", f'"""{str(value.__doc__).splitlines()[0]}"""']
    return "\n".join([*lines, *(line for body in classes.values() for line in body), *members, ""])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "python/nonlin/__init__.pyi").write_text(stub())
