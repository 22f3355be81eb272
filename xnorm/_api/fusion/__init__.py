"""`xnorm.fuse`. The rest of this package is imported when it is first called."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xnorm._core import process

if TYPE_CHECKING:
    from xnorm._api.fusion.fused import Fused


def fuse(f: Callable[..., Any]) -> "Fused":
    """Run a plain function of arrays as fused kernels, and derive its backward pass.

    Each call traces f with stand-ins for its arrays, so it gives what f would give now, or an
    error. Reductions over one set of axes make one kernel.

    Parameters
    ----------
    f : callable
        Uses elementwise operations, reductions, views and xnorm's own functions, in the spelling
        of the array API, NumPy or PyTorch. It returns an array or a tuple of them.

    Returns
    -------
    callable
        It has f's signature, and also takes `out=` and `by=`. Its method `backward(dy, ...)` gives
        the gradients, and `explain(...)` lists the kernels.

    Examples
    --------
    >>> @xnorm.fuse
    ... def shares(x):
    ...     return x / np.sum(np.abs(x), axis=-1, keepdims=True)
    >>> shares(np.array([1.0, 3.0]))
    array([0.25, 0.75])
    >>> shares.backward(np.array([16.0, 0.0]), np.array([1.0, 3.0]))
    (array([ 3., -1.]),)
    """
    found: Fused = process.imported("xnorm._api.fusion.fused").fused(f)
    return found
