"""`python -m xnorm`."""

import subprocess
import sys

import numpy as np
import pytest

import xnorm
import xnorm.__main__ as self_check
from tests.support import backends

OPERATIONS = {name for name in xnorm.__all__ if "norm" in name} | {"moments", "standardize"}


def verdicts(output, backend):
    lines = [line.split() for line in output.splitlines()]
    return {words[0]: words[-1] for words in lines if words[1:2] == [backend] and len(words) == 6}


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(self_check, "SHAPE", (2, 64, 48))
    monkeypatch.setattr(self_check, "REPEATS", 1)


def test_every_operation_runs_on_every_backend_found():
    output = subprocess.check_output([sys.executable, "-m", "xnorm"], text=True)
    all_right = dict.fromkeys(OPERATIONS, "ok")
    assert verdicts(output, "host") == all_right
    assert verdicts(output, "cuda") == (all_right if backends.has_gpu() else {})
    assert ("cuda: absent. CuPy" in output) != backends.has_gpu()


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_a_wrong_result_fails_the_run(small, monkeypatch, capsys, fault):
    right = xnorm.group_norm_backward

    def wrong(**arguments):
        gradients = right(**arguments)
        gradients.dbias[np.argmax(abs(gradients.dbias))] *= fault
        return gradients

    monkeypatch.setattr(xnorm, "group_norm_backward", wrong)
    monkeypatch.setattr(self_check, "find_backends", lambda: [self_check.Backend("host")])
    assert self_check.main() == 1
    expected = dict.fromkeys(OPERATIONS, "ok") | {"group_norm_backward": "WRONG"}
    assert verdicts(capsys.readouterr().out, "host") == expected


def test_it_says_when_cupy_is_not_installed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "cuda" not in [backend.name for backend in self_check.find_backends()]
    assert "cuda: absent. CuPy is not installed" in capsys.readouterr().out


@pytest.mark.gpu
def test_on_the_device(small, capsys):
    assert self_check.main() == 0
    assert verdicts(capsys.readouterr().out, "cuda") == dict.fromkeys(OPERATIONS, "ok")
