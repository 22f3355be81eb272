"""The recipe of a graph whose reductions all run over one kind of slice."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from xnorm._graph.expressions import in_subroutines
from xnorm._graph.kernel_text import ELEMENTARY, RANDOM, KernelText, Line, Part, is_constant
from xnorm._graph.nodes import NODE_OPERATIONS
from xnorm._graph.recipe import At, Named, Placed, Recipe, Round
from xnorm._graph.statistics import STATISTICS
from xnorm._math import special
from xnorm._math.measuring import Term
from xnorm._math.reductions import Together, Total, Values
from xnorm._math.values import Math, Value

_MOST_INLINED = 12
"""With more elementary functions, each is a call. A compiler's time grows faster than its input."""
_MOST_UNROLLED, _MOST_LIGHT = 192, 48
_OPERATORS = ("add", "subtract", "multiply", "divide", "quick_divide")
"""Any other operation needs a value as its first argument."""


@dataclass(frozen=True, kw_only=True)
class GraphRecipe(Recipe):
    """A kernel may run one round alone, for a piece of each slice.

    It leaves the summary of `summaries[R]` in the arrays `pieceR_0`, `pieceR_1` and so on, if it
    has those. It takes a whole slice's from `wholeR_0` and the rest.
    """

    text: str
    """See `kernel_text.py`."""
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
    def parsed(self) -> KernelText:
        return KernelText(self.text, self.arrays, self.scalars, self.by_slice)

    @functools.cached_property
    def stored(self) -> tuple[str, ...]:
        return tuple(name for name in self.parsed.element_outputs if name not in self.summed)

    def last_pass(self, m: Math, at: At) -> dict[str, Term]:
        values = _Values(self, m, at, "x", self.parsed.fields)
        return {
            name: values.term(word) if name in self.summed else (values.number(word),)
            for name, word in self.parsed.element_outputs.items()
        }

    @functools.cached_property
    def integers(self) -> tuple[str, ...]:
        lines = self.parsed.lines.values()
        seeds = [line.arguments[0] for line in lines if line.operation == "uniform_by_array"]
        return tuple(n for n in dict.fromkeys(["index", "first_index", *seeds]) if n in self.arrays)

    @functools.cached_property
    def calls_subroutines(self) -> bool:
        return (
            sum(one.operation in ELEMENTARY for one in self.parsed.lines.values()) > _MOST_INLINED
        )

    @property
    def is_long(self) -> bool:
        return self.calls_subroutines or len(self.parsed.lines) > _MOST_UNROLLED

    @property
    def is_light(self) -> bool:
        operations = [one.operation for one in self.parsed.lines.values()]
        return len(operations) <= _MOST_LIGHT and (ELEMENTARY | RANDOM).isdisjoint(operations)

    @functools.cached_property
    def measured_arrays(self) -> tuple[str, ...]:
        read = {self.source}.union(*(one.reads for one in self.rounds))
        return tuple(sorted(read & self.arrays))

    @functools.cached_property
    def summaries(self) -> tuple[Together, ...]:
        """The reductions of each round that reads, in the whole graph."""
        return tuple(Together(tuple(one for one, _ in parts)) for parts in self.parsed.rounds[1:])

    @functools.cached_property
    def rounds(self) -> tuple[Round, ...]:
        found = []
        for number in range(0 if self.parsed.settled_in(0) else 1, len(self.parsed.rounds)):
            found.append(self._round(number))
            if self._exchanged("piece", number):
                break
        return tuple(found)

    def _exchanged(self, kind: str, number: int) -> list[str]:
        """Return the `piece` or the `whole` arrays of a round, if the recipe has them."""
        if f"{kind}{number - 1}_0" not in self.arrays:
            return []
        return [f"{kind}{number - 1}_{i}" for i in range(len(self.summaries[number - 1].empty))]

    def _round(self, number: int) -> Round:
        text, name, goes_on = self.parsed, f"round{number}", not self._exchanged("piece", number)
        settle = functools.partial(self._settle, number)
        fields = tuple(_field(w) for w in text.settled_in(number) if goes_on and w in text.fields)
        if not number or self._exchanged("whole", number):
            return Round(name, settle, fields)
        words = text.reads(number)
        is_random = any(text.lines[word].operation in RANDOM for word in words & text.lines.keys())
        # A constant takes its type from an array of floats, so a round reads at least one.
        floats = sorted(words & self.arrays - text.fields - {*self.integers}) or ["x"]
        reads = (*floats, *self.integers * is_random, *map(_field, sorted(words & text.fields)))
        element = functools.partial(self._element, number, "x" if "x" in floats else floats[0])
        kept = text.kept[number] if goes_on else ()
        return Round(name, settle, fields, self.summaries[number - 1], element, reads, kept)

    def _element(self, number: int, like: str, m: Math, at: At) -> Values:
        values, found = _Values(self, m, at, like, self.parsed.fields), list[Values]()
        for reduction, (word, *counting) in self.parsed.rounds[number]:
            own = values.term(word) if reduction == Total("sum") else (values.number(word),)
            mask, weights = map(values.condition, counting[:1]), map(values.number, counting[1:])
            found.append((*own, *mask, *weights))
        for word in self.parsed.kept[number]:
            at[word] = values.number(word)
        return found

    def _settle(self, number: int, m: Math, at: At, summary: Values) -> Named:
        if pieces := self._exchanged("piece", number):
            return dict(zip(pieces, summary, strict=True))
        text, words = self.parsed, self.parsed.settled_in(number)
        values = _Values(
            self, m, at, "length", {w for w in text.fields if text.round_of(w) < number}
        )
        if number:
            summary = summary or [at[name] for name in self._exchanged("whole", number)]
            each = self.summaries[number - 1].each(summary)
            values.summaries = dict(zip(text.rounds[number], each, strict=True))
        named = {_field(word): word for word in words if word in text.fields} | text.slice_outputs
        return {name: values.number(word) for name, word in named.items() if word in words}


def _field(word: str) -> str:
    return f"slice_{word}"


class _Values:
    """The values of a recipe's words at one element or one slice, each found once."""

    def __init__(
        self, recipe: GraphRecipe, m: Math, at: At, like: str, fields: Collection[str]
    ) -> None:
        """`like` names a value of the place's own type. `fields` have been settled."""
        self._recipe, self._m, self._at, self._like, self._fields = recipe, m, at, like, fields
        self._lines = recipe.parsed.lines
        self._found: Named = {}
        self._conditions = set[str]()
        self.summaries: dict[Part, Values] = {}

    def number(self, word: str) -> Value:
        """Return a word's value as one of the backend's, even if it is a constant."""
        self._compute(word)
        return self._typed(self._number(word))

    def condition(self, word: str) -> Value:
        self._compute(word)
        return self._found[word] if word in self._conditions else self.number(word) != 0.0

    def term(self, word: str) -> Term:
        """Return a word as a term of a sum, which can fuse a product."""
        line = None if self._is_given(word) or word in self._found else self._lines[word]
        if line and line.operation in ("multiply", "square"):
            return self.number(line.arguments[0]), self.number(line.arguments[-1])
        return (self.number(word),)

    def _typed(self, v: Value) -> Value:
        return special.constant(self._m, v, self._at[self._like]) if type(v) is float else v

    def _number(self, word: str) -> Value:
        v = self._found[word]
        return special.indicator(self._m, v) if word in self._conditions else v

    def _is_given(self, word: str) -> bool:
        return word not in self._lines or word in self._fields or word in self._at

    def _compute(self, wanted: str) -> None:
        """Find a word and what it needs. A loop, since a chain may be too long to recurse."""
        pending = [wanted]
        while pending:
            if (word := pending[-1]) in self._found:
                pending.pop()
            elif self._is_given(word):
                name = _field(word) if word in self._fields else word
                self._found[word] = float(word) if is_constant(word) else self._at[name]
            elif missing := [w for w in self._lines[word].arguments if w not in self._found]:
                pending += missing[::-1]
            else:
                self._found[word] = self._evaluated(word, self._lines[word])

    def _evaluated(self, word: str, line: Line) -> Value:
        m, words = self._m, line.arguments
        if line.elements:
            summary = self.summaries[line.part]
            return STATISTICS[line.operation].value(m, summary, *map(self.number, words))
        operation = NODE_OPERATIONS[line.operation]
        if self._recipe.calls_subroutines and line.by_element and line.operation in ELEMENTARY:
            operation = in_subroutines(operation)
        count = operation.conditions
        values = [*map(self.condition, words[:count]), *map(self._number, words[count:])]
        if line.operation not in _OPERATORS or all(type(v) is float for v in values):
            values[0] = self._typed(values[0])
        if operation.gives_condition:
            self._conditions.add(word)
        place = [Placed(self._at, self._recipe.arrays)] if operation.reads else []
        return operation.value(m, *place, *values)
