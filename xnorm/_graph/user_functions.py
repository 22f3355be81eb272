"""From a user's function of v to a step that gives what the function would give on arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm import _plugins
from xnorm._graph import promotion, reach, snapshots
from xnorm._graph.expressions import OUTSIDE
from xnorm._graph.operations import OPERATIONS
from xnorm._graph.promotion import FLOAT, Kind
from xnorm._graph.snapshots import Snapshot
from xnorm._graph.steps import Drawn, Step
from xnorm._graph.tracing import Namespace, StandIn, Trace

_KEEP_FLOATS = frozenset(
    [name for name, one in OPERATIONS.items() if not (one.gives_condition or one.conditions)]
)


def step_of(
    f: Callable[..., Any], operands: Sequence[Any], checked: Callable[[Any], Any], is_kept: bool
) -> Step:
    """Trace f to a step. `checked` gives a float for a number, and an array as it is.

    A step that `is_kept` may serve many calls, each of which reads its arrays anew.
    """
    trace = FunctionTrace(f, checked, is_kept)
    given = [trace.operand(f"operand{i}", one) for i, one in enumerate(operands)]
    try:
        result = f(StandIn(trace, "v"), *given)
    except AttributeError as error:
        if not isinstance(error.obj, (StandIn, Namespace)):
            raise
        raise TypeError(trace.dialect.advice(str(error.name))) from error
    except TypeError as error:
        if "StandIn" not in str(error):
            raise
        use = "use operators, and the functions of v.__array_namespace__()"
        raise TypeError(f"a step's function did what stand-ins cannot ({error}): {use}") from error
    if type(result) is not StandIn or not trace.depends_on_v(result):
        got = "a value of its operands" if type(result) is StandIn else type(result).__name__
        raise TypeError(f"a step's function must return one value computed from v, got {got}")
    renewed = None
    if not trace.undo_changes() and is_kept and trace.can_go_stale():
        renewed = functools.partial(step_of, reach.as_of_now(f), operands, checked, False)
    return Step("function", trace.expression(result), tuple(trace.arguments.values()), renewed)


class FunctionTrace(Trace):
    """The trace of a user's function, whose numbers and arrays become parameters."""

    def __init__(self, f: Callable[..., Any], checked: Callable[[Any], Any], is_kept: bool) -> None:
        super().__init__()
        self._f, self._checked, self._is_kept = f, checked, is_kept
        self.arguments: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        """Each number as the function has it, which a float may round."""
        self._kinds: dict[str, Kind] = {}
        """The kinds of the arrays, and of the results that are no `FLOAT`."""
        self._watched: dict[str, Snapshot | None] = {}
        """The arrays that the function could change, each as it was when it was first used."""
        self._read: list[Any] = []
        """The arrays, and NumPy's scalars, that came from outside."""
        self._observer: snapshots.Observer = _plugins.observer or snapshots.Observer()
        self._mode = self._observer.gradient_mode()
        self._first_mode = self._mode() if self._mode is not None else None

    def operand(self, name: str, value: Any) -> StandIn:
        found = StandIn(self, name)
        if type(number := self._checked(value)) is float:
            found.holds = "number"
            self._add_number(name, value, number)
        else:
            found.holds = "array"
            self._add_array(name, value)
            if self._can_change(value, is_operand=True):
                self._watched[name] = None
        return found

    def number(self, value: Any) -> float | None:
        if type(value) is float or type(value) is int:
            return value
        if type(value) is StandIn:
            return None
        value = self._checked(value)
        return value if type(value) is float else None

    def is_condition(self, value: Any) -> bool:
        is_array = type(value) is not StandIn and self.number(value) is None
        return (_of_array(value) if is_array else self._kind(self.word(value))).dtype == "bool"

    def line(self, operation: str, words: list[str]) -> str:
        if self._mode is not None and self._mode() != self._first_mode:
            raise TypeError(self._observer.has_own_gradient)
        for word in words if self._watched else ():
            if word in self._watched:
                self._note_use(word)
        # Most operations give a float that depends on v, as their first or last argument does.
        if operation in _KEEP_FLOATS and (self._is_float(words[0]) or self._is_float(words[-1])):
            return Trace.line(self, operation, words)
        kinds = [self._kind(word) for word in words]
        is_of_numbers = {kind.source for kind in kinds} == {"number"}
        if is_of_numbers and (name := self._computed(operation, words)) is not None:
            return name
        kind, mark = promotion.of_result(operation, kinds)
        name = Trace.line(self, operation, words)
        if mark is not None and operation not in ("whole", "wide"):
            name = Trace.line(self, mark, [name])
            for word in words if mark == "whole" else ():
                self._keep_exact(word)
        if kind != FLOAT:
            self._kinds[name] = kind
        return name

    def undo_changes(self) -> bool:
        """Give each array that has changed since its use as it was, and say if there was one."""
        changed = {n: old for n, old in self._watched.items() if old and not old.is_current()}
        for name, old in changed.items():
            self.arguments[name] = old.original()
        return bool(changed)

    def can_go_stale(self) -> bool:
        """Say whether the function found an argument in a way that could later give another."""
        if not self._read or self._observer.is_compiling():
            return False
        held = {id(value) for value in reach.held(self._f)}
        return not held.issuperset(map(id, self._read)) and reach.can_reach(self._f, _is_array)

    def _outside(self, value: Any) -> str:
        name = f"number{len(self.parameters)}"
        if type(value) is float or type(value) is int:
            return self._add_number(name, value, float(value))
        if type(number := self._checked(value)) is float:
            self._read += [value] if hasattr(value, "dtype") else []
            return self._add_number(name, value, number)
        for name, known in self.arguments.items():
            if known is value and name.startswith(OUTSIDE):
                return name
        name = f"{OUTSIDE}{len(self.parameters)}"
        if self._observer.is_compiling():
            value = value if self._is_kept else self._observer.recorded(value)
        elif self._is_kept or self._observer.counts_changes(value):
            self._read.append(value)
            if self._can_change(value, is_operand=False):
                self._watched[name] = None
        elif self._can_change(value, is_operand=False):
            value = self._observer.copied(value)  # Unlike a comparison, this waits for no device.
        return self._add_array(name, value)

    def _add_number(self, name: str, value: Any, number: float) -> str:
        self.parameters.append(name)
        self.arguments[name], self._numbers[name] = number, value
        return name

    def _add_array(self, name: str, array: Any) -> str:
        self.parameters.append(name)
        self.arguments[name], self._kinds[name] = array, _of_array(array)
        return name

    def _can_change(self, array: Any, is_operand: bool) -> bool:
        """Say whether the function could change an array. If not, that needs no copy."""
        if self._observer.is_compiling() or type(array) in (Drawn, StandIn):
            return False
        if self._observer.counts_changes(array):
            return True
        if reach.only_reads(self._f):
            return False
        if not is_operand:  # The function may have made it.
            return True
        may_share = compat.is_cupy_array if compat.is_cupy_array(array) else _is_array
        return reach.can_reach(self._f, lambda value: value is array or may_share(value))

    def _note_use(self, name: str) -> None:
        if (old := self._watched[name]) is None:
            self._watched[name] = self._observer.snapshot(self.arguments[name])
        elif not old.is_current():
            raise ValueError(snapshots.CHANGES_ARRAY)

    def _is_float(self, word: str) -> bool:
        return word[0] in "vt" and word not in self._kinds

    def _kind(self, word: str) -> Kind:
        if self._is_float(word) or word in self._kinds:
            return self._kinds.get(word, FLOAT)
        return promotion.of_number(self._value(word))

    def _value(self, word: str) -> Any:
        """Return a word's number, which a step of xnorm's own may have spelled out."""
        return self._numbers[word] if word in self._numbers else float(word)

    def _computed(self, operation: str, words: list[str]) -> str | None:
        """Compute with numbers at once. Where Python has an error, the kernel gives a NaN."""
        if operation not in promotion.ON_NUMBERS:
            return None
        try:
            value = promotion.ON_NUMBERS[operation](*[self._value(word) for word in words])
            return self._add_number(f"number{len(self.parameters)}", value, self._checked(value))
        except (ArithmeticError, TypeError, ValueError):
            return None

    def _keep_exact(self, word: str) -> None:
        if word in self._numbers and not -(2**53) < self._numbers[word] < 2**53:
            self.arguments[word] = int(self._numbers[word])


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "shape") and not isinstance(value, (np.generic, StandIn))


def _of_array(array: Any) -> Kind:
    """Return an array's kind. An outer function's stand-in gets its own in the outer trace."""
    return FLOAT if type(array) is StandIn else promotion.of_array(array)
