"""The way in for PyTorch tensors.

Ordinary tensors go straight to a plan. torch.compile sees a whole call as the operator
`xnorm::norm`, which is made of other operators: `xnorm::norm_kernel` forward and backward, or those
of the generic path.
"""

import torch

if torch.__version__ < "2.7.dev0":
    # Before 2.7, operators lack what is used here, and `RMSNorm(eps=None)` means another eps.
    raise ImportError(f"xnorm needs PyTorch 2.7 or later, got {torch.__version__}")

from xnorm._torch import operators  # noqa: F401  (defines them)
from xnorm._torch.entry import run
from xnorm._torch.seeds import drawn_seed

__all__ = ["drawn_seed", "run"]
