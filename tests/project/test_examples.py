"""The examples that need no download, as scripts and by their functions."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "arguments", [[], pytest.param(["--cuda"], marks=pytest.mark.gpu)], ids=["numpy", "cupy"]
)
def test_the_network_learns(run_script, arguments):
    printed = run_script("train_network.py", *arguments)
    assert float(re.search(r"new points: ([\d.]+)%", printed)[1]) > 95


def test_the_network_s_gradients_match_finite_differences(rng):
    example, step = load("train_network.py"), 1e-7
    parameters, batch = example.initial_parameters(rng), example.spirals(rng, 8)
    loss, gradients = example.loss_and_gradients(np, parameters, *batch)
    for i, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        direction = rng.normal(size=parameter.shape)
        moved = [*parameters[:i], parameter + step * direction, *parameters[i + 1 :]]
        slope = (example.loss_and_gradients(np, moved, *batch)[0] - loss) / step
        assert slope == pytest.approx(np.vdot(gradient, direction), rel=1e-3)


@pytest.mark.parametrize(
    "arguments", [[], pytest.param(["--cuda"], marks=pytest.mark.gpu)], ids=["numpy", "cupy"]
)
def test_the_gated_block_learns(run_script, arguments):
    """Always answering 0 would have a loss of 1/9."""
    assert float(run_script("train_gated_block.py", *arguments).split()[-1]) < 0.002


@pytest.mark.parametrize(
    "arguments", [[], pytest.param(["--cuda"], marks=pytest.mark.gpu)], ids=["numpy", "cupy"]
)
def test_the_network_with_its_own_activation_learns(run_script, arguments):
    """Always answering 0 would have a loss of 1/2."""
    assert float(run_script("learn_activation.py", *arguments).split()[-1]) < 0.02


@pytest.mark.thorough
@pytest.mark.parametrize(
    "arguments", [[], pytest.param(["--cuda"], marks=pytest.mark.gpu)], ids=["numpy", "cupy"]
)
def test_the_network_with_its_own_norm_learns(run_script, arguments):
    """Always answering 0 would have a loss of 0.21."""
    assert float(run_script("learn_norm.py", *arguments).split()[-1]) < 0.02


def test_search_agrees_with_brute_force(run_script, tmp_path, rng):
    # float16 cannot hold these squares, and the rows fill two blocks and part of a third.
    embeddings = (rng.normal(size=(9000, 24)) * 1000).astype(np.float16)
    embeddings[3], embeddings[8999] = 0, embeddings[7] / 4
    np.save(tmp_path / "rows.npy", embeddings)
    printed = run_script("cosine_search.py", tmp_path / "rows.npy", "--row", 7)
    rows, cosines = np.array(re.findall(r"row (\d+): (\S+)", printed), float).T

    wide = embeddings.astype(float)
    norms = np.linalg.norm(wide, axis=1).clip(min=1)
    expected = wide @ wide[7] / norms / norms[7]
    assert set(rows) == set(np.argsort(-expected)[:5])
    np.testing.assert_allclose(cosines, np.sort(expected)[::-1][:5], atol=1e-4)


def test_search_on_its_own_data(run_script):
    assert run_script("cosine_search.py", "--row", 12).startswith("row 12: 1.0000\n")


@pytest.mark.thorough
def test_the_fused_resnet_is_the_plain_one(run_script):
    pytest.importorskip("torch")
    printed = run_script("train_resnet.py", "--batch", 2, "--size", 64, "--steps", 1)
    plain, fused = re.search(r"loss: (\S+) plain, (\S+) fused", printed).groups()
    assert float(fused) == pytest.approx(float(plain), abs=1e-7)
    assert float(re.search(r"gradients: (\S+)", printed)[1]) < 1e-9


@pytest.mark.thorough
def test_the_fused_resnet_loads_the_usual_state_dict(tmp_path):
    torch = pytest.importorskip("torch")
    from tests.support.models import import_timm

    timm = import_timm()
    example, theirs = load("train_resnet.py"), timm.create_model("resnet50", zero_init_last=False)
    torch.save(theirs.state_dict(), tmp_path / "resnet50.pth")
    _, fused = example.plain_and_fused(example.load(str(tmp_path / "resnet50.pth")))
    batch = torch.randn(2, 3, 64, 64), torch.tensor([3, 7])
    torch.testing.assert_close(*(example.loss_and_gradients(m, *batch) for m in (fused, theirs)))
