"""The host kernels kept on disk: their keys, their files, and processes that share them."""

import functools
import hashlib
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import llvmlite
import numpy as np
import pytest

import xnorm
from tests.support import cpus
from tests.support.processes import run
from xnorm import post
from xnorm._core import process
from xnorm._graph.norm_recipe import NormRecipe
from xnorm._graph.tracing import operation
from xnorm._host.llvm import keys, store
from xnorm._math import special

pytestmark = pytest.mark.thorough

CALLS = """
import hashlib, numpy as np, xnorm
from unittest import mock
from xnorm._host.llvm import code, compiler

xnorm.set_num_threads(2)
x = np.random.default_rng(0).standard_normal((512, 512), np.float32)
with (
    mock.patch.object(code.Code, "returning", autospec=True, side_effect=code.Code.returning) as a,
    mock.patch.object(compiler, "compiled", wraps=compiler.compiled) as b,
):
    y = xnorm.layer_norm(x, x[0], post=["relu", xnorm.post.greater(0.5), xnorm.post.add(x)])
expected = ((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * x[0] > 0.5) + x
assert np.mean(y == expected) > 0.9999 and a.call_count == b.call_count
print(b.call_count, hashlib.sha256(y).hexdigest())
"""
FLUSHING = "import torch; torch.set_flush_denormal(True)"
KEY, OTHER_KEY = "a" * 64, "b" * 64
posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no owners or modes")


def calls(folder, prelude="", **environment):
    """How many functions a new process generates and compiles, and a digest of its right result."""
    count, result = run(prelude + CALLS, XNORM_CACHE_DIR=str(folder), **environment).split()
    return int(count), result


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled") / "not" / "yet"
    count, result = calls(folder, PYTHONHASHSEED="1")
    assert count == len(list(folder.iterdir())) >= 3
    return folder, count, result


def test_a_second_process_generates_and_compiles_nothing(filled):
    folder, _, result = filled
    assert calls(folder, PYTHONHASHSEED="2") == (0, result)


def test_every_kind_of_kernel_has_a_key():
    """One that had none would be right, but compiled again by every process."""
    script = """
        import numpy as np, xnorm
        from xnorm._host.llvm import keys
        key, found = keys.key, []
        keys.key = lambda *inputs: found.append(key(*inputs)) or found[-1]
        x = np.ones((2, 8, 24), np.float16)
        xnorm.layer_norm(x, axis=1, pre="tanh", post=xnorm.post.gate(x), return_stats=True)
        xnorm.add_rms_norm(x, x, dtype="int8")
        xnorm.group_norm_backward(x, x, 3, x[0, 0], channel_axis=-1)
        assert len(found) > 3 and None not in found
        assert all(key(step.expression) for step in xnorm.post.ACTIVATIONS.values())
    """
    run(script)


@pytest.mark.parametrize("prelude", ["", pytest.param(FLUSHING, marks=pytest.mark.thorough)])
def test_every_process_writes_the_same_bytes(filled, tmp_path, prelude):
    """So they hold no address, and nothing of the state of the process."""
    if prelude:
        pytest.importorskip("torch")
    calls(tmp_path, prelude, PYTHONHASHSEED="1")
    ours, theirs = ({p.name: p.read_bytes() for p in f.iterdir()} for f in (tmp_path, filled[0]))
    assert ours == theirs


def test_damaged_entries_are_rebuilt(filled, tmp_path):
    folder, count, result = filled
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert calls(tmp_path) == (count, result)
    assert calls(tmp_path) == (0, result)


def test_eight_processes_fill_one_cache_at_once(filled, tmp_path):
    _, count, result = filled
    with ThreadPoolExecutor(8) as threads:
        assert {digest for _, digest in threads.map(calls, [tmp_path] * 8)} == {result}
    assert len(list(tmp_path.iterdir())) == count
    assert calls(tmp_path) == (0, result)


def test_a_folder_that_cannot_be_made_costs_only_time(filled, tmp_path):
    (tmp_path / "file").touch()
    assert calls(tmp_path / "file" / "cache") == filled[1:]


def test_an_empty_variable_turns_the_cache_off(filled, tmp_path):
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path))
    assert calls("", **homes) == filled[1:]
    assert not list(tmp_path.iterdir())


def test_the_source_decides_the_key_and_its_place_does_not(filled, tmp_path):
    folder, count, result = filled
    cache = shutil.copytree(folder, tmp_path / "cache")
    copy = shutil.copytree(Path(xnorm.__file__).parent, tmp_path / "xnorm")
    from_copy = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    assert calls(cache, from_copy) == (0, result)
    with (copy / "_math" / "formulas.py").open("a") as file:
        file.write("# edited\n")
    assert calls(cache, from_copy) == (count, result)


@posix
@pytest.mark.parametrize(
    "switch",
    [
        "os.remove('now'); os.symlink('new', 'now')",
        "os.rename('old', 'gone'); os.rename('new', 'old')",
    ],
)
def test_nothing_is_kept_once_the_packages_path_leads_elsewhere(tmp_path, switch):
    for release in ("old", "new"):
        shutil.copytree(Path(xnorm.__file__).parent, tmp_path / release / "xnorm")
    (tmp_path / "now").symlink_to("old")
    imported = f"import sys; sys.path.insert(0, {str(tmp_path / 'now')!r}); import os, xnorm"
    calls(tmp_path / "cache", f"{imported}; os.chdir({str(tmp_path)!r}); {switch}")
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def key(monkeypatch):
    """`keys.key`, even if a source file is saved during the run."""
    monkeypatch.setattr(process, "IMPORTED_AT", float("inf"))
    return keys.key


def test_all_that_differs_has_a_key_of_its_own(key):
    steps = [getattr(post, name)(1).expression for name in ("greater", "less", "add", "subtract")]
    values = [
        *(None, 0, 0.0, -0.0, False, "0", (0,), [0], (0, 1), ((0,), 1), frozenset([0])),
        *map(np.dtype, ("<f4", ">f4", "f2", "u2", "bfloat16", "V2")),
        np.dtype("bfloat16").newbyteorder(),
        *cpus.TARGETS.values(),
        *(NormRecipe("float32", frozenset(), (), post=step) for step in steps),
        *(NormRecipe("float32", frozenset(), (), pre=step) for step in steps),
        *(special.relu, special.silu),
    ]
    found = [key(value) for value in values]
    assert None not in found
    assert len(set(found)) == len(values)


@pytest.mark.parametrize(
    ("module", "name"),
    [(llvmlite, "__version__"), (keys.llvm, "llvm_version_info"), (sys, "version")],
)
def test_versions_are_in_the_key(key, monkeypatch, module, name):
    before = key()
    monkeypatch.setattr(module, name, "another")
    assert key() not in (before, None)


@pytest.mark.parametrize("foreign", [object(), calls, np.ones(2)])
def test_what_lies_outside_the_source_has_no_key(key, foreign):
    assert key((1, foreign)) is None


@pytest.mark.parametrize(
    "value", [{0: 1}, functools.partial(special.relu, slope=1), operation("add")]
)
def test_what_a_name_would_not_tell_apart_has_no_key(key, value):
    assert key(value) is None


def test_no_key_once_the_source_has_changed_under_the_process(monkeypatch):
    monkeypatch.setattr(process, "IMPORTED_AT", os.stat(process.__file__).st_mtime - 1)
    assert keys.key() is None


@pytest.fixture
def entry(tmp_path):
    store.write(tmp_path, KEY, b"machine code")
    assert store.read(tmp_path, KEY) == b"machine code"
    (path,) = tmp_path.iterdir()
    return path


def test_every_cut_and_every_changed_byte_is_seen(entry):
    whole = entry.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            entry.write_bytes(damaged)
            assert store.read(entry.parent, KEY) is None


def test_an_entry_does_not_serve_under_another_name(entry):
    entry.rename(entry.with_name(entry.name.replace(KEY, OTHER_KEY)))
    assert store.read(entry.parent, OTHER_KEY) is None


@posix
def test_the_folder_and_its_entries_are_private(tmp_path):
    folder, mask = tmp_path / "new", os.umask(0)
    try:
        store.write(folder, KEY, b"")
    finally:
        os.umask(mask)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


@posix
@pytest.mark.parametrize("fault", ["group", "others", "owner", "link", "pipe"])
def test_what_another_user_could_have_written_is_not_read(entry, fault, monkeypatch):
    if fault in ("group", "others"):
        entry.chmod(0o620 if fault == "group" else 0o602)
    elif fault == "owner":
        user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: user)
        entry.rename(store._path(entry.parent, KEY))
    else:
        elsewhere = entry.rename(entry.with_name("elsewhere"))
        entry.symlink_to(elsewhere) if fault == "link" else os.mkfifo(entry)
    assert store.read(entry.parent, KEY) is None


@pytest.mark.parametrize("failing", ["os.replace", "tempfile.mkstemp"])
def test_a_full_or_read_only_disk_leaves_the_cache_as_it_was(entry, monkeypatch, failing):
    def refuse(*arguments, **options):
        raise OSError

    monkeypatch.setattr(failing, refuse)
    monkeypatch.setattr(os, "utime", refuse)
    store.write(entry.parent, KEY, b"other code")
    assert list(entry.parent.iterdir()) == [entry]
    assert store.read(entry.parent, KEY) == b"machine code"


def test_the_entries_unused_for_longest_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CAPACITY", 3500)
    notes, draft = tmp_path / "notes.xnorm", Path(f"{store._path(tmp_path, KEY)}.x7_k")
    for path in (notes, draft):
        path.write_bytes(bytes(1000))
        path.chmod(0o600)
        os.utime(path, (0, 0))
    names = [f"{i:064x}" for i in range(1, 6)]
    for age, name in enumerate(names, 1):
        store.write(tmp_path, name, bytes(1000))
        os.utime(store._path(tmp_path, name), (age, age))
        store.read(tmp_path, names[0])
    assert [bool(store.read(tmp_path, name)) for name in names] == [True, False, False, True, True]
    assert notes.exists()
    assert not draft.exists()


def test_the_folder_is_seldom_searched_and_stays_near_its_capacity(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CAPACITY", 500_000)
    monkeypatch.setattr(store, "_trim", trim := mock.Mock(wraps=store._trim))
    for number in range(1500):
        store.write(tmp_path, hashlib.sha256(bytes(number)).hexdigest(), bytes(500))
    assert trim.call_count < 150
    assert 0.99 < sum(path.stat().st_size for path in tmp_path.iterdir()) / store.CAPACITY < 1.1


@posix
@pytest.mark.parametrize(
    ("platform", "environment", "expected"),
    [
        ("linux", {}, "/home/u/.cache/xnorm"),
        ("linux", {"XDG_CACHE_HOME": "/fast"}, "/fast/xnorm"),
        ("linux", {"XDG_CACHE_HOME": "/fast", "XNORM_CACHE_DIR": "~/k"}, "/home/u/k"),
        ("linux", {"HOME": "nowhere"}, None),
        ("darwin", {}, "/home/u/Library/Caches/xnorm"),
        ("win32", {"LOCALAPPDATA": "/local"}, "/local/xnorm"),
    ],
)
def test_where_the_cache_lies(platform, environment, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"HOME": "/home/u"} | environment)
        patch.setattr(sys, "platform", platform)
        assert store.folder() == expected
