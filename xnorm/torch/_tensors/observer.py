"""What the trace of a user's function must notice of PyTorch: its modes, and changes to tensors."""

from collections.abc import Callable
from types import FrameType
from typing import Any

# By name: after a graph break, Dynamo compiles each function that has a module of PyTorch in sight,
# and that function would then say that a compiler is at work while the user's runs eagerly.
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from xnorm._graph import snapshots
from xnorm.torch import _internals


class Observer(snapshots.Observer):
    has_own_gradient = (
        "xnorm derives a step's gradient from its operations, and would ignore torch.no_grad() or "
        "an autograd.Function: apply that outside the step"
    )

    def gradient_mode(self) -> Callable[[], object]:
        if is_dynamo_compiling():
            from xnorm.torch._tensors.compile_time import gradient_mode

            return gradient_mode  # type: ignore[no-any-return]
        # An `autograd.Function` turns off both modes, and `no_grad` only the first.
        return is_grad_enabled if is_grad_enabled() else _internals.is_forward_grad_enabled

    def check_caller(self, frame: FrameType) -> None:
        """Refuse an `autograd.Function` that looks at a stand-in, even if only to return it."""
        if frame.f_code is Function.apply.__code__:
            raise TypeError(
                "xnorm derives the gradient from the operations, and would ignore torch.no_grad() "
                "or an autograd.Function: apply that outside the traced function"
            )

    def is_compiling(self) -> bool:
        return is_compiling()

    def counts_changes(self, array: Any) -> bool:
        has_versions = _internals.version_of is not None
        return has_versions and isinstance(array, Tensor) and not array.is_inference()

    def copied(self, array: Any) -> Any:
        return array.clone() if isinstance(array, Tensor) else super().copied(array)

    def recorded(self, array: Any) -> Any:
        return array.clone() if isinstance(array, Tensor) else array

    def snapshot(self, array: Any) -> snapshots.Snapshot:
        if self.counts_changes(array):
            return _Version(array, _internals.version_of(array))
        return _Copy(array, array.clone()) if isinstance(array, Tensor) else super().snapshot(array)


class _Version(snapshots.DeviceSnapshot):
    def is_current(self) -> bool:
        return bool(_internals.version_of(self.array) == self.old)


class _Copy(snapshots.DeviceSnapshot):
    def is_capturing(self) -> bool:
        return bool(self.array.is_cuda and is_current_stream_capturing())


OBSERVER = Observer()
