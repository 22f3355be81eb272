"""Every private name of PyTorch that xnorm uses, with its reason and with what stands in for it.

A stand-in is slower, or else refuses the calls that need the name. Times are those of PyTorch 2.13
on a Zen 5.
"""

import contextlib
import functools
import inspect
import pkgutil
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import DispatchKeySet, Tensor, nn
from torch.autograd import forward_ad


def _find(name: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return stand_in


def _required(name: str) -> Any:
    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(f"this call needs {name}, which PyTorch {torch.__version__} lacks")

    return _find(name, refuse)


def _perhaps() -> bool:
    return True


# Quicker than the public way, which stands in.


def _empty_on(device: str) -> Callable[..., Tensor]:
    return lambda *given: torch.empty_strided(*given[:2], dtype=given[2], device=device)


# These save 0.5 µs for each result.
empty_on_cpu = _find("torch._C._dynamo.guards._empty_strided_cpu", _empty_on("cpu"))
empty_on_cuda = _find("torch._C._dynamo.guards._empty_strided_cuda", _empty_on("cuda"))
# PyTorch's own compiled code calls these, and so makes no `Stream` object for each launch.
current_device = _find("torch._C._cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "torch._C._cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
# This saves 0.4 µs in a module's call. Its caller goes on to ask about x's device.
may_autocast = _find("torch._C._is_any_autocast_enabled", _perhaps)
# This saves a Python call, twice in a module's call.
jit_tracing_state = _find("torch._C._get_tracing_state", torch.jit.is_tracing)  # type: ignore[attr-defined]
# This saves 1.9 µs for each tensor of a compiled call.
unpack_dual = _find("torch._unpack_dual", lambda t, level: forward_ad.unpack_dual(t, level=level))  # type: ignore[no-untyped-call]
# This saves 0.2 µs in a compiled call.
_AFTER = _find("torch._C._after_autograd_keyset", None)
keys_after_autograd: Callable[[DispatchKeySet], DispatchKeySet] = (
    _AFTER.__and__ if _AFTER is not None else lambda keys: keys.remove(keys.highestPriorityTypeId())
)


def _is_outside_functions() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return all(frame.f_code is not torch.autograd.Function.apply.__code__ for frame, _ in frames)


# This saves a search of the stack, for each operation of a user's function under `no_grad`.
is_forward_grad_enabled = _find("torch._C._is_fwd_grad_enabled", _is_outside_functions)

# No public name tells who is watching a call. The stand-ins say that someone is, and the call then
# takes a way that every watcher can follow.

transforms_are_active = _find("torch._C._are_functorch_transforms_active", _perhaps)
active_transforms = _find("torch._C._functorch.get_interpreter_stack", tuple)
"""Without it, PyTorch refuses a graph under `torch.func.functionalize`."""
count_dispatch_modes = _find("torch._C._len_torch_dispatch_stack", _perhaps)
dual_level: Callable[[], int] = (
    _perhaps
    if _find("torch.autograd.forward_ad._current_level", None) is None
    else functools.partial(getattr, forward_ad, "_current_level")
)

# Nor are the tensors of tracers and collectives public. One of an unknown class goes by the generic
# path.

TRACED_TYPES = {
    _find("torch._subclasses.fake_tensor.FakeTensor", Tensor),
    _find("torch._subclasses.functional_tensor.FunctionalTensor", Tensor),
}
COLLECTIVE_RESULT = "AsyncCollectiveTensor"
"""The name of a class, whose private module is slow to import."""
is_fake = _find(
    "torch._subclasses.fake_tensor.is_fake",
    lambda tensor: type(tensor) not in (Tensor, nn.Parameter),
)

# There is no public way to do any of the rest.

below_autograd = _find("torch._C._AutoDispatchBelowAutograd", torch.no_grad)
without_torch_functions = _find("torch._C.DisableTorchFunction", contextlib.nullcontext)
is_key_excluded = _required("torch._C._dispatch_tls_is_dispatch_key_excluded")
traceable_assert = _find("torch._assert", None)
"""Modules call this for `assert`. Without it, they are not converted."""
is_batched = _required("torch._C._functorch.is_batchedtensor")
destroy_library = _required("torch.library.Library._destroy")
version_of: Any = getattr(_find("torch.Tensor._version", None), "__get__", None)
"""The count of a tensor's changes. Without it, a tensor is compared with a copy."""


def collective(name: str) -> Any:
    """Return a collective as an operator, which is the only kind that tracers record."""
    return _required(f"torch.ops._c10d_functional.{name}")


# Only code that a compiler traces asks these, since their modules take a second to import.


def is_export_tracing() -> bool:
    """Whether Dynamo traces for `torch.export`, which PyTorch 2.7's `is_exporting` cannot tell."""
    current = _find("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", None)
    return current is None or bool(getattr(current(), "export", True))


def may_recompute() -> bool:
    """Whether torch.compile was asked to save memory by recomputing, in all code."""
    budget = _find("torch._functorch.config.activation_memory_budget", 0)
    return bool(budget < 1 or _find("torch._functorch.config.aggressive_recomputation", True))


def function_tracer() -> Any:
    """Return the code in which Dynamo is while it traces an `autograd.Function`."""
    tracer = _required("torch._dynamo.variables.misc.AutogradFunctionVariable.call_apply")
    return tracer.__code__ if tracer.__name__ == "call_apply" else tracer()


# These are found by where they stand, and so may be renamed.

if TYPE_CHECKING:
    AnyBatchNorm = torch.nn.modules.batchnorm._BatchNorm
else:
    AnyBatchNorm = nn.BatchNorm2d.__base__
SYNC_BATCH_NORM_CHECKS = {n: f for n, f in vars(nn.SyncBatchNorm).items() if n.startswith("_check")}
GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(nn.modules.module).items()
    if name.startswith(("_global_forward", "_global_backward")) and isinstance(hooks, dict)
]
"""The hooks that every module's call runs."""

WRAPPED_CHILD = "_checkpoint_wrapped_module"
"""The one name of a child that FSDP and `torch.distributed.checkpoint` leave out of its keys."""
