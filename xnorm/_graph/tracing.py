"""Stand-ins for values, which write a line of text for each operation that is done with them.

In a step a stand-in is one element. In an `ArrayTrace` it is a whole array.
torch.compile follows this code, so it has no cache and nothing that PyTorch 2.7 cannot trace.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from xnorm import _plugins
from xnorm._graph import expressions
from xnorm._graph.expressions import MAX_OPERATIONS, Expression
from xnorm._graph.spellings import FUNCTIONS, Dialect, Spelling

_NAMES = tuple(f"t{i}" for i in range(MAX_OPERATIONS + 1))


class Trace:
    """An expression in the making. Each distinct operation is in it once.

    A value that is no stand-in is a number, and becomes part of the expression. That suits xnorm's
    own formulas, and `FunctionTrace` takes a user's.
    """

    dialect = Dialect()

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self.parameters: list[str] = []

    def parameter(self, name: str) -> "StandIn":
        self.parameters.append(name)
        return StandIn(self, name)

    def apply(self, operation: str, arguments: Sequence[Any]) -> "StandIn":
        return StandIn(self, self.line(operation, [self.word(one) for one in arguments]))

    def line(self, operation: str, words: list[str]) -> str:
        """Record an operation, and return the name of its result."""
        count = len(lines := self._lines)
        name = lines.setdefault(f"{operation} {' '.join(words)}", _NAMES[count])
        if count == MAX_OPERATIONS and len(lines) > count:
            raise ValueError(f"a call may have at most {MAX_OPERATIONS} operations, got more")
        return name

    def inline(self, expression: Expression, v: Any, arguments: Sequence[Any]) -> "StandIn":
        """Record the operations of another expression, and return its result."""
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
        """Return the name that a stand-in, a number or an array has in the lines."""
        if type(value) is not StandIn:
            return self._outside(value)
        if value.trace is not self:
            raise TypeError(
                "this stand-in belongs to another call of a traced function: do not keep "
                "stand-ins, and give an inner function those that it needs as operands"
            )
        return value.name

    def _outside(self, value: Any) -> str:
        return repr(float(value))

    def value(self, value: Any) -> "StandIn":
        return StandIn(self, self.word(value))

    def number(self, value: Any) -> float | None:
        """Return the value if it is a number, and else None."""
        return value if type(value) is float or type(value) is int else None

    def depends_on_v(self, result: "StandIn") -> bool:
        texts, pending, seen = [*self._lines], [self.word(result)], set()
        while pending and "v" not in pending:
            if (word := pending.pop()) not in seen and word[0] == "t":
                seen.add(word)
                pending += texts[int(word[1:])].split()[:0:-1]
        return bool(pending)

    def refuse(self, action: str) -> NoReturn:
        """Raise the error for a function that is not traced, or for a key of `REFUSALS`."""
        # PyTorch would answer a TypeError in `operand += v` by trying `operand + v`.
        raise (ValueError if action == "writing" else TypeError)(self.dialect.advice(action))

    def call(self, function: Any, options: Any, arrays: Any, scalars: Any) -> Any:
        """Record a call of one of xnorm's functions, which only a fused function can make."""
        self.refuse(f"xnorm.{function.name}")

    def shown(self, name: str) -> str:
        return f"<StandIn {name}>"


def operation(name: str) -> Callable[..., Any]:
    """Return one of `OPERATIONS` as a function, whose first argument is a stand-in."""
    return lambda *arguments: arguments[0].trace.apply(name, arguments)


def traced(function: Callable[..., "StandIn"], parameters: Sequence[str]) -> Expression:
    """Return the expression of `function(v, *parameters)`."""
    trace = Trace()
    return trace.expression(function(StandIn(trace, "v"), *map(trace.parameter, parameters)))


def _operators(name: str) -> tuple[Any, Any, Any]:
    """Return an operator that is one operation, its reflection, and its form in place."""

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


def _refusal(action: str) -> Callable[..., Any]:
    return lambda self, *_, **__: self.trace.refuse(action)


def _subscript(name: str) -> Callable[..., Any]:
    return lambda self, *index: self.trace.dialect.methods[name](self.trace, self, *index)


class StandIn:
    """A value of the function that is traced. `expose` adds its methods and attributes."""

    holds: Literal["array", "number"] | None = None
    """What it stands for, if that is an operand, or memory that a view shares."""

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
        return self if self.trace.dialect.returns_self_for_plus else StandIn(self.trace, self.name)

    def __invert__(self) -> Any:
        return FUNCTIONS["bitwise_invert"](self.trace, self)

    def __round__(self, decimals: int = 0) -> Any:
        return FUNCTIONS["round"](self.trace, self, decimals)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, which is all that a function that returns v as it is does."""
        if "torch" in sys.modules and (observer := _plugins.observer):
            observer.check_caller(sys._getframe(1))
        return StandIn

    def __repr__(self) -> str:
        return self.trace.shown(self.name)

    __bool__ = _refusal("branching")
    __float__ = __int__ = __index__ = __complex__ = __array__ = item = _refusal("reading")
    __setitem__ = __iter__ = _refusal("indexing")
    __getitem__, __len__ = _subscript("__getitem__"), _subscript("__len__")
    __matmul__ = __rmatmul__ = _refusal("matmul")

    def overwritten(self, result: "StandIn") -> "StandIn":
        """Take the result of an operation in place, which each name for this value then sees."""
        if self.holds == "array":
            self.trace.refuse("writing")
        if self.holds:
            return result
        is_array = self.trace.dialect.module is not None  # An array keeps its dtype and its shape.
        self.name = self.trace.line("like[]", [result.name, self.name]) if is_array else result.name
        return self

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return Namespace(self.trace)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else method
        return self._call(self.trace.dialect.numpy, name, args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._call(self.trace.dialect.numpy, function.__name__, args, keywords)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **keywords: Any) -> Any:
        name = kernel.name.removeprefix("cupyx_scipy_special_").removeprefix("cupy_")
        return self._call(self.trace.dialect.numpy, name, args, keywords)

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
                table = value.trace.dialect.methods if is_method else value.trace.dialect.torch
                return value._call(table, name, args, keywords)
        raise TypeError(Trace.dialect.advice(name))

    def _call(self, table: dict[str, Spelling], name: str, args: Any, keywords: Any) -> Any:
        if keywords and keywords.pop("out", None) is not None:
            self.trace.refuse("writing")
        if name in table:
            try:
                return table[name](self.trace, *args, **keywords)
            except TypeError as error:
                # Python's own complaint of an argument begins with a private name.
                raise TypeError(f"{name}: {re.sub(r'^[^ ]+[(][)] ', '', str(error))}") from None
        if name[-1] == "_" and name[:-1] in table:
            if type(args[0]) is not StandIn:
                self.trace.refuse("writing")
            return args[0].overwritten(self._call(table, name[:-1], args, keywords))
        # PyTorch passes some operators on under Python's names for them.
        if len(args) == 2 and hasattr(StandIn, operator := f"__{name.strip('_')}__"):
            if type(args[0]) is StandIn:
                return getattr(args[0], operator)(args[1])
            if operator.startswith("__i"):
                self.trace.refuse("writing")
            return getattr(self.trace.value(args[0]), operator)(args[1])
        return self.trace.refuse(name)

    __pandas_priority__ = 10_000


@dataclass(unsafe_hash=True)  # A frozen one takes three times as long to make.
class Namespace:
    """The array API's namespace for the stand-ins of one trace. `expose` adds its functions."""

    trace: Trace

    __name__ = "xnorm.post.function"
    e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None


def expose(dialect: Dialect) -> None:
    """Give stand-ins and namespaces a dialect's names. Each trace then answers from its own."""
    for name in dialect.methods:
        if not name.startswith("_"):
            setattr(StandIn, name, _method(name))
            setattr(StandIn, f"{name}_", _method(f"{name}_"))
    for name in dialect.functions:
        setattr(Namespace, name, _function(name))
    for owner, names in ((StandIn, dialect.attributes), (Namespace, dialect.constants)):
        for name in names:
            setattr(owner, name, _attribute(name))


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: self._call(
        self.trace.dialect.methods, name, (self, *args), keywords
    )


def _function(name: str) -> Callable[..., Any]:
    def function(self: Namespace, *args: Any, **keywords: Any) -> Any:
        trace = self.trace
        if name not in (table := trace.dialect.functions):
            trace.refuse(name)
        return table[name](trace, *args, **keywords)

    return function


def _attribute(name: str) -> property:
    def attribute(self: StandIn | Namespace) -> Any:
        dialect = self.trace.dialect
        if name not in (
            table := dialect.attributes if type(self) is StandIn else dialect.constants
        ):
            raise AttributeError(name)
        return table[name](self.trace, self)

    return property(attribute)


expose(Trace.dialect)
