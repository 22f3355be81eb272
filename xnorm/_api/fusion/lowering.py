"""From the lines of a trace to a `GraphFunction`. It is done once for the same lines and shapes."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xnorm._api.fusion.built_ins import BuiltIn
from xnorm._api.fusion.errors import refusal
from xnorm._api.fusion.integers import integers_of
from xnorm._core import call_graph, dtypes, geometry, overlap, process
from xnorm._core.functions import Function
from xnorm._core.graph_function import Axes, GraphFunction, Port
from xnorm._core.grouping import GROUP
from xnorm._core.plan import CACHES, MOST_BLUEPRINTS
from xnorm._graph import shapes
from xnorm._graph.nodes import Labels, Node, NodeGraph
from xnorm._graph.operations import HALF_POWERS, OPERATIONS
from xnorm._graph.shapes import REDUCTIONS, VIEWS, Input, Line, category
from xnorm._graph.statistics import Slices

MOST_ARRAYS, MOST_NUMBERS, MOST_REDUCTIONS = 32, 128, 32
"""The limits of one function, and so of its kernels, whose parameters on CUDA have 4 KiB."""
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_STORED_AS = {"bool": "uint8", "int8": "int8", "uint8": "uint8"}
"""Any other integer is stored in the arithmetic dtype. Its library then casts it."""


class Source(NamedTuple):
    """Where an input of the graph comes from: an array of the trace, or a part of one."""

    array: str
    part: tuple[Any, ...] | None


class Program:
    """A trace's results as a function of the arrays and numbers that they need."""

    def __init__(
        self,
        function: Function,
        dialect: Any,
        texts: tuple[str, ...],
        inputs: tuple[Input, ...],
        numbers: tuple[str, ...],
        built_ins: tuple[BuiltIn, ...],
        results: tuple[str, ...],
    ) -> None:
        self._function, self._built_ins, self.results = function, built_ins, results
        self._is_torch = getattr(dialect.module, "__name__", None) == "torch"
        self.described = described = shapes.describe(texts, inputs, dialect)
        self.lines, wanted = _needed(texts, results)
        used = [word for word in described if word in wanted]
        self.dtypes = {word: self._dtype_of(word, dialect) for word in used}
        self._weak = {word for word in used if isinstance(described[word].dtype, type)}

        self.numbers = tuple(word for word in numbers if word in wanted)
        read = {word for line in self.lines.values() if not _is_part(line) for word in line.words}
        arrays = [name for name, _ in inputs if name not in numbers]
        self.sources = {name: Source(name, None) for name in arrays if name in {*read, *results}}
        for word, line in self.lines.items():
            if _is_part(line):
                index = shapes.index_of(line.literals)  # With `...`, one element is an array too.
                self.sources[word] = Source(line.words[0], index + (...,) * (... not in index))
        if not self.sources:  # A kernel needs an array, which gives it a device.
            self.sources[arrays[0]] = Source(arrays[0], None)
            self.dtypes[arrays[0]] = self._dtype_of(arrays[0], dialect)
        self._check_limits()

        # An integer that is returned as it came passes through floats too.
        passed = {word: Line("like", (), (word,)) for word in results if word not in self.lines}
        self.integers = integers_of(passed | self.lines, described, self.dtypes)
        floats = [self.dtypes[word] for word in used if word not in self._weak or word in results]
        floats += [one.call.recipe.arithmetic for one in built_ins]
        self.arithmetic = "float64" if "float64" in floats else "float32"
        self.is_plain = not self.integers and all(category(self.dtypes[w]) == 2 for w in results)
        """Whether `graph_function` gives the results as they are, whatever the values."""
        has_parts = any(source.part for source in self.sources.values())
        self.pick_arrays = self._with_parts if has_parts else _picker(tuple(self.sources))
        self.pick_numbers = _picker(self.numbers)
        self.shapes = {word: described[word].shape for word in results}
        self.no_buffers = (None,) * len(results)
        self._lowered: dict[str, GraphFunction] = {}
        self.graph_function = self.in_arithmetic(self.arithmetic)

    def for_values(self, arrays: Mapping[str, Any], numbers: Mapping[str, Any]) -> GraphFunction:
        """Return the function that computes these values' integers exactly."""
        if self.integers and self.integers.arithmetic(arrays, numbers) == "float64":
            return self.in_arithmetic("float64")
        return self.graph_function

    def in_arithmetic(self, arithmetic: str) -> GraphFunction:
        with process.preparing:
            if arithmetic not in self._lowered:
                self._lowered[arithmetic] = self.lowered(NodeGraph(arithmetic))
            return self._lowered[arithmetic]

    @functools.cached_property
    def apart(self) -> dict[str, bool]:
        """The arrays that are read only by slices that do not meet, and whether those cover it."""
        views: dict[str, list[Any]] = {}
        for name, part in self.sources.values():
            if name not in self.sources:
                shape = self.described[name].shape
                strides = geometry.dense_strides(shape, 1, range(len(shape)))
                unread = overlap.footprint(1, shape, strides, 1)
                views.setdefault(name, []).append(unread[part])
        return {
            name: sum(view.size for view in each) == math.prod(self.described[name].shape)
            for name, each in views.items()
            if not any(itertools.starmap(overlap.overlap, itertools.combinations(each, 2)))
        }

    def _with_parts(self, arrays: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple([arrays[n][part] if part else arrays[n] for n, part in self.sources.values()])

    def _dtype_of(self, word: str, dialect: Any) -> str:
        dtype = self.described[word].dtype
        if isinstance(dtype, type) and word not in self.results:
            return _NUMBERS[dtype]
        name = dtypes.name_of(dialect.dtype(dtype) if isinstance(dtype, type) else dtype)
        line = self.lines.get(word)
        is_read = line is None or line.operation in (*VIEWS, "slice")
        takes = dtypes.OF_X if is_read and word not in self.results else None
        if name not in (takes or (*dtypes.FLOATS, *dtypes.INTEGERS)):
            advice = "xnorm.elementwise can quantize its result" if "float8" in name else "cast it"
            raise refusal(word, f"a fused function cannot compute in {name}: {advice}")
        return name

    def _check_limits(self) -> None:
        reductions = sum(line.operation in (*REDUCTIONS, "call") for line in self.lines.values())
        for count, most, kind in (
            (len(self.sources) + len(self.results), MOST_ARRAYS, "arrays, with its results"),
            (len(self.numbers), MOST_NUMBERS, "numbers"),
            (reductions, MOST_REDUCTIONS, "reductions"),
        ):
            if count > most:
                need = f"a fused function may have at most {most} {kind}"
                raise ValueError(f"{need}, got {count}: fuse its parts one by one")

    def lowered(self, m: NodeGraph) -> GraphFunction:
        nodes = {word: m.number(word) for word in self.numbers}
        nodes |= {word: m.input(word, self._labels(word)) for word in self.sources}
        inputs = {
            word: Port(nodes[word], self._axes(word), self.dtypes[word]) for word in self.sources
        }
        for word, line in self.lines.items():
            if not _is_part(line):
                given = [nodes[one] if one in nodes else m.node(float(one)) for one in line.words]
                nodes[word] = self._node(m, word, line, given)
        outputs = {}
        for i, word in enumerate(self.results):
            node, dtype = nodes[word], self.dtypes[word]
            if node.operation == f"to_{dtype}":  # The store rounds.
                node = node.arguments[0]
            if category(dtype) < 2:
                node, dtype = m.held(m.as_number(node)), _STORED_AS.get(dtype, m.arithmetic)
            name = f"out[{i}]" if len(self.results) > 1 else "out"
            outputs[name] = Port(node, self._axes(word), dtype)
        words = [*self.sources, *self.lines]
        sizes = dict(label for word in words for label in self.described[word].labels)
        return GraphFunction(self._function, m, sizes, inputs, self.numbers, outputs)

    def _node(self, m: NodeGraph, word: str, line: Line, given: list[Node]) -> Node:
        (operation, literals, words), labels, v = line, self._labels(word), given[0]
        if operation == "call":
            return self._of_built_in(m, line, given)
        if operation in REDUCTIONS:
            over = self._labels(words[0]) - labels
            if operation in ("max", "min") and 0 in [
                label.size for label in self.described[words[0]].labels if label.number in over
            ]:
                raise refusal(word, f"{operation} of no elements has no value", ValueError)
            v = m.broadcast(m.as_number(v), over | labels)
            return getattr(Slices(m, over), operation)(v, *given[1:])  # type: ignore[no-any-return]
        if operation == "detach":
            return m.held(m.as_number(v))
        if operation in (*VIEWS, "like"):
            # The reshape of an empty array has labels of its own.
            v = v if v.labels - {GROUP} <= labels else m.node(0.0)
            return v if labels <= v.labels else m.broadcast(m.as_number(v), labels)
        if operation == "astype":
            return _cast(m, v, self.dtypes[words[0]], self.dtypes[word])
        if operation == "pow" and literals:
            v, exponent = m.as_number(v), float(literals[0])
            is_rsqrt = exponent == -0.5 and self._is_torch  # Its own differs at -0 and -inf.
            return m.broadcast(m.apply("rsqrt", v) if is_rsqrt else _power(m, v, exponent), labels)
        if OPERATIONS[operation].gives_condition:
            # A library rounds a number to the dtype of the floats that it is compared with.
            strong = [self.dtypes[one] for one in words if one in self.dtypes.keys() - self._weak]
            if len(strong) == 1 and strong[0] in dtypes.FLOATS:
                pairs = zip(words, given, strict=True)
                given = [m.rounded_to(v, strong[0]) if w in self._weak else v for w, v in pairs]
            return m.apply(operation, *given)
        v = m.apply(operation, *given)
        return v != 0.0 if self.dtypes[word] == "bool" else v  # True + True is True.

    def _of_built_in(self, m: NodeGraph, line: Line, given: list[Node]) -> Node:
        found = self._built_ins[int(line.literals[0])]
        roles = (*found.arrays, *found.call.request.scalars())
        named = {role: m.as_number(v) for role, v in zip(roles, given, strict=True)}
        return call_graph.outputs_of(found.call, m, named, self._axes(line.words[0]))[
            line.literals[1]
        ]

    def _axes(self, word: str) -> Axes:
        return tuple(tuple(label.number for label in axis) for axis in self.described[word].axes)

    def _labels(self, word: str) -> Labels:
        return frozenset(label.number for label in self.described[word].labels)


program = functools.lru_cache(maxsize=MOST_BLUEPRINTS)(Program)
CACHES.append(program)


def _needed(texts: tuple[str, ...], results: tuple[str, ...]) -> tuple[dict[str, Line], set[str]]:
    """Return the lines that the results need, by their words, and all the words in those."""
    wanted, lines = {*results}, {}
    for i in reversed(range(len(texts))):
        if f"t{i}" in wanted:
            line = shapes.parsed(texts[i])
            # The second word of `like` gives only a shape and a dtype.
            lines[f"t{i}"] = line._replace(words=line.words[:1]) if line[0] == "like" else line
            wanted.update(lines[f"t{i}"].words)
    return dict(reversed(lines.items())), wanted


def _is_part(line: Line) -> bool:
    return line.operation == "slice"


def _picker(names: tuple[str, ...]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) == 1:
        return lambda values, name=names[0]: (values[name],)  # type: ignore[misc]
    return operator.itemgetter(*names) if names else lambda values: ()


def _cast(m: NodeGraph, v: Node, given: str, wanted: str) -> Node:
    if wanted == "bool":
        return m.as_number(v) != 0.0
    if category(wanted) == 1:
        return m.apply("trunc", v) + 0.0 if category(given) == 2 else m.as_number(v)
    return m.rounded_to(v, wanted)


def _power(m: NodeGraph, v: Node, exponent: float) -> Node:
    if exponent in HALF_POWERS:
        return m.apply(HALF_POWERS[exponent], v)
    if exponent < 0:
        return _power(m, m.apply("reciprocal", v), -exponent)
    if exponent == 1:
        return v
    square = m.apply("square", _power(m, v, math.floor(exponent / 2)))
    return square * v if exponent % 2 else square
