"""The callable object that each activation is."""

import contextvars
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from nonlin import _core
from nonlin._array.shapes import PartialShape, merge_shapes, partial_shape
from nonlin._core import Kernel, Pass
from nonlin._ops.activations.declaration import DECLARATIONS, Declaration, Saves
from nonlin._ops.activations.ops import Backward, DoubleBackward, Forward
from nonlin._ops.activations.page import page
from nonlin._ops.dispatch import apply, call
from nonlin._ops.elementwise import Recipe
from nonlin._ops.plans import planned

_MISSING = object()

# The shortcuts in the order that C++ keeps them: the pass, and the array that the caller gives.
_ROUTES: tuple[tuple[Pass, Saves], ...] = (
    (Pass.forward, "x"),
    (Pass.first, "x"),
    (Pass.first_from_y, "y"),
    (Pass.first, None),
)


class Activation(_core.Shortcuts):
    # The base class has `__call__` and `backward`, and finishes them for plain arrays. It asks
    # `_variant` for the shortcuts of other parameters, and hands any other call to `_forward` or
    # `_backward`.

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self.__name__ = self.__qualname__ = declaration.name
        self.__module__ = "nonlin"
        self._param_names = tuple(declaration.defaults)
        self._route(self)
        self._variant = functools.lru_cache(32, typed=True)(
            lambda *args, **params: self._route(_core.Shortcuts(), *args, **params)
        )

    @planned
    def _forward(self, /, x: Any = _MISSING, *args: Any, out: Any = None, **params: Any) -> Any:
        function = self.__name__
        if x is _MISSING:
            raise TypeError(f"{function}: got no x; expected an array")
        params = self._declaration.named(function, args, params) if args else params
        return apply(Forward(function, self._declaration, params), {"x": x}, out)

    @planned
    def _backward(
        self,
        /,
        dy: Any = _MISSING,
        *args: Any,
        x: Any = None,
        y: Any = None,
        out: Any = None,
        **params: Any,
    ) -> Any:
        if dy is _MISSING or args:
            got = f"{1 + len(args)} arguments by position" if args else "no dy"
            raise TypeError(
                f"{self.__name__}.backward: got {got}; expected dy, and the rest by name"
            )
        op = Backward(f"{self.__name__}.backward", self._declaration, params)
        return apply(op, {"dy": dy, **_saved(x, y)}, out)

    def double_backward(
        self,
        ddx: Any,
        dy: Any,
        *,
        x: Any = None,
        y: Any = None,
        **params: Any,
    ) -> tuple[Any, Any]:
        """The gradients of `backward` for `dy` and for the saved array, given `ddx` for its result.

        From `x` they are ddx * f'(x) and ddx * dy * f''(x). From `y`, the second is the derivative
        with respect to `y`.
        """
        if x is not None and y is not None:
            raise TypeError(f"{self.__name__}.double_backward: got both x and y; expected one")
        op = DoubleBackward(f"{self.__name__}.double_backward", self._declaration, params)
        results = call(op, {"ddx": ddx, "dy": dy, **_saved(x, y)}, {})
        return results["ddy"], results["d2"]

    @property
    def saves(self) -> Saves:
        """The least that `backward` needs: "y", "x" or None."""
        return self._declaration.saves

    @property
    def params(self) -> dict[str, Any]:
        """The parameters' defaults, by name."""
        return dict(self._declaration.defaults)

    def with_params(self, **params: Any) -> "Activation":
        """The same activation with other defaults."""
        function = f"{self.__name__}.with_params"
        return Activation(self._declaration.with_defaults(function, params))

    def infer_shape(
        self,
        input_shape: Iterable[int | None] | None,
        output_shape: Iterable[int | None] | None = None,
    ) -> PartialShape:
        """Merge what is known of both shapes. None is an unknown dimension or a whole shape."""
        function = f"{self.__name__}.infer_shape"
        return merge_shapes(
            function,
            partial_shape(function, "input_shape", input_shape),
            partial_shape(function, "output_shape", output_shape),
        )

    @functools.cached_property
    def __doc__(self) -> str:  # type: ignore[override]
        expression = f"nl.{self.__name__}"
        if self is not DECLARED[self.__name__]:
            params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
            expression += f".with_params({re.sub(r'(?<=[=-])inf', 'np.inf', params)})"
        # The page runs its example, which the reader's choice of a backend must not reach.
        return contextvars.Context().run(page, self._declaration, expression, self, self.backward)

    @property
    def __signature__(self) -> inspect.Signature:
        parameter, either = inspect.Parameter, inspect.Parameter.POSITIONAL_OR_KEYWORD
        params = [parameter(name, either, default=value) for name, value in self.params.items()]
        out = parameter("out", parameter.KEYWORD_ONLY, default=None)
        return inspect.Signature([parameter("x", either), *params, out])

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return f"<nonlin activation {self.__name__}({params})>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Only public names go into a pickle, so that it outlives any change in here.
        original = DECLARED[self.__name__]
        if self is original:
            return self.__name__
        return functools.partial(original.with_params, **self.params), ()

    def _route(self, shortcuts: _core.Shortcuts, /, *args: Any, **params: Any) -> _core.Shortcuts:
        def kernels(which: Pass, saved: Saves) -> list[Kernel | None]:
            return [r.kernel(which) if r and declared.suffices(saved, r) else None for r in recipes]

        declared = self._declaration
        recipes = declared.recipes(declared.named(self.__name__, args, params)).values()
        _core.set_routes(shortcuts, [kernels(*route) for route in _ROUTES])
        return shortcuts


# with_params() makes new ones, perhaps for every call.
_core.key_by_attributes(Activation, ["_declaration"])
_core.key_by_attributes(Declaration, ["name", "defaults"])


def _saved(x: Any, y: Any) -> dict[str, Any]:
    return {"x": x} if x is not None else {"y": y} if y is not None else {}


DECLARED: dict[str, Activation] = {}


def declare(
    *, saves: Saves, saturates: bool = False
) -> Callable[[Callable[..., Recipe]], Activation]:
    """Make an activation of a function, which Declaration describes."""

    def decorate(choose: Callable[..., Recipe]) -> Activation:
        name = choose.__name__
        DECLARATIONS[name] = Declaration(choose, saves, saturates)
        DECLARED[name] = Activation(DECLARATIONS[name])
        return DECLARED[name]

    return decorate


def declaration_for(function: str, activation: object) -> Declaration:
    """Of an `activation` argument, which may be a name."""
    if isinstance(activation, Activation):
        return activation._declaration
    expected = "expected a nonlin activation, or a name in nonlin.ACTIVATIONS"
    if not isinstance(activation, str):
        raise TypeError(f"{function}: activation is {activation!r}; {expected}")
    if found := DECLARATIONS.get("swish" if activation == "silu" else activation):
        return found
    raise ValueError(f"{function}: activation is {activation!r}; {expected}")
