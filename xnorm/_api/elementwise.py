"""Steps alone, with no statistics."""

from typing import Any

from xnorm._api.arguments import Post
from xnorm._api.binding import public
from xnorm._core import functions
from xnorm._core.call import Array


@public(functions.ELEMENTWISE)
def elementwise(
    x: Array,
    steps: Post,
    *,
    dtype: Any = None,
    dynamic_scale: bool | int = False,
    scale_dtype: Any = None,
    scale_layout: str | None = None,
    out: Array | None = None,
    scale_out: Array | None = None,
) -> Any:
    """Run steps on each element of x, in one pass over memory.

    Parameters
    ----------
    x : array
    steps : step, str, callable, or a sequence of them
        What `post` takes in `layer_norm`. With None, x is only converted or quantized.
    dtype : optional
        y's dtype. A float8 or integer result is rounded to nearest even, and saturates.
    dynamic_scale : bool or int
        Divide y by a scale that fits it to `dtype`. True gives one scale to each row of the last
        axis, and an int one to each block of so many elements.
    scale_dtype, scale_layout, scale_out : optional
        The scales' dtype, layout and buffer, as in `layer_norm`.
    out : array, optional
        Written and returned. It may be x.

    Returns
    -------
    y : array
    scale : array
        Only with `dynamic_scale`.

    Examples
    --------
    >>> xnorm.elementwise([-1.0, 2.0], ["relu", xnorm.post.multiply([10, 100])])
    array([  0., 200.])
    """


@public(functions.ELEMENTWISE_BACKWARD)
def elementwise_backward(
    dy: Array,
    x: Array,
    steps: Post,
    *,
    return_operand_grads: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Any:
    """Return the gradients of `elementwise`.

    Parameters
    ----------
    dy : array
        The gradient of the loss with respect to y. It has x's shape, and any dtype and layout.
    x, steps
        As in the forward call.
    return_operand_grads : bool
        Also return the gradients of the steps' arrays.
    dtype, out : optional
        dx's dtype and buffer. `out` may be dy.

    Returns
    -------
    dx : array
    operand_grads : tuple
        Only with `return_operand_grads`. See `layer_norm_backward`.

    Examples
    --------
    >>> step = xnorm.post.multiply([4])
    >>> xnorm.elementwise_backward([1, 1], [2, 3], step, return_operand_grads=True)
    (array([4., 4.]), (array([5.]),))
    """
