"""Each function and option, by each way that PyTorch can run it.

The table is in tests/support/product.py. tests/api/test_product_jax.py has JAX's ways, and
test_distributed.py has DTensor's.
"""

import pytest

pytest.importorskip("torch")

import torch

from tests.support import product, ways_torch

pytestmark = pytest.mark.thorough


def maps_views_of_bits():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched")


@pytest.mark.parametrize("way", ways_torch.WAYS)
@pytest.mark.parametrize("row", product.ROWS)
def test_cell(row, way):
    if row == "block format" and "vmap" in way and not maps_views_of_bits():
        pytest.skip("this PyTorch cannot view a tensor as another dtype under vmap")
    product.check(product.ROWS[row], ways_torch.WAYS[way])
