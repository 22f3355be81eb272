"""A folder of entries that any number of processes share. No failure costs more than time.

An entry is run as code, so it is given out only if it is whole and no other user could have written
it. It starts with a digest of its key and its contents.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile

CAPACITY = 64 * 2**20
"""Bytes, for some thousands of kernels. Beyond it, those that have lain unused the longest go."""

_TRIMS_PER_CAPACITY = 64
"""On average. The folder is about this fraction too full when it is trimmed."""
_DIGEST_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}-\d+\.xnorm(\.\w+)?")
"""Entries, and what a writer that was killed has left. No other file is ever removed."""
# Windows has no owners or modes. There the access list of the user's profile guards the folder.
_POSIX = os.name == "posix"


def folder() -> str | None:
    """None if the cache is off."""
    if (chosen := os.environ.get("XNORM_CACHE_DIR")) is not None:
        return os.path.expanduser(chosen) or None
    if sys.platform == "win32":
        root = os.environ.get("LOCALAPPDATA", "")
    elif sys.platform == "darwin":
        root = os.path.expanduser("~/Library/Caches")
    else:
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # A user with no home has none.
    return os.path.join(root, "xnorm") if os.path.isabs(root) else None


def read(folder: str, key: str) -> bytes | None:
    path = _path(folder, key)
    try:
        with open(path, "rb", opener=_open_plain_file) as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            digest, contents = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(key, contents):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return contents


def write(folder: str, key: str, contents: bytes) -> None:
    """The entry appears at once or not at all."""
    path = _path(folder, key)
    with contextlib.suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix=f"{os.path.basename(path)}.", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, contents) + contents)
            os.replace(draft, path)
        except OSError:
            os.remove(draft)
        # A trim looks at every file. So it is done by chance, which the key supplies.
        if int(key, 16) % (CAPACITY // _TRIMS_PER_CAPACITY) < len(contents):
            _trim(folder)


def _path(folder: str, key: str) -> str:
    """Users who share a folder each have entries of their own."""
    return os.path.join(folder, f"{key}-{os.geteuid() if _POSIX else 0}.xnorm")


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _open_plain_file(path: str, flags: int) -> int:
    """It follows no link, and waits for no pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK if _POSIX else flags)


def _is_private(status: os.stat_result) -> bool:
    shared = _POSIX and (status.st_uid != os.geteuid() or status.st_mode & 0o022)
    return stat.S_ISREG(status.st_mode) and not shared


def _trim(folder: str) -> None:
    files = []
    for entry in list(os.scandir(folder)):
        # Another process may be trimming too.
        with contextlib.suppress(OSError):
            if _OURS.fullmatch(entry.name) and _is_private(status := entry.stat()):
                files.append((status.st_mtime, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > CAPACITY:
            with contextlib.suppress(OSError):
                os.remove(path)
