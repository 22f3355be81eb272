"""Whether a user's function has entered PyTorch's `no_grad`, or an `autograd.Function`."""

import sys
import traceback
from collections.abc import Callable


def probe() -> Callable[[], object] | None:
    """What answers otherwise within PyTorch's `no_grad`, or an `autograd.Function`."""
    if not _has_torch():
        return None
    import torch

    if torch.compiler.is_dynamo_compiling():
        return _mode_while_compiling
    return torch.is_grad_enabled if torch.is_grad_enabled() else torch._C._is_fwd_grad_enabled


def is_compiling() -> bool:
    """Whether torch.compile is following this code, which then sees no array's values."""
    if not _has_torch():
        return False
    import torch

    return torch.compiler.is_compiling()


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
