"""One kernel's part of a graph as text, and where in the kernel each of its values is found.

The text has the operations, whose values are the *words* t0, t1 and so on, and then the outputs:

    abs x;sum t0;divide x t1|out=t2 statistic0=t1

Reductions that wait for no other make a round, and the rounds count from 1. What follows from them,
from numbers and from the arrays by slice alone is found once for each slice, as a round settles.
The rest is found for each element, in each pass that needs it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xnorm._graph.nodes import NODE_OPERATIONS, Node, needed
from xnorm._graph.operations import COSTLY, HALF_POWERS
from xnorm._graph.statistics import FOUND_ANYWAY, STATISTICS
from xnorm._math.reductions import Reduction

Part: TypeAlias = tuple[Reduction, tuple[str, ...]]
"""One of a round's reductions, and the words of an element's values for it."""

ELEMENTARY = (COSTLY | {"quick_exp"}) - {"divide", "reciprocal", "rsqrt", *HALF_POWERS.values()}
"""The operations that take tens of instructions."""
RANDOM = frozenset(["uniform", "uniform_by_array"])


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


def is_constant(word: str) -> bool:
    return not word[0].isalpha() or word in ("inf", "nan")


class Line(NamedTuple):
    operation: str
    elements: tuple[str, ...]
    """What a reduction reads of each element. Any other operation has none."""
    arguments: tuple[str, ...]
    """What it takes at its own place, an element or a slice."""
    after: int
    """How many rounds it waits for."""
    by_element: bool

    @property
    def part(self) -> Part:
        return STATISTICS[self.operation].reduction, self.elements


class KernelText:
    """A parsed text. `shared` names the numbers, and `by_slice` the arrays that no slice spans."""

    def __init__(
        self, text: str, arrays: Collection[str], shared: Collection[str], by_slice: Collection[str]
    ) -> None:
        texts, _, named = text.partition("|")
        pairs = (pair.split("=") for pair in named.split())
        outputs = {name: word for name, word in pairs if name in arrays}
        self.slice_outputs = {name: word for name, word in outputs.items() if name in by_slice}
        self.element_outputs = {n: word for n, word in outputs.items() if n not in by_slice}
        self.lines: dict[str, Line] = {}
        rows = [one.split() for one in texts.split(";") if one]
        for i, (operation, *words) in enumerate(_with_shared_reductions(rows)):
            self.lines[f"t{i}"] = self._line(operation, words, {*shared, *by_slice})

        rounds: dict[int, dict[Part, None]] = {}
        self._of_slices = {*by_slice}
        """The words that differ between slices, and not within one."""
        for word, line in self.lines.items():
            if line.elements:
                rounds.setdefault(line.after, {})[line.part] = None
            if line.elements or not (line.by_element or self._of_slices.isdisjoint(line.arguments)):
                self._of_slices.add(word)
        self.rounds: list[list[Part]] = [[], *([*rounds[number]] for number in sorted(rounds))]
        """Round 0 reads nothing. It settles what the first reading needs of the arrays by slice."""
        self.fields = self._find_fields()
        """The words of slices that an element or a later round's settling needs."""
        self._first_reads = self.reads(1) if rounds else {*self._of_slices}
        self.kept = self._find_kept()
        """For each round, the last of its costly values that later passes go on from."""

    def reads(self, number: int) -> set[str]:
        """Return all the words that a round meets at an element."""
        words = self._words_of(number)
        return {*words}.union(*(self.lines[word].arguments for word in self._computed(words)))

    def operations_in_rounds(self) -> int:
        """Return how many operations an element takes in all rounds, each of which starts anew."""
        return sum(len(self._computed(self._words_of(n))) for n in range(len(self.rounds)))

    def settled_in(self, number: int) -> list[str]:
        """Return the fields and the slices' outputs that a round settles."""
        words = sorted({*self.fields, *self.slice_outputs.values()})
        return [word for word in words if self.round_of(word) == number]

    def round_of(self, word: str) -> int:
        """Return the round that settles a word. Round 0 is spared where a later one is in time."""
        return self._after([word]) or int(len(self.rounds) > 1 and word not in self._first_reads)

    def _line(self, operation: str, words: Sequence[str], unspanned: Collection[str]) -> Line:
        count = STATISTICS[operation].elements if operation in STATISTICS else 0
        elements, arguments = tuple(words[:count]), tuple(words[count:])
        if elements:
            after = max(self._after(elements) + 1, self._after(arguments))
            return Line(operation, elements, arguments, after, False)
        by_element = bool(NODE_OPERATIONS[operation].reads) or any(
            self.lines[w].by_element if w in self.lines else not (w in unspanned or is_constant(w))
            for w in words
        )
        return Line(operation, (), arguments, self._after(words), by_element)

    def _after(self, words: Iterable[str]) -> int:
        return max([self.lines[word].after for word in words if word in self.lines], default=0)

    def _words_of(self, number: int) -> list[str]:
        return [word for _, words in self.rounds[number] for word in words]

    def _computed(self, words: Iterable[str], known: Collection[str] = ()) -> list[str]:
        """Return, in order, the lines that an element needs for these words, back to the known."""
        wanted, found = {*words}, []
        for word, line in reversed(self.lines.items()):
            if word in wanted and word not in self._of_slices:
                found.append(word)
                wanted.update(() if word in known else line.arguments)
        return found[::-1]

    def _find_fields(self) -> set[str]:
        read = {*self.element_outputs.values()}
        for line in self.lines.values():
            read.update(line.arguments if line.by_element else line.elements)
            read.update(word for word in line.arguments if 0 < self._after([word]) < line.after)
        return read & self._of_slices

    def _find_kept(self) -> list[tuple[str, ...]]:
        passes = [*map(self._words_of, range(len(self.rounds))), [*self.element_outputs.values()]]
        found, earlier = [], set[str]()
        for number, words in enumerate(passes[:-1]):
            own = [word for word in self._computed(words, earlier) if word not in earlier]
            later = [word for rest in passes[number + 1 :] for word in rest]
            wanted, kept = {*self._computed(later, own)}, list[str]()
            for word in own:
                if word in wanted and self._is_worth_keeping(word, {*earlier, *kept}):
                    kept.append(word)
            found.append(tuple(kept))
            earlier.update(kept)
        return found

    def _is_worth_keeping(self, word: str, kept: set[str]) -> bool:
        """Return whether a number takes a long formula, or a division of what is kept."""
        behind = [one for one in self._computed([word], kept) if self.lines[one].by_element]
        operations = {self.lines[one].operation for one in behind if one not in kept}
        costly = ELEMENTARY if kept.isdisjoint(behind) else COSTLY
        is_number = not NODE_OPERATIONS[self.lines[word].operation].gives_condition
        return is_number and not operations.isdisjoint(costly | RANDOM)


def _with_shared_reductions(rows: Sequence[list[str]]) -> Iterable[list[str]]:
    """Yield the rows, with each statistic taken from a reduction that is there anyway, if any."""
    taken = {(STATISTICS[name].reduction, word) for name, word, *_ in rows if name in STATISTICS}
    for name, *words in rows:
        other = FOUND_ANYWAY.get(name)
        yield [
            other if other and (STATISTICS[other].reduction, words[0]) in taken else name,
            *words,
        ]
