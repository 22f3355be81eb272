"""`Summary.merge` of tensors, in a form that torch.compile can follow."""

from collections.abc import Sequence
from typing import Any

import array_api_compat.torch as xp
from torch import Tensor

from xnorm._core import dtypes
from xnorm._core.summary import Summary
from xnorm._generic import summaries
from xnorm._generic.math import ArrayMath


def merged(fields: Sequence[Tensor]) -> Summary[Any]:
    dtype = dtypes.widest_arithmetic([str(field.dtype).removeprefix("torch.") for field in fields])
    return summaries.merged(ArrayMath(xp, dtype, fields[0].device), fields)
