"""An op's gradients for another library's autograd: from other ops, or from its formula."""

from collections.abc import Callable, Collection
from contextvars import Context, copy_context

from nonlin import _core
from nonlin._ops.op import Op, Values

#: Differentiates op.formula(). It has the arguments of `gradients`.
OfFormula = Callable[[Op, Values, Values, Collection[str]], Values]


def saves(
    op: Op, values: Collection[str], need: Collection[str], residuals: Collection[str] = ()
) -> Collection[str]:
    least = op.saves(values, need)  # This refuses what can have no gradient.
    smaller = {name: other for name, other in op.stand_ins.items() if other in residuals}
    return [smaller.get(name, name) for name in (values if op.by_formula else least)]


def gradients(
    op: Op, incoming: Values, saved: Values, need: Collection[str], of_formula: OfFormula
) -> Values:
    """`incoming` has a gradient for some of the op's results, by name."""
    by_formula = {name: dy for name, dy in incoming.items() if name in op.by_formula}
    found = dict(of_formula(op, by_formula, saved, need)) if by_formula else {}
    if others := {name: dy for name, dy in incoming.items() if name not in by_formula}:
        if of_third_order := [name for name in need if name in op.third_order_in]:
            found |= of_formula(op, others, saved, of_third_order)
        for name, part in op.gradients(others, saved, need).items():
            found[name] = part if found.get(name) is None else part + found[name]
    return {name: found[name] for name in need if found.get(name) is not None}


def settings_of(op: Op, backend: str | None) -> Context:
    """Those of the op's call, for a backward, which may run later and on another thread."""
    context = copy_context()
    context.run(_core.backend_choice.set, backend)
    context.run(_core.flush_choice.set, bool(op.flush))
    return context
