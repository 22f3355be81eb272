"""Questions that torch.compile answers once, as it traces.

Only code that is being compiled imports this, since the decorator imports the compiler.
"""

import traceback

import torch
from torch import is_grad_enabled
from torch.compiler import assume_constant_result

from xnorm.torch import _internals


@assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Confirm `torch.compiler.is_exporting()`, which PyTorch 2.7 takes for True as it traces."""
    return torch.compiler.is_exporting() or _internals.is_export_tracing()


@assume_constant_result  # type: ignore[untyped-decorator]
def has_memory_budget() -> bool:
    """Whether the backward pass may recompute to save memory, in all code or in this region."""
    notes = torch.fx.traceback.get_current_meta().get("custom", ())
    return any("memory_budget" in str(note) for note in notes) or _internals.may_recompute()


@assume_constant_result  # type: ignore[untyped-decorator]
def gradient_mode() -> int:
    """Return a number that changes within `torch.no_grad()` and within an `autograd.Function`.

    The compiler changes no mode for a `Function` that gets no tensors, so only its stack tells.
    """
    tracer = _internals.function_tracer()
    depth = sum(frame.f_code is tracer for frame, _ in traceback.walk_stack(None))
    return 2 * depth + int(is_grad_enabled())
