"""Statistics and z-scores, for data with gaps."""

from typing import Any

from xnorm._api.arguments import Axis, Post
from xnorm._api.binding import public
from xnorm._core import functions
from xnorm._core.call import Array
from xnorm._core.summary import Summary


@public(functions.MOMENTS)
def moments(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    correction: float = 0,
    where: Array | None = None,
    weights: Array | None = None,
    skip_nan: bool = False,
    pre: Post = None,
    keepdims: bool = False,
    dtype: Any = None,
) -> Any:
    """Return the mean and the variance of each slice, from one reading of x.

    Parameters
    ----------
    x : array
    axis : int, str, tuple of them, or None
        The axes that a slice spans, which labelled data may name. None is all of them.
    by : vector of labels or Groups, optional
        It cuts one of the slice's axes into groups, and each has statistics of its own.
    correction : float
        The variance divides by the count less this, which NumPy calls `ddof`.
    where : array of bool, optional
        It broadcasts to x. Elements where it is false do not count, whatever they hold.
    weights : array, optional
        How many times each element counts. They lie as `layer_norm`'s weight does. A zero leaves
        its element out, and a negative one makes its slice's statistics NaN.
    skip_nan : bool
        NaNs do not count, be they in x or made by `pre`.
    pre : step, function, name or sequence of them, optional
        Steps from `xnorm.post` or functions of v. The statistics are those of their result.
    keepdims : bool
        Keep the slice's axes, with a size of 1.
    dtype : dtype, optional
        The results' dtype, by default the arithmetic's. With float64 the sums are in float64 too.

    Returns
    -------
    mean, var : array
        The mean of no elements is NaN, and so is the variance of no more than `correction`.

    Examples
    --------
    >>> xnorm.moments([[1, 3, np.nan], [2, 4, 6]], correction=1, skip_nan=True)
    (array([2., 4.]), array([2., 4.]))
    """


@public(functions.SUMMARIZE, keepdims=False)
def summarize(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    weights: Array | None = None,
    skip_nan: bool = False,
    pre: Post = None,
) -> Any:
    """Return each slice's `Summary`, from one reading of x. It merges with those of other batches.

    The arguments are those of `moments`. The fields lack the slice's axes, and are float64, or the
    widest float that x's library has. With `by` they have the groups in the place of their axis,
    and the summary's `labels` says which those are.

    Examples
    --------
    >>> xnorm.summarize([[1, np.nan], [3, np.nan]], axis=0, skip_nan=True)
    Summary(count=array([2., 0.]), mean=array([2., 0.]), var=array([1., 0.]))
    """


@public(functions.L2_NORM)
def l2_norm(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    keepdims: bool = False,
) -> Any:
    """Return the Euclidean length of each slice, even where its squares overflow or underflow.

    The arguments are those of `moments`. The length of no elements is 0.

    Examples
    --------
    >>> xnorm.l2_norm(np.float16([[3, 4], [30000, 40000]]))
    array([5.e+00, 5.e+04], dtype=float32)
    """


@public(functions.STANDARDIZE, keepdims=False)
def standardize(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    correction: float = 0,
    where: Array | None = None,
    weights: Array | None = None,
    skip_nan: bool = False,
    using: Summary[Array] | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the z-score, (x - mean) / sqrt(var), with no eps. A constant slice gives 0.

    A NaN that `skip_nan` leaves out stays NaN, and an element that `where` leaves out gives 0.
    Where no more than `correction` elements count, they give NaN. `post` is given these NaNs, and
    may replace them. It, `dtype` and `out` are those of `layer_norm`, and the other arguments those
    of `moments`.

    Parameters
    ----------
    using : Summary, optional
        A summary over the same axes, to apply in place of pre(x)'s own statistics. Where its count
        is 0 the result is NaN, and where its variance is 0 the values are only centred. With `by`
        it is a summary by groups, in which each element's label is looked up.

    Examples
    --------
    >>> xnorm.standardize([1, np.nan, 3], skip_nan=True)
    array([-1., nan,  1.])
    >>> xnorm.standardize([1, 10, 100], correction=1, pre=np.log10, post=lambda v: 50 + 10 * v)
    array([40., 50., 60.])
    """
