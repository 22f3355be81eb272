"""Stand-ins for values, which write an expression as a function computes with them."""

from collections.abc import Callable, Sequence
from typing import Any

from xnorm._math import expressions
from xnorm._math.expressions import Expression


class Trace:
    """An expression in the making. Each distinct operation is in it once."""

    def __init__(self) -> None:
        self.v = StandIn(self, "v")
        self._parameters: list[str] = []
        self._lines: dict[str, str] = {}

    def parameter(self, name: str) -> "StandIn":
        self._parameters.append(name)
        return StandIn(self, name)

    def apply(self, operation: str, arguments: Sequence[Any]) -> "StandIn":
        return StandIn(self, self._line([operation, *[self._word(a) for a in arguments]]))

    def inline(self, expression: Expression, v: Any, arguments: Sequence[Any]) -> "StandIn":
        """The result of another expression."""
        names, lines, result = expressions.parts(expression)
        words = {
            name: self._word(a) for name, a in zip(["v", *names], [v, *arguments], strict=True)
        }
        for i, line in enumerate(lines):
            words[f"t{i}"] = self._line([line[0], *[words.get(word, word) for word in line[1:]]])
        return StandIn(self, words[result])

    def expression(self, result: "StandIn") -> Expression:
        return expressions.spelled(self._parameters, self._lines, result.name)

    def _line(self, words: list[str]) -> str:
        return self._lines.setdefault(" ".join(words), f"t{len(self._lines)}")

    def _word(self, value: Any) -> str:
        return value.name if isinstance(value, StandIn) else repr(float(value))


def operation(name: str) -> Callable[..., Any]:
    """One of `OPERATIONS`, as a function whose first argument is a stand-in."""
    return lambda *arguments: arguments[0].trace.apply(name, arguments)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.trace.apply(name, (other, self))


class StandIn:
    """One element's value, while a step is traced."""

    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self.name = trace, name

    __add__, __radd__ = operation("add"), _reflected("add")
    __sub__, __rsub__ = operation("subtract"), _reflected("subtract")
    __mul__, __rmul__ = operation("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = operation("divide"), _reflected("divide")
    __lt__, __le__ = operation("less"), operation("less_equal")
    __gt__, __ge__ = operation("greater"), operation("greater_equal")
    __eq__, __ne__ = operation("equal"), operation("not_equal")
    __neg__ = operation("negative")


def traced(function: Callable[..., StandIn], parameters: Sequence[str]) -> Expression:
    """The expression of `function(v, *parameters)`."""
    trace = Trace()
    return trace.expression(function(trace.v, *map(trace.parameter, parameters)))
