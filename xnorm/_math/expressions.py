"""An elementwise function of v as a small graph, with its value and its derived gradients.

An expression is a string, so it can be hashed, compared and stored as it is:

    scale shift|add 1.0 scale;fma v t0 shift|t1

Its parameters come first, then its operations, whose values are t0, t1 and so on, then its result.
"""

import functools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias, get_args

from xnorm._math import special
from xnorm._math.operations import OPERATIONS, Only, Operation, Reading, Through
from xnorm._math.rotation import Rotation
from xnorm._math.values import Math, Value

Expression: TypeAlias = str

MAX_OPERATIONS = 256
"""In `pre` and `post` together."""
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


def differentiable(expression: Expression) -> list[str]:
    """The parameters that have a gradient, since they are more than compared or conditions."""
    names, lines, result = parts(expression)
    used = [result]
    for line in lines:
        if not (OPERATIONS[line[0]].gives_condition or "seed" in OPERATIONS[line[0]].reads):
            used += line[1 + OPERATIONS[line[0]].conditions :]
    return [name for name in names if name in used]


class _Node(NamedTuple):
    name: str
    operation: Operation
    arguments: list[str]
    chooses: bool


class _Gradient(NamedTuple):
    value: Value
    condition: Value = None
    """Where it passes, if not everywhere. A choice, as 0 times the NaN of a branch is not 0."""

    def settled(self, m: Math) -> Value:
        return self.value if self.condition is None else m.where(self.condition, self.value, 0.0)

    def times(self, m: Math, slope: Value) -> "_Gradient":
        value, condition = self
        if isinstance(slope, Through):
            return _Gradient(slope.carried(self.settled(m)))
        if isinstance(slope, Only):
            condition = slope.condition if condition is None else condition & slope.condition
            slope = slope.slope
        return _Gradient(value if type(slope) is float and slope == 1 else value * slope, condition)

    def plus(self, m: Math, other: "_Gradient") -> "_Gradient":
        if self.condition is other.condition:
            return _Gradient(self.value + other.value, self.condition)
        either = _either(self.condition, other.condition)
        return _Gradient(self.settled(m) + other.settled(m), either)


def _either(p: Value, q: Value) -> Value:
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
        self._nodes: list[_Node] = []
        self._constants: dict[str, float] = {}
        for i, words in enumerate(lines):
            self._nodes.append(self._node(f"t{i}", words, known))
            known.add(f"t{i}")
        if self.result not in known:
            raise _damaged("a result", self.result)
        self._conditions = {node.name for node in self._nodes if node.operation.gives_condition}
        self.read_as: dict[Reading, list[str]] = {reading: [] for reading in get_args(Reading)}
        self.read_as["value"].append(self.result)
        self.rotations: list[Rotation] = []
        for node, words in zip(self._nodes, lines, strict=True):
            reads = node.operation.reads
            for i, name in enumerate(node.arguments):
                self.read_as[reads[i] if reads else "value"].append(name)
            if "table" in reads:
                self.rotations.append(self._rotation(*words))
        if others := set(self.read_as["quarter"]).difference(self.parameters):
            raise _damaged("a seed among the parameters", min(others))
        self.is_random = bool(self.read_as["seed"] or self.read_as["quarter"])

    def value(self, m: Math, at: Mapping[str, Value], v: Value) -> Value:
        """The result, where `at` has the parameters by name."""
        return self._number(m, self._evaluated(m, at, v)[0], self.result)

    def gradients(
        self, m: Math, at: Mapping[str, Value], v: Value, gradient: Value, wanted: Collection[str]
    ) -> dict[str, Value]:
        """From the result's gradient, those that are wanted of v and the parameters."""
        (values, inputs), leading = self._evaluated(m, at, v), set(wanted)
        for node in self._nodes:
            if not leading.isdisjoint(node.arguments):
                leading.add(node.name)
        found = {self.result: _Gradient(gradient)}
        for node in reversed(self._nodes):
            if node.name not in found:
                continue
            value, condition = found[node.name]
            arriving = _Gradient(_screened(m, condition, value), condition)
            for name, slope in zip(node.arguments, node.operation.slopes, strict=True):
                if slope and name in leading:
                    part = arriving.times(m, slope(m, values[node.name], *inputs[node.name]))
                    found[name] = found[name].plus(m, part) if name in found else part
        # A gradient that passes nowhere is 0, but still has its place in a library's graph.
        return {
            name: (found.get(name) or _Gradient(gradient, gradient > math.inf)).settled(m)
            for name in wanted
        }

    def _evaluated(
        self, m: Math, at: Mapping[str, Value], v: Value, used: Mapping[str, Value] | None = None
    ) -> tuple[dict[str, Value], dict[str, list[Value]]]:
        """Each value, and each operation's arguments.

        A library that differentiates this would multiply a branch's gradient of 0 by its slope,
        which may be NaN. So there a second pass screens what is `used` only under a condition.
        """
        values = {"v": v, **self._constants, **{name: at[name] for name in self.parameters}}
        inputs = {}
        for node in self._nodes:
            arguments, count = self._arguments(m, values, node), node.operation.conditions
            if used and node.name in used:
                arguments[count:] = [_screened(m, used[node.name], a) for a in arguments[count:]]
            arguments = [at, *arguments] if node.operation.reads else arguments
            values[node.name], inputs[node.name] = node.operation.value(m, *arguments), arguments
        if used is None and hasattr(m, "screened") and (used := self._used(m, values, inputs)):
            return self._evaluated(m, at, v, used)
        return values, inputs

    def _used(
        self, m: Math, values: Mapping[str, Value], inputs: Mapping[str, list[Value]]
    ) -> dict[str, Value]:
        """For each operation that a gradient reaches only under a condition, that condition."""
        used: dict[str, Value] = {self.result: None}
        for node in reversed(self._nodes):
            if node.name not in used or node.operation.gives_condition:
                continue
            if node.operation.reads:  # An element's partner may be used where it is not.
                used[node.name] = None
            count = node.operation.conditions
            for name, slope in [*zip(node.arguments, node.operation.slopes, strict=True)][count:]:
                if name not in inputs or name in self._conditions:
                    continue
                where = used[node.name]
                if slope is None:
                    where = values[name] < values[name]  # nowhere
                elif node.chooses:
                    taken = slope(m, values[node.name], *inputs[node.name]).condition
                    where = taken if where is None else where & taken
                used[name] = _either(used[name], where) if name in used else where
        return {name: where for name, where in used.items() if where is not None}

    def _arguments(self, m: Math, values: Mapping[str, Value], node: _Node) -> list[Value]:
        count = node.operation.conditions
        return [
            *(
                values[n] if n in self._conditions else values[n] != 0.0
                for n in node.arguments[:count]
            ),
            *(self._number(m, values, name) for name in node.arguments[count:]),
        ]

    def _number(self, m: Math, values: Mapping[str, Value], name: str) -> Value:
        return special.indicator(m, values[name]) if name in self._conditions else values[name]

    def _rotation(self, operation: str, _: str, cos: str, sin: str, width: str) -> Rotation:
        if not 0 <= (number := self._constants.get(width, -1)) < 2**53 or number % 2:
            raise _damaged("an even width", width)
        return Rotation(operation == "rotate_interleaved", int(number), (cos, sin))

    def _node(self, name: str, words: list[str], known: set[str]) -> _Node:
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
        return _Node(name, operation, arguments, words[0] in _CHOICES)


def _damaged(need: str, got: object) -> ValueError:
    cause = "a stored step is damaged, or comes from a later xnorm"
    return ValueError(f"{cause}: expected {need}, got {got!r:.80}")


graph = functools.lru_cache(maxsize=1024)(Graph)
