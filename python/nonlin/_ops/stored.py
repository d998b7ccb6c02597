"""An op as plain data, for programs that users save."""

from typing import Any

from nonlin._ops.activations.declaration import declaration_of
from nonlin._ops.op import STORED, Op


def stored(op: Op) -> tuple[str, dict[str, Any]]:
    """Its stored name and its fields. An activation is its name and its defaults."""
    if STORED.get(op.stored_name) is not type(op):
        raise TypeError(f"{type(op).__name__} has no stored name of its own")
    fields = {name: value for name, value in vars(op).items() if name != "flush" or value}
    if activation := fields.get("activation"):
        fields["activation"] = activation.name, activation.defaults
    if inner := fields.get("op"):
        fields["op"] = stored(inner)
    return op.stored_name, fields


def restored(name: str, fields: dict[str, Any]) -> Op:
    if activation := fields.get("activation"):
        fields = fields | {"activation": declaration_of(*activation)}
    if inner := fields.get("op"):
        fields = fields | {"op": restored(*inner)}
    return STORED[name](**fields)
