"""What the declaration of an activation says, and how a call's parameters are bound to it."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from nonlin._array.parameters import real_parameter
from nonlin._array.types import FLOAT32, FLOAT64, DType, compute_type
from nonlin._ops.elementwise import Recipe
from nonlin._runtime.arguments import choice
from nonlin._runtime.names import advice

Saves = Literal["x", "y"] | None
Bound = Annotated[float, "may be infinite"]


class Declaration:
    """Made from a function that maps the rounded parameters to a Recipe, or raises ValueError.

    Its name, docstring and defaults are the activation's. A parameter's annotation is `float`,
    `Bound` or a `Literal` of strings.
    """

    def __init__(
        self,
        choose: Callable[..., Recipe],
        saves: Saves,
        saturates: bool = False,
        /,
        **defaults: Any,
    ) -> None:
        self.name = choose.__name__
        self.doc = inspect.cleandoc(choose.__doc__ or "")
        self.saves = saves
        #: Whether y, though it is enough for a backward, has lost the derivative's tail. Its struct
        #: then declares `saturates` too.
        self.saturates = saturates
        self._choose = choose
        parameters = inspect.signature(choose).parameters
        self.defaults = {name: each.default for name, each in parameters.items()} | defaults
        self.kinds = {name: parameter.annotation for name, parameter in parameters.items()}
        self._usual_recipes: dict[DType, Recipe | None] = {}
        self._usual_recipes = self.recipes({})

    def with_defaults(self, function: str, params: Mapping[str, Any]) -> "Declaration":
        self.recipe(function, FLOAT64, params)
        changed = self._checked(function, params, FLOAT64)
        return Declaration(self._choose, self.saves, self.saturates, **self.defaults | changed)

    def __reduce__(self) -> tuple[Any, ...]:
        return declaration_of, (self.name, self.defaults)

    def named(
        self, function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The parameters that a call gives, by name."""
        given = dict(zip(self.defaults, args, strict=False))
        expected = f"expected {'only ' + ', '.join(self.defaults) if self.defaults else 'none'}"
        if len(args) > len(given):
            raise TypeError(f"{function}: got {len(args)} parameters by position; {expected}")
        for name in kwargs:
            if name not in self.defaults:
                expected += advice(function, name, [*self.defaults, *_arrays_of(function)])
                raise TypeError(f"{function}: got the unknown parameter {name!r}; {expected}")
            if name in given:
                raise TypeError(f"{function}: got {name} by position and by name; expected it once")
        return {**given, **kwargs}

    def recipe(self, function: str, dtype: DType, params: Mapping[str, Any]) -> Recipe:
        if not params and (usual := self._usual_recipes.get(compute_type(dtype))):
            return usual
        given = self.defaults | self.named(function, (), params)
        checked = self._checked(function, given, compute_type(dtype))
        try:
            return self._choose(**checked)
        except ValueError as error:
            raise ValueError(f"{function}: {error}") from None

    def recipes(self, params: Mapping[str, Any]) -> dict[DType, Recipe | None]:
        """For each compute type, or None where the parameters are not valid in it."""
        found: dict[DType, Recipe | None] = dict.fromkeys((FLOAT32, FLOAT64))
        for dtype in found:
            with contextlib.suppress(ValueError):
                found[dtype] = self.recipe(self.name, dtype, params)
        return found

    def suffices(self, saved: Saves, recipe: Recipe) -> bool:
        """Whether a backward can do with this array."""
        return saved in ("x", self.saves) or recipe.slope is not None

    def _checked(self, function: str, params: Mapping[str, Any], compute: DType) -> dict[str, Any]:
        """Each parameter, as the kernel will see it."""
        return {name: self._check(function, name, value, compute) for name, value in params.items()}

    def _check(self, function: str, name: str, value: object, compute: DType) -> float | str:
        kind = self.kinds[name]
        if get_origin(kind) is not Literal:
            return real_parameter(function, name, value, compute, may_be_infinite=kind is Bound)
        return choice(function, name, value, get_args(kind))


def _arrays_of(function: str) -> list[str]:
    arrays = {"": "x out", "backward": "dy x y out", "double_backward": "ddx dy x y"}
    return arrays.get(function.partition(".")[2], "").split()


DECLARATIONS: dict[str, Declaration] = {}


def declaration_of(name: str, defaults: Mapping[str, Any]) -> Declaration:
    usual = DECLARATIONS[name]
    return usual if defaults == usual.defaults else usual.with_defaults(name, defaults)
