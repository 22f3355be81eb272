"""The modules that a call on tensors reaches, each imported when it is first looked up.

Unlike an import statement, that makes a fork wait. Unlike a call, it costs nothing the next time,
and torch.compile need not follow it.
"""

from typing import TYPE_CHECKING

from xnorm._core import process

__all__ = ["tensor_summaries", "tensors"]

if TYPE_CHECKING:
    from xnorm.torch import _operators as tensors
    from xnorm.torch._operators import summaries as tensor_summaries
else:
    _MODULES = {
        "tensors": "xnorm.torch._operators",
        "tensor_summaries": "xnorm.torch._operators.summaries",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # The package first: two threads that began at either end would wait for each other.
        process.imported("xnorm.torch")
        return globals().setdefault(name, process.imported(_MODULES[name]))
