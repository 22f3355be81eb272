"""One call of a user's function on stand-ins, with the arrays and numbers that they stand for."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import array_api_compat as compat
import numpy as np
from numpy import ndarray

from xnorm import _plugins
from xnorm._api.dispatch import dispatch
from xnorm._api.elementwise import elementwise
from xnorm._api.fusion import results, running
from xnorm._api.fusion.built_ins import BuiltIn, record
from xnorm._api.fusion.libraries import check_library, namespace_dialect
from xnorm._api.fusion.lowering import Program
from xnorm._core.call import Array, Scalars
from xnorm._core.functions import Function
from xnorm._core.graph_function import GraphFunction
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options
from xnorm._graph import reach
from xnorm._graph.array_spellings import NUMPY
from xnorm._graph.array_tracing import ArrayTrace
from xnorm._graph.expressions import OUTSIDE, Expression
from xnorm._graph.operations import HALF_POWERS
from xnorm._graph.snapshots import Observer, Snapshot
from xnorm._graph.steps import Step
from xnorm._graph.tracing import StandIn

_EXPONENTS = frozenset([-2, -1, 1, 2, 3, 4, *HALF_POWERS])
"""The exponents that are part of the code, since a general power takes several times as long."""
_CHANGES_ARRAY = (
    "a fused function may not change an array that it uses, since the kernel reads it only "
    "afterwards: write a = a * b for a *= b"
)


class FusedTrace(ArrayTrace):
    """The trace of a fused function's call."""

    built_ins: tuple[BuiltIn, ...] = ()
    """The calls of xnorm's own functions, which `call` lines name by their places here."""
    obstacle: str | None = None
    """The last call that no graph could hold, and that ran by itself."""
    arrays: dict[str, Array]
    """The arguments and the arrays from outside, by their words."""
    results: tuple[str, ...]
    """Their words. A stand-in refers to the trace, and the cycle would keep the arrays alive."""
    kind: type | None
    """The type of the tuple that the function returned, if it did."""
    program: Program
    graph_function: GraphFunction
    run: Callable[..., Arrays] = staticmethod(running.run)
    _watched: tuple[Snapshot, ...] = ()

    def __init__(self, function: Function, f: Callable[..., Any], library: str, like: Array):
        self._lines, self.parameters, self.dialect = {}, [], NUMPY
        self.inputs, self.numbers, self.outside, self.arrays = {}, {}, {}, {}
        self.function, self.f, self.library, self.like = function, f, library, like
        if library == "torch":
            self.dialect = _plugins.tensor_tracing.current_dialect(like)
        elif library not in ("numpy", "cupy", "dask"):
            self.dialect = namespace_dialect(compat.array_namespace(like))

    def follow(self, values: list[Any], places: Sequence[int], keywords: Collection[str]) -> None:
        """Call the function. The arrays are at these places, and the last values have keywords."""
        values, arrays, inputs, is_numpy = (
            values[:],
            self.arrays,
            self.inputs,
            self.dialect is NUMPY,
        )
        for place in places:
            array = arrays[name := f"array{place}"] = values[place]
            inputs[name] = array.shape, array.dtype if is_numpy else self.dialect.dtype_of(array)
            values[place] = stand_in = StandIn(self, name)
            stand_in.holds = "array"
        if not reach.is_closed(self.f):
            self._watch_arguments()
        if keywords:
            count = len(values) - len(keywords)
            result = self.f(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        else:
            result = self.f(*values)
        if self._watched:
            self.check_unchanged()
        if type(result) is StandIn and result.trace is self:
            self.results, self.kind = (result.name,), None
        elif isinstance(result, tuple) and result:
            self.results, self.kind = tuple(map(self._result, result)), type(result)
        else:
            self.results, self.kind = (self._result(result),), None

    def check_unchanged(self) -> None:
        for snapshot in self._watched:
            if not snapshot.is_current():
                raise ValueError(_CHANGES_ARRAY)

    def apply(self, operation: str, arguments: Sequence[Any]) -> StandIn:
        if len(arguments) == 1:  # in half the time
            return StandIn(self, self.line(operation, [self.word(arguments[0])]))
        if operation == "pow" and (exponent := self.number(arguments[1])) in _EXPONENTS:
            operation = f"pow[{exponent}]"
        return StandIn(self, self.line(operation, [*map(self.word, arguments)]))

    def inline(self, expression: Expression, v: Any, arguments: Sequence[Any]) -> StandIn:
        """Record a step as `elementwise` runs it, which gives it a dtype and an index."""
        return elementwise(v, Step("step", expression, tuple(arguments)))  # type: ignore[no-any-return]

    def call(self, function: Function, options: Options, arrays: Arrays, scalars: Scalars) -> Any:
        if type(found := record(self, function, options, arrays, scalars)) is not str:
            return found
        # What it takes is computed now, and its results are further arrays of the trace.
        self.obstacle = f"{function.name} with {found}"
        self.check_unchanged()
        words = [self.word(one) for one in arrays if type(one) is StandIn]
        real = iter(results.realized(self, words))
        arrays = tuple([next(real) if type(one) is StandIn else one for one in arrays])
        return self._taken(dispatch(function, options, arrays, scalars))

    def example(self) -> Array:
        return self.like

    def _result(self, y: Any) -> str:
        if type(y) is not StandIn and not hasattr(y, "shape"):
            need = "a fused function must return an array or a tuple of them"
            raise TypeError(f"{need}, got {type(y).__name__}")
        return self.word(y)

    def _taken(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return getattr(result, "_make", tuple)(map(self._taken, result))
        if result is None:
            return None
        self.parameters.append(name := f"{OUTSIDE}{len(self.parameters)}")
        self.inputs[name], self.arrays[name] = (result.shape, result.dtype), result
        return StandIn(self, name)

    def _watch_arguments(self) -> None:
        """Watch the arguments that the function could change by another name."""
        observer = _observer()
        unseen = [one for one in self.arrays.values() if not observer.counts_changes(one)]
        is_exposed = bool(unseen) and reach.can_reach(
            self.f,
            lambda v: hasattr(type(v), "shape") and any(_may_share(v, one) for one in unseen),
        )
        self._watched = tuple(
            observer.snapshot(one)
            for one in self.arrays.values()
            if is_exposed or observer.counts_changes(one)
        )

    def _added(self, name: str, array: Array) -> None:
        """Keep an array from outside as it is now, or else watch it."""
        if isinstance(array, np.generic):
            self.numbers[name] = array.item()
            return
        is_usual = type(array) is ndarray and self.library == "numpy"
        if not is_usual:
            check_library(self.function, "an array that it uses", array, self.library)
        if (observer := _observer()).counts_changes(array):
            self._watched += (observer.snapshot(array),)
            self.outside[name] = array
        elif reach.only_reads(self.f):
            self.outside[name] = array
        else:  # Unlike a comparison, a copy waits for no device.
            array = array.copy("K") if is_usual else observer.copied(array)
        self.arrays[name] = array


class TensorTrace(FusedTrace):
    """The trace of a call on tensors, which refuses what would have a gradient of its own."""

    def __init__(self, function: Function, f: Callable[..., Any], library: str, like: Array):
        super().__init__(function, f, library, like)
        self._modes = _plugins.tensor_tracing.modes
        self._first_modes = self._modes()

    def line(self, operation: str, words: list[str]) -> str:
        if self._modes() != self._first_modes:
            raise TypeError(
                "a fused function cannot change PyTorch's mode of gradients or of autocast, or "
                "apply an autograd.Function: do that outside it, or write .detach() and .float()"
            )
        return FusedTrace.line(self, operation, words)


def _observer() -> Observer:
    return ("torch" in sys.modules and _plugins.observer) or Observer()


def _may_share(value: Any, array: Array) -> bool:
    if isinstance(value, ndarray) and isinstance(array, ndarray):
        return bool(np.may_share_memory(value, array))
    if compat.is_cupy_array(value) and compat.is_cupy_array(array):
        return bool(value.data.mem is array.data.mem)
    if compat.is_torch_array(value) and compat.is_torch_array(array):
        return bool(_plugins.tensor_tracing.may_share(value, array))
    return value is array
