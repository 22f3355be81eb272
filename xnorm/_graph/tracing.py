"""Stand-ins for values, which write an expression as a function computes with them.

torch.compile follows this code, so it has no cache and nothing that PyTorch 2.7 cannot trace.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from xnorm._graph import expressions, spellings
from xnorm._graph.expressions import MAX_OPERATIONS, Expression
from xnorm._graph.spellings import FUNCTIONS, Spelling

_NAMES = tuple(f"t{i}" for i in range(MAX_OPERATIONS + 1))


class Trace:
    """An expression in the making. Each distinct operation is in it once.

    A value that is no stand-in is a number, and becomes part of the expression. That suits xnorm's
    own formulas, and `FunctionTrace` takes a user's.
    """

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self.parameters: list[str] = []

    def parameter(self, name: str) -> "StandIn":
        self.parameters.append(name)
        return StandIn(self, name)

    def apply(self, operation: str, arguments: Sequence[Any]) -> "StandIn":
        return StandIn(self, self.line(operation, [self.word(one) for one in arguments]))

    def line(self, operation: str, words: list[str]) -> str:
        """The name of the operation's result."""
        count = len(self._lines)
        name = self._lines.setdefault(f"{operation} {' '.join(words)}", _NAMES[count])
        if count == MAX_OPERATIONS and len(self._lines) > count:
            raise ValueError(f"a call may have at most {MAX_OPERATIONS} operations, got more")
        return name

    def inline(self, expression: Expression, v: Any, arguments: Sequence[Any]) -> "StandIn":
        """The result of another expression."""
        names, lines, result = expressions.parts(expression)
        words = {"v": self.word(v)}
        for i, name in enumerate(names):
            words[name] = self.word(arguments[i])
        for i, line in enumerate(lines):
            words[f"t{i}"] = self.line(line[0], [words.get(word, word) for word in line[1:]])
        return StandIn(self, words[result])

    def expression(self, result: "StandIn") -> Expression:
        return expressions.spelled(self.parameters, self._lines, self.word(result))

    def word(self, value: Any) -> str:
        """What a value is called in the expression."""
        if type(value) is not StandIn:
            return self._outside(value)
        if value.trace is not self:
            raise TypeError(
                "this stand-in belongs to another call of a step's function: do not keep "
                "stand-ins, and give an inner function those that it needs as operands"
            )
        return value.name

    def _outside(self, value: Any) -> str:
        return repr(float(value))

    def value(self, value: Any) -> "StandIn":
        return StandIn(self, self.word(value))

    def number(self, value: Any) -> float | None:
        """The value, if it is a number and no stand-in."""
        return value if type(value) is float or type(value) is int else None

    def depends_on_v(self, result: "StandIn") -> bool:
        texts, pending, seen = [*self._lines], [self.word(result)], set()
        while pending and "v" not in pending:
            if (word := pending.pop()) not in seen and word[0] == "t":
                seen.add(word)
                pending += texts[int(word[1:])].split()[:0:-1]
        return bool(pending)


def operation(name: str) -> Callable[..., Any]:
    """One of `OPERATIONS`, as a function whose first argument is a stand-in."""
    return lambda *arguments: arguments[0].trace.apply(name, arguments)


def traced(function: Callable[..., "StandIn"], parameters: Sequence[str]) -> Expression:
    """The expression of `function(v, *parameters)`."""
    trace = Trace()
    return trace.expression(function(StandIn(trace, "v"), *map(trace.parameter, parameters)))


def _operators(name: str) -> tuple[Any, Any, Any]:
    """An operator that is one operation, its reflection, and its form in place."""

    def plain(self: "StandIn", other: Any) -> "StandIn":
        trace = self.trace
        return StandIn(trace, trace.line(name, [self.name, trace.word(other)]))

    def reflected(self: "StandIn", other: Any) -> "StandIn":
        trace = self.trace
        return StandIn(trace, trace.line(name, [trace.word(other), self.name]))

    return plain, reflected, lambda self, other: self.overwritten(plain(self, other))


def _spelled_operators(name: str) -> tuple[Any, Any, Any]:
    spelling = FUNCTIONS[name]
    return (
        lambda self, other: spelling(self.trace, self, other),
        lambda self, other: spelling(self.trace, other, self),
        lambda self, other: self.overwritten(spelling(self.trace, self, other)),
    )


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(message)

    return refuse


class StandIn:
    """One element's value, while a step is traced."""

    holds: Literal["array", "number"] | None = None
    """What it stands for, if that is one of a function's operands."""

    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self.name = trace, name

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _spelled_operators("pow")
    __and__, __rand__, __iand__ = _spelled_operators("bitwise_and")
    __or__, __ror__, __ior__ = _spelled_operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _spelled_operators("bitwise_xor")
    __lt__, __le__ = operation("less"), operation("less_equal")
    __gt__, __ge__ = operation("greater"), operation("greater_equal")
    __eq__, __ne__ = operation("equal"), operation("not_equal")
    __neg__, __abs__ = operation("negative"), operation("abs")
    __floor__, __ceil__, __trunc__ = operation("floor"), operation("ceil"), operation("trunc")

    def __pos__(self) -> "StandIn":
        return StandIn(self.trace, self.name)

    def __invert__(self) -> Any:
        return FUNCTIONS["bitwise_invert"](self.trace, self)

    def __round__(self, decimals: int = 0) -> Any:
        return FUNCTIONS["round"](self.trace, self, decimals)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    __bool__ = _refusal(
        "a step's function runs once for all elements, so it cannot branch on a value: write "
        "xp.where(v > 0, a, b) for `if`, & | ~ for `and`, `or` and `not`, and xp.maximum for max, "
        "with xp = v.__array_namespace__()"
    )
    __float__ = __int__ = __index__ = __complex__ = __array__ = item = _refusal(
        "a step's function gets stand-ins, which hold no number: in place of float(v) or "
        "math.exp(v), write v or xp.exp(v), with xp = v.__array_namespace__()"
    )
    __getitem__ = __setitem__ = __iter__ = _refusal(
        "a step sees one element at a time, so it cannot index: index the array before the call "
        "and pass the result as an operand, or write xp.where(mask, a, v) for v[mask] = a"
    )
    __matmul__ = __rmatmul__ = _refusal(spellings.advice("matmul"))

    def overwritten(self, result: "StandIn") -> "StandIn":
        """As an array is by an operation in place, which each name for it then sees."""
        if not self.holds:
            self.name = result.name
            return self
        if self.holds == "array":
            _refuse_writing()
        return result

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return Namespace(self.trace)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else method
        return self._call(spellings.NUMPY, name, args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._call(spellings.NUMPY, function.__name__, args, keywords)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **keywords: Any) -> Any:
        name = kernel.name.removeprefix("cupyx_scipy_special_").removeprefix("cupy_")
        return self._call(spellings.NUMPY, name, args, keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = dict(kwargs or {})
        args = (keywords.pop("input"), *args) if "input" in keywords else args
        args = (*args, keywords.pop("other")) if "other" in keywords else args
        name = str(function.__name__).replace("special_", "")
        name += "_" if keywords.pop("inplace", False) else ""
        is_method = name == "where" and "Tensor" in str(function.__qualname__)
        for value in (*args, *keywords.values()):
            if type(value) is StandIn:
                table = spellings.METHODS if is_method else spellings.TORCH
                return value._call(table, name, args, keywords)
        raise TypeError(spellings.advice(name))

    def _call(self, table: dict[str, Spelling], name: str, args: Any, keywords: Any) -> Any:
        if keywords and keywords.pop("out", None) is not None:
            _refuse_writing()
        if name in table:
            try:
                return table[name](self.trace, *args, **keywords)
            except TypeError as error:
                # Python's own complaint of an argument begins with a private name.
                raise TypeError(f"{name}: {re.sub(r'^[^ ]+[(][)] ', '', str(error))}") from None
        if name[-1] == "_" and name[:-1] in table:
            if type(args[0]) is not StandIn:
                _refuse_writing()
            return args[0].overwritten(self._call(table, name[:-1], args, keywords))
        # PyTorch passes some operators on under Python's names for them.
        if len(args) == 2 and hasattr(StandIn, operator := f"__{name.strip('_')}__"):
            if type(args[0]) is StandIn:
                return getattr(args[0], operator)(args[1])
            if operator.startswith("__i"):
                _refuse_writing()
            return getattr(self.trace.value(args[0]), operator)(args[1])
        raise TypeError(spellings.advice(name))

    __pandas_priority__ = 10_000


def _refuse_writing() -> NoReturn:
    # PyTorch would answer a TypeError in `operand += v` by trying `operand + v`.
    raise ValueError("a step may not write to its operands or to `out=`: write a = a + v")


@dataclass(frozen=True)
class Namespace:
    """What `__array_namespace__` gives: `FUNCTIONS`, and the array API's constants."""

    trace: Trace

    __name__ = "xnorm.post.function"
    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: self._call(
        spellings.METHODS, name, (self, *args), keywords
    )


def _function(spelling: Spelling) -> Callable[..., Any]:
    return lambda self, *args, **keywords: spelling(self.trace, *args, **keywords)


for _name in spellings.METHODS:
    if not _name.startswith("_"):
        setattr(StandIn, _name, _method(_name))
        setattr(StandIn, f"{_name}_", _method(f"{_name}_"))
for _name, _spelling in FUNCTIONS.items():
    setattr(Namespace, _name, _function(_spelling))
