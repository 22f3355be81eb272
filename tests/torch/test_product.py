"""Each function and option, by each way that PyTorch can run it.

The table is in tests/support/product.py. tests/api/test_product_jax.py has JAX's ways, and
test_distributed.py has DTensor's.
"""

import pytest

pytest.importorskip("torch")

from tests.support import product, ways_torch

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("way", ways_torch.WAYS)
@pytest.mark.parametrize("row", product.ROWS)
def test_cell(row, way):
    product.check(product.ROWS[row], ways_torch.WAYS[way])
