from typing import Any, Protocol, TypeVar

class _Array(Protocol):
    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...

# For the stubs beside this one: x's type, which the results have too.
_A = TypeVar("_A", bound=_Array)
