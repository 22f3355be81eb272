"""What the pickles of earlier releases need, and nothing else does."""

import sys
from typing import Any


def _blank(original: Any, finding: Any, as_rms_norm: bool) -> Any:
    """Format 2 opens a converted module by this. Its finding came from samples, and is not used."""
    return sys.modules["xnorm.torch"]._reopen(original, {})


def result_dtype(module: Any, x: Any) -> Any:
    """In formats 1 and 2, an `RMSNorm` may have been another class, and keeps that one's dtype."""
    if module.result_dtype == "promoted":
        return sys.modules["torch"].promote_types(x.dtype, module.weight.dtype)
    return module.weight.dtype if module.result_dtype == "weight" else x.dtype
