"""The subclasses of `torch.nn`'s norms.

Their options have defaults in the class, which serve a module that was converted and so never ran
these constructors.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor, nn
from torch.nn import functional

from xnorm import post as steps
from xnorm._api.forward import add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm
from xnorm._graph.steps import Step
from xnorm.torch._internals import may_autocast
from xnorm.torch._modules import compatibility
from xnorm.torch._modules.compatibility import (
    as_group_norm,
    autocast_dtype,
    in_standard_order,
    suits_kernels,
    weight_and_bias,
)
from xnorm.torch._modules.dropout import rate
from xnorm.torch._modules.patches import unpatched
from xnorm.torch._modules.steps import Post, WithSteps

_Shape: TypeAlias = int | list[int] | tuple[int, ...] | torch.Size

_EPS_32, _EPS_64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps

# The code that the kernels stand for. While any of it is patched, calls go to PyTorch.
_LAYER_FORWARD, _LAYER_NORM = unpatched(nn.LayerNorm.forward), unpatched(functional.layer_norm)
_RMS_FORWARD, _RMS_NORM = unpatched(nn.RMSNorm.forward), unpatched(functional.rms_norm)
_GROUP_FORWARD, _GROUP_NORM = unpatched(nn.GroupNorm.forward), unpatched(functional.group_norm)


class _WithResidual(WithSteps):
    @property
    def dropout(self) -> float:
        """The p of the child `drop`, where trainers find it."""
        return getattr(self._modules.get("drop"), "p", 0.0)

    @dropout.setter
    def dropout(self, p: float) -> None:
        try:
            steps.dropout(p)
        except (TypeError, ValueError):
            need = "be a number in [0, 1)"
            kind = ValueError if isinstance(p, int | float) else TypeError
            raise kind(f"{type(self).__name__}: dropout must {need}, got {p!r}") from None
        self._modules.pop("drop", None)
        if p:
            self.drop = nn.Dropout(float(p)).train(self.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "dropout" in state:  # as in format 3
            self.dropout = vars(self).pop("dropout")

    def _pre(self) -> Step | None:
        p = rate(self._modules["drop"]) if "drop" in self._modules else 0.0
        return steps.dropout(p) if p else None

    def _repr_of_options(self, **options: object) -> str:
        return super()._repr_of_options(**options, dropout=self.dropout or None)


class LayerNorm(_WithResidual, nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `xnorm.layer_norm`.

    The other arguments are PyTorch's.

    Parameters
    ----------
    post : steps, optional
        Any steps of `xnorm.post`, names of activations or functions, in the same kernel.
    channel_axis : int, optional
        The one axis to normalize, in place of the last. 1 normalizes NCHW over C.
    dropout : float
        The probability with which training drops an element of x, before a residual is added.
    """

    channel_axis: int | None = None

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        post: Post = None,
        channel_axis: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        if channel_axis is not None:
            if type(channel_axis) is not int:
                raise TypeError(f"LayerNorm: channel_axis must be an int, got {channel_axis!r}")
            if len(self.normalized_shape) != 1:
                need = "be one number when channel_axis is given"
                raise ValueError(f"LayerNorm: normalized_shape must {need}, got {shape}")
        self.post, self.channel_axis = post, channel_axis
        self.dropout = dropout

    @overload
    def forward(
        self, input: Tensor, residual: None = None, gate: Tensor | None = None
    ) -> Tensor: ...
    @overload
    def forward(
        self, input: Tensor, residual: Tensor, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...
    def forward(
        self, input: Tensor, residual: Tensor | None = None, gate: Tensor | None = None
    ) -> Any:
        """Return y, or with a residual (y, input + residual). A gate multiplies y by silu(gate)."""
        weight, bias = weight_and_bias(self)
        is_own = nn.LayerNorm.forward is _LAYER_FORWARD and functional.layer_norm is _LAYER_NORM
        if not (is_own and suits_kernels(input, weight, bias)):
            return _unfused(self, self._in_pytorch, input, residual, gate)
        last = self.channel_axis is None
        axis: int | tuple[int, ...] = -1
        if not last or input.shape[-1:] != self.normalized_shape:
            axis = _last_axes(self, input) if last else self._channels(input)
        post = None if self.post is None and gate is None else self._steps(after=_gate(gate))
        dtype = autocast_dtype("layer_norm", input) if may_autocast() else None
        eps = self.eps
        if residual is None:
            if last and axis == -1 and post is None and dtype is None:  # Each keyword takes time.
                return layer_norm(input, weight, bias, eps=eps).contiguous()
            y = layer_norm(input, weight, bias, axis=axis, eps=eps, post=post, dtype=dtype)
            return y.contiguous() if last else y
        pre = self._pre()
        y, total = add_layer_norm(
            input, residual, weight, bias, axis=axis, eps=eps, pre=pre, post=post, dtype=dtype
        )
        return y.contiguous() if last else y, total

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("post", "channel_axis"):
            self._guard_options()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._guard_options()

    def _guard_options(self) -> None:
        """Add a hook, without which `TransformerEncoderLayer` skips its norms in inference.

        A hook on this module would slow each call, so it is on a child that is never called.
        """
        if (self.post, self.channel_axis) != (None, None) and "guard" not in self._modules:
            self.guard = nn.Identity()
            self.guard.register_forward_hook(_ignore)

    def _channels(self, x: Tensor) -> int:
        axis: Any = self.channel_axis
        if not -x.ndim <= axis < x.ndim or x.shape[axis] != self.normalized_shape[0]:
            need = f"have {self.normalized_shape[0]} channels along axis {axis}"
            raise ValueError(f"LayerNorm: input must {need}, got shape {tuple(x.shape)}")
        return int(axis)

    def _in_pytorch(self, x: Tensor) -> Tensor:
        if (axis := self.channel_axis) is None:
            return super().forward(x)
        return super().forward(x.transpose(axis, -1)).transpose(axis, -1)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._repr_of_options(channel_axis=self.channel_axis)


class RMSNorm(_WithResidual, nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `xnorm.rms_norm`.

    The other arguments are PyTorch's.

    Parameters
    ----------
    post : steps, optional
        Any steps of `xnorm.post`, names of activations or functions, in the same kernel.
    weight_offset : float
        Added to the weight, which starts at 1 - weight_offset. Gemma's is 1.
    dropout : float
        The probability with which training drops an element of x, before a residual is added.
    """

    weight_offset: float = 0.0
    result_dtype: str | None = None
    """The former class's rule for the result's dtype. Only stored formats 1 and 2 have one."""

    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        post: Post = None,
        weight_offset: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        if not isinstance(weight_offset, int | float):
            raise TypeError(f"RMSNorm: weight_offset must be a number, got {weight_offset!r}")
        if weight_offset:
            self.weight_offset = float(weight_offset)
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, device, dtype)
        self.post = post
        self.dropout = dropout

    @overload
    def forward(self, x: Tensor, residual: None = None, gate: Tensor | None = None) -> Tensor: ...
    @overload
    def forward(
        self, x: Tensor, residual: Tensor, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> Any:
        """Return y, or with a residual (y, x + residual). A gate multiplies y by silu(gate)."""
        # `getattr` reaches a parameter only by way of an exception, which is slow.
        weight = self._parameters.get("weight")
        weight = self.weight if weight is None and "weight" not in self._parameters else weight
        is_own = nn.RMSNorm.forward is _RMS_FORWARD and functional.rms_norm is _RMS_NORM
        if not (is_own and suits_kernels(x, weight)):
            return _unfused(self, self._in_pytorch, x, residual, gate)
        axis, eps = _last_axes(self, x), self.eps
        if eps is None:
            eps = _EPS_64 if x.dtype == torch.float64 else _EPS_32
        post = None if self.post is None and gate is None else self._steps(after=_gate(gate))
        dtype = autocast_dtype("rms_norm", x) if may_autocast() else None
        if self.result_dtype:
            dtype = self._stored_dtype(x)
        offset = self.weight_offset
        if residual is None:
            y = rms_norm(
                x, weight, axis=axis, eps=eps, weight_offset=offset, post=post, dtype=dtype
            )
            return in_standard_order(y)
        y, total = add_rms_norm(
            x,
            residual,
            weight,
            axis=axis,
            eps=eps,
            weight_offset=offset,
            pre=self._pre(),
            post=post,
            dtype=dtype,
        )
        return in_standard_order(y), total

    def _in_pytorch(self, x: Tensor) -> Tensor:
        if self.weight is None or not (self.weight_offset or self.result_dtype):
            return super().forward(x)
        # In 16 bits, adding the offset would round away a small weight.
        wide = self.weight * self.weight.new_ones(1, dtype=torch.float32)
        y = functional.rms_norm(x, list(self.normalized_shape), None, self.eps)
        return (y * (wide + self.weight_offset)).to(self._stored_dtype(x))

    def _stored_dtype(self, x: Tensor) -> torch.dtype:
        if self.result_dtype == "promoted":
            return torch.promote_types(x.dtype, self.weight.dtype)
        return self.weight.dtype if self.result_dtype == "weight" else x.dtype

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1.0 - self.weight_offset)

    def extra_repr(self) -> str:
        offset = self.weight_offset or None
        return super().extra_repr() + self._repr_of_options(weight_offset=offset)


class GroupNorm(WithSteps, nn.GroupNorm):
    """`torch.nn.GroupNorm`, computed by `xnorm.group_norm`.

    The other arguments are PyTorch's.

    Parameters
    ----------
    post : steps, optional
        Any steps of `xnorm.post`, names of activations or functions, in the same kernel.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        post: Post = None,
        **newer: Any,
    ) -> None:
        # `newer` holds what only some versions of PyTorch take, such as `bias`.
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **newer)
        self.post = post

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        """Return y. A gate multiplies it by silu(gate)."""
        weight, bias = weight_and_bias(self)
        is_own = nn.GroupNorm.forward is _GROUP_FORWARD and functional.group_norm is _GROUP_NORM
        if not (is_own and suits_kernels(input, weight, bias)):
            y: Tensor = _unfused(self, super().forward, input, None, gate)
            return y
        # A weight of another length might still broadcast, along the wrong axis.
        if weight is not None and (len(shape := input.shape) < 2 or shape[1] != weight.shape[0]):
            need = f"have {weight.shape[0]} channels along axis 1"
            raise ValueError(f"GroupNorm: input must {need}, got shape {tuple(shape)}")
        post = None if self.post is None and gate is None else self._steps(after=_gate(gate))
        dtype = autocast_dtype("group_norm", input) if may_autocast() else None
        y = group_norm(input, self.num_groups, weight, bias, eps=self.eps, post=post, dtype=dtype)
        is_converted = "post" not in self.__dict__
        return as_group_norm(y) if is_converted and not y.is_cpu else in_standard_order(y)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._repr_of_options()


def _ignore(*_: object) -> None:
    """A hook that changes nothing."""


# Pickles and reprs name the public module.
for _public in (LayerNorm, RMSNorm, GroupNorm, _ignore):
    _public.__module__ = "xnorm.torch"


def _last_axes(module: nn.LayerNorm | nn.RMSNorm, x: Tensor) -> int | tuple[int, ...]:
    shape, sizes = module.normalized_shape, x.shape
    if len(shape) == 1 and sizes and sizes[-1] == shape[0]:
        return -1
    if sizes[-len(shape) :] != shape:
        name = type(module).__name__
        raise ValueError(f"{name}: input's shape must end in {shape}, got {tuple(x.shape)}")
    return tuple(range(-len(shape), 0))


def _gate(gate: Tensor | None) -> Step | None:
    return None if gate is None else steps.gate(gate)


def _unfused(
    module: WithSteps,
    norm: Callable[[Tensor], Tensor],
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
) -> Any:
    """Make a module's call in PyTorch's own operations."""
    drop = None if residual is None else module._modules.get("drop")
    if isinstance(x, torch.fx.Proxy):
        is_bare = x.tracer.root is module and (residual is not None or gate is not None)
        if is_bare or drop is not None or getattr(module.post, "dropouts", None):
            inputs = (x, residual, gate) if isinstance(module, _WithResidual) else (x, gate)
            return module._as_fx_node(*inputs)
    x = functional.dropout(x, p) if (p := rate(drop)) else compatibility.unquantized(module, x)
    total = x if residual is None else x + residual
    y = compatibility.apply_steps(module._steps(), norm(total))
    if gate is not None:
        y = (y * functional.silu(gate)).type_as(y)
    return y if residual is None else (y.type_as(x), total)
