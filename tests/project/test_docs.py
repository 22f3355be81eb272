"""The examples in the docstrings and the manual give what they show, and the links lead on."""

import ast
import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import xnorm

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = sorted(ROOT.glob("xnorm/**/*.py"))
PEERS = {
    "torch": ["torch"],
    "pytorch": ["torch"],
    "groups": ["torch"],
    "models": ["transformers"],
    "dask": ["dask.array"],
    "sklearn": ["sklearn"],
    "data": ["pandas", "xarray", "polars", "sklearn"],
    "migrating": ["skl2onnx"],
}


def with_examples(paths):
    chosen = [path for path in paths if ">>>" in path.read_text("utf-8")]
    return pytest.mark.parametrize("path", chosen, ids=lambda path: path.name)


def names_for(path):
    name = path.parent.name if path.stem == "__init__" else path.stem
    for peer in PEERS.get(name, ()):
        pytest.importorskip(peer)
    return {"np": np, "xnorm": xnorm}


@with_examples(MODULES)
def test_docstrings(path):
    names = names_for(path)
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    nodes = (n for n in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(n, documented))
    text = "\n\n".join(filter(None, map(ast.get_docstring, nodes)))
    examples = doctest.DocTestParser().get_doctest(text, names, path.name, str(path), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert (failed, attempted) == (0, path.read_text("utf-8").count(">>>"))


@with_examples(PAGES)
def test_pages(path):
    failed, attempted = doctest.testfile(path, False, globs=names_for(path), encoding="utf-8")
    assert (failed, attempted) == (0, path.read_text("utf-8").count(">>>"))


def test_links():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return [heading.lower().replace(" ", "-") for heading in headings]

    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", page.read_text("utf-8")):
            assert (page.parent / name).exists(), (page.name, name)
            assert not anchor or anchor in anchors(page.parent / name), (page.name, anchor)
