"""Checks of what depends on an element's place in its row: a rotation, and block formats."""

import math
from collections.abc import Mapping
from typing import NoReturn

from xnorm._core import dtypes
from xnorm._core.call import Shape, Spec, complaint
from xnorm._core.request import Request
from xnorm._core.slicing import Slicing
from xnorm._math import formats
from xnorm._math.expressions import graph
from xnorm._math.formats import FLOAT4, LARGEST, SCALES, Format
from xnorm._math.rotation import Rotation
from xnorm._math.steps import joined


def _refuse(
    request: Request, name: str, need: str, got: object, error: type[Exception] = ValueError
) -> NoReturn:
    raise error(complaint(request.function, name, need, got))


def rotation_of(request: Request, specs: Mapping[str, Spec]) -> Rotation | None:
    pre, post = joined("pre", request.pre), joined("post", request.post)
    if pre and graph(pre).rotations:
        _refuse(request, "pre", "hold no rotation, which goes in post", "post.rotate")
    if not (post and (found := graph(post).rotations)):
        return None
    if len(found) > 1:
        _refuse(request, "post", "hold at most one rotation", len(found))
    (rotation,), x_shape = found, specs["x"].shape
    if any(name not in specs or name in graph(post).plainly_read for name in rotation.tables):
        need = "rotate by tables that are passed as arrays, and that nothing else reads"
        _refuse(request, "post", need, "others")
    if not x_shape or rotation.width > x_shape[-1]:
        need = f"have a last axis of the rotation's width, {rotation.width or 2} or more"
        _refuse(request, "x", need, f"shape {x_shape}")
    if (width := rotation.width or x_shape[-1]) % 2:
        _refuse(request, "x", "have an even last axis, or the rotation an even width", width)
    for name in rotation.tables:
        if (shape := specs[name].shape)[-1:] not in ((width // 2,), (width,)):
            need = f"have a last axis of {width // 2} or {width}, to rotate {width} elements"
            _refuse(request, name, need, f"shape {shape}")
    by_pair = [name for name in rotation.tables if specs[name].shape[-1] != width]
    return rotation._replace(by_pair=tuple(by_pair))


def format_of(request: Request, specs: Mapping[str, Spec], out: Spec, dtype: str) -> Format | None:
    """`dtype` is that of out's elements."""
    buffer = specs.get("scale_out")
    if request.dynamic_scale is None:
        options = {"scale_dtype": request.scale_dtype, "scale_layout": request.scale_layout}
        for name, value in {**options, "scale_out": buffer and "an array"}.items():
            if value is not None:
                _refuse(request, name, "be None without dynamic_scale", value)
        if dtype == FLOAT4:
            _refuse(request, "dtype", "have 8 bits or more without dynamic_scale", dtype, TypeError)
        return None
    if dtype not in LARGEST:
        need = f"be one of {', '.join(LARGEST)}, with dynamic_scale"
        _refuse(request, "dtype", need, dtype, TypeError)
    scale = request.scale_dtype or (buffer.dtype if buffer else "float32")
    if scale not in SCALES:
        if request.scale_dtype:
            _refuse(request, "scale_dtype", f"be one of {', '.join(SCALES)}", scale, TypeError)
        need = f"have a dtype among {', '.join(SCALES)}, or be uint8 beside a scale_dtype"
        _refuse(request, "scale_out", need, scale, TypeError)
    if buffer and not dtypes.holds(buffer.dtype, scale):
        _refuse(request, "scale_out", f"have the scales' dtype {scale}", buffer.dtype, TypeError)
    packed = dtype == FLOAT4 and out.dtype != FLOAT4
    if packed and (width := specs["x"].shape[-1]) % 2:
        _refuse(request, "x", "have an even last axis, for two float4 to a byte", width)
    return Format(dtype, request.dynamic_scale, scale, packed, request.scale_layout is not None)


def stored_shapes(form: Format, slicing: Slicing) -> dict[str, Shape]:
    """Of the elements and the scales."""
    *rows, width = slicing.x_shape
    scales = (*rows, form.blocks(width))
    if form.tiled:
        scales = (math.prod(formats.tiled_shape(math.prod(rows), scales[-1])),)
    return {"out": (*rows, width // 2 if form.packed else width), "scale_out": scales}
