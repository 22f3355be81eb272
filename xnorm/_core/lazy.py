"""The modules that a call on tensors reaches, each imported when it is first looked up.

Unlike an import statement, that makes a fork wait. Unlike a call, it costs nothing the next time,
and torch.compile need not follow it.
"""

from typing import TYPE_CHECKING

from xnorm._core import process

__all__ = ["tensor_summaries", "tensors"]

if TYPE_CHECKING:
    from xnorm import _torch as tensors
    from xnorm._torch import summaries as tensor_summaries
else:
    _MODULES = {"tensors": "xnorm._torch", "tensor_summaries": "xnorm._torch.summaries"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, process.imported(_MODULES[name]))
