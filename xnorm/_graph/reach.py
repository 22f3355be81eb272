"""What a user's function can reach beside its arguments, as its code and its names show."""

import dis
import functools
import gc
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = {
    *sys.stdlib_module_names,
    "numpy",
    "scipy",
    "cupy",
    "cupyx",
    "torch",
    "array_api_compat",
    "xnorm",
}
"""The libraries whose modules, classes and functions hold none of a user's arrays."""
_MOST_OBJECTS = 4000
_BARE = frozenset([type(None), bool, int, float, str])

# Any other instruction counts as a call, so a later Python's costs only time.
_READING = (
    *("LOAD_", "STORE_FAST", "BINARY_", "UNARY_", "COMPARE_OP", "BUILD_TUPLE", "BUILD_SLICE"),
    *("RESUME", "COPY_FREE_VARS", "EXTENDED_ARG", "RETURN_"),
)


def held(f: Any) -> list[Any]:
    """Return the globals, enclosing variables and defaults that a plain function names."""
    if type(f) is not FunctionType:
        return []
    values = [f.__globals__[name] for name in _names(f.__code__) if name in f.__globals__]
    values += [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    return values + [cell.cell_contents for cell in f.__closure__ or () if cell != _EMPTY]


def can_reach(f: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Say whether a callable may hold a wanted object, however indirectly."""
    pending, seen = [f], set[int]()
    while pending:
        if type(value := pending.pop()) in _BARE or id(value) in seen or _is_of_a_library(value):
            continue
        if is_wanted(value) or len(seen) + len(pending) > _MOST_OBJECTS:
            return True
        seen.add(id(value))
        if type(value) is not FunctionType:
            pending += gc.get_referents(value)
        elif "IMPORT_NAME" in _instructions(value.__code__):
            return True
        else:
            pending += held(value)
    return False


def is_closed(f: Any, depth: int = 4) -> bool:
    """Say, sooner than `can_reach`, if f holds only numbers, libraries and such functions."""
    if type(f) is not FunctionType or not depth:
        return False
    scope, names = f.__globals__, _globals(f.__code__)
    if names is None:
        return False
    has_more = f.__closure__ or f.__defaults__ or f.__kwdefaults__
    for value in held(f) if has_more else map(scope.get, names):
        if (kind := type(value)) is FunctionType:
            if not (is_library(value.__module__) or is_closed(value, depth - 1)):
                return False
        elif kind not in _BARE and not _is_of_a_library(value):
            return False
    return True


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_of_a_library(value: Any) -> bool:
    if isinstance(value, (FunctionType, type)):
        return is_library(value.__module__)
    return isinstance(value, ModuleType) and is_library(value.__name__)


def only_reads(f: Any) -> bool:
    """Say whether a function has only operators, with no call and no assignment to an object."""
    return type(f) is FunctionType and _only_reads(f.__code__)


def as_of_now(f: Any) -> Any:
    """Copy a plain function, so that its names keep their values while a loop goes on."""
    if type(f) is not FunctionType:
        return f
    scope = {name: f.__globals__[name] for name in _names(f.__code__) if name in f.__globals__}
    scope["__builtins__"] = f.__builtins__  # type: ignore[attr-defined, unused-ignore]
    cells = [
        cell if cell == _EMPTY else CellType(cell.cell_contents) for cell in f.__closure__ or ()
    ]
    twin = FunctionType(f.__code__, scope, f.__name__, f.__defaults__, tuple(cells))
    twin.__kwdefaults__ = f.__kwdefaults__
    return twin


_EMPTY = CellType()


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> frozenset[str]:
    inner = [_names(one) for one in code.co_consts if isinstance(one, CodeType)]
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=256)
def _globals(code: CodeType) -> tuple[str, ...] | None:
    """Return the names of the globals that code loads, or None if it imports."""
    inner = [_globals(one) for one in code.co_consts if isinstance(one, CodeType)]
    if None in inner or "IMPORT_NAME" in _instructions(code):
        return None
    own = [one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"]
    return tuple({*own}.union(*filter(None, inner)))


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> frozenset[str]:
    """Return the names of the code's instructions. An operator in place is `INPLACE`."""
    return frozenset(
        "INPLACE" if one.opname == "BINARY_OP" and one.argrepr.endswith("=") else one.opname
        for one in dis.get_instructions(code)
    )


@functools.lru_cache(maxsize=256)
def _only_reads(code: CodeType) -> bool:
    return all(name.startswith(_READING) for name in _instructions(code))
