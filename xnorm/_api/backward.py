"""The backward functions."""

from typing import Any

from xnorm._api.arguments import Axis, Post
from xnorm._api.binding import public
from xnorm._core import functions
from xnorm._core.call import Array
from xnorm._core.functions import Stats


@public(functions.LAYER_NORM_BACKWARD)
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    by: Any = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    fixed_mean: Array | None = None,
    fixed_var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    stats: Stats[Array] | None = None,
    dresidual: Array | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    grads_out: tuple[Array | None, Array | None] | None = None,
    accumulate: bool = False,
) -> Any:
    """Return the gradients of `layer_norm`, through its steps too.

    Parameters
    ----------
    dy : array
        The gradient of the loss with respect to y. It has x's shape, and any dtype and layout.
    x, weight, bias, axis, by, eps, weight_offset, where, pre, post
        As in the forward call.
    fixed_mean, fixed_var : array, optional
        The `mean` and `var` that the forward call was given, which do not depend on x.
    stats : Stats, optional
        What the forward call returned. They save work, and their rstd stands for `eps`.
    dresidual : array, optional
        Added to dx. For `add_layer_norm`, pass the total as x and its gradient here; dx then
        serves x and the residual alike.
    param_grads : bool
        False skips dweight and dbias.
    return_operand_grads : bool
        Also return the gradients of the steps' arrays.
    dtype, out : optional
        dx's dtype and buffer. `out` may be dy.
    grads_out : (dweight, dbias) of arrays or None, optional
        Buffers of any float dtype and strides, which are written and returned.
    accumulate : bool
        Add to the buffers of `grads_out`, with one rounding.

    Returns
    -------
    Gradients
        dx, dweight and dbias. The last two have their parameter's shape and dtype, or are None.
    operand_grads : tuple
        Only with `return_operand_grads`. An entry for each array among the steps, `pre` first, in
        its shape and dtype. It is None for a comparison's operand and for `where`'s condition.

    Examples
    --------
    >>> dx, dweight, dbias = xnorm.layer_norm_backward([[2, 5]], [[1, 3]], [1, 1], eps=0)
    >>> dweight, dbias
    (array([-2.,  5.]), None)
    """


@public(functions.RMS_NORM_BACKWARD)
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axis = -1,
    by: Any = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    fixed_var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    stats: Stats[Array] | None = None,
    dresidual: Array | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    grads_out: tuple[Array | None, Array | None] | None = None,
    accumulate: bool = False,
) -> Any:
    """Return the gradients of `rms_norm` and `add_rms_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.rms_norm_backward([1, 0], [2, 2], eps=0).dx
    array([ 0.25, -0.25])
    """


@public(functions.GROUP_NORM_BACKWARD)
def group_norm_backward(
    dy: Array,
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    fixed_mean: Array | None = None,
    fixed_var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    stats: Stats[Array] | None = None,
    dresidual: Array | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    grads_out: tuple[Array | None, Array | None] | None = None,
    accumulate: bool = False,
) -> Any:
    """Return the gradients of `group_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.group_norm_backward([[1, 2, 3, 4]], [[1, 3, 30, 10]], 2, [1] * 4, eps=0).dweight
    array([-1.,  2.,  3., -4.])
    """


@public(functions.INSTANCE_NORM_BACKWARD)
def instance_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    fixed_mean: Array | None = None,
    fixed_var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    stats: Stats[Array] | None = None,
    dresidual: Array | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    grads_out: tuple[Array | None, Array | None] | None = None,
    accumulate: bool = False,
) -> Any:
    """Return the gradients of `instance_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.instance_norm_backward([[[1, 2], [3, 4]]], [[[1, 3], [9, 5]]], bias=[0, 0]).dbias
    array([3., 7.])
    """


@public(functions.BATCH_NORM_BACKWARD)
def batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    channel_axis: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    fixed_mean: Array | None = None,
    fixed_var: Array | None = None,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    stats: Stats[Array] | None = None,
    dresidual: Array | None = None,
    param_grads: bool = True,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
    grads_out: tuple[Array | None, Array | None] | None = None,
    accumulate: bool = False,
) -> Any:
    """Return the gradients of `batch_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.batch_norm_backward([[1, 2], [3, 5]], [[1, 30], [3, 10]], [1, 1], eps=0).dweight
    array([ 2., -3.])
    """


@public(functions.L2_NORMALIZE_BACKWARD)
def l2_normalize_backward(
    dy: Array,
    x: Array,
    *,
    axis: Axis = -1,
    by: Any = None,
    eps: float = 1e-12,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradient dx of `l2_normalize`. Where the norm is below eps, it is dy / eps.

    The arguments are those of `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.l2_normalize_backward([1, 1], [0, 2])
    array([0.5, 0. ])
    """
