"""A call whose slices lie in pieces, on several chunks or ranks.

Each piece is measured, the moments of a slice's pieces are merged, and each piece applies them. A
backward call projects in between, and adds its pieces' projections up. Moments and projections
travel as float64 arrays, with their fields along a first axis.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import array_api_compat as compat
import numpy as np

from xnorm._core import roles
from xnorm._core.call import Array, Call, Scalars, complaint
from xnorm._core.functions import FORWARD_OF
from xnorm._core.request import Request
from xnorm._generic.math import ArrayMath
from xnorm._math.formulas import Moments
from xnorm._math.measuring import merge

Arrays: TypeAlias = Mapping[str, Array]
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


class Stages:
    def __init__(self, call: Call, request: Request, scalars: Scalars, run: OnPiece) -> None:
        """`request` is the call's, as a piece sees it."""
        dtype = request.dtype or (call.outputs["out"].dtype if "out" in call.outputs else None)
        self.request, self.recipe, self.run = request._replace(dtype=dtype), call.recipe, run
        # Steps before an add have run by then, as the total was measured.
        self._applying = self.request._replace(
            stage="apply", pre=() if call.function.adds else request.pre
        )
        self.numbers = dict(zip(call.recipe.scalars, scalars, strict=True))

    def together(self, arrays: Arrays) -> dict[str, Array]:
        """The outputs of a piece that holds whole slices, or whose statistics are given."""
        return self._run(self.request, arrays)

    def measure(self, arrays: Arrays) -> dict[str, Array]:
        """The piece's `moments`, and its `total` if the call adds one."""
        forward = FORWARD_OF.get(self.request.function, self.request.function)
        request = self.request._replace(function=forward, post=(), stage="measure")
        outputs = self._run(request, self.measured(arrays))
        total = {"total": outputs.pop("total")} if forward.adds else {}
        return {"moments": _stacked([*outputs.values()]), **total}

    @np.errstate(all="ignore")
    def merge(self, *moments: Array) -> Array:
        """The moments of whole slices, from their pieces', of which any may be empty."""
        m, pieces = self._math(moments[0]), _stacked(moments)
        while half := len(pieces) // 2:
            fields = m.xp.moveaxis(pieces, 1, 0)
            a, b = Moments(*fields[:, :half]), Moments(*fields[:, half : 2 * half])
            both = m.xp.stack(merge(m, self.recipe.measuring, a, b), axis=1)
            pieces = m.xp.concat([both, pieces[2 * half :]])
        return pieces[0]

    @np.errstate(all="ignore")
    def statistics(self, _: Arrays, moments: Array) -> Arrays:
        """Those that the call returns, in float64. No piece is read again for them."""
        m, slice_ = self._math(moments), Moments(*moments)
        at = {name: m.value(number) for name, number in self.numbers.items()}
        return self.recipe.statistics(m, at, slice_, self.recipe.normalizer(m, at, slice_))

    def project(self, arrays: Arrays, moments: Array) -> Array:
        """The piece's share of the projection."""
        outputs = self._run(self.request._replace(stage="project"), self.projected(arrays), moments)
        return _stacked([*outputs.values()])

    def apply(self, arrays: Arrays, moments: Array, projection: Array = ()) -> dict[str, Array]:
        """The piece's outputs. If the call adds a total, that is to be passed as x."""
        return self._run(self._applying, self.applied(arrays), [*moments, *projection])

    def measured(self, arrays: Arrays) -> Arrays:
        """Those that `measure` needs."""
        names = ("total", *self.recipe.added_arrays, *self.recipe.measured_arrays, "first_index")
        return {name: arrays[name] for name in names if name in arrays}

    def projected(self, arrays: Arrays) -> Arrays:
        """Those that `project` needs."""
        return {name: arrays[name] for name in roles.inputs(arrays) if name != "dresidual"}

    def applied(self, arrays: Arrays) -> Arrays:
        """Those that `apply` needs."""
        names = {*self._applying.slots()} - {"residual", "total"}
        return {name: a for name, a in arrays.items() if name in names}

    def _run(self, request: Request, arrays: Arrays, known: Array = ()) -> dict[str, Array]:
        whole = dict(zip(roles.WHOLE, known, strict=False))
        request = request._replace(further=(*request.further, *whole))
        scalars = tuple(self.numbers[name] for name in request.scalars())
        return self.run(request, {**arrays, **whole}, scalars)

    def _math(self, like: Array) -> ArrayMath:
        xp = compat.array_namespace(like)
        return ArrayMath(xp, "float64", compat.device(like), self.recipe.arithmetic)


def _stacked(fields: Sequence[Array]) -> Array:
    return compat.array_namespace(*fields).stack(fields)
