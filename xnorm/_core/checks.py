"""Checks of shapes and dtypes, for any array library, before any backend runs."""

import math
from collections.abc import Mapping

from xnorm._core import dtypes, rows
from xnorm._core.call import Call, Spec, complaint, label
from xnorm._core.functions import SUMMARIZE, Function
from xnorm._core.request import Request
from xnorm._core.roles import PIECE, ROLES, Span
from xnorm._core.slicing import Slicing
from xnorm._math.expressions import Graph, graph
from xnorm._math.formats import FLOAT4
from xnorm._math.recipe import Recipe
from xnorm._math.steps import joined


def check(request: Request, specs: Mapping[str, Spec]) -> Call:
    """The call with these arrays, or the error that says what is wrong with it."""
    function = request.function
    _check_dtypes(function, specs)
    _check_statistics(function, specs)
    pre, post = joined("pre", request.pre), joined("post", request.post)
    graphs = [graph(steps) for steps in (pre, post) if steps]
    rotation = rows.rotation_of(request, specs) if any(one.rotations for one in graphs) else None
    slicing = Slicing(request, specs["x"].shape, rotation is not None)
    inputs = {name: spec for name, spec in specs.items() if not ROLES[name].is_output}
    aligned = dict.fromkeys(_seeds(function, specs, graphs), (1,) * len(slicing.shape))
    for name in inputs:
        align = slicing.align_table if rotation and name in rotation.tables else slicing.align
        aligned[name] = aligned.get(name) or align(name, inputs[name].shape)
    if request.accumulate and not (request.stage or {"dweight", "dbias"} & specs.keys()):
        raise ValueError(complaint(function, "accumulate", "come with grads_out", "no buffer"))
    if "running_mean" in specs and not request.stage:
        _check_running(function, specs, slicing)
    if "count" in specs:
        _check_summary(function, specs, slicing)

    elements, bits_of = _element_outputs(request, specs)
    form = None
    if "out" in elements and request.stage != "measure":
        out = elements["out"]
        form = rows.format_of(request, specs, out, bits_of.get("out", out.dtype))
    if form:
        elements["scale_out"] = Spec((), specs.get("scale_out", Spec((), form.scale)).dtype)
        bits_of |= {"scale_out": form.scale} if elements["scale_out"].dtype == "uint8" else {}
        for name, shape in rows.stored_shapes(form, slicing).items():
            if specs.get(name, Spec(shape, "")).shape != shape:
                need = f"have shape {shape}"
                raise ValueError(complaint(function, name, need, specs[name].shape))
            elements[name] = elements[name]._replace(shape=shape)
            aligned[name] = (1,) * (len(slicing.shape) - len(shape)) + shape
    usual_arithmetic = dtypes.arithmetic(elements.get("total", specs["x"]).dtype)
    of_statistics = _statistics_dtype(request, usual_arithmetic)
    arithmetic = "float64" if "weights" in specs or of_statistics == "float64" else usual_arithmetic
    outputs = {}
    for name in request.outputs(specs):
        role = ROLES[name]
        if role.gradient_of:
            shape, dtype = specs[role.gradient_of]
            usual = Spec(shape, dtype if dtype in dtypes.FLOATS else arithmetic)
            aligned[name] = aligned[role.gradient_of]
        else:
            dtype = of_statistics if name in function.statistics else arithmetic
            statistic = Spec(slicing.stats_shape, "float64" if name in PIECE else dtype)
            usual = elements.get(name, statistic)
            aligned[name] = aligned.get(name) or slicing.align(name, specs.get(name, usual).shape)
        buffer = None if name in elements else specs.get(role.updates or name)
        outputs[name] = usual if buffer is None else _in_place_of(usual, function, name, buffer)
    for name in specs.keys() - inputs.keys() - outputs.keys():
        need = "be None, as the call has no such result"
        raise ValueError(complaint(function, name, need, "an array"))

    saved = _spares_measuring(request, specs, arithmetic)
    is_random = any(one.is_random for one in graphs)
    for name in _unused(request, saved, is_random):
        aligned.pop(name, None)
    summed = tuple(name for name in outputs if _is_summed(name, aligned[name], slicing))
    recipe = Recipe(
        function.norm,
        arithmetic,
        frozenset([*aligned, *["index"] * bool(is_random or (form and form.tiled))]),
        request.scalars(),
        post=post,
        pre=None if function.adds else pre,
        before_add=pre if function.adds and "total" in outputs else None,
        summed=summed,
        accumulated=tuple(name for name in summed if request.accumulate and name in specs),
        skips_nan=request.skip_nan and "var" not in specs,
        saved=saved,
        saved_dtype=_saved_dtype(specs, arithmetic),
        format=form,
        rotation=rotation,
    )
    return Call(request, recipe, slicing.shape, slicing.reduced, aligned, outputs, bits_of)


def _seeds(function: Function, specs: Mapping[str, Spec], graphs: list[Graph]) -> list[str]:
    for one in graphs:
        for name in one.seeds:
            if name not in specs or name in one.plainly_read:
                need = "drop out by a seed that is passed as an array, and that nothing else reads"
                raise ValueError(complaint(function, "post", need, "another"))
            shape, dtype = specs[name]
            if dtype not in dtypes.INTEGERS or dtype == "bool":
                raise TypeError(complaint(function, name, "hold an integer", f"dtype {dtype}"))
            if math.prod(shape) != 1:
                raise ValueError(complaint(function, name, "have one element", f"shape {shape}"))
    return [name for one in graphs for name in one.seeds]


def _statistics_dtype(request: Request, arithmetic: str) -> str:
    if request.function is SUMMARIZE:
        return "float64"
    if request.function.normalizes or request.dtype is None:
        return arithmetic
    if request.dtype not in dtypes.FLOATS:
        need = f"be one of {', '.join(dtypes.FLOATS)}"
        raise TypeError(complaint(request.function, "dtype", need, request.dtype))
    return request.dtype


def _is_summed(name: str, aligned: tuple[int, ...], slicing: Slicing) -> bool:
    role = ROLES[name]
    return bool(role.gradient_of) and (role.span is Span.PARAMETER or aligned != slicing.shape)


def _in_place_of(usual: Spec, function: Function, name: str, buffer: Spec) -> Spec:
    """The caller's buffer for a statistic or a gradient."""
    if buffer.shape != usual.shape:
        raise ValueError(complaint(function, name, f"have shape {usual.shape}", buffer.shape))
    if buffer.dtype not in dtypes.FLOATS:
        need = f"have a dtype that is one of {', '.join(dtypes.FLOATS)}"
        raise TypeError(complaint(function, name, need, buffer.dtype))
    return buffer


def _check_running(function: Function, specs: Mapping[str, Spec], slicing: Slicing) -> None:
    if "var" in specs:
        need = "be None when statistics are given as constants"
        raise ValueError(complaint(function, "running", need, "running statistics as well"))
    if math.prod(slicing.shape[axis] for axis in slicing.reduced) == 1:
        need = "have two or more values in a channel, for the running variance"
        raise ValueError(complaint(function, "x", need, f"shape {slicing.x_shape}"))


def _check_summary(function: Function, specs: Mapping[str, Spec], slicing: Slicing) -> None:
    if "weights" in specs:
        raise ValueError(complaint(function, "weights", "be None beside using", "an array"))
    for name in ("count", "mean", "var"):
        # One of other axes could broadcast too, but along the wrong ones.
        if len(specs[name].shape) not in (0, len(slicing.stats_shape)):
            need = f"have shape {slicing.stats_shape}, as a summary over these axes does"
            raise ValueError(complaint(function, name, need, specs[name].shape))


def _check_dtypes(function: Function, specs: Mapping[str, Spec]) -> None:
    for name, (_, dtype) in specs.items():
        if not dtypes.is_real(dtype):
            raise TypeError(complaint(function, name, "hold real numbers", f"dtype {dtype}"))
        if name == "where" and dtype != "bool":
            raise TypeError(complaint(function, name, "hold booleans", f"dtype {dtype}"))
        if dtype == dtypes.PAIRS and name != "out":
            raise TypeError(complaint(function, name, "hold one number in each element", dtype))
        if name in ("x", "residual") and dtype not in dtypes.OF_X:
            floats = ", ".join(dtypes.FLOATS + dtypes.FLOAT8)
            need = f"have a dtype among {floats}, the integers and bool"
            raise TypeError(complaint(function, name, need, dtype))


def _check_statistics(function: Function, specs: Mapping[str, Spec]) -> None:
    centered = function.norm.centered
    if centered and ("mean" in specs) != ("var" in specs):
        present, missing = ("mean", "var") if "mean" in specs else ("var", "mean")
        need = f"be given together with {label(function, present)}"
        raise ValueError(complaint(function, missing, need, None))
    if "saved_rstd" in specs:
        if "var" in specs:
            need = "be None when fixed_var is given"
            raise ValueError(complaint(function, "stats", need, "saved statistics as well"))
        if centered != ("saved_mean" in specs):
            need, got = ("be an array", None) if centered else ("be None", "an array")
            raise ValueError(complaint(function, "saved_mean", need, got))


def _element_outputs(
    request: Request, specs: Mapping[str, Spec]
) -> tuple[dict[str, Spec], dict[str, str]]:
    """Those with a value for each element, and `Call.bits_of`."""
    function, x = request.function, specs["x"]
    if not function.normalizes:
        return {}, {}

    def output(name: str, dtype: str, allowed: tuple[str, ...]) -> Spec:
        if dtype not in allowed:
            need = ("be" if name == "dtype" else "have a dtype that is") + " one of "
            raise TypeError(complaint(function, name, need + ", ".join(allowed), dtype))
        return Spec(x.shape, dtype)

    allowed = dtypes.FLOATS if function.backward else dtypes.FLOATS + dtypes.QUANTIZED
    asked = dtypes.default_result(x.dtype) if request.dtype is None else request.dtype
    out = output("dtype", asked, allowed)
    if "out" in specs:
        if request.dtype and not dtypes.holds(specs["out"].dtype, request.dtype):
            need = f"have the requested dtype {request.dtype}"
            raise TypeError(complaint(function, "out", need, specs["out"].dtype))
        out = output("out", specs["out"].dtype, allowed)
        rounds = request.dtype or request.pre or request.post or request.dynamic_scale is not None
        if out.dtype in dtypes.INTEGERS and request.strict and not rounds:
            need = "hold floats, unless dtype, steps or dynamic_scale ask for a rounded result"
            raise TypeError(complaint(function, "out", need, f"dtype {out.dtype}"))
    element = FLOAT4 if dtypes.PAIRS in (request.dtype, out.dtype) else request.dtype or out.dtype
    bits_of = {} if element == out.dtype else {"out": element}
    if not function.adds:
        return {"out": out}, bits_of
    wider = dtypes.wider(x.dtype, specs.get("residual", x).dtype)
    total = output("total", specs["total"].dtype if "total" in specs else wider, dtypes.FLOATS)
    return {"out": out, "total": total}, bits_of


def _spares_measuring(request: Request, specs: Mapping[str, Spec], arithmetic: str) -> bool:
    """Whether there are saved statistics that can stand for the measured ones."""
    # They must not cost accuracy. A rounded mean can be corrected only after the gradient's sums,
    # which is too late for the steps' derivatives.
    rounded = any(specs[n].dtype != arithmetic for n in ("saved_mean", "saved_rstd") if n in specs)
    too_late = request.function.norm.centered and bool(request.post)
    # Nor do they say how many elements a mask has left.
    return "saved_rstd" in specs and not (rounded or too_late or "where" in specs or request.stage)


def _saved_dtype(specs: Mapping[str, Spec], arithmetic: str) -> str | None:
    if "saved_rstd" not in specs:
        return None
    dtype = specs["saved_rstd"].dtype
    return dtype if dtype in ("float16", "bfloat16", "float32") else arithmetic


def _unused(request: Request, saved: bool, is_random: bool) -> list[str]:
    """The inputs that no kernel needs to read."""
    is_unused = {
        "saved_var": True,
        "saved_mean": not saved,
        "bias": request.function.backward and not request.post,
        "momentum_array": "running_mean" not in request.further,
        "first_index": not is_random,
    }
    return [name for name in is_unused if is_unused[name]]
