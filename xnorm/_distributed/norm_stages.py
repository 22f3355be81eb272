"""The stages of a built-in norm: it measures, projects if it is a backward call, and applies."""

from collections.abc import Callable
from typing import TypeAlias

import array_api_compat as compat
import numpy as np

from xnorm._core import roles
from xnorm._core.call import Array, Call, Scalars, Shape, complaint
from xnorm._core.functions import FORWARD_OF
from xnorm._core.request import Request
from xnorm._distributed.stages import Arrays, Merging, Stage, stacked
from xnorm._generic.math import ArrayMath
from xnorm._math.formulas import Moments
from xnorm._math.reductions import Spread, Together, Total

OnPiece: TypeAlias = Callable[[Request, Arrays, Scalars], dict[str, Array]]
"""Gives the outputs of a call on one piece's arrays."""


def for_pieces(call: Call, request: Request) -> Request:
    """Dropout's mask is the whole array's, so a piece then passes its `first_index`."""
    if "index" not in call.recipe.arrays:
        return request
    whole = tuple(map(int, call.shape))  # A request holds no tracer's symbols.
    return request._replace(within=whole, further=(*request.further, "first_index"))


def check_scale_layout(call: Call, kind: str) -> None:
    if layout := call.request.scale_layout:
        need = f"be None for {kind}, since a tile mixes the scales of several pieces"
        raise ValueError(complaint(call.function, "scale_layout", need, repr(layout)))


class NormStages:
    def __init__(self, call: Call, request: Request, scalars: Scalars, run: OnPiece) -> None:
        """`request` is the call's, as a piece sees it."""
        dtype = request.dtype or (call.outputs["out"].dtype if "out" in call.outputs else None)
        self.request, self._recipe, self._on_piece = request._replace(dtype=dtype), call.recipe, run
        self._outputs = tuple(call.outputs)
        # Steps before an add have run by then, as the total was measured.
        self._applying = self.request._replace(
            stage="apply", pre=() if call.function.adds else request.pre
        )
        self._numbers = dict(zip(call.recipe.scalars, scalars, strict=True))

    def together(self) -> Stage:
        """Return the one stage of pieces that hold whole slices, or whose statistics are given."""
        return Stage("together", self._together, self.request.slots(), self._outputs)

    def split(self) -> list[Stage]:
        recipe, slots = self._recipe, self.request.slots()
        reads = ("total", *recipe.added_arrays, *recipe.measured_arrays, "first_index")
        merging = Merging(Spread(recipe.measuring), recipe.arithmetic)
        total = ("total",) * self.request.function.adds
        stages = [Stage("measure", self._measure, reads, total, merging)]
        if recipe.backward:
            merging = Merging(Together((Total(),) * (1 + recipe.norm.centered)), recipe.arithmetic)
            projected = {*roles.inputs(slots)} - {"dresidual"}
            stages.append(Stage("project", self._project, projected, (), merging))
        applied = {*self._applying.slots()} - {"residual", "total"}
        outputs = [name for name in self._outputs if name not in total]
        return [*stages, Stage("apply", self._apply, applied, outputs)]

    def statistics(self) -> Stage:
        """Return a further stage, which gives the statistics in float64, and reads no piece."""
        return Stage("statistics", self._statistics, (), roles.by_slice(self._outputs))

    def _together(self, arrays: Arrays, _: Shape) -> Arrays:
        return self._run(self.request, arrays)

    def _measure(self, arrays: Arrays, _: Shape) -> Arrays:
        forward = FORWARD_OF.get(self.request.function, self.request.function)
        request = self.request._replace(function=forward, post=(), stage="measure")
        outputs = self._run(request, arrays)
        total = {"total": outputs.pop("total")} if forward.adds else {}
        return {"summary": stacked([*outputs.values()]), **total}

    def _project(self, arrays: Arrays, _: Shape, moments: Array) -> Arrays:
        outputs = self._run(self.request._replace(stage="project"), arrays, moments)
        return {"summary": stacked([*outputs.values()])}

    def _apply(self, arrays: Arrays, _: Shape, moments: Array, projection: Array = ()) -> Arrays:
        return self._run(self._applying, arrays, [*moments, *projection])

    @np.errstate(all="ignore")
    def _statistics(self, _: Arrays, __: Shape, moments: Array, *later: Array) -> Arrays:
        xp, recipe, slice_ = compat.array_namespace(moments), self._recipe, Moments(*moments)
        m = ArrayMath(xp, "float64", compat.device(moments), recipe.arithmetic)
        at = {name: m.value(number) for name, number in self._numbers.items()}
        return recipe.statistics(m, at, slice_, recipe.normalizer(m, at, slice_))

    def _run(self, request: Request, arrays: Arrays, known: Array = ()) -> dict[str, Array]:
        whole = dict(zip(roles.WHOLE, known, strict=False))
        request = request._replace(further=(*request.further, *whole))
        scalars = tuple(self._numbers[name] for name in request.scalars())
        return self._on_piece(request, {**arrays, **whole}, scalars)
