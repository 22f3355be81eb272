"""Statistics and z-scores, for data with gaps."""

from typing import Any

from xnorm._api.arguments import Axis
from xnorm._api.binding import public
from xnorm._core import functions
from xnorm._core.call import Array


@public(functions.MOMENTS)
def moments(
    x: Array,
    *,
    axis: Axis | None = -1,
    correction: float = 0,
    where: Array | None = None,
    skip_nan: bool = False,
    keepdims: bool = False,
) -> Any:
    """The mean and the variance of each slice, from one reading of x.

    Parameters
    ----------
    x : array
    axis : int, tuple of int or None
        The axes that a slice spans. None is all of them.
    correction : float
        The variance divides by the count less this, which NumPy calls `ddof`.
    where : array of bool, optional
        It broadcasts to x. Elements where it is false do not count, whatever they hold.
    skip_nan : bool
        NaNs do not count.
    keepdims : bool
        Keep the slice's axes, with a size of 1.

    Returns
    -------
    mean, var : array
        In the arithmetic dtype. The mean of no elements is NaN, and so is the variance of no more
        than `correction`.

    Examples
    --------
    >>> xnorm.moments([[1, 3, np.nan], [2, 4, 6]], correction=1, skip_nan=True)
    (array([2., 4.]), array([2., 4.]))
    """


@public(functions.L2_NORM)
def l2_norm(
    x: Array, *, axis: Axis | None = -1, where: Array | None = None, keepdims: bool = False
) -> Any:
    """The Euclidean length of each slice, even where its squares would overflow or underflow.

    The arguments are those of `moments`. The length of no elements is 0.

    Examples
    --------
    >>> xnorm.l2_norm(np.float16([[3, 4], [30000, 40000]]))
    array([5.e+00, 5.e+04], dtype=float32)
    """


@public(functions.STANDARDIZE)
def standardize(
    x: Array,
    *,
    axis: Axis | None = -1,
    correction: float = 0,
    where: Array | None = None,
    skip_nan: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """The z-score, (x - mean) / sqrt(var), with no eps. A constant slice gives 0.

    A NaN that `skip_nan` leaves out stays NaN, and an element that `where` leaves out gives 0.
    Where no more than `correction` elements count, they give NaN. `dtype` and `out` are those of
    `layer_norm`, and the other arguments those of `moments`.

    Examples
    --------
    >>> xnorm.standardize([1, np.nan, 3], skip_nan=True)
    array([-1., nan,  1.])
    """
