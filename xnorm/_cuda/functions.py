"""A recipe's mathematics, printed as the structs and device functions that the kernels call.

Round R is the struct `Round<R>`. Its functions read arrays and numbers from `at`, and the earlier
rounds' fields from `by`.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from xnorm._cuda.symbols import Body, Symbol, code_of, partner_of
from xnorm._graph.recipe import At, Recipe, Round
from xnorm._math import formats
from xnorm._math.measuring import Term, plus, product
from xnorm._math.reductions import START, Values
from xnorm._math.rotation import PASSING
from xnorm._math.values import Value

# An inner loop may load a slice's fields beside each pack, so they fill whole 16-byte words.
_FIELDS_ALIGNMENT = 16
_SOURCE = "at.source"


def fields_bytes(recipe: Recipe, itemsize: int) -> int:
    filled = max(1, len(recipe.fields) * itemsize)
    return filled + -filled % _FIELDS_ALIGNMENT


def summary_width(rounds: Iterable[Round]) -> int:
    return sum(len(one.reduction.empty) for one in rounds)


class Printing(NamedTuple):
    """What the text depends on."""

    recipe: Recipe
    adding: str
    """The dtype in which a residual is added."""
    kept: tuple[str, ...] = ()
    """The rounds' `holds` and `keeps` that a lane has registers for."""
    shared: frozenset[str] = frozenset()
    """The numbers and the arrays that have one value for all of a lane's elements."""
    settles_wide: bool = False
    """Whether the slices are settled in float64."""


class Reads(NamedTuple):
    """The names of the arrays and the kept values that the printed functions read."""

    passes: tuple[frozenset[str], ...]
    """In each round, and then in the last pass."""
    settling: frozenset[str]
    """To find the fields."""


def reads(printing: Printing) -> Reads:
    texts, source = _printed(printing), printing.recipe.source

    def names(*functions: str) -> frozenset[str]:
        found = re.findall(r"\bat\.(?:partner\.)?(\w+)", "".join(functions))
        return frozenset(source if name == "source" else name for name in found)

    rounds = [names(one.get("add", ""), one.get("find", "")) for one in texts.rounds]
    settling = (one.get(name, "") for one in texts.rounds for name in ("settle", "restore"))
    restorable = (one["is_restorable"] for one in texts.rounds)
    return Reads((*rounds, names(texts.others["last_pass"])), names(*settling, *restorable))


def printed(printing: Printing, caller: str) -> str:
    """Return the structs, and the functions that `caller` names. They need kernels/basics.cuh."""
    recipe, texts = printing.recipe, _printed(printing)
    names = {*re.findall(r"(\w+)[<()]", caller)}

    def struct(name: str, members: Iterable[str]) -> str:
        return f"struct {name} {{ {''.join(f'real {member}; ' for member in members)}}};"

    parts = [struct("Kept", printing.kept)]
    if {"Round", "last_pass"} & names:
        parts.append(struct(f"alignas({_FIELDS_ALIGNMENT}) Fields", recipe.fields))
        parts.append(struct("Outputs", (*recipe.stored, *recipe.summed)))
    if "Round" in names:
        parts.append("template <int R> struct Round;")
        for number, members in enumerate(texts.rounds):
            lines = "\n".join(members.values()).replace("\n", "\n    ")
            parts.append(f"template <> struct Round<{number}> {{\n    {lines}\n}};")
    return "\n".join((*parts, *(text for name, text in texts.others.items() if name in names)))


class _Texts(NamedTuple):
    rounds: list[dict[str, str]]
    others: dict[str, str]


@functools.lru_cache(maxsize=256)
def _printed(printing: Printing) -> _Texts:
    numbers = range(len(printing.recipe.rounds))
    return _Texts([_Round(printing, n).members() for n in numbers], dict(_others(printing)))


class _Function(Body):
    """A function's body, with the values that it can read. Its numbers have the type T."""

    def __init__(self, printing: Printing, arithmetic: str = "", of_element: bool = False) -> None:
        self.recipe, self.of_element = printing.recipe, of_element
        shared = [f"T(at.{name})" for name in printing.shared]
        shared += [f"T(by.{name})" for name in self.recipe.fields if of_element]
        super().__init__(int((arithmetic or self.recipe.arithmetic)[-2:]), shared)

    def values(self, name: str, count: int) -> list[Symbol]:
        return [Symbol(self, f"{name}.of[{i}]") for i in range(count)]

    def arrays(self, owner: str = "at") -> dict[str, Symbol]:
        recipe = self.recipe
        return {
            name: Symbol(
                self, f"{owner}.{name}" if name in recipe.integers else f"T({owner}.{name})"
            )
            for name in (*recipe.arrays, *recipe.scalars)
        }

    def slice(self) -> At:
        return {**self.arrays(), **self._fields(), "length": Symbol(self, "length")}

    def element(self, kept: Iterable[str]) -> At:
        """In a rotation, `at` is a `Paired` of kernels/pairs.cuh."""
        recipe = self.recipe

        def of(owner: str) -> dict[str, Symbol]:
            own = {name: Symbol(self, f"{owner}.{name}") for name in kept}
            return self.arrays(owner) | own | {recipe.source: Symbol(self, f"{owner}.source")}

        at: At = {**of("at"), **self._fields()}
        if not recipe.rotation:
            return at
        for name, partner in of("at.partner").items():
            at[name].partner = None if name in recipe.scalars else partner
        passes = Symbol(self, "at.passes")
        is_second = Symbol(self, "at.is_second", Symbol(self, "!at.is_second"))

        def turn(v: Symbol) -> Value:
            other = Symbol(self, partner_of(v).code, Symbol(self, v.code))
            return self.where(passes, -0.0, self.where(is_second, other, -other))

        for name, entry in zip(recipe.rotation.tables, PASSING, strict=True):
            at[name] = self.where(passes, entry, at[name])
        return {**at, "turn": turn}

    def text(self, head: str, statements: Mapping[str, Value]) -> str:
        """Each statement is a template that takes its value. A list is that of a struct."""
        flat = [v for one in statements.values() for v in (one if type(one) is list else [one])]
        lines = ["using T = real;"] * self.of_element + self.lines(flat)
        for statement, v in statements.items():
            code = "{" + ", ".join(map(code_of, v)) + "}" if type(v) is list else code_of(v)
            lines.append(statement.replace("{}", code) + ";")
        if self.of_element and self.recipe.is_long:
            head = head.replace("DEVICE", "__device__ __noinline__")
        text = "\n    ".join((f"{head} {{", *lines)) + "\n}"
        # A test for NaN is better off with a conversion that the compiler knows: see pack.cuh.
        is_x = self.recipe.source == "x"
        return text.replace(f"{_SOURCE} == {_SOURCE}", "at.x == at.x") if is_x else text

    def _fields(self) -> dict[str, Symbol]:
        return {name: Symbol(self, f"T(by.{name})") for name in self.recipe.fields}


class _Round:
    """Prints the members of one round's struct. kernels/rounds.cuh shows their use."""

    def __init__(self, printing: Printing, number: int) -> None:
        self.printing, self.recipe, self.number = printing, printing.recipe, number
        self.round = one = self.recipe.rounds[number]
        self.reduction = one.reduction
        self.earlier = _kept_by(printing, self.recipe.rounds[:number])
        self.kept = _kept_by(printing, [one])
        self.finds_first = bool(self.kept) and (one.reduction.tries > 1 or bool(one.restored))
        self.constants = {
            "number": number,
            "totals": len(one.reduction.totals),
            "trials": len(one.reduction.trial),
            "tries": one.reduction.tries,
            "width": summary_width([one]),
            "widths_before": summary_width(self.recipe.rounds[:number]),
            "restores": bool(one.restored),
            "finds_first": self.finds_first,
        }

    def members(self) -> dict[str, str]:
        functions = dict(self._of_slice())
        if self.reduction.totals:
            functions |= (*self._of_element(), *self._of_summary())
        constants = ", ".join(f"{name} = {int(v)}" for name, v in self.constants.items())
        return {"constants": f"static constexpr int {constants};", **functions}

    def _of_element(self) -> Iterator[tuple[str, str]]:
        head = "template <class At> static DEVICE void {}(const At& at, const Fields& by, {})"
        if self.finds_first:
            m = _Function(self.printing, of_element=True)
            self.round.element(m, at := m.element(self.earlier))
            kept = {f"kept.{name} = {{}}": at[name] for name in self.kept}
            yield "find", m.text(head.format("find", "Kept& kept"), kept)

        m, how = _Function(self.printing, of_element=True), self.reduction.totals
        at = m.element(self.earlier + self.kept * self.finds_first)
        element = self.round.element(m, at)
        terms = self.reduction.terms(m, element, m.values("trial", len(self.reduction.trial)))
        statements, counts = {}, []
        for i, (total, term) in enumerate(zip(m.values("sums", len(how)), terms, strict=True)):
            if how[i] == "max":
                statements[f"{total.code} = max_or_nan({total.code}, {{}})"] = product(term)
            elif (condition := _counted(m, term)) is not None:
                statements[f"counts.of[{i}] += {{}}"] = condition
                counts.append(i)
            else:
                statements[f"{total.code} = {{}}"] = plus(m.fma, total, term)
        if not self.finds_first:
            statements |= {f"kept.{name} = {{}}": at[name] for name in self.kept}
        parameters = (
            "const Values<real, trials>& trial, Values<real, totals>& sums,"
            " Values<int, totals>& counts, Kept& kept"
        )
        yield "add", m.text(head.format("add", parameters), statements)
        yield _among("is_count", counts)
        yield _among("is_max", [i for i, one in enumerate(how) if one == "max"])
        is_source = all(v is at[self.recipe.source] for v in element)
        self.constants["ignores_zeros"] = (
            self.reduction.ignores_zeros and is_source and _adds_zeros(self.printing)
        )

    def _of_summary(self) -> Iterator[tuple[str, str]]:
        reduction, m = self.reduction, _Function(self.printing)
        sizes = {"sums": "totals", "trial": "trials", "summary": "width", "other": "width"}
        declared = {name: f"const Values<T, {size}>& {name}" for name, size in sizes.items()}
        declared |= {"length": "T length", "is_first": "bool is_first"}
        sums, trial, summary, other = (m.values(n, self.constants[sizes[n]]) for n in sizes)

        def define(name: str, size: str, v: Value, *parameters: str) -> tuple[str, str]:
            result = f"Values<T, {size}>" if size else "bool"
            listed = ", ".join(declared[one] for one in parameters)
            head = f"template <class T> static DEVICE {result} {name}({listed})"
            return name, m.text(head, {"return {}": [*v] if size else v})

        yield define("start", "totals", [START[how] for how in reduction.totals])
        yield define("empty", "width", reduction.empty)
        yield define("first_trial", "trials", reduction.trial)
        found = reduction.summary(m, sums, Symbol(m, "length"), trial)
        yield define("summary", "width", found, "sums", "length", "trial")
        yield _among("is_tried", [i for i, v in enumerate(found) if trial and v is trial[0]])
        yield define("merged", "width", reduction.merged(m, summary, other), "summary", "other")
        guess = reduction.guess(m, summary)
        self.constants["guesses"] = any(isinstance(v, Symbol) for v in guess)
        yield define("guess", "trials", guess, "summary")
        if reduction.tries > 1:
            again, values = reduction.next_try(m, summary, sums, Symbol(m, "is_first"))
            yield define("tries_again", "", again, "summary", "sums", "is_first")
            yield define("next_trial", "trials", values, "summary", "sums", "is_first")

    def _of_slice(self) -> Iterator[tuple[str, str]]:
        m, recipe = _Function(self.printing), self.recipe
        m.is_widened = self.printing.settles_wide
        known = "const At& at, const Fields& by"
        head = f"template <class T, class At{{}}> static DEVICE void {{}}({known}, T length, {{}})"
        summary = "const Values<T, width>& summary"

        def fields(found: Mapping[str, Value]) -> dict[str, Value]:
            return {f"found.{n} = real({{}})": v for n, v in found.items() if n in recipe.fields}

        found = self.round.settle(m, m.slice(), m.values("summary", self.constants["width"]))
        yield (
            "settle",
            m.text(head.format("", "settle", f"{summary}, Fields& found"), fields(found)),
        )
        stores = {
            f"a.{name}.store_one(t, place, {{}})": v
            for name, v in found.items()
            if name in recipe.arrays
        }
        types, more = (
            ", class A, class Table, class Place",
            "const A& a, const Table& t, Place place",
        )
        yield "report", m.text(head.format(types, "report", f"{summary}, {more}"), stores)

        restorable: dict[str, Value] = {"return {}": Symbol(m, "false")}
        if self.round.restored:
            restorable["return {}"], found = self.round.restored(m, m.slice())
            yield "restore", m.text(head.format("", "restore", "Fields& found"), fields(found))
        head = f"template <class T = real, class At> static DEVICE bool is_restorable({known})"
        yield "is_restorable", m.text(head, restorable)


def _kept_by(printing: Printing, rounds: Iterable[Round]) -> list[str]:
    return [name for one in rounds for name in (*one.holds, *one.keeps) if name in printing.kept]


def _counted(m: Body, term: Term) -> Symbol | None:
    return m.indicated(term[0]) if len(term) == 1 else None


def _among(name: str, numbers: Iterable[int]) -> tuple[str, str]:
    test = " || ".join(f"i == {number}" for number in numbers) or "false"
    return name, f"static DEVICE bool {name}(int i) {{ return {test}; }}"


def _adds_zeros(printing: Printing) -> bool:
    """Whether the source is 0 where the arrays are."""
    m = _Function(printing)
    lines = m.lines([printing.recipe.added(m, {**m.arrays()})])
    return lines in ([], ["const auto t0 = T(at.x) + T(at.residual);"])


def _others(printing: Printing) -> Iterator[tuple[str, str]]:
    recipe, m = printing.recipe, _Function(printing, of_element=True)
    terms = recipe.last_pass(m, m.element(printing.kept)) if recipe.stored + recipe.summed else {}
    outputs: Values = [
        *(product(terms[name]) for name in recipe.stored),
        *(plus(m.fma, Symbol(m, f"sums.{name}"), terms[name]) for name in recipe.summed),
    ]
    parameters = "const At& at, const Fields& by, const Outputs& sums"
    head = f"template <class At> DEVICE Outputs last_pass({parameters})"
    yield "last_pass", m.text(head, {"return {}": outputs})

    m = _Function(printing, printing.adding)
    qualifiers = "__device__ __noinline__" if recipe.is_long else "DEVICE"
    head = f"template <class T, class At> {qualifiers} T added(const At& at)"
    yield "added", m.text(head, {"return {}": recipe.added(m, {**m.arrays()})})

    def define(name: str, formula: Callable[..., Value], *parameters: str) -> tuple[str, str]:
        m = _Function(printing)
        head = f"template <class T> DEVICE T {name}({', '.join(f'T {n}' for n in parameters)})"
        return name, m.text(head, {"return {}": formula(m, *(Symbol(m, n) for n in parameters))})

    if form := recipe.format:
        yield define("scale_of", form.scale_of, "biggest")
        yield define("prepared", form.prepared, "scale")
        yield define("scaled", form.scaled, "v", "ready")
        places = "row", "block", "blocks"
        yield define("tiled_place", lambda _, *given: formats.tiled_place(*given), *places)
