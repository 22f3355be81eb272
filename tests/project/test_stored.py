"""What an earlier release stored still opens. `stored/make.py` wrote the files."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import xnorm
from tests.support.processes import run
from xnorm import post

FOLDER = Path(__file__).parents[1] / "stored/version_1"


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((FOLDER / "values.pickle").read_bytes())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_results(stored):
    x, stats, gradients = stored["x"], stored["stats"], stored["gradients"]
    assert (type(stats), type(gradients)) == (xnorm.Stats, xnorm.Gradients)
    assert_close(stats, xnorm.layer_norm(x, return_stats=True)[1])
    again = xnorm.rms_norm_backward(x[::-1], x, x[0, 0])
    assert_close(gradients.dx, again.dx)
    assert_close(gradients.dweight, again.dweight)
    assert gradients.dbias is None


def test_steps(stored):
    assert_close(xnorm.layer_norm(stored["x"], post=stored["steps"]), stored["after_steps"])


def test_functions(stored):
    for home, functions in [(xnorm, stored["functions"]), (post, stored["step_functions"])]:
        assert len(functions) > 10
        assert all(function is getattr(home, name) for name, function in functions.items())


def test_a_pickle_imports_xnorm_by_itself():
    script = f"import pickle; print(pickle.load(open(r'{FOLDER}/values.pickle', 'rb'))['steps'][0])"
    assert run(script) == "post.relu(0.25)\n"


def test_modules(stored):
    torch = pytest.importorskip("torch")
    norms, replace_norms = pickle.loads((FOLDER / "modules.pickle").read_bytes())
    assert replace_norms is xnorm.torch.replace_norms
    y = norms(torch.tensor(stored["x"]))
    assert_close(y.detach(), stored["after_norms"])
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in norms.parameters())
    assert "weight_offset=1.0" in repr(norms)


@pytest.mark.thorough
def test_an_exported_program_loads_after_importing_xnorm_torch():
    pytest.importorskip("torch")
    output = run(f"""
        import logging, pickle, warnings, torch, xnorm.torch
        logging.disable()
        warnings.simplefilter("ignore")
        program = torch.export.load(r"{FOLDER}/program.pt2")
        stored = pickle.load(open(r"{FOLDER}/values.pickle", "rb"))
        results = program.module()(torch.tensor(stored["x"]))
        torch.testing.assert_close(list(results), list(map(torch.tensor, stored["after_program"])))
        print(sum("xnorm.call" in str(node.target) for node in program.graph.nodes))
    """)
    assert output == "7\n"


def test_new_pickles_name_only_public_modules(stored):
    functions = [getattr(xnorm, name) for name in xnorm.__all__ if name != "post"]
    data = pickle.dumps([stored, functions, post.gate(2.0, "gelu")])
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("xnorm")} == {"xnorm", "xnorm.post"}
    assert repr(pickle.loads(data)[-1]) == "post.gate(2.0, post.gelu())"
