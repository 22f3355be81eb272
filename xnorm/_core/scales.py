"""Checks of dynamic scales, and the shapes in which their formats are stored."""

import math
from collections.abc import Mapping

from xnorm._core import dtypes
from xnorm._core.call import Shape, Spec, complaint
from xnorm._core.request import Request
from xnorm._math import formats
from xnorm._math.formats import FLOAT4, LARGEST, SCALES, Format


def format_of(
    request: Request, specs: Mapping[str, Spec], element: str, holder: str
) -> Format | None:
    """`element` is the dtype that y is rounded to, and `holder` that of its array."""
    function = request.function
    if request.dynamic_scale is None:
        _check_unscaled(request, specs, element)
        return None
    if element not in LARGEST:
        need = f"be one of {', '.join(LARGEST)}, with dynamic_scale"
        raise TypeError(complaint(function, "dtype", need, element))
    scale = _scale_dtype(request, specs.get("scale_out"))
    packed = element == FLOAT4 and holder != FLOAT4
    if packed and (width := specs["x"].shape[-1]) % 2:
        need = "have an even last axis, for two float4 to a byte"
        raise ValueError(complaint(function, "x", need, width))
    return Format(element, request.dynamic_scale, scale, packed, request.scale_layout is not None)


def stored_shapes(form: Format, x_shape: Shape) -> dict[str, Shape]:
    """Of the elements and the scales."""
    *rows, width = x_shape
    scales = (*rows, form.blocks(width))
    if form.tiled:
        scales = (math.prod(formats.tiled_shape(math.prod(rows), scales[-1])),)
    return {"out": (*rows, width // 2 if form.packed else width), "scale_out": scales}


def _check_unscaled(request: Request, specs: Mapping[str, Spec], element: str) -> None:
    function, buffer = request.function, "an array" if "scale_out" in specs else None
    options = {"scale_dtype": request.scale_dtype, "scale_layout": request.scale_layout}
    for name, value in {**options, "scale_out": buffer}.items():
        if value is not None:
            raise ValueError(complaint(function, name, "be None without dynamic_scale", value))
    if element == FLOAT4:
        need = "have 8 bits or more without dynamic_scale"
        raise TypeError(complaint(function, "dtype", need, element))


def _scale_dtype(request: Request, buffer: Spec | None) -> str:
    function, among = request.function, ", ".join(SCALES)
    scale = request.scale_dtype or (buffer.dtype if buffer else "float32")
    if scale not in SCALES:
        if request.scale_dtype:
            raise TypeError(complaint(function, "scale_dtype", f"be one of {among}", scale))
        need = f"have a dtype among {among}, or be uint8 beside a scale_dtype"
        raise TypeError(complaint(function, "scale_out", need, scale))
    if buffer and not dtypes.holds(buffer.dtype, scale):
        need = f"have the scales' dtype {scale}"
        raise TypeError(complaint(function, "scale_out", need, buffer.dtype))
    return scale
