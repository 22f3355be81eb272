"""What `xnorm.fuse` returns."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from xnorm import _plugins
from xnorm._api.fusion import errors, results
from xnorm._api.fusion.arguments import Arguments
from xnorm._api.fusion.tracing import FusedTrace, TensorTrace
from xnorm._core import functions, process
from xnorm._core.functions import Function

_PLAIN = frozenset([float, int, bool, str, tuple, type(None)])
_MODULES = sys.modules


def fused(f: Callable[..., Any]) -> "Fused":
    if not callable(f):
        raise TypeError(f"fuse: f must be a function, got {type(f).__name__}")
    return f if type(f) is Fused else Fused(f)


class Fused:
    """A function that runs as fused kernels."""

    __wrapped__: Callable[..., Any]
    __name__: str
    __self__: Any

    def __init__(self, f: Callable[..., Any]) -> None:
        self.__name__ = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
        functools.update_wrapper(self, f, updated=())
        self._function = _function(self.__name__)
        try:
            self._parameters = tuple(inspect.signature(f).parameters)
        except ValueError:  # A built-in function may have no signature.
            self._parameters = ()

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if (compiler := _MODULES.get("torch.compiler")) and compiler.is_dynamo_compiling():
            if not {"out", "by"} & {*keywords} and _plugins.tensor_tracing.is_exporting():
                return self.__wrapped__(*args, **keywords)  # An exported graph cannot break.
            return _plugins.tensor_tracing.eagerly(self._call, args, keywords)
        return self._call(args, keywords)

    def backward(self, dy: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        """Return the gradient of each positional argument, or None if it is no array of floats.

        `dy` is the gradient of the result. For several results it is a tuple, in which None stands
        for zeros. With `wanted=`, some arguments' names or positions, the others get None.
        """
        if (compiler := _MODULES.get("torch.compiler")) and compiler.is_dynamo_compiling():
            return _plugins.tensor_tracing.eagerly(self._backward, dy, args, keywords)  # type: ignore[no-any-return]
        return self._backward(dy, args, keywords)

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """List the kernels of a call, with the bytes that each reads and writes. None is run."""
        self._option(keywords, "out")
        by = self._option(keywords, "by")
        given = Arguments(self._function, self._parameters, args, keywords)
        explain = process.imported("xnorm._api.fusion.explanation").explanation
        if by is not None:
            return explain(self._by_groups(given, keywords, by), given)  # type: ignore[no-any-return]
        return self._traced(given, given.values, given.places, keywords, explain, given)  # type: ignore[no-any-return]

    def _call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        out = None
        if keywords:
            out = self._option(keywords, "out")
            if (by := self._option(keywords, "by")) is not None:
                given = Arguments(self._function, self._parameters, args, keywords)
                finish = given.labels.computed if given.labels else results.computed
                return finish(self._by_groups(given, keywords, by), out)
        values, places = [*args, *keywords.values()], []
        for place, value in enumerate(values):
            if (kind := type(value)) is ndarray:
                places.append(place)
            elif kind not in _PLAIN:
                break
        else:
            if places and out is None:
                return self._traced(None, values, places, keywords, results.computed, None)
        given = Arguments(self._function, self._parameters, args, keywords)
        if given.is_traced or not given.places:
            if out is not None:
                raise TypeError(
                    f"{self.__name__}: out must be left out, unless the arguments hold an array "
                    "and the call is outside any fused function"
                )
            return self.__wrapped__(*args, **keywords)
        if (
            given.library == "torch"
            and out is None
            and _plugins.tensor_tracing.needs_plain_function()
        ):
            return self.__wrapped__(*args, **keywords)
        finish = given.labels.computed if given.labels else results.computed
        return self._traced(given, given.values, given.places, keywords, finish, out)

    def _backward(
        self, dy: Any, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Any, ...]:
        wanted = self._places(self._option(keywords, "wanted"), len(args))
        # NumPy makes a scalar of an array without axes, as soon as a step of training changes it.
        args = tuple(
            [
                np.asarray(one) if isinstance(one, np.floating) and place in wanted else one
                for place, one in enumerate(args)
            ]
        )
        by = self._option(keywords, "by") if keywords else None
        given = Arguments(self._function, self._parameters, args, keywords)
        finish = given.labels.gradients if given.labels else results.gradients
        if by is None:
            found = self._traced(given, given.values, given.places, keywords, finish, (dy, wanted))
        else:
            found = finish(self._by_groups(given, keywords, by), (dy, wanted))
        return tuple([found.get(place) for place in range(len(args))])

    def _by_groups(self, given: Arguments, keywords: dict[str, Any], by: Any) -> FusedTrace:
        traced = _plugins.grouped_fusion.traced
        return traced(self._function, self.__wrapped__, given, keywords, by)  # type: ignore[no-any-return]

    def _traced(
        self,
        given: Arguments | None,
        values: list[Any],
        places: list[int],
        keywords: dict[str, Any],
        finish: Callable[[FusedTrace, Any], Any],
        more: Any,
    ) -> Any:
        """Trace the function, and return `finish(trace, more)`. None is a call of plain NumPy."""
        if given is None:
            trace = FusedTrace(self._function, self.__wrapped__, "numpy", values[places[0]])
        elif given.is_traced or not places:
            need = "needs an array among its arguments, and a call outside any fused function"
            raise TypeError(f"{self.__name__}: this method {need}")
        else:
            kind = TensorTrace if given.library == "torch" else FusedTrace
            trace = kind(self._function, self.__wrapped__, given.library, given.like)
        try:
            trace.follow(values, places, keywords)
            if trace.obstacle is None:
                results.lower(trace, trace.results)
        except (AttributeError, *errors.MISFITS) as error:
            found = errors.explained(error, trace, lambda t: t.follow(values, places, keywords))
            if found is error:
                raise
            raise found.with_traceback(error.__traceback__) from None
        return finish(trace, more)

    def _option(self, keywords: dict[str, Any], name: str) -> Any:
        """Take one of xnorm's keywords, unless the function has a parameter of that name."""
        return None if name in self._parameters else keywords.pop(name, None)

    def _places(self, wanted: Any, count: int) -> Sequence[int]:
        if wanted is None:
            return range(count)
        names = self._parameters[:count]
        items = [wanted] if isinstance(wanted, str | int) else [*wanted]
        for item in items:
            if item not in names and (type(item) is not int or not 0 <= item < count):
                need = "hold names or positions of the positional arguments"
                raise ValueError(f"{self.__name__}: wanted must {need}, got {item!r}")
        return [names.index(item) if isinstance(item, str) else item for item in items]

    def __get__(self, instance: Any, owner: type | None = None) -> "Fused":
        if instance is None or not inspect.isfunction(f := self.__wrapped__):
            return self
        bound = object.__new__(Fused)
        vars(bound).update(vars(self))
        # torch.compile would rebuild a bound method by its name, which leads back here.
        bound.__wrapped__, bound.__self__ = functools.partial(f, instance), instance
        bound._parameters = self._parameters[1:]
        return bound

    def __reduce__(self) -> Any:
        """Pickle a decorated function by its name, under which f itself cannot be found."""
        if "__self__" in vars(self):
            return getattr, (self.__self__, self.__name__)
        found: object = sys.modules.get(self.__module__)
        for name in (path := vars(self).get("__qualname__", "")).split("."):
            found = getattr(found, name, None)
        return path if found is self else (sys.modules["xnorm"].fuse, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"xnorm.fuse({self.__wrapped__!r})"


def _function(name: str) -> Function:
    """Return what kernels and errors are named after. A user's text must be safe in source code."""
    safe = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:48]
    return functions.fused(safe if safe[:1].isalpha() else f"fused{safe}")
