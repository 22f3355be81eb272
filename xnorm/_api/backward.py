"""The backward functions."""

from typing import Any, Literal, Unpack
from typing import overload as typed  # see xnorm._api.typing

from xnorm._api import typing as kinds
from xnorm._api.arguments import Post, saved_statistics
from xnorm._api.dispatch import dispatch
from xnorm._api.typing import A
from xnorm._core import functions
from xnorm._core.call import Array
from xnorm._core.functions import Gradients, Stats


@typed
def layer_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.LayerBackward],
) -> Gradients[A]: ...
@typed
def layer_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[kinds.LayerBackward],
) -> tuple[Gradients[A], tuple[A | None, ...]]: ...
@typed
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.LayerBackward],
) -> Gradients[Any]: ...
@typed
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: bool = False,
    **options: Unpack[kinds.LayerBackward],
) -> Any: ...
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: int | tuple[int, ...] = -1,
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
    **refused: object,
) -> Any:
    """The gradients of `layer_norm`, through its steps too.

    Parameters
    ----------
    dy : array
        The gradient of the loss with respect to y. It has x's shape, and any dtype and layout.
    x, weight, bias, axis, eps, weight_offset, where, pre, post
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
        For dx. `out` may be dy.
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
    function = functions.LAYER_NORM_BACKWARD
    saved = saved_statistics(function, stats, refused)
    arrays = (x, dy, weight, bias, fixed_mean, fixed_var, dresidual, out, *saved)
    return dispatch(
        function,
        arrays,
        axis,
        None,
        dtype,
        param_grads,
        eps,
        weight_offset,
        post,
        pre,
        where,
        rare=_rare(return_operand_grads, grads_out, accumulate),
    )


@typed
def rms_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.RmsBackward],
) -> Gradients[A]: ...
@typed
def rms_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[kinds.RmsBackward],
) -> tuple[Gradients[A], tuple[A | None, ...]]: ...
@typed
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.RmsBackward],
) -> Gradients[Any]: ...
@typed
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: bool = False,
    **options: Unpack[kinds.RmsBackward],
) -> Any: ...
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: int | tuple[int, ...] = -1,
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
    **refused: object,
) -> Any:
    """The gradients of `rms_norm` and `add_rms_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.rms_norm_backward([1, 0], [2, 2], eps=0).dx
    array([ 0.25, -0.25])
    """
    function = functions.RMS_NORM_BACKWARD
    saved = saved_statistics(function, stats, refused)
    arrays = (x, dy, weight, bias, None, fixed_var, dresidual, out, *saved)
    return dispatch(
        function,
        arrays,
        axis,
        None,
        dtype,
        param_grads,
        eps,
        weight_offset,
        post,
        pre,
        where,
        rare=_rare(return_operand_grads, grads_out, accumulate),
    )


@typed
def group_norm_backward(
    dy: Array,
    x: A,
    num_groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.GroupBackward],
) -> Gradients[A]: ...
@typed
def group_norm_backward(
    dy: Array,
    x: A,
    num_groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[kinds.GroupBackward],
) -> tuple[Gradients[A], tuple[A | None, ...]]: ...
@typed
def group_norm_backward(
    dy: Array,
    x: Array,
    num_groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.GroupBackward],
) -> Gradients[Any]: ...
@typed
def group_norm_backward(
    dy: Array,
    x: Array,
    num_groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: bool = False,
    **options: Unpack[kinds.GroupBackward],
) -> Any: ...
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
    **refused: object,
) -> Any:
    """The gradients of `group_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.group_norm_backward([[1, 2, 3, 4]], [[1, 3, 30, 10]], 2, [1] * 4, eps=0).dweight
    array([-1.,  2.,  3., -4.])
    """
    function = functions.GROUP_NORM_BACKWARD
    saved = saved_statistics(function, stats, refused)
    arrays = (x, dy, weight, bias, fixed_mean, fixed_var, dresidual, out, *saved)
    return dispatch(
        function,
        arrays,
        channel_axis,
        num_groups,
        dtype,
        param_grads,
        eps,
        weight_offset,
        post,
        pre,
        where,
        rare=_rare(return_operand_grads, grads_out, accumulate),
    )


@typed
def instance_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.GroupBackward],
) -> Gradients[A]: ...
@typed
def instance_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[kinds.GroupBackward],
) -> tuple[Gradients[A], tuple[A | None, ...]]: ...
@typed
def instance_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.GroupBackward],
) -> Gradients[Any]: ...
@typed
def instance_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: bool = False,
    **options: Unpack[kinds.GroupBackward],
) -> Any: ...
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
    **refused: object,
) -> Any:
    """The gradients of `instance_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.instance_norm_backward([[[1, 2], [3, 4]]], [[[1, 3], [9, 5]]], bias=[0, 0]).dbias
    array([3., 7.])
    """
    function = functions.INSTANCE_NORM_BACKWARD
    saved = saved_statistics(function, stats, refused)
    arrays = (x, dy, weight, bias, fixed_mean, fixed_var, dresidual, out, *saved)
    return dispatch(
        function,
        arrays,
        channel_axis,
        None,
        dtype,
        param_grads,
        eps,
        weight_offset,
        post,
        pre,
        where,
        rare=_rare(return_operand_grads, grads_out, accumulate),
    )


@typed
def batch_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.GroupBackward],
) -> Gradients[A]: ...
@typed
def batch_norm_backward(
    dy: Array,
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[True],
    **options: Unpack[kinds.GroupBackward],
) -> tuple[Gradients[A], tuple[A | None, ...]]: ...
@typed
def batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: Literal[False] = False,
    **options: Unpack[kinds.GroupBackward],
) -> Gradients[Any]: ...
@typed
def batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    return_operand_grads: bool = False,
    **options: Unpack[kinds.GroupBackward],
) -> Any: ...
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
    **refused: object,
) -> Any:
    """The gradients of `batch_norm`. See `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.batch_norm_backward([[1, 2], [3, 5]], [[1, 30], [3, 10]], [1, 1], eps=0).dweight
    array([ 2., -3.])
    """
    function = functions.BATCH_NORM_BACKWARD
    saved = saved_statistics(function, stats, refused)
    arrays = (x, dy, weight, bias, fixed_mean, fixed_var, dresidual, out, *saved)
    return dispatch(
        function,
        arrays,
        channel_axis,
        None,
        dtype,
        param_grads,
        eps,
        weight_offset,
        post,
        pre,
        where,
        rare=_rare(return_operand_grads, grads_out, accumulate),
    )


@typed
def l2_normalize_backward(
    dy: Array, x: A, *, return_operand_grads: Literal[False] = False, **options: Unpack[kinds.L2]
) -> A: ...
@typed
def l2_normalize_backward(
    dy: Array, x: A, *, return_operand_grads: Literal[True], **options: Unpack[kinds.L2]
) -> tuple[A, tuple[A | None, ...]]: ...
@typed
def l2_normalize_backward(
    dy: Array, x: Array, *, return_operand_grads: bool = False, **options: Unpack[kinds.L2]
) -> Any: ...
def l2_normalize_backward(
    dy: Array,
    x: Array,
    *,
    axis: int | tuple[int, ...] = -1,
    eps: float = 1e-12,
    where: Array | None = None,
    pre: Post = None,
    post: Post = None,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """dx of `l2_normalize`. Where the norm is below eps, it is dy / eps.

    The arguments are those of `layer_norm_backward`.

    Examples
    --------
    >>> xnorm.l2_normalize_backward([1, 1], [0, 2])
    array([0.5, 0. ])
    """
    arrays = (x, dy, out)
    return dispatch(
        functions.L2_NORMALIZE_BACKWARD,
        arrays,
        axis,
        None,
        dtype,
        False,
        eps,
        0.0,
        post,
        pre,
        where,
        rare=_rare(return_operand_grads),
    )


def _rare(operand_grads: Any, grads_out: Any = None, accumulate: Any = False) -> Any:
    if operand_grads or grads_out is not None or accumulate:
        return {"operand_grads": operand_grads, "grads_out": grads_out, "accumulate": accumulate}
    return None
