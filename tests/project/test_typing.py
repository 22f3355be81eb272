"""What a type checker and an editor see of the public functions."""

import inspect

import pytest

import xnorm
from tools import stubs

pytestmark = pytest.mark.thorough

PROGRAM = """
from typing import Any, assert_type

import numpy as np
import xnorm
from numpy.typing import NDArray

Floats = NDArray[np.float32]

def use(x: Floats) -> None:
    assert_type(xnorm.layer_norm(x, axis=(0, 1)), Floats)
    assert_type(xnorm.group_norm(x, 2, return_stats=True), tuple[Floats, xnorm.Stats[Floats]])
    assert_type(xnorm.l2_normalize(x, return_norm=True), tuple[Floats, Floats])
    assert_type(xnorm.add_rms_norm(x, x), tuple[Floats, Floats])
    assert_type(xnorm.rms_norm_backward(x, x), xnorm.Gradients[Floats])
    assert_type(xnorm.instance_norm([[[1.0]]]), Any)
    xnorm.rms_norm(x, mean=x)  # type: ignore[call-overload]
    xnorm.layer_norm_backward(x, x, fixed_mean=x, fixed_var=x)
    xnorm.layer_norm_backward(x, x, mean=x, var=x)  # type: ignore[call-overload]
"""


@pytest.mark.parametrize("module", stubs.MODULES)
def test_the_stubs_follow_the_signatures(module):
    written = (stubs.FOLDER / f"{module}.pyi").read_text("utf-8")
    assert written == stubs.stub(module), "run python -m tools.stubs"


def test_an_array_goes_in_and_the_same_kind_comes_out(pytestconfig, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(pytestconfig.rootpath)
    report, errors, status = mypy.run(["--follow-imports=silent", "-c", PROGRAM])
    assert status == 0, report + errors


@pytest.mark.parametrize(
    "name", [n for n in xnorm.__all__ if inspect.isfunction(getattr(xnorm, n))]
)
def test_jedi_shows_every_keyword_and_the_docstring(name, pytestconfig):
    jedi, function = pytest.importorskip("jedi"), getattr(xnorm, name)
    script = jedi.Script(
        f"import xnorm\nxnorm.{name}(",
        project=jedi.Project(pytestconfig.rootpath),
        environment=jedi.InterpreterEnvironment(),
    )
    offered = {one.name for one in script.complete() if one.type == "param"}
    parameters = inspect.signature(function).parameters.values()
    assert offered == {f"{one.name}=" for one in parameters if one.kind is not one.VAR_KEYWORD}
    (signature,) = script.get_signatures()
    assert signature.docstring(raw=True) == inspect.getdoc(function)
