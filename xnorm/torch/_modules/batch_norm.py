"""xnorm's BatchNorms, and the module that one with steps becomes."""

from typing import Any

from torch import Tensor, nn

from xnorm.torch._internals import SYNC_BATCH_NORM_CHECKS, WRAPPED_CHILD, AnyBatchNorm
from xnorm.torch._modules import compatibility
from xnorm.torch._modules.batch_norm_call import on_kernels
from xnorm.torch._modules.holder import Holder
from xnorm.torch._modules.steps import Post, WithSteps


class _Batch(WithSteps, AnyBatchNorm):
    _original: Any
    """The class of PyTorch's whose `forward` this one stands for."""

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
        # `newer` holds what only some versions of PyTorch take, such as `bias`.
        usual = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*usual, device=device, dtype=dtype, **newer)
        self.post = post

    def __setattr__(self, name: str, value: Any) -> None:
        has_steps = name == "post" and value is not None
        if has_steps and type(self) not in _ORIGINALS:
            raise TypeError(
                f"{type(self).__name__}: a subclass of a BatchNorm cannot have post=, which tools "
                "that replace it would lose. Use xnorm.torch.NormWithSteps(norm, post)"
            )
        super().__setattr__(name, value)
        if has_steps:
            NormWithSteps.take_over(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open stored format 3, where a BatchNorm held its steps, as a subclass still does."""
        super().__setstate__(state)
        if type(self) is SyncBatchNorm and "post" not in state:
            object.__setattr__(self, "__class__", _ConvertedSyncBatchNorm)
        elif self.post is not None and type(self) in _ORIGINALS:
            self.post = self.post

    def forward(self, input: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Return norm(input) + shortcut, in the input's dtype."""
        y = on_kernels(self, self._original, self, input, shortcut)
        if y is None and (y := self._as_fx_node(input, shortcut)) is None:
            y = self._original.forward(self, compatibility.unquantized(self, input))
            y = compatibility.apply_steps(self._steps(), _plus(y, shortcut))
        return y


def _plus(y: Tensor, shortcut: Tensor | None) -> Tensor:
    return y if shortcut is None else (y + shortcut).type_as(y)


class BatchNorm1d(_Batch, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, computed by `xnorm.batch_norm`. See `BatchNorm2d`."""

    _original = nn.BatchNorm1d


class BatchNorm2d(_Batch, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, computed by `xnorm.batch_norm`.

    `module(x, shortcut=s)` adds s before `post`, as a ResNet's block does.

    The other arguments are PyTorch's.

    Parameters
    ----------
    post : steps, optional
        Any steps of `xnorm.post`, names of activations or functions, in the same kernel. The module
        is then a `NormWithSteps`, which holds one of this class.
    """

    _original = nn.BatchNorm2d


class BatchNorm3d(_Batch, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, computed by `xnorm.batch_norm`. See `BatchNorm2d`."""

    _original = nn.BatchNorm3d


# DistributedDataParallel refuses any `nn.SyncBatchNorm` on the CPU. Tools that freeze or initialize
# those look for `nn.BatchNorm2d` too, and so still find this one.
class SyncBatchNorm(_Batch, nn.BatchNorm2d):
    """`torch.nn.SyncBatchNorm`, with one collective each way, on the CPU too. See `BatchNorm2d`.

    The ranks' batches may differ in size, and any may be empty.
    """

    _original = nn.SyncBatchNorm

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
        super().__init__(*usual, **newer)
        self.process_group, self.post = process_group, post

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> Any:
        """Return the model with one of this class for each BatchNorm. Tensors and steps are kept.

        A subclass with a `forward` of its own, such as timm's `BatchNormAct2d`, is a TypeError.
        """
        known = AnyBatchNorm.forward, nn.SyncBatchNorm.forward, _Batch.forward
        for path, one in module.named_modules():
            if isinstance(one, AnyBatchNorm) and type(one).forward not in known:
                where = f"{path or 'model'} ({type(one).__name__})"
                raise TypeError(f"convert_sync_batchnorm: {where} would lose its own forward")
        found = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)  # type: ignore[no-untyped-call]
        for one in found.modules():
            if type(one) is nn.SyncBatchNorm:
                object.__setattr__(one, "__class__", cls)
                vars(one)["post"] = None
        return found


for _name, _check in SYNC_BATCH_NORM_CHECKS.items():  # which PyTorch's `forward` calls
    setattr(SyncBatchNorm, _name, _check)


class _ConvertedSyncBatchNorm(_Batch, nn.SyncBatchNorm):
    """What `replace_norms` makes of `torch.nn.SyncBatchNorm`, which stays an instance of that."""

    _original = nn.SyncBatchNorm


_ConvertedSyncBatchNorm.__name__ = "SyncBatchNorm"
_OWN = (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm, _ConvertedSyncBatchNorm)
_ORIGINALS = {kind: own._original for own in _OWN for kind in (own, own._original)}
"""The classes whose calls the kernels can make, xnorm's and PyTorch's."""
_FORWARD = _Batch.forward


class NormWithSteps(Holder):
    """A BatchNorm and the steps after it, in one kernel. `BatchNorm2d(C, post=...)` gives one.

    It is no BatchNorm itself. Tools that replace, fold or freeze one find its child `norm`, and
    the steps stay. A child of another class, or with a hook, is called as it is.

    Parameters
    ----------
    norm : torch.nn.Module
        Its attributes, such as `weight`, and its keys in a state dict are this module's too.
    post : steps
        Any steps of `xnorm.post`, names of activations or functions.
    """

    def __init__(self, norm: nn.Module, post: Post) -> None:
        super().__init__()
        self.add_module(WRAPPED_CHILD, norm)
        self.training, self.post = norm.training, post

    def forward(self, input: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Return post(norm(input) + shortcut), in the input's dtype."""
        norm: Any = self._modules[WRAPPED_CHILD]
        original, y = _ORIGINALS.get(kind := type(norm)), None
        is_known = original is not None and (kind is original or kind.forward is _FORWARD)
        has_hooks = norm._forward_hooks or norm._forward_pre_hooks or "forward" in norm.__dict__
        has_hooks = has_hooks or norm._backward_hooks or norm._backward_pre_hooks
        if is_known and not has_hooks:
            y = on_kernels(norm, original, self, input, shortcut)
        if y is None and (y := self._as_fx_node(input, shortcut)) is None:
            y = compatibility.apply_steps(self._steps(), _plus(norm(input), shortcut))
        return y

    def extra_repr(self) -> str:
        return self._repr_of_options().removeprefix(", ")


# Pickles and reprs name the public module.
for _public in (*_OWN, NormWithSteps):
    _public.__module__ = "xnorm.torch"
