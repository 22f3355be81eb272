"""Generated functions, compiled once in a process and kept on disk for the next."""

import functools
import pickle
from collections.abc import Callable, Hashable
from typing import Any

from xnorm._core.process import preparing
from xnorm._host.llvm import compiler, keys, objects, store
from xnorm._host.llvm.compiler import Target

Generator = Callable[..., str | tuple[str, Any]]
"""Gives a function's LLVM text, alone or with notes on it that can be pickled.

Only its arguments and xnorm's source may decide them: no setting, and no address.
"""


def load(generate: Generator, *arguments: Hashable, target: Target) -> tuple[int, Any]:
    """The address of the function `generate(*arguments, target)`, and its notes."""
    # Threads that want the same function wait here for the first of them.
    with preparing:
        return _load(generate, arguments, target)


def builtin(generate: Generator) -> Callable[[Any], Any]:
    """The function, which takes (self, argument), as one of Python's built-ins."""
    return objects.builtin(generate.__module__, load(generate, target=compiler.host())[0])


@functools.cache
def _load(generate: Generator, arguments: tuple[Hashable, ...], target: Target) -> tuple[int, Any]:
    folder = store.folder()
    key = folder and keys.key(generate, arguments, target)
    if folder and key and (entry := store.read(folder, key)):
        function, notes = pickle.loads(entry)
    else:
        generated = generate(*arguments, target)
        source, notes = (generated, None) if isinstance(generated, str) else generated
        function = compiler.compiled(source, target)
        if folder and key:
            store.write(folder, key, pickle.dumps((function, notes)))
    return compiler.link(function, target), notes
