"""Each row of tests/support/product.py, by each way that JAX can run it."""

import pytest

pytest.importorskip("jax")

import jax

from tests.support import product, ways_jax

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def quickly_compiled():
    """Each program runs once, on 48 elements. Other files test what XLA's full pipeline makes."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.parametrize("way", ways_jax.WAYS)
@pytest.mark.parametrize("row", product.ROWS)
def test_cell(row, way):
    product.check(product.ROWS[row], ways_jax.WAYS[way])
