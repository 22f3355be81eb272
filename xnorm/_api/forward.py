"""The forward functions."""

from typing import Any

from xnorm._api.arguments import Axis, Post
from xnorm._api.binding import public
from xnorm._core import functions
from xnorm._core.call import Array
from xnorm._core.functions import Stats


@public(functions.LAYER_NORM)
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    by: Any = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    mean: Array | None = None,
    var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    dynamic_scale: bool | int = False,
    scale_dtype: Any = None,
    scale_layout: str | None = None,
    out: Array | None = None,
    scale_out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Normalize each slice of x to a mean of 0 and a variance of 1, then scale and shift it.

    y = (x - mean) / sqrt(var + eps) * (weight + weight_offset) + bias, with var divided by n.

    Parameters
    ----------
    x : array
        A NumPy, CuPy, PyTorch, Dask or other array-API array, or a list of numbers.
    weight, bias : array, optional
        With as many axes as `axis` names, they lie along those. Any other rank broadcasts to x.
    axis : int or tuple of int
        The axes that a slice spans.
    by : vector of labels or Groups, optional
        It cuts one of the slice's axes into groups, and each has statistics of its own.
    eps : float
        Finite, and zero or more. With 0, a constant slice gives `bias`.
    weight_offset : float
        Added to `weight`, if there is one. Gemma's is 1.
    mean, var : array, optional
        Statistics to use instead of x's own: both or neither. They broadcast to `Stats`' shape.
    where : array of bool, optional
        It broadcasts to x. Elements where it is false are in no statistic, and their y is 0.
    pre, post : step, function, name or sequence of them, optional
        Steps from `xnorm.post` or functions of v, up to 32 in all. `pre` runs on x before the
        statistics, and `post` on the result before the one rounding to `dtype`.
    dtype : dtype, optional
        A float dtype, or int8, uint8 or a float8, which round half to even and saturate. By default
        x's, float32 for those 8-bit dtypes, and float64 for other integers.
    dynamic_scale : bool or int
        For int8, float8 or float4 over the last axis: divide each slice, or each block of so many
        neighbours, by the scale that takes its largest magnitude to the dtype's. A number is a
        power of two from 16.
    scale_dtype : dtype, optional
        float32 by default, float8_e8m0fnu for the MX formats, or float8_e4m3fn for NVFP4.
    scale_layout : "128x4", optional
        Flat scales, in the tiles that block-scaled matrix products read.
    out, scale_out : array, optional
        Written and returned. `out` may be x. An integer one needs `dtype`, steps or
        `dynamic_scale`. A uint8 one takes the bits of a float8 or float4 dtype.
    return_stats : bool
        Also return each slice's `Stats`, which spare the backward call some work.
    stats_out : Stats of arrays or None, optional
        Buffers of any float dtype and strides, which receive the statistics in place of new arrays.

    Returns
    -------
    y : array
        In x's library, device and memory order.
    stats : Stats
        Only with `return_stats`. They have x's shape, with 1 along `axis`.
    scale : array
        Only with `dynamic_scale`. Its last axis has a scale for each block.

    Examples
    --------
    >>> xnorm.layer_norm(np.array([40000, 40001, 40002, 40003], np.float32)).round(3)
    array([-1.342, -0.447,  0.447,  1.342], dtype=float32)
    """


@public(functions.RMS_NORM)
def rms_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    by: Any = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    dynamic_scale: bool | int = False,
    scale_dtype: Any = None,
    scale_layout: str | None = None,
    out: Array | None = None,
    scale_out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Divide each slice of x by its root mean square, then scale and shift it.

    y = x / sqrt(var + eps) * (weight + weight_offset) + bias, where var is the mean of x².
    The arguments are those of `layer_norm`, and `Stats.mean` is None.

    Examples
    --------
    >>> xnorm.rms_norm(np.array([600, 800], np.float16))
    array([0.8486, 1.132 ], dtype=float16)
    """


@public(functions.GROUP_NORM)
def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    mean: Array | None = None,
    var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Normalize each sample's groups of adjacent channels, over all other axes.

    The other arguments are those of `layer_norm`. `Stats` have the shape (batch, groups).

    Parameters
    ----------
    x : array
        Two or more dimensions, with the batch along axis 0.
    num_groups : int
        It divides the number of channels.
    weight, bias : array, optional
        With one axis, they lie along the channels. Any other rank broadcasts to x.
    channel_axis : int
        -1 for NHWC. An NCHW view of channels-last memory needs no more than the default.

    Examples
    --------
    >>> xnorm.group_norm([[1, 3, 10, 30]], 2, eps=0, post="relu")
    array([[0., 1., 0., 1.]])
    """


@public(functions.INSTANCE_NORM)
def instance_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    mean: Array | None = None,
    var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Normalize each channel of each sample: `group_norm` with one channel per group.

    Examples
    --------
    >>> xnorm.instance_norm([[[1, 3], [30, 10]]], eps=0)
    array([[[-1.,  1.],
            [ 1., -1.]]])
    """


@public(functions.BATCH_NORM)
def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    running: tuple[Array, Array] | None = None,
    momentum: float | Array = 0.1,
    weight_offset: float = 0.0,
    mean: Array | None = None,
    var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Normalize each channel over the batch and all other axes.

    The other arguments are those of `group_norm`. `Stats` have the shape (channels,).

    Parameters
    ----------
    running : (mean, var), optional
        Writable arrays of shape (channels,), updated in place as in PyTorch: each moves towards the
        batch's statistic by `momentum`, and the variance is the unbiased one. An empty batch
        leaves them alone.
    momentum : float or array
        Between 0 and 1. An array stays on its device, so its range is not checked.
    mean, var : array, optional
        For inference, pass the running statistics here.

    Examples
    --------
    >>> running = np.zeros(2), np.ones(2)
    >>> xnorm.batch_norm([[1, 30], [3, 10]], eps=0, running=running, momentum=0.5)
    array([[-1.,  1.],
           [ 1., -1.]])
    >>> running
    (array([ 1., 10.]), array([  1.5, 100.5]))
    """


@public(functions.L2_NORMALIZE)
def l2_normalize(
    x: Array,
    *,
    axis: Axis = -1,
    by: Any = None,
    eps: float = 1e-12,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    dynamic_scale: bool | int = False,
    scale_dtype: Any = None,
    scale_layout: str | None = None,
    out: Array | None = None,
    scale_out: Array | None = None,
    return_norm: bool = False,
) -> Any:
    """Scale each slice of x to a length of 1: y = x / max(norm, eps).

    `return_norm` gives (y, norm), with the norm unclamped and shaped like a field of `Stats`.
    The other arguments are those of `layer_norm`. TensorFlow's `epsilon` clamps the squared
    norm: pass its square root.

    Examples
    --------
    >>> xnorm.l2_normalize([[3, 4], [0, 0]])
    array([[0.6, 0.8],
           [0. , 0. ]])
    """


@public(functions.ADD_LAYER_NORM)
def add_layer_norm(
    x: Array,
    residual: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    dynamic_scale: bool | int = False,
    scale_dtype: Any = None,
    scale_layout: str | None = None,
    out: Array | None = None,
    scale_out: Array | None = None,
    residual_out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Add a residual to x, and apply `layer_norm` to the total, in one pass.

    The other arguments are those of `layer_norm`, but for `where`, `mean` and `var`.

    Parameters
    ----------
    residual : array or None
        It has x's shape. None is zero.
    pre : step, function, name or sequence of them, optional
        It runs on x alone, before the add.
    residual_out : array, optional
        Receives the total. `out=x, residual_out=residual` updates both in place.

    Returns
    -------
    y : array
        `layer_norm` of the total as it was stored, in the dtype that x alone would give.
    total : array
        pre(x) + residual, in the dtype of `residual_out`, or else the wider of the two.
    stats : Stats
        Only with `return_stats`.

    Examples
    --------
    >>> xnorm.add_layer_norm([1, 2], [0, 3], eps=0)
    (array([-1.,  1.]), array([1., 5.]))
    """


@public(functions.ADD_RMS_NORM)
def add_rms_norm(
    x: Array,
    residual: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    pre: Post = None,
    post: Post = None,
    dtype: Any = None,
    dynamic_scale: bool | int = False,
    scale_dtype: Any = None,
    scale_layout: str | None = None,
    out: Array | None = None,
    scale_out: Array | None = None,
    residual_out: Array | None = None,
    return_stats: bool = False,
    stats_out: Stats[Array | None] | None = None,
) -> Any:
    """Add a residual to x, and apply `rms_norm` to the total, in one pass.

    The arguments and results are those of `add_layer_norm`.

    Examples
    --------
    >>> xnorm.add_rms_norm([1, 1], [1, -3], eps=0)
    (array([ 1., -1.]), array([ 2., -2.]))
    """
