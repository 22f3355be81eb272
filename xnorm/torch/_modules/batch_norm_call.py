"""A BatchNorm's call on the kernels, whether the module is xnorm's or PyTorch's."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from xnorm import post as steps
from xnorm._api import arguments
from xnorm._api.forward import batch_norm
from xnorm._core.functions import BATCH_NORM
from xnorm._core.request import request_with
from xnorm._core.roles import RUNNING, holder_of
from xnorm.torch._distributed import synchronized
from xnorm.torch._modules.compatibility import in_standard_order, suits_kernels, weight_and_bias
from xnorm.torch._modules.patches import unpatched
from xnorm.torch._modules.steps import Post, WithSteps
from xnorm.torch._tensors.routes import is_dtensor

_FORWARD, _SYNC_FORWARD = unpatched(nn.BatchNorm2d.forward), unpatched(nn.SyncBatchNorm.forward)
_FUNCTION = unpatched(functional.batch_norm)


def on_kernels(
    norm: Any, original: Any, owner: WithSteps, x: Tensor, shortcut: Tensor | None
) -> Tensor | None:
    """Return `owner.post(norm(x) + shortcut)`, or None if the call is one for PyTorch.

    `original` is the class of PyTorch's whose `forward` the norm stands for.
    """
    weight, bias = weight_and_bias(norm)
    is_sync = original is nn.SyncBatchNorm
    is_unpatched = original.forward is (_SYNC_FORWARD if is_sync else _FORWARD)
    if not (is_unpatched and functional.batch_norm is _FUNCTION and suits_kernels(x, weight, bias)):
        return None
    norm._check_input_dim(x)
    mean, var = norm.running_mean, norm.running_var
    # A weight of another length might still broadcast. A lazy module's `num_features` can be 0.
    if (held := mean if weight is None else weight) is not None and x.shape[1] != held.shape[0]:
        _refuse(norm, f"have {held.shape[0]} channels along axis 1", x)
    post = owner._steps(None if shortcut is None else steps.add(shortcut)) or None
    if not norm.training and mean is not None and var is not None:
        if torch.is_grad_enabled():  # A call in training may move them before backward.
            mean, var = mean.clone(), var.clone()
        y = batch_norm(x, weight, bias, eps=norm.eps, mean=mean, var=var, post=post)
        return in_standard_order(y)

    tracks = norm.training and norm.track_running_stats
    count, momentum = norm.num_batches_tracked if tracks else None, norm.momentum
    if momentum is None:
        momentum = 0.0 if count is None else 1 / (count + 1).double()
    running = (mean, var) if tracks and mean is not None else None
    group = _group(norm, x) if is_sync else None
    if group is None and x.numel() == x.shape[1] != 0:
        _refuse(norm, "have more than 1 value per channel when training", x)
    # Counted first, as checkpointing leaves its second run once the statistics have moved.
    _add(count, 1)
    try:
        if group is None:
            y = batch_norm(
                x, weight, bias, eps=norm.eps, running=running, momentum=momentum, post=post
            )
        else:
            y = _across_ranks(group, [x, weight, bias], norm.eps, running, momentum, post)
    except (TypeError, ValueError):
        _add(count, -1)
        raise
    return in_standard_order(y)


def _refuse(norm: nn.Module, need: str, x: Tensor) -> None:
    raise ValueError(f"{type(norm).__name__}: input must {need}, got shape {tuple(x.shape)}")


def _add(count: Tensor | None, batches: int) -> None:
    if count is not None:
        count.add_(batches)


def _group(norm: Any, x: Tensor) -> Any:
    """Return the process group that holds more of the batch, or None. A DTensor is all of it."""
    if not (norm.training and distributed.is_available() and distributed.is_initialized()):
        return None
    group = distributed.group.WORLD if norm.process_group is None else norm.process_group
    return group if distributed.get_world_size(group) > 1 and not is_dtensor(x) else None


def _across_ranks(
    group: Any, given: list[Any], eps: float, running: Any, momentum: Any, post: Post
) -> Tensor:
    arrays = [*given, None, None, None, *(running or ())]
    further = RUNNING if running else ()
    if isinstance(momentum, Tensor):
        arrays, further, momentum = [*arrays, momentum], (*further, "momentum_array"), 0.0
    numbers = {"eps": eps, "weight_offset": 0.0, "momentum": momentum}
    scalars = [arguments.number(BATCH_NORM, name, numbers[name]) for name in BATCH_NORM.scalars]
    options = arguments.chains(BATCH_NORM, {"post": post}, arrays, scalars)
    options += (("axis", 1), ("further", further))
    request = request_with(BATCH_NORM, options)
    outputs = synchronized.run(request, arrays, tuple(scalars), group)
    y, named = outputs.pop("out"), request.by_name(arrays)
    for name, new in outputs.items():
        named[holder_of(name)].copy_(new.detach())
    return y
