"""Values that print as C, so that the formulas write their own device functions."""

import copy
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xnorm._math import standard, trigonometry
from xnorm._math.values import Draw, Value

FLOAT_TYPES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_CHOICE = "{0} ? {1} : {2}"


def _operator(template: str) -> Callable[..., Any]:
    return lambda self, *other: self.body.define(template, self, *other)


class Symbol:
    """A C expression with no side effects, in the body of one function.

    In a rotation it has a `partner`: the same value, of the other element of the pair.
    """

    def __init__(self, body: "Body", code: str, partner: "Symbol | None" = None) -> None:
        self.body = body
        self.code = code
        self.partner = partner

    __add__, __radd__ = _operator("{0} + {1}"), _operator("{1} + {0}")
    __sub__, __rsub__ = _operator("{0} - {1}"), _operator("{1} - {0}")
    __mul__, __rmul__ = _operator("{0} * {1}"), _operator("{1} * {0}")
    __floordiv__, __mod__ = _operator("{0} / {1}"), _operator("{0} % {1}")  # where T is unsigned
    __lt__, __le__ = _operator("{0} < {1}"), _operator("{0} <= {1}")
    __gt__, __ge__ = _operator("{0} > {1}"), _operator("{0} >= {1}")
    __eq__, __ne__ = _operator("{0} == {1}"), _operator("{0} != {1}")
    __and__, __or__ = _operator("{0} && {1}"), _operator("{0} || {1}")
    __neg__, __invert__ = _operator("-{0}"), _operator("!{0}")

    def __truediv__(self, divisor: Value) -> "Symbol":
        prepares = self.body.is_shared(divisor) and not self.body.is_shared(self)
        function = "divided_by_shared" if prepares else "divided"
        return self.body.define(function + "({0}, {1})", self, divisor)

    def __rtruediv__(self, number: float) -> "Symbol":
        # A reciprocal has a shorter sequence of its own.
        return self.body.define("{0} / {1}" if number == 1 else "divided({0}, {1})", number, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: use `where`")


def partner_of(value: Value) -> Value:
    """What has none is the same for both elements."""
    return value if getattr(value, "partner", None) is None else value.partner


def code_of(value: Value) -> str:
    if isinstance(value, Symbol):
        return value.code
    number = float(value)
    if math.isfinite(number):
        return f"T({number!r})"
    # NVRTC has no INFINITY or NAN.
    (bits,) = struct.unpack("Q", struct.pack("d", number))
    return f"T(__longlong_as_double({bits:#x}ull))"


def _function(template: str) -> Callable[..., Any]:
    return lambda self, *arguments: self.define(template, *arguments)


def _at_own_width(formula: Callable[[Any, Value], Value]) -> Callable[..., Any]:
    """Return a formula that counts on how T rounds, and so must know if T is the wider."""

    def method(self: "Body", v: Value) -> Value:
        own = copy.copy(self)  # which adds to the same statements
        own.bits = 64 if self.is_widened else self.bits
        return formula(own, v)

    return method


class _Words:
    """`Words`, as C's `unsigned`."""

    def __init__(self, body: "Body") -> None:
        self.define = body.define

    def halves(self, integer: Value) -> tuple[Value, Value]:
        return self.of_number(integer), self.define("unsigned({0} >> 32)", integer)

    def of_number(self, v: Value) -> Value:
        return self.define("unsigned({0})", v)

    def add(self, a: Value, b: Value) -> Value:
        return self._joined(a, "+", b)

    def xor(self, a: Value, b: Value) -> Value:
        return self._joined(a, "^", b)

    def rotated(self, a: Value, bits: int) -> Value:
        return self.define(f"{{0}} << {bits} | {{0}} >> {32 - bits}", a)

    def upper_bits(self, a: Value, bits: int) -> Value:
        return self.define(f"T({{0}} >> {32 - bits})", a)

    def dealt(self, index: Value, seed: Sequence[Value], draw: Draw) -> Value:
        """The compiler merges the draws that a pack's elements have in common."""
        counters = (self.define(f"{{0}}.counter() + {ahead}", index) for ahead in (0, 1))
        words = [word for counter in counters for word in draw(seed, self.halves(counter))]
        return self.define("{0}.dealt({{{1}, {2}, {3}, {4}, {5}, {6}, {7}}})", index, *words[:7])

    def _joined(self, a: Value, operator: str, b: Value) -> Value:
        if isinstance(b, int):
            return self.define(f"{{0}} {operator} {b}u", a)
        return self.define(f"{{0}} {operator} {{1}}", a, b)


class Body:
    """The statements of a function whose numbers have the type T, and the `Math` that adds to them.

    Each distinct operation is computed once, into a temporary.
    """

    is_widened = False
    """Whether T is float64, whatever the `bits` of the arithmetic."""

    def __init__(self, bits: int, shared: Iterable[str] = ()) -> None:
        """`shared` are the expressions that have one value for all of a lane's elements."""
        self.bits, self._shared = bits, {*shared}
        self._temporaries: dict[str, str] = {}
        self._definitions: dict[str, tuple[str, str, tuple[Value, ...]]] = {}
        """Each temporary's expression, and the template and the operands that make it."""

    @property
    def words(self) -> _Words:
        return _Words(self)

    def define(self, template: str, *operands: Value) -> Symbol:
        own = self._temporary(template, *operands)
        if any(partner_of(operand) is not operand for operand in operands):
            own.partner = self._temporary(template, *map(partner_of, operands))
        return own

    def _temporary(self, template: str, *operands: Value) -> Symbol:
        expression = template.format(*map(code_of, operands))
        name = self._temporaries.setdefault(expression, f"t{len(self._temporaries)}")
        self._definitions.setdefault(name, (expression, template, operands))
        if all(map(self.is_shared, operands)):
            self._shared.add(name)
        return Symbol(self, name)

    def is_shared(self, value: Value) -> bool:
        return not isinstance(value, Symbol) or value.code in self._shared

    def subroutine(self, formula: Callable[..., Value], *arguments: Value) -> Symbol:
        body, places = Body(self.bits), range(len(arguments))
        result = formula(body, *(Symbol(body, f"a{i}") for i in places))
        lines = *body.lines([result]), f"return {code_of(result)};"
        text = f"[]({', '.join(f'T a{i}' for i in places)}) {{ {' '.join(lines)} }}"
        function = self._temporary("{0}", Symbol(self, text))
        listed = "".join(f", {{{i + 1}}}" for i in places)
        return self.define(f"out_of_line({{0}}{listed})", function, *arguments)

    def lines(self, results: Iterable[Value]) -> list[str]:
        """Return the statements that these values need."""
        needed, found = {*map(code_of, results)}, []
        for name, (expression, _, operands) in reversed(self._definitions.items()):
            if name in needed:
                needed.update(map(code_of, operands))
                found.append(f"const auto {name} = {expression};")
        return found[::-1]

    def indicated(self, value: Value) -> Symbol | None:
        """Return the condition, if the value is 1 where that holds and 0 elsewhere."""
        _, template, operands = self._definitions.get(code_of(value), ("", "", ()))
        is_indicator = template == _CHOICE and [*map(code_of, operands[1:])] == ["T(1.0)", "T(0.0)"]
        return operands[0] if is_indicator else None

    def rounded_to(self, v: Value, dtype: str) -> Symbol:
        return self.define(f"rounded_to<{FLOAT_TYPES[dtype]}>({{0}})", v)

    narrow = _function("T(real({0}))")
    where = _function(_CHOICE)
    fma = _function("fma({0}, {1}, {2})")
    abs = _function("fabs({0})")
    maximum, minimum = standard.maximum, standard.minimum
    sqrt = _function("sqrt({0})")
    round = _function("rint({0})")
    power_below = _function("power_below({0})")
    remainder = _function("fmod({0}, {1})")
    exp = _function("exp({0})")
    expm1 = _function("expm1({0})")
    log = _function("log({0})")
    log1p = _function("log1p({0})")
    log2 = _function("log2({0})")
    log10 = _function("log10({0})")
    atan = _function("atan({0})")
    # CUDA's own would each reduce the angle, and bring the code for large ones to every element.
    sin, cos = _at_own_width(trigonometry.sin), _at_own_width(trigonometry.cos)
    small_angle = _function("fabs({0}) > {1} ? without_turns({0}) : {0}")
    negated_if_odd = _function("negated_if_odd({0}, {1})")
    pow = _function("pow({0}, {1})")
    quick_divide = _function("quick_divide({0}, {1})")
    quick_exp = _function("quick_exp({0})")
