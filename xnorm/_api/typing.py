"""What type checkers see: an array goes in, and the same kind comes out.

`overload` is imported as `typed`. Jedi knows overloads by that word and cannot unpack their
keywords. This way it shows the function itself, with every keyword and the docstring.
"""

from typing import Any, Protocol, TypedDict, TypeVar

from xnorm._api.arguments import Post
from xnorm._core.call import Array
from xnorm._core.functions import Stats


class SupportsArray(Protocol):
    """An array of any library."""

    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


A = TypeVar("A", bound=SupportsArray)


class Common(TypedDict, total=False):
    eps: float
    post: Post
    dtype: Any
    out: Array | None


class Pre(Common, total=False):
    where: Array | None
    pre: Post


class Forward(TypedDict, total=False):
    stats_out: Stats[Array | None] | None


class Backward(TypedDict, total=False):
    fixed_var: Array | None
    stats: Stats[Array] | None
    dresidual: Array | None
    param_grads: bool
    grads_out: tuple[Array | None, Array | None] | None
    accumulate: bool


class L2(Pre, total=False):
    axis: int | tuple[int, ...]


class Add(Common, Forward, total=False):
    axis: int | tuple[int, ...]
    weight_offset: float
    residual_out: Array | None


class _Axes(L2, total=False):
    weight_offset: float


class _Channels(Pre, total=False):
    channel_axis: int
    weight_offset: float


class Rms(_Axes, Forward, total=False):
    var: Array | None


class Layer(Rms, total=False):
    mean: Array | None


class Group(_Channels, Forward, total=False):
    mean: Array | None
    var: Array | None


class Batch(Group, total=False):
    running: tuple[Array, Array] | None
    momentum: float


class RmsBackward(_Axes, Backward): ...


class LayerBackward(RmsBackward, total=False):
    fixed_mean: Array | None


class GroupBackward(_Channels, Backward, total=False):
    fixed_mean: Array | None
