"""What `help` shows for an activation, written from its declaration."""

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import numpy as np

from nonlin._ops.activations.declaration import Bound, Declaration
from nonlin._ops.layer import example_section, section

_NEEDS = {
    "x": "It needs x.",
    "y": "It needs x, or else the result y. Given both it uses x, since y may have lost digits.",
    None: "It needs neither x nor y.",
}


def page(declared: Declaration, expression: str, forward: Any, backward: Callable[..., Any]) -> str:
    """`expression` is how a program spells this activation."""
    name, defaults = declared.name, declared.defaults
    params = "".join(f", {key}={value!r}" for key, value in defaults.items())
    arguments = {
        "x": "An array, a tensor, a nested list or a number.",
        **{key: f"{_takes(declared.kinds[key])} Default {defaults[key]!r}." for key in defaults},
        "out": "An array of the result's shape and type, to fill and return. It may be x.",
    }
    width = max(map(len, arguments))
    rows = "".join(f"\n{key:{width}}  {text}" for key, text in arguments.items())
    sections = [
        declared.doc,
        section(
            f"{name}(x{params}, *, out=None)",
            f"{rows}\n\nReturns an array of the kind, shape and float type of x. Integers give "
            "float64,\nand a number or a 0-d NumPy array gives a NumPy scalar.",
        ),
        section(
            f"{name}.backward(dy, *, x=None, y=None, out=None{params})",
            f"dy * f'(x), with dy broadcast to the shape of x or y.\n{_NEEDS[declared.saves]}",
        ),
        section(
            f"{name}.double_backward(ddx, dy, *, x=None, y=None{params})",
            "The pair ddx * f'(x) and ddx * dy * f''(x)."
            + " Given y, the second is the derivative for y." * (declared.saves == "y"),
        ),
    ]
    if defaults:
        heading = f"{name}.with_params(*{params})"
        sections.append(section(heading, "The same activation with other defaults."))
    return "\n\n".join([*sections, _example(declared, expression, forward, backward)])


def _takes(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"One of {' and '.join(map(repr, get_args(kind)))}."
    return "A real number, which may be infinite." if kind is Bound else "A finite real number."


def _example(declared: Declaration, f: str, forward: Any, backward: Callable[..., Any]) -> str:
    x = np.array([-2.0, 0.5, 2.5])
    if not np.isfinite(forward(x)).all():  # Outside its domain.
        x = np.array([0.25, 0.5, 0.75])
    y = forward(x)
    if saves := declared.saves:
        given, dx = f"1.0, {saves}={saves}", backward(1.0, **{saves: x if saves == "x" else y})
    else:
        given, dx = "np.ones(3)", backward(np.ones(3))
    return example_section(
        f"\n>>> x = np.array({x.tolist()})\n>>> y = {f}(x)\n>>> y\n{y!r}\n"
        f">>> {f}.backward({given})\n{dx!r}"
    )
