"""What other libraries call our arguments, for the message when a call uses such a name."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

#: For each of their names, ours. A message gives those that the function has.
_OURS = {
    "dim": "axis", "dims": "axis", "axes": "axis", "keepdim": "keepdims",
    "input": "x", "features": "x", "logits": "x", "output": "y", "result": "y",
    "grad": "dy", "grad_output": "dy",
    "negative_slope": "alpha", "slope": "alpha", "alpha": "slope", "beta": "offset",
    "lambd": "threshold", "theta": "threshold", "max_value": "threshold", "exponent": "factor",
    "min_val": "t_min", "max_val": "t_max", "min": "t_min", "max": "t_max",
    "mask": "where", "labels": "target", "weights": "weight", "class_weight": "weight",
    "ignore_class": "ignore_index", "ignore_label": "ignore_index", "smoothing": "label_smoothing",
    "size_average": "reduction", "reduce": "reduction",
    "bias": "k", "n": "size", "local_size": "size", "norm_region": "mode", "act": "activation",
    "epsilon": "eps", "gamma": "weight", "normalized_shape": "axis",
}  # fmt: skip

#: Those that take more than another name: our argument or function that it is for, and the advice.
_ADVICE = {
    "approximate": ("gelu gelu_tanh", "gelu is exact, and gelu_tanh is the approximation"),
    "inplace": ("out", "pass out=x to work in place"),
    "temperature": ("scale", "pass scale=1 / temperature"),
    "depth_radius": ("size", "pass size=2 * depth_radius + 1, and alpha times that size"),
    "from_logits": ("logits", "it always takes logits"),
}


def advice(function: str, name: str, ours: Collection[str]) -> str:
    """The end of a message about the unknown argument `name`, if there is anything to say."""
    if _OURS.get(name) in ours:
        return f"; nonlin calls it {_OURS[name]}"
    places, text = _ADVICE.get(name, ("", ""))
    return f"; {text}" if {function.partition(".")[0], *ours}.intersection(places.split()) else ""


def refuse_unknown(function: str, method: Callable[..., Any], unknown: Collection[str]) -> NoReturn:
    """For a method that ends in `**unknown`, which unlike a wrapper costs a right call no frame."""
    name, ours = next(iter(unknown)), list(known_signature(method).parameters)
    raise TypeError(
        f"{function}: got the unknown argument {name!r}; "
        f"expected only {', '.join(ours)}{advice(function, name, ours)}"
    )


def known_signature(method: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(method)
    known = [each for each in signature.parameters.values() if each.name != "unknown"]
    return signature.replace(parameters=known)
