"""What a contender is, and xnorm's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import xnorm

from .cases import GROUPS

XNORM = "xnorm"
XNORM_OUT = "xnorm out="
FLOOR = "Floor"


@dataclass(frozen=True, eq=False)
class Contender:
    """One way to run one case. Where several share a name, the fastest counts.

    `results` turns what `run` returned into the device's arrays, in the stored shape.
    """

    name: str
    run: Callable
    results: Callable | None = None
    reuses_buffers: bool = False


def xnorm_call(case, inputs, **outputs):
    """The case's call as a function of no arguments. Its arrays are given in the stored shape."""
    arrays = {name: case.as_nchw(a) if a.ndim > 1 else a for name, a in (inputs | outputs).items()}
    arguments = [arrays[name] for name in ("x", "residual") if name in arrays]
    arguments += [GROUPS] * case.grouped + [arrays[name] for name in case.parameters]
    options = {"axis": 1} if len(case.shape) > 2 and not case.grouped else {}
    if case.given_eps is not None:
        options["eps"] = case.eps
    if case.silu:
        options["post"] = "silu"
    function = getattr(xnorm, case.function)
    if case.backward:
        if case.function != "l2_normalize":
            options["stats"] = function(*arguments, **options, return_stats=True)[1]
        function = getattr(xnorm, f"{case.function}_backward")
        arguments.insert(0, arrays["dy"])
    return partial(function, *arguments, **options, **{name: arrays[name] for name in outputs})


def xnorm_call_with_out(case, inputs, device):
    names = ("out", "residual_out") if case.adds else ("out",)
    return xnorm_call(case, inputs, **{name: device.empty_like(inputs["x"]) for name in names})


def stored_results(case, returned):
    """What a call returned, as a list of arrays in the stored shape."""
    arrays = returned if isinstance(returned, tuple) else (returned,)
    return [case.as_stored(array) for array in arrays if array is not None]


def xnorm_contenders(case, inputs, device):
    results = partial(stored_results, case)
    return [
        Contender(XNORM, xnorm_call(case, inputs), results),
        Contender(XNORM_OUT, xnorm_call_with_out(case, inputs, device), results, True),
    ]
