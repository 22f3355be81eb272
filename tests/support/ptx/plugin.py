"""Runs any tests with the interpreter in place of the emulator's kernels.

pytest -p tests.support.ptx.plugin --sm 100 -k cuda tests/api/test_post.py
"""

import pytest

from . import DEVICES, interpreting


def pytest_addoption(parser):
    parser.addoption("--sm", type=int, choices=DEVICES, required=True, help="the architecture")


@pytest.fixture(scope="session", autouse=True)
def _interpreted_for_the_run(pytestconfig):
    with interpreting(pytestconfig.option.sm):
        yield
