"""`python -m xnorm` on the host, and its judgement of a device's results."""

import re
import subprocess
import sys

import numpy as np
import pytest

import xnorm
import xnorm.__main__ as self_check
from tests.support import backends
from xnorm import _generic, _libraries
from xnorm._check import cuda, families, functions
from xnorm._check.report import Report
from xnorm._core.functions import FUNCTIONS

OPERATIONS = set(xnorm.__all__).intersection(FUNCTIONS)


def verdicts(output, backend):
    lines = [line.split() for line in output.splitlines()]
    rows = [words for words in lines if words[1:2] == [backend] and len(words) == 6]
    return {words[0]: words[-1] for words in rows}


@pytest.fixture
def host_alone(monkeypatch):
    monkeypatch.setattr(functions, "REPEATS", 1)
    monkeypatch.setattr(self_check, "check_generic", lambda report: None)
    monkeypatch.setattr(self_check, "check_cuda", lambda report, worker: None)


def test_every_operation_runs_on_every_backend_found():
    output = subprocess.check_output([sys.executable, "-m", "xnorm"], text=True)
    all_right = dict.fromkeys(OPERATIONS, "ok")
    assert verdicts(output, "host") == verdicts(output, "generic") == all_right
    assert verdicts(output, "cuda") == (all_right if backends.has_gpu() else {})
    summary = output.partition("Summary")[2]
    assert ("cuda: absent. CuPy" in summary) != backends.has_gpu()
    assert f"xnorm {xnorm.__version__}, Python" in summary


def test_it_says_truly_whether_the_host_runs_kernels(host_alone, monkeypatch, capsys):
    monkeypatch.setattr(_generic, "run", lambda *_: pytest.fail("the generic path ran"))
    assert self_check.main([]) == 0
    assert re.search(r"^host: tuned kernels for \w", capsys.readouterr().out, re.MULTILINE)
    monkeypatch.setattr(_libraries, "has_kernels", lambda name: False)
    assert "host: the generic path" in Report().summary()


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_a_wrong_result_fails_the_run(host_alone, monkeypatch, capsys, fault):
    right = xnorm.group_norm_backward

    def wrong(**arguments):
        gradients = right(**arguments)
        gradients.dbias[np.argmax(abs(gradients.dbias))] *= fault
        return gradients

    monkeypatch.setattr(xnorm, "group_norm_backward", wrong)
    assert self_check.main([]) == 1
    output = capsys.readouterr().out
    expected = dict.fromkeys(OPERATIONS, "ok") | {"group_norm_backward": "WRONG"}
    assert verdicts(output, "host") == expected
    assert "WRONG group_norm_backward: the error is" in output.partition("Summary")[2]


def test_it_says_when_cupy_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert cuda.absence().startswith("CuPy is not installed")


@pytest.mark.parametrize("limit", ["0", "-1", "nan", "inf"])
def test_a_wrong_limit(limit, capsys):
    with pytest.raises(SystemExit):
        self_check.main([f"--limit={limit}"])
    assert "--limit must be above 0" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8", *backends.FLOAT8])
def test_a_narrow_result_may_round_the_other_way_but_seldom(dtype):
    expected = np.linspace(10, 100, 200).astype(dtype)

    def judged(steps, count):
        result = expected.copy()
        result.view(f"u{result.itemsize}")[:count] += steps
        return families.disagreement([result], [expected])

    assert judged(1, 3) is None
    assert "wrong in 100 of 200 elements" in judged(1, 100)
    assert "wrong in 1 of 200 elements" in judged(3, 1)


@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 1e-4), ("float64", 1e-11), ("float16", np.nan)]
)
def test_one_wrong_element_is_found(dtype, error):
    expected = np.ones((10, 20), dtype)
    result = expected.copy()
    result[3, 4] += error
    assert "result 1 is wrong in 1 of 200" in families.disagreement(
        [expected, result], [expected, expected]
    )
    assert "at (3, 4)" in families.disagreement([result], [expected])
