"""Imports run only downward, through the layers of docs/internals/architecture.md."""

import ast
import graphlib
from pathlib import Path

import xnorm

ROOT = Path(xnorm.__file__).parent
LAYERS = [
    {"__main__"},
    {"_check"},
    {"__init__", "torch", "sklearn"},
    {"_api"},
    {"_distributed"},
    {"_generic", "post"},
    {"_libraries"},
    {"_cuda", "_host"},
    {"_core"},
    {"_graph"},
    {"_math"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(module):
    """The package's modules that this one imports when it runs, inside functions too."""
    tree = ast.parse(MODULES[module].read_text("utf-8"))
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def part(module):
    return module.split(".")[1] if "." in module else "__init__"


def test_no_layer_imports_its_own_or_a_higher_one():
    crossings = {
        (module, other)
        for module in MODULES
        for other in imports(module)
        if part(other) != part(module)
    }
    assert len(crossings) > 100
    assert {(a, b) for a, b in crossings if DEPTH[part(b)] <= DEPTH[part(a)]} == set()


def test_no_import_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)
