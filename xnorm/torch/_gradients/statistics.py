"""The gradient of `moments`, `summarize` and `l2_norm`, as one forward call.

A norm's slope is the normalized x. A mean's is a constant, and a variance's is a multiple of the
z-score, which keeps the digits that x less a rounded mean would lose.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xnorm._core.call import Scalars
from xnorm._core.functions import L2_NORMALIZE, STANDARDIZE
from xnorm._core.request import Request
from xnorm._core.slicing import Slicing
from xnorm._graph.tracing import operation, traced
from xnorm.torch._tensors.schema import Tensors

_where = operation("where")


def _line(v: Any, base: Any, gain: Any) -> Any:
    """A mean has its slope even where there is no z-score."""
    return _where(gain == 0.0, base, v * gain + base)


_SCALED = traced(lambda v, gain: v * gain, ["gain"])
_LINE = traced(_line, ["base", "gain"])
_LINE_BUT_NAN = traced(
    lambda v, base, gain, source: _where(source == source, _line(v, base, gain), 0.0),
    ["base", "gain", "source"],
)


def call_for_dx(
    request: Request, saved: Mapping[str, Tensor], scalars: Scalars, arriving: Mapping[str, Tensor]
) -> tuple[Request, Tensors, Scalars]:
    """`arriving` has the gradients of one or more of the outputs."""
    x = saved["x"]
    if request.function.norm.centered:
        correction = dict(zip(request.scalars(), scalars, strict=True)).get("correction", 0.0)
        function, operands = STANDARDIZE, _coefficients(saved, correction, arriving)
        expression = _LINE_BUT_NAN if request.skip_nan else _LINE
    else:
        function, operands, expression = L2_NORMALIZE, [arriving["norm_out"]], _SCALED
    if not request.keepdims:
        reduced = Slicing(request, tuple(x.shape)).reduced
        kept = tuple([None if axis in reduced else slice(None) for axis in range(x.ndim)])
        operands = [operand[kept] for operand in operands]
    operands += [x] * request.skip_nan
    post = ((expression, (True,) * len(operands)),)
    request = request._replace(function=function, post=post, dtype=None)
    named = {**saved, **dict(zip(request.operands(), operands, strict=True))}
    return request, request.by_slot(named), (0.0,) * len(function.scalars)


def _coefficients(
    saved: Mapping[str, Tensor], correction: float, arriving: Mapping[str, Tensor]
) -> list[Tensor]:
    """Of the z-score without a correction, which even too short a slice has."""
    count, rstd = saved["count_out"], saved["saved_rstd"]
    dmean, dvar = arriving.get("mean_out"), arriving.get("var_out")
    base = torch.zeros_like(count) if dmean is None else dmean / count
    if dvar is None:
        return [base, torch.zeros_like(count)]
    gain = dvar / ((count * (count - correction)).sqrt() / 2) / rstd
    return [base, gain.where((count > correction) & (rstd != 0), 0.0)]
