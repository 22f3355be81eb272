"""The recipe of a graph whose reductions all run over one kind of slice.

Its text has the operations, whose values are t0, t1 and so on, and then each output's value:

    abs x;sum t0;divide x t1|out=t2 statistic0=t1

Reductions that wait for no other make a round. What follows from them, from numbers and from the
`given` arrays alone is found once for each slice, and the rest for each element.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xnorm._graph.expressions import in_subroutines
from xnorm._graph.nodes import NODE_OPERATIONS, Node, needed
from xnorm._graph.operations import COSTLY
from xnorm._graph.recipe import At, Named, Placed, Recipe, Round
from xnorm._graph.statistics import FOUND_ANYWAY, STATISTICS
from xnorm._math import special
from xnorm._math.measuring import Term
from xnorm._math.reductions import Reduction, Together, Total, Values
from xnorm._math.values import Math, Value

_ELEMENTARY = (COSTLY | {"quick_exp"}) - {"divide", "reciprocal", "sqrt", "rsqrt"}
"""The operations that take tens of instructions."""
_MOST_INLINED = 12
_MOST_UNROLLED = 192
_OPERATORS = ("add", "subtract", "multiply", "divide", "quick_divide")
"""Any other operation needs a value as its first argument."""


def spelled(outputs: Mapping[str, Node], names: Mapping[Node, str], is_online: bool = False) -> str:
    """Return the text that computes the outputs from the nodes with names.

    If `is_online`, a sum of exponentials does not wait for their maximum. That costs a second
    exponential for each element, and suits slices that are too long to be read twice.
    """
    words, lines = dict(names), dict[str, str]()

    def line(operation: str, *arguments: str) -> str:
        return lines.setdefault(" ".join([operation, *arguments]), f"t{len(lines)}")

    for node in needed(outputs.values(), names.__contains__):
        if node in names:
            continue
        if node.operation == "constant":
            words[node] = repr(node.note)
        elif node.operation == "same":
            words[node] = words[node.arguments[0]]
        elif is_online and (shifted := _shifted_exponentials(node, names)):
            v, shift = (words[one] for one in shifted)
            factor = line("exp", line("subtract", line("max", v), shift))
            words[node] = line("multiply", line("exponentials", v), factor)
        else:
            words[node] = line(node.operation, *[words[one] for one in node.arguments])
    return f"{';'.join(lines)}|{' '.join(f'{name}={words[v]}' for name, v in outputs.items())}"


def _shifted_exponentials(node: Node, names: Collection[Node]) -> tuple[Node, ...]:
    """If the node is the sum of exp(v − shift), and the shift waits for max(v), return both."""
    inner = node
    for operation in ("sum", "exp", "subtract"):
        if inner.operation != operation or inner in names:
            return ()
        found, inner = inner.arguments, inner.arguments[0]
    v, shift = found
    before = needed([shift], lambda one: one in names or one.over is not None)
    tops = [one for one in before if one.operation == "max" and one not in names]
    is_shared = shift.labels.isdisjoint(node.over or ())
    return found if is_shared and any(top.arguments[0] is v for top in tops) else ()


class _Line(NamedTuple):
    operation: str
    words: tuple[str, ...]
    after: int
    """How many rounds it waits for."""
    by_element: bool


@dataclass(frozen=True, kw_only=True)
class GraphRecipe(Recipe):
    """A kernel may run one round alone, for a piece of each slice.

    It leaves round R's summary in the arrays `pieceR_0`, `pieceR_1` and so on, if it has those. It
    takes a whole slice's from `wholeR_0` and the rest. `summaries` says how many there are.
    """

    text: str
    by_slice: tuple[str, ...] = ()
    """The arrays with a value for each slice, be they read or written."""
    finds_gradients: bool = False
    label: str = "fused"

    @property
    def name(self) -> str:
        return self.label

    @property
    def backward(self) -> bool:
        return self.finds_gradients

    @functools.cached_property
    def stored(self) -> tuple[str, ...]:
        return tuple(name for name in self._outputs if name not in (*self.summed, *self.by_slice))

    def last_pass(self, m: Math, at: At) -> dict[str, Term]:
        values = self._values(m, at, "x")
        terms: dict[str, Term] = {
            name: (values.number(self._outputs[name]),) for name in self.stored
        }
        return terms | {name: values.term(self._outputs[name]) for name in self.summed}

    @functools.cached_property
    def integers(self) -> tuple[str, ...]:
        seeds = [
            line.words[0] for line in self._lines.values() if line.operation == "uniform_by_array"
        ]
        return tuple(n for n in dict.fromkeys(["index", "first_index", *seeds]) if n in self.arrays)

    @property
    def is_long(self) -> bool:
        return self._calls_costly or len(self._lines) > _MOST_UNROLLED

    @functools.cached_property
    def measured_arrays(self) -> tuple[str, ...]:
        read = {self.source}.union(*(one.reads for one in self.rounds))
        return tuple(sorted(read & self.arrays))

    @functools.cached_property
    def summaries(self) -> tuple[Together, ...]:
        """The reductions of each round of the whole graph."""
        return tuple(Together(tuple(part for part, _ in parts)) for parts in self._parts)

    @functools.cached_property
    def rounds(self) -> tuple[Round, ...]:
        found = [self._round(0)] if self._settled_in(0) else []
        for number in range(1, len(self._parts) + 1):
            found.append(self._round(number))
            if f"piece{number - 1}_0" in self.arrays:
                break
        return tuple(found)

    def _round(self, number: int) -> Round:
        """Round 0 reads nothing. It settles what the first reading needs of the `given` arrays."""
        settle = functools.partial(self._settle, number)
        fields = tuple(self._field(w) for w in self._settled_in(number) if w in self._fields)
        if not number or f"whole{number - 1}_0" in self.arrays:
            return Round(f"round{number}", settle, fields)
        is_last, reads = f"piece{number - 1}_0" in self.arrays, self._reads(number)
        return Round(
            f"round{number}",
            settle,
            () if is_last else fields,
            self.summaries[number - 1],
            functools.partial(self._element, number),
            tuple(sorted(map(self._field, reads))),
            () if is_last else self._kept(number),
        )

    def _reads(self, number: int) -> set[str]:
        """Return the arrays and fields that a round reads. One is an array of floats."""
        words = [word for _, own in self._parts[number - 1] for word in own]
        computed = self._by_element(words)
        reads = {*words}.union(*(self._lines[word].words for word in computed))
        reads |= {*self.integers} if any(self._is_random(word) for word in computed) else set()
        reads = {word for word in reads if word in self.arrays or word in self._fields}
        return reads if reads - {*self._fields, *self.integers} else reads | {"x"}

    def _element(self, number: int, m: Math, at: At) -> Values:
        floats = self._reads(number) - {*self._fields, *self.integers}
        values, found = self._values(m, at, "x" if "x" in floats else min(floats)), list[Values]()
        for part, (word, *mask) in self._parts[number - 1]:
            own = values.term(word) if part == Total("sum") else (values.number(word),)
            found.append((*own, *map(values.condition, mask[:1]), *map(values.number, mask[1:])))
        for word in self._kept(number):
            at[word] = values.number(word)
        return found

    def _settle(self, number: int, m: Math, at: At, summary: Values) -> Named:
        if f"piece{number - 1}_0" in self.arrays:
            return {f"piece{number - 1}_{i}": v for i, v in enumerate(summary)}
        values = self._values(m, at, "length", number)
        if number:
            reduction = self.summaries[number - 1]
            summary = summary or [at[f"whole{number - 1}_{i}"] for i in range(len(reduction.empty))]
            values.summaries = dict(
                zip(self._parts[number - 1], reduction.each(summary), strict=True)
            )
        words = self._settled_in(number)
        found = {self._field(word): values.number(word) for word in words if word in self._fields}
        outputs = {name: word for name, word in self._outputs.items() if name in self.by_slice}
        return found | {
            name: values.number(word) for name, word in outputs.items() if word in words
        }

    def _values(self, m: Math, at: At, like: str, number: int | None = None) -> "_Values":
        """`like` names a value of the place's own type. A slice has its round's number."""
        known = {w for w in self._fields if number is None or self._round_of(w) < number}
        return _Values(self, m, at, like, known)

    @functools.cached_property
    def _parsed(self) -> tuple[dict[str, _Line], dict[str, str]]:
        """The lines that the outputs among `arrays` need, and each of those outputs' word."""
        texts, _, named = self.text.partition("|")
        pairs = (pair.split("=") for pair in named.split())
        outputs = {name: word for name, word in pairs if name in self.arrays}
        rows = {f"t{i}": text.split() for i, text in enumerate(texts.split(";")) if text}
        is_stage = any(name.startswith("piece") for name in self.arrays)
        wanted = {*rows} if is_stage or "whole0_0" in self.arrays else {*outputs.values()}
        for name in reversed(rows):
            wanted.update(rows[name][1:] if name in wanted else ())
        rows = {name: row for name, row in rows.items() if name in wanted}
        taken = {
            (STATISTICS[op].reduction, word) for op, word, *_ in rows.values() if op in STATISTICS
        }
        lines: dict[str, _Line] = {}
        for name, (operation, *words) in rows.items():
            if (other := FOUND_ANYWAY.get(operation)) and (
                STATISTICS[other].reduction,
                words[0],
            ) in taken:
                operation = other
            after = max([lines[word].after for word in words if word in lines], default=0)
            if operation in STATISTICS:
                own = words[: STATISTICS[operation].elements]
                read_after = max([lines[word].after for word in own if word in lines], default=0)
                lines[name] = _Line(operation, (*words,), max(after, read_after + 1), False)
                continue
            by_element = bool(NODE_OPERATIONS[operation].reads) or any(
                lines[word].by_element if word in lines else self._spans_slice(word)
                for word in words
            )
            lines[name] = _Line(operation, (*words,), after, by_element)
        return lines, outputs

    def _spans_slice(self, word: str) -> bool:
        return word not in (*self.by_slice, *self.scalars) and not _is_constant(word)

    @property
    def _lines(self) -> dict[str, _Line]:
        return self._parsed[0]

    @property
    def _outputs(self) -> dict[str, str]:
        return self._parsed[1]

    @functools.cached_property
    def _parts(self) -> list[list[tuple[Reduction, tuple[str, ...]]]]:
        """For each round, its distinct reductions, each with the words of an element's values."""
        rounds: dict[int, dict[tuple[Reduction, tuple[str, ...]], None]] = {}
        for line in self._lines.values():
            if line.operation in STATISTICS:
                rounds.setdefault(line.after, {})[_part_of(line)] = None
        return [[*rounds[number]] for number in sorted(rounds)]

    @functools.cached_property
    def _of_slices(self) -> set[str]:
        """The words that differ between slices, and not within one."""
        found = {*self.by_slice}
        for word, line in self._lines.items():
            if not line.by_element and (line.after or not found.isdisjoint(line.words)):
                found.add(word)
        return found

    @functools.cached_property
    def _fields(self) -> set[str]:
        """Those of `_of_slices` that an element or a later round's settling needs."""
        read = {
            self._outputs[name] for name in (*self.stored, *self.summed) if name in self._outputs
        }
        for line in self._lines.values():
            count = STATISTICS[line.operation].elements if line.operation in STATISTICS else 0
            read.update(line.words if line.by_element else line.words[:count])
            read.update(w for w in line.words if 0 < self._after(w) < line.after)
        return read & self._of_slices

    def _round_of(self, word: str) -> int:
        """Return the round that settles a word. Round 0 is spared where a later one is in time."""
        if self._after(word) or not self._parts:
            return self._after(word)
        return int(word not in self._first_reads)

    @functools.cached_property
    def _first_reads(self) -> set[str]:
        first = [word for _, own in self._parts[0] for word in own]
        return {*first}.union(*(self._lines[word].words for word in self._by_element(first)))

    def _after(self, word: str) -> int:
        return self._lines[word].after if word in self._lines else 0

    def _settled_in(self, number: int) -> list[str]:
        outputs = [word for name, word in self._outputs.items() if name in self.by_slice]
        words = sorted({*self._fields, *outputs})
        return [word for word in words if self._round_of(word) == number]

    def _field(self, word: str) -> str:
        return f"slice_{word}" if word in self._fields else word

    def _by_element(self, words: Iterable[str], known: Collection[str] = ()) -> list[str]:
        """Return, in order, the lines that an element computes for these words."""
        wanted, found = {*words}, []
        for word, line in reversed(self._lines.items()):
            if word in wanted and word not in self._of_slices:
                found.append(word)
                wanted.update(() if word in known else line.words)
        return found[::-1]

    def _is_random(self, word: str) -> bool:
        return self._lines[word].operation.startswith("uniform")

    def _kept(self, number: int) -> tuple[str, ...]:
        return self._all_kept[number - 1]

    @functools.cached_property
    def _all_kept(self) -> list[tuple[str, ...]]:
        """For each round, the last of its costly values that later passes go on from."""
        passes = [[word for _, own in parts for word in own] for parts in self._parts]
        passes.append([w for name, w in self._outputs.items() if name not in self.by_slice])
        found, earlier = [], set[str]()
        for number, words in enumerate(passes[:-1], 1):
            own = {*self._by_element(words, earlier)} - earlier
            later = [word for rest in passes[number:] for word in rest]
            wanted, kept = {*self._by_element(later, own)}, list[str]()
            for word in self._by_element(words, earlier):
                if word in own & wanted and self._is_worth_keeping(word, {*earlier, *kept}):
                    kept.append(word)
            found.append(tuple(kept))
            earlier.update(kept)
        return found

    def _is_worth_keeping(self, word: str, kept: set[str]) -> bool:
        """Return whether a number takes a long formula, or a division of what is kept."""
        behind = [w for w in self._by_element([word], kept) if self._lines[w].by_element]
        operations = {self._lines[w].operation for w in behind if w not in kept}
        costly = COSTLY if not kept.isdisjoint(behind) else _ELEMENTARY
        is_number = not NODE_OPERATIONS[self._lines[word].operation].gives_condition
        return is_number and not operations.isdisjoint({*costly, "uniform", "uniform_by_array"})

    @functools.cached_property
    def _calls_costly(self) -> bool:
        return sum(line.operation in _ELEMENTARY for line in self._lines.values()) > _MOST_INLINED


def _part_of(line: _Line) -> tuple[Reduction, tuple[str, ...]]:
    statistic = STATISTICS[line.operation]
    return statistic.reduction, line.words[: statistic.elements]


def _is_constant(word: str) -> bool:
    return not word[0].isalpha() or word in ("inf", "nan")


class _Values:
    """The values of a recipe's words at one element or one slice, each found once."""

    def __init__(self, recipe: GraphRecipe, m: Math, at: At, like: str, fields: set[str]) -> None:
        self._recipe, self._m, self._at, self._like, self._fields = recipe, m, at, like, fields
        self._found: Named = {}
        self._conditions = set[str]()
        self.summaries: dict[tuple[Reduction, tuple[str, ...]], Values] = {}

    def number(self, word: str) -> Value:
        """Return a word's value as one of the backend's, even if it is a constant."""
        self._compute(word)
        return self._typed(self._number(word))

    def condition(self, word: str) -> Value:
        self._compute(word)
        return self._found[word] if word in self._conditions else self.number(word) != 0.0

    def term(self, word: str) -> Term:
        """Return a word as a term of a sum, which can fuse a product."""
        line = None if self._is_given(word) else self._recipe._lines[word]
        if line and line.operation in ("multiply", "square") and word not in self._found:
            return self.number(line.words[0]), self.number(line.words[-1])
        return (self.number(word),)

    def _typed(self, v: Value) -> Value:
        return special.constant(self._m, v, self._at[self._like]) if type(v) is float else v

    def _number(self, word: str) -> Value:
        v = self._found[word]
        return special.indicator(self._m, v) if word in self._conditions else v

    def _is_given(self, word: str) -> bool:
        return word not in self._recipe._lines or word in self._fields or word in self._at

    def _compute(self, wanted: str) -> None:
        """Find a word and what it needs. A loop, since a chain may be too long to recurse."""
        pending, lines = [wanted], self._recipe._lines
        while pending:
            if (word := pending[-1]) in self._found:
                pending.pop()
            elif self._is_given(word):
                name = self._recipe._field(word) if word in self._fields else word
                self._found[word] = float(word) if _is_constant(word) else self._at[name]
            elif missing := [w for w in _arguments(lines[word]) if w not in self._found]:
                pending += missing[::-1]
            else:
                self._found[word] = self._evaluated(word, lines[word])

    def _evaluated(self, word: str, line: _Line) -> Value:
        m, words = self._m, _arguments(line)
        if line.operation in STATISTICS:
            summary = self.summaries[_part_of(line)]
            return STATISTICS[line.operation].value(m, summary, *map(self.number, words))
        operation = NODE_OPERATIONS[line.operation]
        if self._recipe._calls_costly and line.by_element and line.operation in _ELEMENTARY:
            operation = in_subroutines(operation)
        count = operation.conditions
        values = [*map(self.condition, words[:count]), *map(self._number, words[count:])]
        if line.operation not in _OPERATORS or all(type(v) is float for v in values):
            values[0] = self._typed(values[0])
        if operation.gives_condition:
            self._conditions.add(word)
        place = [Placed(self._at, self._recipe.arrays)] if operation.reads else []
        return operation.value(m, *place, *values)


def _arguments(line: _Line) -> tuple[str, ...]:
    """Return the words that a line needs at its own place. A reduction has read the others."""
    is_reduction = line.operation in STATISTICS
    return line.words[STATISTICS[line.operation].elements :] if is_reduction else line.words
