"""Dropout in a module, which an `nn.Dropout` child governs, since trainers look for those."""

from collections.abc import Callable
from typing import Any

from torch import nn

from xnorm import post
from xnorm._graph import expressions
from xnorm._graph.steps import Step
from xnorm._graph.user_functions import step_of

_UNIFORM = ("uniform", "uniform_by_array")


def rate(child: nn.Module | None) -> float:
    """Return the probability with which a child drops now. Tools may put an `Identity` for it."""
    if isinstance(child, nn.Dropout):
        return child.p if child.training else 0.0
    if child is None or isinstance(child, nn.Identity):
        return 0.0
    raise TypeError(f"a {type(child).__name__} cannot replace the nn.Dropout of xnorm's module")


def as_set_by_child(item: Any, child: Any) -> Any:
    """Return a step as its `nn.Dropout` now has it, or None if nothing is left of it."""
    p = rate(child)
    if item is child:
        return post.dropout(p) if p else None
    if isinstance(item, Step) and item.name == "dropout":
        if not p or (p < 1 and item.arguments[1] == 1 / (1 - p)):
            return item if p else None
        return Step(item.name, item.expression, post.dropout(p).arguments[:2] + item.arguments[2:])
    # Monte Carlo dropout puts single modules into training mode.
    if p or (isinstance(item, nn.Module) and getattr(child, "p", 0) and _trains(item)):
        return item
    return with_factors(as_step(item), _one)


def as_step(item: Any) -> Step:
    """Return a step for one call, from a step or a function of v."""
    return item if isinstance(item, Step) else step_of(item, (), post._operand, is_kept=False)


def _trains(module: nn.Module) -> bool:
    return any(one.training for one in module.modules())


def _one(*_: object) -> float:
    return 1.0


def drops(step: Step) -> bool:
    return "|uniform" in step.expression or ";uniform" in step.expression


def with_factors(step: Step, factor: Callable[[float, Any], Any]) -> Step:
    """Return the step with `factor(p, seed)` multiplied in where it had each dropout.

    A dropout is `where(uniform(seed) < share, 0, v * gain)`. It stays if its factor is None.
    """
    if not drops(step):
        return step
    names, lines, result = expressions.parts(step.expression)
    arguments = {name: step.arguments[i] for i, name in enumerate(names)}
    values = {f"t{i}": line for i, line in enumerate(lines)}
    for name, line in list(values.items()):
        test = values.get(line[1], [""]) if line[0] == "where" else [""]
        draw = values.get(test[1], [""]) if test[0] == "less" else [""]
        if draw[0] in _UNIFORM:
            product = values.get(line[3], [""])
            product = values[product[1]] if product[0] == "wide" else product
            if product[0] != "multiply":
                raise TypeError("a module's dropout must apply to v or to an array, got a number")
            found = factor(1 - 1 / arguments[product[2]], arguments[draw[1]])
            if found is not None:
                parameter = f"factor{len(arguments)}"
                values[name], arguments[parameter] = ["multiply", product[1], parameter], found
    texts = [" ".join(line) for line in values.values()]
    expression = expressions.only(expressions.spelled(list(arguments), texts, result), result)
    kept = [arguments[name] for name in expressions.parameters(expression)]
    return Step("function", expression, tuple(kept))
