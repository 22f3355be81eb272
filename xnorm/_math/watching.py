"""What a user's function can do beside its stand-ins, and so would be missing from its step."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np


def gradient_mode() -> Callable[[], object] | None:
    """What answers otherwise within PyTorch's `no_grad`, or an `autograd.Function`."""
    if not _has_torch():
        return None
    import torch

    if torch.compiler.is_dynamo_compiling():
        return _mode_while_compiling
    return torch.is_grad_enabled if torch.is_grad_enabled() else torch._C._is_fwd_grad_enabled


def _has_torch() -> bool:
    return "torch" in sys.modules


def _mode_while_compiling() -> int:
    """torch.compile changes no mode for a `Function` of stand-ins, but is then in `call_apply`."""
    within = [frame.f_code.co_name == "call_apply" for frame, _ in traceback.walk_stack(None)]
    return 2 * sum(within) + int(sys.modules["torch"].is_grad_enabled())


# As `torch.compiler.assume_constant_result` would, with no import: torch.compile just calls these.
for _function in (_has_torch, _mode_while_compiling):
    _function._dynamo_marked_constant = True  # type: ignore[attr-defined]

HAS_OWN_GRADIENT = (
    "xnorm derives a step's gradient from its operations, and would ignore torch.no_grad() or an "
    "autograd.Function: apply that outside the step"
)
CHANGES_ARRAY = (
    "a step's function may not change an array that it has used, since the kernel reads it only "
    "afterwards: write a = a * b for a *= b"
)


class Unchanged:
    """The arrays that a function has read from outside, until it returns."""

    def __init__(self) -> None:
        self.locked: list[Any] = []
        self._versions: list[tuple[Any, int]] = []

    def add(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            # NumPy would not unlock a view of a locked array, so views are unlocked last.
            if array.flags.writeable and (array.base is None or isinstance(array.base, np.ndarray)):
                array.flags.writeable = False
                self.locked.insert(0 if array.base is None else len(self.locked), array)
        elif hasattr(type(array), "untyped_storage"):
            import torch

            if not (torch.compiler.is_compiling() or array.is_inference()):
                self._versions.append((array, array._version))

    def release(self) -> None:
        for array in self.locked:
            array.flags.writeable = True

    def check(self) -> None:
        for tensor, version in self._versions:
            if tensor._version != version:
                raise ValueError(CHANGES_ARRAY)
