"""The errors of a fused function, each with the line of the user's code that it is about."""

import inspect
import linecache
import os
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from xnorm._graph import reach, shapes
from xnorm._graph.tracing import Namespace, StandIn

MISFITS = (TypeError, ValueError, IndexError)


def refusal(word: str, message: str, kind: type[Exception] = TypeError) -> Exception:
    """Return an error that is found after tracing, and is about the line with this word."""
    error = kind(message)
    vars(error)["word"] = word
    return error


def explained(error: Exception, trace: Any, again: Callable[[Any], None]) -> Exception:
    """Return the error for the caller. `again` calls the function anew, with a fresh trace."""
    name, frames = trace.function.name, [*traceback.walk_tb(error.__traceback__)]
    if isinstance(error, AttributeError):
        if not isinstance(error.obj, StandIn | Namespace):
            return error
        return TypeError(f"{name}: {trace.dialect.advice(str(error.name))}{_place(frames[::-1])}")
    if isinstance(error, TypeError) and "StandIn" in str(error):
        use = "use operators, and the functions of array_namespace(x), NumPy or PyTorch"
        message = f"it did what stand-ins for arrays cannot ({error}): {use}"
        return TypeError(f"{name}: {message}{_place(frames[::-1])}")
    if not reach.is_library(frames[-1][0].f_globals.get("__name__")):
        return error  # The user's own.
    # Shapes are worked out only when they are asked for, which may be many lines later.
    error = _first_misfit(trace) or error
    word = getattr(error, "word", None)
    place = _place(frames[::-1]) if word is None else _place_of(word, trace, again)
    kind = next(one for one in MISFITS if isinstance(error, one))
    return kind(f"{name}: {str(error).removeprefix(f'{name}: ')}{place}")


def _first_misfit(trace: Any) -> Exception | None:
    lines, inputs = trace.lines, tuple(trace.inputs.items())

    def misfit(count: int) -> Exception | None:
        try:
            shapes.describe(lines[:count], inputs, trace.dialect)
        except MISFITS as error:
            kind = next(one for one in MISFITS if isinstance(error, one))
            operation = shapes.parsed(lines[count - 1]).operation
            return refusal(f"t{count - 1}", f"{operation}: {error}", kind)
        return None

    return misfit(len(lines)) and next(filter(None, map(misfit, range(1, len(lines) + 1))))


def _place_of(word: str, trace: Any, again: Callable[[Any], None]) -> str:
    """Find where a line was recorded. Noting that in every call would slow them all."""
    fresh, places = (
        type(trace)(trace.function, trace.f, trace.library, trace.like),
        dict[str, str](),
    )
    record = fresh.line

    def line(operation: str, words: list[str]) -> str:
        name: str = record(operation, words)
        if name == word:
            places.setdefault(word, _place(traceback.walk_stack(inspect.currentframe())))
        return name

    fresh.line = line
    try:
        again(fresh)
    except Exception:
        return places.get(word, "")
    return places.get(word, "")


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Quote the first of these frames that is the user's."""
    for frame, number in frames:
        if not reach.is_library(frame.f_globals.get("__name__")):
            path, function = frame.f_code.co_filename, frame.f_code.co_name
            source = linecache.getline(path, number).strip()
            return f"\n  in {function}, line {number} of {os.path.basename(path)}: {source}"
    return ""
