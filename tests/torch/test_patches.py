"""Code that is patched or redefined holds in a converted model, and xnorm patches none itself."""

import functools
import sys
import types

import pytest

import xnorm
from tests.support.processes import run

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

from tests.support.modules import converted, kernel_calls  # noqa: E402

pytestmark = pytest.mark.thorough

SHAPES = {"BatchNorm2d": (3, 4, 2, 4), "BatchNorm3d": (3, 4, 2, 2, 4)}
FUNCTIONS = {
    "LayerNorm": "layer_norm",
    "RMSNorm": "rms_norm",
    "GroupNorm": "group_norm",
    **dict.fromkeys(["BatchNorm1d", *SHAPES, "SyncBatchNorm"], "batch_norm"),
}


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("patched", ["forward", "function"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_patch_of_pytorch_holds(name, patched, when, monkeypatch):
    kind, x = getattr(nn, name), torch.randn(SHAPES.get(name, (3, 4, 4)))
    sizes = (2, 4) if name == "GroupNorm" else (4,)
    theirs, fused = kind(*sizes), getattr(xnorm.torch, name)(*sizes, post="tanh")
    ours, y = converted(theirs), theirs(x)
    holder, attribute = (kind, "forward") if patched == "forward" else (F, FUNCTIONS[name])
    with monkeypatch.context() as patch:
        patch.setattr(holder, attribute, doubled(getattr(holder, attribute)))
        ours = converted(theirs) if when == "before" else ours
        assert_close([ours(x), fused(x)], [2 * y, (2 * y).tanh()])
    assert kernel_calls(ours, x) == kernel_calls(fused, x) == 1


def test_a_patch_that_is_older_than_the_import_holds():
    run("""
        import functools, torch
        from torch import nn

        def double(holder, name):
            old = getattr(holder, name)
            setattr(holder, name, functools.wraps(old)(lambda *a, **k: 2 * old(*a, **k)))

        double(nn.LayerNorm, "forward")
        double(nn.BatchNorm1d, "forward")
        double(nn.functional, "instance_norm")
        import xnorm.torch

        x = torch.randn(3, 4, 4)
        for module in nn.LayerNorm(4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4):
            y = module(x)
            xnorm.torch.replace_norms(nn.Sequential(module, nn.RMSNorm(4)), detect=True)
            torch.testing.assert_close(module(x), y)
    """)


SOURCE = """
import torch

def inverse_root(square, eps=1e-6, *, power=-0.5):
    return (square + eps) ** power

def rms(x):
    return x * inverse_root(x.square().mean(-1, keepdim=True))

class Tools(torch.nn.Module):
    def same(x):
        return x

class Base(torch.nn.Module):
    def forward(self, x):
        return Tools.same(library.rms(x))

class Middle(Base):
    pass

def enclosing():
    def inner(x):
        return torch.mul(x, 1)

    class Norm(Middle):
        def forward(self, x):
            return inner(super().forward(x)) * float(1)

    return Norm
"""


def cell(library):
    forward = library.Norm.forward
    return forward.__closure__[forward.__code__.co_freevars.index("inner")]


CHANGES = {
    "a global function": lambda lib: (lib, "inverse_root", lambda square: square),
    "a function in a module": lambda lib: (lib.library, "rms", torch.tanh),
    "the module": lambda lib: (lib, "library", types.SimpleNamespace(rms=torch.tanh)),
    "a function in a class": lambda lib: (lib.Tools, "same", torch.tanh),
    "the base's forward": lambda lib: (lib.Base, "forward", lambda _, x: x),
    "a forward in between": lambda lib: (lib.Middle, "forward", lambda _, x: x),
    "a closure": lambda lib: (cell(lib), "cell_contents", torch.tanh),
    "a built-in": lambda lib: (lib, "float", lambda _: 2.0),
    "a function of PyTorch's": lambda lib: (torch, "mul", torch.add),
    "code in place": lambda lib: (lib.rms, "__code__", (lambda x: x).__code__),
    "a default": lambda lib: (lib.inverse_root, "__defaults__", (9.0,)),
}


@pytest.fixture
def library(monkeypatch):
    """A file of a user's, with a norm that reaches its helpers in every way."""
    found = types.ModuleType("users_library")
    monkeypatch.setitem(sys.modules, found.__name__, found)
    exec(SOURCE, vars(found))
    found.Norm, found.library = found.enclosing(), types.ModuleType("another")
    found.library.rms = found.rms
    return found


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_helper_that_is_redefined_after_conversion(library, change, monkeypatch):
    theirs, x = library.Norm(), torch.randn(3, 8)
    ours, y = converted(theirs), theirs(x)
    assert kernel_calls(ours, x) == 1
    with monkeypatch.context() as patch:
        patch.setattr(*change(library), raising=False)
        assert not torch.allclose(theirs(x), y)
        assert_close(ours(x), theirs(x))
    assert kernel_calls(ours, x) == 1


@pytest.mark.parametrize("name", ["a global function", "the base's forward", "a closure"])
def test_a_helper_that_is_redefined_after_compiling(library, name, monkeypatch):
    theirs, x, graphs = library.Norm(), torch.randn(3, 8), []
    torch.compiler.reset()
    ours = torch.compile(
        converted(theirs), fullgraph=True, backend=lambda one, _: graphs.append(one.code) or one
    )
    for _ in range(2):
        assert_close(ours(x), theirs(x))
    monkeypatch.setattr(*CHANGES[name](library))
    assert_close(ours(x), theirs(x))
    assert ["xnorm" in code for code in graphs] == [True, False]


def test_an_activation_that_is_replaced_in_transformers_table(monkeypatch):
    pytest.importorskip("transformers")
    from transformers.models.qwen3_next import modeling_qwen3_next as home

    theirs, (x, gate) = home.Qwen3NextRMSNormGated(8), torch.randn(2, 3, 8)
    ours, y = converted(theirs), theirs(x, gate)
    assert kernel_calls(ours, x, gate) == 1
    entry = dict.__getitem__(home.ACT2FN, "silu")
    try:
        home.ACT2FN["silu"] = nn.Tanh
        assert not torch.allclose(theirs(x, gate), y)
        assert_close(ours(x, gate), theirs(x, gate))
    finally:
        home.ACT2FN["silu"] = entry


def test_pytorch_is_left_as_it_was():
    printed = run("""
        import sys, torch
        from torch import nn

        def snapshot():
            '''What PyTorch's modules and classes hold, and what its global hook tables do.'''
            found = {}
            for home, module in list(sys.modules.items()):
                for name, value in list(vars(module).items()) if home in homes else ():
                    if callable(value):
                        found[home, name] = [value]
                    if type(value) in (type, type(torch.Tensor)) and "torch" in str(value):
                        held = vars(value).items()
                        found[home, name] += [p for p in held if p[0] != "__annotations__"]
                    if "_global_" in name and "hook" in name and isinstance(value, dict):
                        found[home, name] = list(value.items())
            return {key: list(map(identities, values)) for key, values in found.items()}, found

        def identities(value):
            return (value[0], id(value[1])) if type(value) is tuple else id(value)

        homes = {name for name in sys.modules if name.partition(".")[0] == "torch"}
        before, kept = snapshot()
        import xnorm, xnorm.torch

        model = nn.Sequential(
            nn.LayerNorm(4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.SyncBatchNorm(4),
            xnorm.torch.BatchNorm1d(4, post=["relu", xnorm.post.dropout(0.5)]),
        )
        print(xnorm.torch.replace_norms(model, detect=True))
        xnorm.rms_norm(model(torch.randn(3, 4, 4))).sum().backward()
        after, _ = snapshot()
        assert ("torch.nn.modules.module", "_global_module_registration_hooks") in before
        print(*[key for key in before if before[key] != after.get(key)])
    """)
    assert printed.split() == ["4"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorch_converts_a_model_with_a_scripted_part():
    assert xnorm.torch
    model = nn.Sequential(
        torch.jit.script(nn.Sequential(nn.Sequential(nn.ReLU()))), nn.BatchNorm1d(2)
    )
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(model)[1]) is nn.SyncBatchNorm
