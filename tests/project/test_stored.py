"""What an earlier release stored still opens. The scripts in `stored/` wrote the files."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import xnorm
from tests.support import reference_post
from tests.support.processes import run
from xnorm import post

FIRST, SECOND, THIRD = (Path(__file__).parents[1] / f"stored/version_{n}" for n in (1, 2, 3))


def load(path):
    return pickle.loads(path.read_bytes())


@pytest.fixture(params=[FIRST, SECOND, THIRD], ids=["1", "2", "3"])
def stored(request):
    return load(request.param / "values.pickle")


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


def test_steps_of_format_1():
    stored = load(FIRST / "values.pickle")
    assert_close(xnorm.layer_norm(stored["x"], post=stored["steps"]), stored["after_steps"])


@pytest.mark.parametrize("folder", [SECOND, THIRD], ids=["2", "3"])
def test_steps_show_their_arguments(folder):
    steps = load(folder / "values.pickle")["steps"]
    assert [repr(step) for step, *_ in steps] == [text for _, text, *_ in steps]


@pytest.mark.thorough
@pytest.mark.parametrize(("folder", "count"), [(SECOND, 24), (THIRD, 6)], ids=["2", "3"])
def test_steps_give_their_values_and_gradients(folder, count):
    stored = load(folder / "values.pickle")
    x, dy = stored["x"], stored["dy"]
    assert len(stored["steps"]) == count
    for step, _, y, gradients in stored["steps"]:
        assert_close(xnorm.layer_norm(x, post=step), y)
        found, operands = xnorm.layer_norm_backward(dy, x, post=step, return_operand_grads=True)
        for actual, expected in zip([found.dx, *operands], gradients, strict=True):
            assert (actual is None) == (expected is None)
            if expected is not None:
                assert_close(actual, expected)


@pytest.mark.parametrize("name", ["by a number", "by an array", "within a function"])
def test_dropout_of_format_3_keeps_its_rate_and_its_seed(name):
    stored = load(THIRD / "values.pickle")
    x, step = stored["x"], stored["dropout"][name]
    assert_close(xnorm.elementwise(x, step), reference_post.dropout(x, 0.25, 2**40 + 7)[0])


def test_a_summary_of_format_3_goes_on():
    stored = load(THIRD / "values.pickle")
    table = stored["table"]
    both = stored["summary"].merge(xnorm.summarize(table[12:], axis=0))
    assert_close(both, [[20, 19, 20], np.nanmean(table, 0), np.nanvar(table, 0)])


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_a_scaler_of_format_3_transforms_and_goes_on():
    pytest.importorskip("sklearn")
    scaler, table = load(THIRD / "scaler.pickle"), load(THIRD / "values.pickle")["table"]
    for seen in (table[:12], table):
        assert_close(scaler.transform(table), (table - np.nanmean(seen, 0)) / np.nanstd(seen, 0))
        scaler.partial_fit(table[12:])


def test_functions(stored):
    for home, functions in [(xnorm, stored["functions"]), (post, stored["step_functions"])]:
        assert len(functions) > 10
        assert all(function is getattr(home, name) for name, function in functions.items())


def test_a_pickle_imports_xnorm_by_itself():
    script = f"import pickle; print(pickle.load(open(r'{FIRST}/values.pickle', 'rb'))['steps'][0])"
    assert run(script) == "post.relu(0.25)\n"


def test_modules_of_format_1():
    torch, stored = pytest.importorskip("torch"), load(FIRST / "values.pickle")
    norms, replace_norms = load(FIRST / "modules.pickle")
    assert replace_norms is xnorm.torch.replace_norms
    y = norms(torch.tensor(stored["x"]))
    assert_close(y.detach(), stored["after_norms"])
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in norms.parameters())
    assert "weight_offset=1.0" in repr(norms)


def test_format_3_names_one_class_by_its_private_module():
    """A module has one of these if a function among its steps reads another module."""
    pytest.importorskip("xnorm.torch")
    assert pickle.loads(b"cxnorm._models.steps\n_Tie\n.") is xnorm.torch._Tie


@pytest.mark.thorough
def test_an_exported_program_loads_after_importing_xnorm_torch():
    pytest.importorskip("torch")
    output = run(f"""
        import logging, pickle, warnings, torch, xnorm.torch
        logging.disable()
        warnings.simplefilter("ignore")
        program = torch.export.load(r"{FIRST}/program.pt2")
        stored = pickle.load(open(r"{FIRST}/values.pickle", "rb"))
        results = program.module()(torch.tensor(stored["x"]))
        torch.testing.assert_close(list(results), list(map(torch.tensor, stored["after_program"])))
        print(sum("xnorm.call" in str(node.target) for node in program.graph.nodes))
    """)
    assert output == "7\n"


def assert_result_and_gradients(module, inputs, expected):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    y = module(*inputs)
    y.sin().sum().backward()
    gradients = [tensor.grad for tensor in [*inputs, *module.parameters()]]
    for actual, one in zip([y.detach(), *gradients], expected, strict=True):
        np.testing.assert_allclose(actual, one, rtol=0, atol=1e-5 * one.abs().max().item())


@pytest.mark.thorough
def test_modules_of_format_2():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests.support.modules import kernel_calls

    stored = load(SECOND / "modules.pickle")
    assert len(stored["modules"]) == 14
    for name, (module, inputs, expected) in stored["modules"].items():
        assert kernel_calls(module, *inputs) == 1, name
        assert_result_and_gradients(pickle.loads(pickle.dumps(module)), inputs, expected)
        assert_result_and_gradients(module, inputs, expected)
    # A class decides the dtype that a weight of another dtype gives.
    shifted, (x,), _ = stored["modules"]["rms_types with a new offset"]
    assert shifted(x.bfloat16()).dtype == torch.float32
    detected = stored["modules"]["detected"][0]
    assert xnorm.torch.restore_norms(detected) == 1
    assert stored["survey"][0] == ("0", type(detected), "converted", "rms_norm")
    assert type(stored["survey"]) is xnorm.torch.Survey
    assert all(one is getattr(xnorm.torch, name) for name, one in stored["functions"].items())


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["program", "decomposed"])
def test_programs_of_format_2(name):
    torch, _ = pytest.importorskip("torch"), xnorm.torch
    program, stored = torch.export.load(SECOND / f"{name}.pt2"), load(SECOND / "program.pickle")
    assert sum("xnorm" in str(node.target) for node in program.graph.nodes) == 4
    module = program.module()
    assert_result_and_gradients(module, stored["inputs"], stored["expected"])
    torch.testing.assert_close([module.mean, module.var], stored["running"])


def modules_of_format_3():
    """Each module with its name, in training mode, and its result and gradients in eval mode."""
    pytest.importorskip("transformers")
    stored = load(THIRD / "modules.pickle")
    assert len(stored["modules"]) == 14
    assert all(one is getattr(xnorm.torch, name) for name, one in stored["functions"].items())
    for name, (module, results, gradients) in stored["modules"].items():
        assert len([*module.parameters()]) == len(gradients)
        yield name, module, stored["x"], [*results, *gradients.values()]


@pytest.mark.thorough
def test_modules_of_format_3():
    torch = pytest.importorskip("torch")
    from tests.support.modules import kernel_calls

    for name, module, x, expected in modules_of_format_3():
        twin = pickle.loads(pickle.dumps(module))
        assert isinstance(module, xnorm.torch.NormWithSteps) == ("batch norm with" in name)
        assert isinstance(module, torch.nn.SyncBatchNorm) == (name == "converted sync batch norm")
        has_child = any(type(one) is torch.nn.Dropout for one in module.modules())
        assert has_child == ("dropout" in name)
        if name in ("dropout as a step", "dropout within a step"):
            assert not torch.equal(module(x), module(x))
        if name == "dropout before the add":
            assert not torch.equal(module(x, x)[1], module(x, x)[1])
        assert kernel_calls(module.eval(), x) == 1, name
        assert_result_and_gradients(module, [x], expected)
        assert_result_and_gradients(twin.eval(), [x], expected)


@pytest.mark.thorough
def test_state_dicts_of_format_3():
    torch = pytest.importorskip("torch")
    states = load(THIRD / "state_dicts.pickle")
    for name, module, x, expected in modules_of_format_3():
        for tensor in [*module.parameters(), *module.buffers()]:
            tensor.data.zero_()
        module.load_state_dict(states[name])
        torch.testing.assert_close(module.state_dict(), states[name])
        assert_result_and_gradients(module.eval(), [x], expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["program", "decomposed"])
def test_programs_of_format_3(name):
    torch, _ = pytest.importorskip("torch"), xnorm.torch
    program, stored = torch.export.load(THIRD / f"{name}.pt2"), load(THIRD / "program.pickle")
    assert sum("xnorm" in str(node.target) for node in program.graph.nodes) == 4
    x, module = stored["x"].requires_grad_(), program.module()
    y, by_seed, drawn = module(x)
    torch.testing.assert_close([y, *torch.autograd.grad(y.sin().sum(), x)], stored["expected"])
    assert_close(by_seed.detach(), reference_post.dropout(y.detach().numpy(), 0.25, 7)[0])
    torch.testing.assert_close(drawn, (y / 0.75).where(drawn != 0, 0))
    assert not torch.equal(drawn, module(x)[2])


def test_new_pickles_name_only_public_modules(stored):
    functions = [getattr(xnorm, name) for name in xnorm.__all__ if name != "post"]
    data = pickle.dumps([stored, functions, post.gate(2.0, "gelu")])
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("xnorm")} == {"xnorm", "xnorm.post"}
    assert repr(pickle.loads(data)[-1]) == "post.gate(2.0, post.gelu())"
