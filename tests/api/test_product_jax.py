"""Each row of tests/support/product.py, by each way that JAX can run it."""

import pytest

pytest.importorskip("jax")

from tests.support import product, ways_jax

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("way", ways_jax.WAYS)
@pytest.mark.parametrize("row", product.ROWS)
def test_cell(row, way):
    product.check(product.ROWS[row], ways_jax.WAYS[way])
