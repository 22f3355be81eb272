"""The way in for PyTorch tensors.

Ordinary tensors go straight to a plan. torch.compile sees a whole call as the operator
`xnorm::norm`, which is made of other operators: `xnorm::norm_kernel` forward and backward, or those
of the generic path.
"""

from xnorm.torch._operators import definitions  # noqa: F401  (defines them)
from xnorm.torch._operators.entry import run
from xnorm.torch._operators.seeds import drawn_seed

__all__ = ["drawn_seed", "run"]
