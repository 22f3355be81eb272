"""Checks of shapes and dtypes, for any array library, before any backend runs."""

import math
from collections.abc import Mapping

from xnorm._core import dtypes, positional_steps, roles
from xnorm._core.call import Call, Shape, Spec, complaint, label
from xnorm._core.functions import Function
from xnorm._core.outputs import Outputs
from xnorm._core.positional_steps import Places
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span
from xnorm._core.slicing import Slicing
from xnorm._graph.norm_recipe import NormRecipe
from xnorm._graph.steps import joined


def check(request: Request, specs: Mapping[str, Spec]) -> Call:
    """The call with these arrays, or the error that says what is wrong with it."""
    function = request.function
    _check_dtypes(function, specs)
    _check_statistics(function, specs)
    pre, post = joined("pre", request.pre), joined("post", request.post)
    placed = positional_steps.of_steps(function, specs, pre, post)
    slicing = Slicing(request, specs["x"].shape, placed.rotation is not None)
    inputs = {name: _aligned(name, specs[name], slicing, placed) for name in roles.inputs(specs)}
    _check_companions(request, specs, slicing)
    outputs = Outputs(request, specs, slicing, inputs)

    form, arithmetic = outputs.format, outputs.arithmetic
    saved = _spares_measuring(request, specs, arithmetic)
    unused = _unused(request, saved, placed.is_random)
    aligned = {n: shape for n, shape in (inputs | outputs.aligned).items() if n not in unused}
    index = ["index"] if placed.is_random or (form and form.tiled) else []
    summed = tuple(name for name in outputs.specs if _is_summed(name, aligned[name], slicing))
    recipe = NormRecipe(
        arithmetic,
        frozenset([*aligned, *index]),
        request.scalars(),
        norm=function.norm,
        post=post,
        pre=None if function.adds else pre,
        before_add=pre if "total" in outputs.specs else None,
        summed=summed,
        accumulated=tuple(name for name in summed if request.accumulate and name in specs),
        skips_nan=request.skip_nan and "var" not in specs,
        saved=saved,
        saved_dtype=_saved_dtype(specs, arithmetic),
        format=form,
        rotation=placed.rotation,
    )
    shape, reduced = slicing.shape, slicing.reduced
    return Call(request, recipe, shape, reduced, aligned, outputs.specs, outputs.bits_of, specs)


def _aligned(name: str, spec: Spec, slicing: Slicing, placed: Places) -> Shape:
    if name in placed.seeds:
        return (1,) * len(slicing.shape)
    if placed.rotation and name in placed.rotation.tables:
        return slicing.align_table(name, spec.shape)
    return slicing.align(name, spec.shape)


def _check_companions(request: Request, specs: Mapping[str, Spec], slicing: Slicing) -> None:
    """Of the arguments that need others, or rule them out."""
    function = request.function
    if request.accumulate and not (request.stage or {"dweight", "dbias"} & specs.keys()):
        raise ValueError(complaint(function, "accumulate", "come with grads_out", "no buffer"))
    if "running_mean" in specs and not request.stage:
        _check_running(function, specs, slicing)
    if "count" in specs:
        _check_summary(function, specs, slicing)


def _is_summed(name: str, aligned: tuple[int, ...], slicing: Slicing) -> bool:
    role = ROLES[name]
    return bool(role.gradient_of) and (role.span is Span.PARAMETER or aligned != slicing.shape)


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
