"""The name of a generated function in any process: a digest of all that decides its code."""

import dataclasses
import functools
import hashlib
import os
import sys
from collections.abc import Iterator, Set
from enum import Enum
from types import FunctionType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from xnorm._core import process

_UNRELATED = ("__pycache__", "_cuda", "_distributed", "torch")
"""Folders that have no part in the host's code."""


class _Unknown(Exception):
    """The code depends on something that another process could not compare with its own."""


def key(*inputs: object) -> str | None:
    """None if the code that these inputs give must not be kept."""
    versions = (llvmlite.__version__, llvm.llvm_version_info, np.__version__, sys.version)
    # Debug and free-threaded builds lay objects out in other ways.
    abi = (object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__)
    try:
        text = _spelled((_source_digest(), versions, abi, inputs))
    except (_Unknown, OSError):
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def _source_digest() -> bytes:
    files = dict(_sources(process.PACKAGE))
    # After an upgrade or an edit, the files are no longer the code that this process runs.
    if process.__file__ not in files or max(files.values()) > process.IMPORTED_AT:
        raise _Unknown
    digest = _digest_of(tuple(sorted(files)))
    # Nor are they once a link is switched or a folder is moved, which leaves their times alone.
    if process.package_identity() != process.IMPORTED_FROM:
        _digest_of.cache_clear()
        raise _Unknown
    return digest


def _sources(folder: str) -> Iterator[tuple[str, float]]:
    """Each file, and when it last changed."""
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            yield entry.path, entry.stat().st_ctime if os.name == "posix" else entry.stat().st_mtime
        elif entry.is_dir() and entry.name not in _UNRELATED:
            yield from _sources(entry.path)


@functools.cache
def _digest_of(paths: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256()
    for path in paths:
        name = os.fsencode(path.removeprefix(process.PACKAGE))
        with open(path, "rb", buffering=0) as file:
            digest.update(name + b"\0" + file.read() + b"\0")
    return digest.digest()


def _spelled(value: Any) -> str:
    """A text that tells the value from every other, with no address and no order of hashes."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, np.dtype):
        return f"dtype({value.type.__name__}, {value.str})"
    # A lambda or a closure has no name of its own.
    if kind is FunctionType and "<" not in value.__qualname__:
        return _name_of(value)
    parts = map(_spelled, _parts(value))
    return f"{_name_of(kind)}({', '.join(sorted(parts) if isinstance(value, Set) else parts)})"


def _parts(value: Any) -> Any:
    if isinstance(value, Enum):
        return [value.name]
    if isinstance(value, tuple | list | Set):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise _Unknown


def _name_of(definition: Any) -> str:
    """Of a class or a function, which must be Python's own or lie in the digested source."""
    package, *folders = definition.__module__.split(".")
    ours = package == "xnorm" and not set(folders) & set(_UNRELATED)
    if not ours and package not in sys.stdlib_module_names:
        raise _Unknown
    return f"{definition.__module__}.{definition.__qualname__}"
