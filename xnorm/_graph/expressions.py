"""An elementwise function of v as a small graph, with its value and its derived gradients.

An expression is a string, so it can be hashed, compared and stored as it is:

    scale shift|add 1.0 scale;fma v t0 shift|t1

Its parameters come first, then its operations, whose values are t0, t1 and so on, then its result.
"""

import functools
import math
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias, get_args

from xnorm._graph.operations import COSTLY, OPERATIONS, UNBOUNDED, Only, Operation, Reading, Through
from xnorm._math import special
from xnorm._math.rotation import Rotation
from xnorm._math.values import Math, Value

Expression: TypeAlias = str

MAX_OPERATIONS = 256
"""In `pre` and `post` together."""
MOST_INLINED = 8
"""With more costly operations, each is a call. A compiler's time grows faster than its input."""
OUTSIDE = "outside"
"""How the parameters begin whose arrays a step's function has read, and was not passed."""

_PARAMETER = re.compile(r"((pre|post)\d+_)?[a-z]{3,}\d*", re.ASCII)
_CONSTANT = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?", re.ASCII)
_OPERATORS = ("add", "subtract", "multiply", "divide")
"""Any other operation needs a value as its first argument."""
_CHOICES = ("where", "maximum", "minimum", "clip")
"""Their slopes hold only under a condition."""


def spelled(parameters: Collection[str], lines: Collection[str], result: str) -> Expression:
    return "|".join([" ".join(parameters), ";".join(lines), result])


def parts(expression: Expression) -> tuple[list[str], list[list[str]], str]:
    """The parameters, the words of each operation, and the result."""
    names, lines, result = expression.split("|")
    return names.split(), [line.split() for line in lines.split(";") if line], result


def parameters(expression: Expression) -> list[str]:
    return expression.partition("|")[0].split()


def has(expression: Expression, operation: str) -> bool:
    return f";{operation} " in expression or f"|{operation} " in expression


def only(expression: Expression, result: str) -> Expression:
    """The part of an expression that one of its values needs."""
    names, lines, _ = parts(expression)
    needed = {result}
    for i in reversed(range(len(lines))):
        if f"t{i}" in needed:
            needed.update(lines[i][1:])
    kept = [i for i in range(len(lines)) if f"t{i}" in needed]
    renamed = {f"t{old}": f"t{new}" for new, old in enumerate(kept)}
    texts = [" ".join([renamed.get(word, word) for word in lines[i]]) for i in kept]
    return spelled([name for name in names if name in needed], texts, renamed.get(result, result))


def differentiable(expression: Expression) -> list[str]:
    """The parameters that have a gradient, since they are more than compared or conditions."""
    names, lines, result = parts(expression)
    used = [result]
    for line in lines:
        if not (OPERATIONS[line[0]].gives_condition or "seed" in OPERATIONS[line[0]].reads):
            used += line[1 + OPERATIONS[line[0]].conditions :]
    return [name for name in names if name in used]


class Node(NamedTuple):
    name: str
    operation: Operation
    arguments: list[str]
    chooses: bool
    is_steep: bool
    """Whether one of its slopes can be infinite."""


class Screen(NamedTuple):
    """Where a library's derivative may pass an operation's arguments and result. None is always."""

    arguments: list[Value]
    result: Value = None


class Gradient(NamedTuple):
    value: Value
    condition: Value = None
    """Where it passes, if not everywhere. A choice, as 0 times the NaN of a branch is not 0."""
    is_steep: bool = False
    """Whether it has passed a slope that can be infinite."""

    def settled(self, m: Math) -> Value:
        return self.value if self.condition is None else m.where(self.condition, self.value, 0.0)

    def times(self, m: Math, slope: Value, is_steep: bool) -> "Gradient":
        """0 times infinity is 0 here: a flat part passes no gradient, whatever lies beside it."""
        value, condition, was_steep = self
        if isinstance(slope, Through):
            return Gradient(slope.carried(self.settled(m)), None, was_steep)
        if isinstance(slope, Only):
            condition = slope.condition if condition is None else condition & slope.condition
            slope = slope.slope
        if type(slope) is float:
            return Gradient(value if slope == 1 else value * slope, condition, was_steep)
        product = value * slope
        zeros = [v == 0.0 for v, meets in ((value, is_steep), (slope, was_steep)) if meets]
        if zeros:
            counts = (product == product) | ~functools.reduce(operator.or_, zeros)
            if hasattr(m, "screened"):
                product = _screened(m, counts, value) * _screened(m, counts, slope)
            product = m.where(counts, product, 0.0)
        return Gradient(product, condition, was_steep or is_steep)

    def plus(self, m: Math, other: "Gradient") -> "Gradient":
        is_steep = self.is_steep or other.is_steep
        if self.condition is other.condition:
            return Gradient(self.value + other.value, self.condition, is_steep)
        either = either_of(self.condition, other.condition)
        return Gradient(self.settled(m) + other.settled(m), either, is_steep)


def either_of(p: Value, q: Value) -> Value:
    return None if p is None or q is None else p | q


def _screened(m: Any, condition: Value, v: Value) -> Value:
    """Only a `Math` whose library may differentiate it has `screened`."""
    return m.screened(condition, v) if condition is not None and hasattr(m, "screened") else v


class Graph:
    """A parsed expression. It may come from a file, so nothing in it is taken on trust."""

    def __init__(self, expression: Expression) -> None:
        if not isinstance(expression, str) or expression.count("|") != 2:
            raise _damaged("three parts", expression)
        self.parameters, lines, self.result = parts(expression)
        known = {"v"}
        for name in self.parameters:
            if not _PARAMETER.fullmatch(name) or name in known:
                raise _damaged("a new parameter", name)
            known.add(name)
        if len(lines) > MAX_OPERATIONS:
            raise _damaged(f"at most {MAX_OPERATIONS} operations", len(lines))
        self.nodes: list[Node] = []
        self._constants: dict[str, float] = {}
        self._calls_costly = sum(words[0] in COSTLY for words in lines if words) > MOST_INLINED
        self.is_long = self._calls_costly or len(lines) > 8 * MOST_INLINED
        """Whether a kernel should hold one copy of it, and not one for each element in flight."""
        self._of_v, self._unbounded = {"v"}, set[str]()
        for i, words in enumerate(lines):
            self.nodes.append(self._node(f"t{i}", words, known))
            known.add(f"t{i}")
        if self.result not in known:
            raise _damaged("a result", self.result)
        self.conditions = {node.name for node in self.nodes if node.operation.gives_condition}
        self.read_as: dict[Reading, list[str]] = {reading: [] for reading in get_args(Reading)}
        self.read_as["value"].append(self.result)
        self.rotations: list[Rotation] = []
        for node, words in zip(self.nodes, lines, strict=True):
            reads = node.operation.reads
            for i, name in enumerate(node.arguments):
                self.read_as[reads[i] if reads else "value"].append(name)
            if "table" in reads:
                self.rotations.append(self._rotation(*words))
        if others := set(self.read_as["quarter"]).difference(self.parameters):
            raise _damaged("a seed among the parameters", min(others))
        self.is_random = bool(self.read_as["seed"] or self.read_as["quarter"])
        is_costly = self.is_random or any(words[0] in COSTLY for words in lines)
        self.is_light = len(lines) <= MOST_INLINED and not is_costly

    def value(self, m: Math, at: Mapping[str, Value], v: Value) -> Value:
        """The result, where `at` has the parameters by name."""
        return self._number(m, self._evaluated(m, at, v)[0], self.result)

    def gradients(
        self, m: Math, at: Mapping[str, Value], v: Value, gradient: Value, wanted: Collection[str]
    ) -> dict[str, Value]:
        """From the result's gradient, those that are wanted of v and the parameters."""
        return self.carried_back(m, *self._evaluated(m, at, v), gradient, wanted)

    def computed_from(self, names: Collection[str]) -> set[str]:
        """These names, and those of all the values that depend on one of them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.arguments):
                found.add(node.name)
        return found

    def carried_back(
        self,
        m: Math,
        values: Mapping[str, Value],
        inputs: Mapping[str, list[Value]],
        gradient: Value,
        wanted: Collection[str],
    ) -> dict[str, Value]:
        leading, found = self.computed_from(wanted), {self.result: Gradient(gradient)}
        for node in reversed(self.nodes):
            if node.name not in found:
                continue
            value, condition, is_steep = found[node.name]
            arriving = Gradient(_screened(m, condition, value), condition, is_steep)
            for name, slope in zip(node.arguments, node.operation.slopes, strict=True):
                if slope and name in leading:
                    by = slope(m, values[node.name], *inputs[node.name])
                    part = arriving.times(m, by, node.is_steep)
                    found[name] = found[name].plus(m, part) if name in found else part
        # A gradient that passes nowhere is 0, but still has its place in a library's graph.
        return {
            name: (found.get(name) or Gradient(gradient, gradient > math.inf)).settled(m)
            for name in wanted
        }

    def _evaluated(
        self, m: Any, at: Mapping[str, Value], v: Value, screens: Mapping[str, Screen] | None = None
    ) -> tuple[dict[str, Value], dict[str, list[Value]]]:
        """Each value, and each operation's arguments.

        Where a library may differentiate this, a second pass applies the `Math`'s screens.
        """
        values = {"v": v, **self._constants, **{name: at[name] for name in self.parameters}}
        inputs = {}
        for node in self.nodes:
            arguments = self._arguments(m, values, node)
            if screen := screens and screens.get(node.name):
                arguments = [*map(functools.partial(_screened, m), screen.arguments, arguments)]
            arguments = [at, *arguments] if node.operation.reads else arguments
            value, inputs[node.name] = node.operation.value(m, *arguments), arguments
            values[node.name] = _screened(m, screen.result, value) if screen else value
        if screens is None and hasattr(m, "screens"):
            arrays = ["v", *[name for name in self.parameters if name in at]]
            if screens := m.screens(self, arrays, values, inputs):
                return self._evaluated(m, at, v, screens)
        return values, inputs

    def _arguments(self, m: Math, values: Mapping[str, Value], node: Node) -> list[Value]:
        count = node.operation.conditions
        return [
            *(
                values[n] if n in self.conditions else values[n] != 0.0
                for n in node.arguments[:count]
            ),
            *(self._number(m, values, name) for name in node.arguments[count:]),
        ]

    def _number(self, m: Math, values: Mapping[str, Value], name: str) -> Value:
        return special.indicator(m, values[name]) if name in self.conditions else values[name]

    def _rotation(self, operation: str, _: str, cos: str, sin: str, width: str) -> Rotation:
        if not 0 <= (number := self._constants.get(width, -1)) < 2**53 or number % 2:
            raise _damaged("an even width", width)
        return Rotation(operation == "rotate_interleaved", int(number), (cos, sin))

    def _node(self, name: str, words: list[str], known: set[str]) -> Node:
        operation, arguments = OPERATIONS.get(words[0]) if words else None, words[1:]
        if operation is None or len(arguments) != len(operation.slopes):
            raise _damaged("an operation", " ".join(words))
        for word in set(arguments) - known:
            if not _CONSTANT.fullmatch(word):
                raise _damaged("an argument", word)
            self._constants[word] = float(word)
        needed = arguments[: max(1, operation.conditions)]
        if known.isdisjoint(arguments) or not (words[0] in _OPERATORS or known.issuperset(needed)):
            raise _damaged("an operation on a value", " ".join(words))
        if not self._of_v.isdisjoint(arguments):
            self._of_v.add(name)
        is_product = words[0] in ("multiply", "fma")
        grows = words[0] in UNBOUNDED or (is_product and self._of_v.issuperset(arguments[:2]))
        takes_large = not self._unbounded.isdisjoint(arguments)
        if grows or takes_large:
            self._unbounded.add(name)
        is_steep = words[0] in UNBOUNDED or (is_product and takes_large)
        if self._calls_costly and words[0] in COSTLY:
            operation = in_subroutines(operation)
        return Node(name, operation, arguments, words[0] in _CHOICES, is_steep)


def in_subroutines(operation: Operation) -> Operation:
    def called(formula: Any) -> Any:
        return formula and (lambda m, *arguments: m.subroutine(formula, *arguments))

    return Operation(called(operation.value), tuple(map(called, operation.slopes)))


def _damaged(need: str, got: object) -> ValueError:
    cause = "a stored step is damaged, or comes from a later xnorm"
    return ValueError(f"{cause}: expected {need}, got {got!r:.80}")


graph = functools.lru_cache(maxsize=1024)(Graph)
