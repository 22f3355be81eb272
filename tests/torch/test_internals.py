"""PyTorch's private names lie in one file, and a PyTorch without one gives no wrong result."""

import ast
import multiprocessing
import pkgutil
import re
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import xnorm

torch = pytest.importorskip("torch")

ROOT = Path(xnorm.__file__).parent
HOME = ROOT / "torch/_internals.py"
NAMES = re.findall(r'(?:_find|_required)\(\s*"([\w.]+)"', HOME.read_text("utf-8"))

OF_SUBCLASSES = {
    *("_parameters", "_buffers", "_modules", "_metadata", "_load_from_state_dict"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    "_check_input_dim",
}
"""The members of `nn.Module` and of a BatchNorm that a subclass uses by convention."""
OF_OTHERS = {"_replace", "_fields", "_field_defaults", "_asdict", "_make", "_meta", "_getframe"}
"""Those of named tuples, of Dask's arrays, and of `sys`."""


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def defined(tree):
    """The names that the code gives to things of its own."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                yield name


def private_names(tree, own):
    """Those that the code reaches in PyTorch, or on an object that may be PyTorch's."""
    theirs = {"torch"}
    for node in ast.walk(tree):
        paths = []
        match node:
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                for alias in aliases:
                    path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                    if path.split(".")[0] == "torch":
                        paths.append(path)
                        theirs.add(alias.asname or alias.name)
            case ast.Constant(value=str(text)) if re.fullmatch(r"torch(\.\w+)+", text):
                paths.append(text)
            case ast.Attribute(attr=name) | ast.Call(args=[_, ast.Constant(value=str(name)), *_]):
                is_on_theirs = ast.unparse(node).split(".")[0] in theirs
                paths += [name] * (is_on_theirs or name not in own)
        yield from (name for path in paths for name in path.split(".") if is_private(name))


def test_no_private_name_lies_outside_the_one_file():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}
    own = {name for tree in trees.values() for name in defined(tree)} | OF_SUBCLASSES | OF_OTHERS
    found = {(path, name) for path, tree in trees.items() for name in private_names(tree, own)}
    assert {(path, name) for path, name in found if path != HOME} == set()
    assert (HOME, "_are_functorch_transforms_active") in found


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch._C import DispatchKey",
        "from torch import _unpack_dual",
        "from torch.autograd import forward_ad; forward_ad._own",
        "tensor._version",
        "function._dynamo_marked_constant = True",
        "getattr(tensor, '_base', None)",
        "imported('torch._inductor')",
    ],
)
def test_the_search_finds(code):
    assert list(private_names(ast.parse(code), {"_own"}))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.gpu] * ("_cuda_get" in n)) for n in NAMES]
)
def test_this_pytorch_has(name):
    """A stand-in would hide that calls had become slow."""
    pkgutil.resolve_name(name)


REFUSED = {
    "_dispatch_tls_is_dispatch_key_excluded": (
        "out_under_vmap compiled scaled dropout function exported"
    ),
    "is_batchedtensor": "out_under_vmap",
    "call_apply": "function",
}
"""The uses that are refused without a name. All others give their right results."""


def uses_refused_without(name):
    """PyTorch's own code needs its names, so this one is hidden where xnorm looks them up."""
    assert "xnorm.torch._internals" not in sys.modules
    resolve, refused = pkgutil.resolve_name, []
    pkgutil.resolve_name = lambda wanted: resolve(wanted + "_gone" * (wanted == name))
    from tests.support import torch_uses

    for use in torch_uses.ALL:
        try:
            use()
        except Exception as error:
            assert f"needs {name}, which PyTorch" in str(error), use
            refused.append(use.__name__)
    return refused


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in NAMES if not re.search("cuda|destroy", name)])
def test_without(name):
    # Each name needs a new process, half of whose time would go to importing PyTorch.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo", "torch._inductor.compile_fx"])
    with ProcessPoolExecutor(1, context) as process:
        refused = process.submit(uses_refused_without, name).result()
    assert refused == REFUSED.get(name.rpartition(".")[2], "").split()


@pytest.fixture
def with_none(monkeypatch):
    """The file's contents where PyTorch has none of the names, and a GPU 3 with a stream 30."""
    monkeypatch.setattr(pkgutil, "resolve_name", lambda name: torch.gone)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda i: SimpleNamespace(cuda_stream=10 * i))
    return SimpleNamespace(**runpy.run_path(str(HOME)))


def test_without_the_names_for_cuda(with_none):
    assert with_none.current_stream(with_none.current_device()) == 30
    with mock.patch.object(torch, "empty_strided") as empty:
        with_none.empty_on_cuda((2, 3), (1, 2), torch.half)
    empty.assert_called_once_with((2, 3), (1, 2), dtype=torch.half, device="cuda")


def test_a_collective_and_a_second_import_are_refused_without_theirs(with_none):
    for function in (with_none.collective("all_reduce"), with_none.destroy_library):
        with pytest.raises(RuntimeError, match=r"needs torch\.[\w.]+, which PyTorch .* lacks"):
            function(None)
