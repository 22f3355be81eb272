"""What lower layers need from higher ones. `xnorm/__init__.py` says how each is loaded.

Each is loaded when it is first looked up here. Unlike a call, a look-up costs nothing the next
time, and torch.compile need not follow it.
"""

from collections.abc import Callable
from typing import Any

LOADERS: dict[str, Callable[[], Any]] = {}
"""A loader that gives None is asked again the next time."""


def __getattr__(name: str) -> Any:
    if name not in LOADERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = LOADERS[name]()
    return found and globals().setdefault(name, found)
