"""The markers and the rule on skips are those of tests/."""

import pytest

from benchmarks.devices import Host
from tests.conftest import (  # noqa: F401
    pytest_configure,
    pytest_make_collect_report,
    pytest_runtest_makereport,
)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(Host, "settle", lambda self: None)
