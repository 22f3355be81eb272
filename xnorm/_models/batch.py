"""The subclasses of `torch.nn`'s BatchNorms."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from xnorm import post as steps
from xnorm._api import arguments
from xnorm._api.forward import batch_norm
from xnorm._core.functions import BATCH_NORM
from xnorm._core.request import request_with
from xnorm._core.roles import RUNNING, holder_of
from xnorm._models import pytorch
from xnorm._models.pytorch import in_standard_order, suits_kernels, weight_and_bias
from xnorm._models.steps import Post, WithSteps, _Steps
from xnorm._torch import synchronized
from xnorm._torch.routes import is_dtensor


class _Batch(WithSteps, _BatchNorm):
    _always_has_child = True  # see `_keep_steps`

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        post: Post = None,
        **newer: Any,
    ) -> None:
        """`newer` holds what only some versions of PyTorch take, such as `bias`."""
        usual = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*usual, device=device, dtype=dtype, **newer)
        self.post = post

    def forward(self, input: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """post(norm(input) + shortcut), in the input's dtype."""
        weight, bias = weight_and_bias(self)
        if not suits_kernels(input, weight, bias):
            return self._in_pytorch(input, shortcut)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        # A weight of another length might still broadcast.
        has_tensors = self.affine or self.track_running_stats
        if has_tensors and input.shape[1] != self.num_features:
            self._refuse(f"have {self.num_features} channels along axis 1", input)
        post = self._steps(None if shortcut is None else steps.add(shortcut)) or None
        mean, var = self.running_mean, self.running_var
        if not self.training and mean is not None and var is not None:
            if torch.is_grad_enabled():  # A call in training may move them before backward.
                mean, var = mean.clone(), var.clone()
            y = batch_norm(input, weight, bias, eps=self.eps, mean=mean, var=var, post=post)
            return in_standard_order(y)
        tracks = self.training and self.track_running_stats
        count = self.num_batches_tracked if tracks else None
        momentum: Any = self.momentum
        if momentum is None:
            momentum = 0.0 if count is None else 1 / (count + 1).double()
        running = (mean, var) if tracks and mean is not None else None
        y = self._by_batch(input, weight, bias, running, momentum, post, count)
        return in_standard_order(y)

    def _by_batch(
        self, x: Tensor, weight: Any, bias: Any, running: Any, momentum: Any, post: Post, count: Any
    ) -> Tensor:
        if x.numel() == x.shape[1] != 0:
            self._refuse("have more than 1 value per channel when training", x)
        # Counted first, as checkpointing leaves its second run once the statistics have moved.
        _add(count, 1)
        try:
            return batch_norm(
                x, weight, bias, eps=self.eps, running=running, momentum=momentum, post=post
            )
        except (TypeError, ValueError):
            _add(count, -1)
            raise

    def _in_pytorch(self, x: Tensor, shortcut: Tensor | None) -> Tensor:
        node: Tensor | None = self._as_node(x, shortcut)
        if node is not None:
            return node
        y = super().forward(x)
        return pytorch.after(self._steps(), y if shortcut is None else (y + shortcut).type_as(y))

    def _refuse(self, need: str, x: Tensor) -> None:
        raise ValueError(f"{type(self).__name__}: input must {need}, got shape {tuple(x.shape)}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}{self._shown()}"  # type: ignore[no-untyped-call]


def _add(count: Tensor | None, batches: int) -> None:
    if count is not None:
        count.add_(batches)


class BatchNorm1d(_Batch, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, computed by `xnorm.batch_norm`. See `BatchNorm2d`."""


class BatchNorm2d(_Batch, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, computed by `xnorm.batch_norm`.

    `module(x, shortcut=s)` adds s before `post`, as a ResNet's block does.

    Parameters
    ----------
    post : steps, optional
        Any steps of `xnorm.post`, names of activations or functions, in the same kernel.

    The other arguments are PyTorch's.
    """


class BatchNorm3d(_Batch, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, computed by `xnorm.batch_norm`. See `BatchNorm2d`."""


class SyncBatchNorm(_Batch, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, with one collective each way, on the CPU too. See `BatchNorm2d`.

    The ranks' batches may differ in size, and any may be empty.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        post: Post = None,
        **newer: Any,
    ) -> None:
        usual = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*usual, post=post, process_group=process_group, **newer)

    def _by_batch(
        self, x: Tensor, weight: Any, bias: Any, running: Any, momentum: Any, post: Post, count: Any
    ) -> Tensor:
        if (group := self._group(x)) is None:
            return super()._by_batch(x, weight, bias, running, momentum, post, count)
        arrays = [x, weight, bias, None, None, None, *(running or ())]
        further = RUNNING if running else ()
        if isinstance(momentum, Tensor):
            arrays, further, momentum = [*arrays, momentum], (*further, "momentum_array"), 0.0
        numbers = {"eps": self.eps, "weight_offset": 0.0, "momentum": momentum}
        scalars = [arguments.number(BATCH_NORM, name, numbers[name]) for name in BATCH_NORM.scalars]
        options = arguments.chains(BATCH_NORM, {"post": post}, arrays, scalars)
        options += (("axis", 1), ("further", further))
        request = request_with(BATCH_NORM, options)
        outputs = synchronized.run(request, arrays, tuple(scalars), group)
        y, named = outputs.pop("out"), request.by_name(arrays)
        for name, new in outputs.items():
            named[holder_of(name)].copy_(new.detach())
        _add(count, 1)
        return y

    def _group(self, x: Tensor) -> Any:
        """None unless other ranks hold more of the batch. A DTensor is the whole batch."""
        if not (self.training and distributed.is_available() and distributed.is_initialized()):
            return None
        group = distributed.group.WORLD if self.process_group is None else self.process_group
        return group if distributed.get_world_size(group) > 1 and not is_dtensor(x) else None

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> Any:
        """The model, with one of this class for each BatchNorm. Tensors and steps are kept.

        A subclass with a `forward` of its own, such as timm's `BatchNormAct2d`, is a TypeError.
        """
        known = _BatchNorm.forward, nn.SyncBatchNorm.forward, _Batch.forward
        for path, one in module.named_modules():
            if isinstance(one, _BatchNorm) and type(one).forward not in known:
                where = f"{path or 'model'} ({type(one).__name__})"
                raise TypeError(f"convert_sync_batchnorm: {where} would lose its own forward")
        found = super().convert_sync_batchnorm(module, process_group)  # type: ignore[no-untyped-call]
        if isinstance(module, _BatchNorm):
            found.__class__ = cls
            found.post = found._modules.get("steps")
        return found


# Pickles and reprs name the public module.
for _public in (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm):
    _public.__module__ = "xnorm.torch"


@register_module_module_registration_hook
def _keep_steps(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """`convert_sync_batchnorm` and its like build a new BatchNorm, and hand it the old one's
    children. One that is handed steps must run them.
    """
    if isinstance(child, _Steps) and isinstance(parent, _BatchNorm):
        if type(parent) is nn.SyncBatchNorm:
            parent.__class__ = SyncBatchNorm
        if not isinstance(parent, _Batch):
            name = type(parent).__name__
            raise TypeError(
                f"{name} cannot replace a BatchNorm with post=: it would lose the steps"
            )
        parent.post = child


@register_module_module_registration_hook
def _refuse_to_drop_steps(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Folding leaves an `Identity` in a BatchNorm's place, and freezing its bare statistics."""
    old = parent._modules.get(name)
    if not isinstance(old, _Batch) or old.post is None or isinstance(child, _Batch):
        return
    if isinstance(child, nn.Identity) or (child is not None and "running_mean" in child._buffers):
        raise TypeError(
            f"{type(child).__name__} cannot replace the BatchNorm {name!r}: it would lose the "
            "steps of post=. Fold or freeze a plain model, or set its post to None first"
        )


def _refuse_on_cpu(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    """DistributedDataParallel's check is for PyTorch's SyncBatchNorm, which has no CPU kernel."""
    norms = [one for one in model.modules() if isinstance(one, nn.SyncBatchNorm)]
    _refuse_any(wrapper, nn.ModuleList(one for one in norms if not isinstance(one, SyncBatchNorm)))


_refuse_any: Any = DistributedDataParallel._passing_sync_batchnorm_handle
DistributedDataParallel._passing_sync_batchnorm_handle = _refuse_on_cpu  # type: ignore[method-assign]
