"""Fused normalization kernels for NumPy and CuPy arrays, forward and backward."""

import sys as _sys
from typing import TYPE_CHECKING
from typing import Any as _Any

from xnorm import _plugins, post
from xnorm._api.backward import (
    batch_norm_backward,
    group_norm_backward,
    instance_norm_backward,
    l2_normalize_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from xnorm._api.defined import (
    l1_normalize,
    l1_normalize_backward,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    logsumexp_backward,
    minmax_scale,
    minmax_scale_backward,
    softmax,
    softmax_backward,
)
from xnorm._api.elementwise import elementwise, elementwise_backward
from xnorm._api.forward import (
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    rms_norm,
)
from xnorm._api.fusion import fuse
from xnorm._api.groups import Groups
from xnorm._api.statistics import l2_norm, moments, standardize, summarize
from xnorm._core import process as _process
from xnorm._core.functions import Gradients, Stats
from xnorm._core.summary import Summary
from xnorm._core.threads import get_num_threads, set_num_threads

__version__ = "0.3.0"

__all__ = [
    "Gradients",
    "Groups",
    "Stats",
    "Summary",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_backward",
    "elementwise",
    "elementwise_backward",
    "fuse",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "l1_normalize",
    "l1_normalize_backward",
    "l2_norm",
    "l2_normalize",
    "l2_normalize_backward",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "logsumexp_backward",
    "minmax_scale",
    "minmax_scale_backward",
    "moments",
    "post",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "standardize",
    "summarize",
]

# Pickles name these by their public home.
for _name in set(__all__) - {"post"}:
    globals()[_name].__module__ = __name__
# Those of stored format 1 name the private modules that they were in.
for _name in ("_backward", "_call", "_forward", "_threads"):
    _sys.modules[f"xnorm.{_name}"] = _sys.modules[__name__]
_sys.modules["xnorm._steps"] = post


def _from_torch(module: str) -> _Any:
    # The package comes first, or two threads that began at either end would wait for each other.
    _process.imported("xnorm.torch")
    return _process.imported(module)


def _observer() -> _Any:
    """A user's function can enter PyTorch's modes before any call has had a tensor."""
    is_usable = getattr(_sys.modules.get("torch"), "__version__", "") >= "2.7.dev0"
    return _from_torch("xnorm.torch._tensors.observer").OBSERVER if is_usable else None


_plugins.LOADERS.update(
    dtensor_graphs=lambda: _from_torch("xnorm.torch._distributed.graphs"),
    grouped=lambda: _process.imported("xnorm._api.groups.calls"),
    grouped_fusion=lambda: _process.imported("xnorm._api.groups.fused"),
    observer=_observer,
    summaries=lambda: _process.imported("xnorm._api.summary"),
    tensor_graphs=lambda: _from_torch("xnorm.torch._gradients.graphs"),
    tensor_summaries=lambda: _from_torch("xnorm.torch._operators.summaries"),
    tensor_tracing=lambda: _from_torch("xnorm.torch._tracing.calls"),
    tensors=lambda: _from_torch("xnorm.torch._operators"),
    underived=lambda: _from_torch("xnorm.torch._gradients.underived"),
)

if TYPE_CHECKING:
    from xnorm import torch as torch
else:

    def __getattr__(name):
        """`xnorm.torch` imports PyTorch, so it waits until it is asked for."""
        if name == "torch":
            return _process.imported("xnorm.torch")
        raise AttributeError(f"module 'xnorm' has no attribute {name!r}")
