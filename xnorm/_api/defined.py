"""The signatures of the functions that `_graph/definitions.py` defines."""

import math
from typing import Any

from xnorm._api.arguments import Axis, Post
from xnorm._api.binding import public
from xnorm._core.call import Array
from xnorm._core.functions import defined

SOFTMAX, SOFTMAX_BACKWARD = defined("softmax")
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = defined("log_softmax")
LOGSUMEXP, LOGSUMEXP_BACKWARD = defined("logsumexp", reduces_to=-math.inf)
L1_NORMALIZE, L1_NORMALIZE_BACKWARD = defined("l1_normalize", "eps")
MINMAX_SCALE, MINMAX_SCALE_BACKWARD = defined("minmax_scale")


@public(SOFTMAX)
def softmax(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return exp(x) / Σ exp(x) for each slice, at any magnitude of x.

    Parameters
    ----------
    x : array
    axis : int, str, tuple of them, or None
        The axes that a slice spans, which labelled data may name. None is all of them.
    by : vector of labels or Groups, optional
        It cuts one of the slice's axes into groups, and each has statistics of its own.
    where : array of bool, optional
        It broadcasts to x. Elements where it is false are not in the sum, and their y is 0.
    pre, post, dtype, out : optional
        As in `layer_norm`. No step may be a rotation.

    Returns
    -------
    y : array
        A slice that is masked or −∞ throughout gives 0.

    Examples
    --------
    >>> xnorm.softmax([[1000, 1000, 5], [0, 0, 0]], where=[True, True, False])
    array([[0.5, 0.5, 0. ],
           [0.5, 0.5, 0. ]])
    """


@public(SOFTMAX_BACKWARD)
def softmax_backward(
    dy: Array,
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradient dx of `softmax`, from its x and not from its result.

    A slice that is masked or −∞ throughout has a gradient of 0. `dy`, `return_operand_grads`,
    `dtype` and `out` are those of `layer_norm_backward`, and the rest are as in the forward call.

    Examples
    --------
    >>> xnorm.softmax_backward([1, 0], [3, 3])
    array([ 0.25, -0.25])
    """


@public(LOG_SOFTMAX)
def log_softmax(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return x − log Σ exp(x) for each slice, even where `softmax` would underflow.

    An element that `where` leaves out gives −∞, whatever `post` is, and so does a slice that is −∞
    throughout. The arguments are those of `softmax`.

    Examples
    --------
    >>> xnorm.log_softmax([0, -1000])
    array([    0., -1000.])
    """


@public(LOG_SOFTMAX_BACKWARD)
def log_softmax_backward(
    dy: Array,
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradient dx of `log_softmax`. See `softmax_backward`.

    Examples
    --------
    >>> xnorm.log_softmax_backward([1, 0], [3, 3])
    array([ 0.5, -0.5])
    """


@public(LOGSUMEXP)
def logsumexp(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    pre: Post = None,
    keepdims: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return log Σ exp(x) for each slice, even where the sum would overflow or underflow.

    A slice that is empty, masked or −∞ throughout gives −∞. `keepdims` keeps the slice's axes, with
    a size of 1. The other arguments are those of `softmax`.

    Examples
    --------
    >>> xnorm.logsumexp([[1000, 1000], [-np.inf, -np.inf]]).round(3)
    array([1000.693,     -inf])
    """


@public(LOGSUMEXP_BACKWARD)
def logsumexp_backward(
    dy: Array,
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    pre: Post = None,
    keepdims: bool = False,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradient dx of `logsumexp`, whose shape dy has. See `softmax_backward`.

    Examples
    --------
    >>> xnorm.logsumexp_backward([4], [[3, 3]])
    array([[2., 2.]])
    """


@public(L1_NORMALIZE)
def l1_normalize(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    eps: float = 1e-12,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return x / max(Σ abs(x), eps) for each slice, even where the sum would overflow.

    A zero slice gives 0, with an eps of 0 too. The other arguments are those of `softmax`.

    Examples
    --------
    >>> xnorm.l1_normalize([[1, -3], [0, 0]])
    array([[ 0.25, -0.75],
           [ 0.  ,  0.  ]])
    """


@public(L1_NORMALIZE_BACKWARD)
def l1_normalize_backward(
    dy: Array,
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    eps: float = 1e-12,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradient dx of `l1_normalize`. See `softmax_backward`.

    Where the sum is below eps, it is dy / eps.

    Examples
    --------
    >>> xnorm.l1_normalize_backward([1, 0], [2, 2])
    array([ 0.125, -0.125])
    """


@public(MINMAX_SCALE)
def minmax_scale(
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    skip_nan: bool = False,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return (x − min) / (max − min) for each slice. A constant slice gives 0.

    With `skip_nan`, a NaN does not count and stays NaN. Without it, it makes its slice NaN. The
    other arguments are those of `softmax`.

    Examples
    --------
    >>> xnorm.minmax_scale([2, np.nan, 3, 6], skip_nan=True)
    array([0.  ,  nan, 0.25, 1.  ])
    """


@public(MINMAX_SCALE_BACKWARD)
def minmax_scale_backward(
    dy: Array,
    x: Array,
    *,
    axis: Axis | None = -1,
    by: Any = None,
    where: Array | None = None,
    skip_nan: bool = False,
    pre: Post = None,
    post: Post = None,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradient dx of `minmax_scale`. See `softmax_backward`.

    Tied elements share the gradient of an extreme equally. A constant slice has a gradient of 0.

    Examples
    --------
    >>> xnorm.minmax_scale_backward([0, 1, 0], [0, 1, 2])
    array([-0.25,  0.5 , -0.25])
    """
