"""Noticing that the code for which a kernel stands was patched or redefined."""

from types import CellType, FunctionType
from typing import Any


def unpatched(function: Any) -> Any:
    """Return the function if it is PyTorch's own, and else an object that is no function.

    A patch may be older than this import, and `functools.wraps` gives it PyTorch's names.
    """
    is_python = isinstance(function, FunctionType)
    home = function.__globals__.get("__name__") if is_python else type(function).__module__
    is_own = str(home).startswith(("torch.", "builtins"))
    return function if is_own else _PATCHED


_PATCHED = object()


class Bindings:
    """The names that a detected `forward` looks up, each with its holder and its value then."""

    def __init__(self) -> None:
        self.found: dict[tuple[int, str, int], tuple[Any, str, Any]] = {}

    def note(self, holder: Any, name: str) -> None:
        reader = _Cell(holder) if isinstance(holder, CellType) else holder
        if isinstance(holder, dict):  # such as globals, which are then read as attributes too
            reader = _Entries()
            reader.__dict__ = holder
        value = getattr(reader, name, None)
        self.found.setdefault((id(holder), name, id(value)), (reader, name, value))

    def hold(self) -> bool:
        for holder, name, value in self.found.values():
            if getattr(holder, name, None) is not value:
                return False
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bindings) and self.found.keys() == other.found.keys()

    def __hash__(self) -> int:
        return hash(frozenset(self.found))


class _Entries:
    pass


class _Cell:
    """A closure's variable, read by a function so that torch.compile can follow it."""

    def __init__(self, cell: CellType) -> None:
        self.read = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))

    @property
    def cell_contents(self) -> Any:
        return self.read()
