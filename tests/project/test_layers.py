"""Imports run only downward, through the layers of docs/internals/architecture.md."""

import ast
import graphlib
from pathlib import Path

import pytest

import xnorm

ROOT = Path(xnorm.__file__).parent
LAYERS = {
    "xnorm": [
        {"__main__"},
        {"_check"},
        {"__init__"},
        {"torch", "sklearn"},
        {"_api"},
        {"_distributed"},
        {"_generic", "post"},
        {"_libraries"},
        {"_cuda", "_host"},
        {"_core"},
        {"_graph"},
        {"_math", "_plugins"},
    ],
    "xnorm.torch": [
        {"__init__"},
        {"_conversion"},
        {"_modules"},
        {"_operators"},
        {"_distributed"},
        {"_gradients"},
        {"_tracing"},
        {"_tensors"},
        {"_internals"},
    ],
}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def named(source):
    """The package's modules that code imports or looks up when it runs, by statement or by name."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                node.body = []
            case ast.Assign() | ast.Compare() | ast.Dict() if "__module__" in ast.unparse(node):
                for inner in ast.walk(node):  # The home that pickles give a class is no import.
                    if isinstance(inner, ast.Constant):
                        inner.value = None
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases if alias.name in MODULES)
            case ast.ImportFrom(module=module, names=aliases) if module in MODULES:
                inner = (f"{module}.{alias.name}" for alias in aliases)
                yield from (name if name in MODULES else module for name in inner)
            case ast.Constant(value=str(name)) if "." in name and name in MODULES:
                yield name
            case ast.Call(func=function, args=[ast.JoinedStr() | ast.BinOp(), *_]):
                is_import = ast.unparse(function).endswith(("imported", "import_module"))
                assert not is_import, f"this test cannot follow {ast.unparse(node)}"


def imports(module):
    """Also the packages that Python imports on the way, unless the module is in them."""
    for name in named(MODULES[module].read_text("utf-8")):
        yield name
        while (name := name.rpartition(".")[0]) and not f"{module}.".startswith(f"{name}."):
            yield name


@pytest.mark.parametrize("package", LAYERS)
def test_no_layer_imports_its_own_or_a_higher_one(package):
    depths = {part: depth for depth, parts in enumerate(LAYERS[package]) for part in parts}
    parts = {
        module: f"{module}.__init__".removeprefix(f"{package}.").partition(".")[0]
        for module in MODULES
        if f"{module}.".startswith(f"{package}.")
    }
    crossings = {(a, b) for a in parts for b in imports(a) if parts.get(b, parts[a]) != parts[a]}
    assert len(crossings) > 50
    assert {(a, b) for a, b in crossings if depths[parts[b]] <= depths[parts[a]]} == set()


def test_no_import_circle():
    graph = {module: set(imports(module)) for module in MODULES}
    # The one that is left: JAX's file compiles the generic path, which also asks it for primitives.
    graph["xnorm._generic.jax"].discard("xnorm._generic")
    order = graphlib.TopologicalSorter(graph)
    assert set(order.static_order()) == set(MODULES)


@pytest.mark.parametrize(
    "code",
    [
        "def f(): from xnorm import torch",
        "process.imported('xnorm.torch' if is_tensor else 'numpy')",
        "sys.modules['xnorm.torch'].LayerNorm",
        "MODULES = {'tensors': 'xnorm.torch'}",
    ],
)
def test_an_import_is_seen(code):
    assert list(named(code)) == ["xnorm.torch"]


def test_a_computed_import_is_refused():
    with pytest.raises(AssertionError, match="cannot follow"):
        list(named("process.imported(f'xnorm.{name}')"))
