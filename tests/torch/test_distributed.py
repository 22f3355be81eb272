"""DTensor and FSDP2 on two gloo ranks. The checks themselves are in tests/support/ranks.py."""

import pytest

pytest.importorskip("torch")

from tests.support import ranks, two_ranks

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return two_ranks.start(ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ranks.CHECKS)
def test_on_two_ranks(outcomes, name):
    two_ranks.report(outcomes, name)
