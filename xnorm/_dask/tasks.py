"""What the workers run. Arrays here have the call's aligned shapes, so every slice spans axes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import array_api_compat as compat
import numpy as np

from xnorm import _generic, _libraries
from xnorm._core import dtypes, threads
from xnorm._core.call import Array, Call, Scalars, Shape, complaint
from xnorm._core.functions import Function
from xnorm._core.request import LAST_AXIS, Request
from xnorm._generic.math import ArrayMath
from xnorm._generic.measuring import measure
from xnorm._libraries import identify
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Norm, Normalizer
from xnorm._math.recipe import Recipe, gradient_name

Arrays: TypeAlias = Mapping[str, Array]
Blocks: TypeAlias = Sequence[Array]
Shapes: TypeAlias = Mapping[str, Shape]
"""The blocks' names and aligned shapes, x first."""
Sums: TypeAlias = tuple[Array, Array]
"""Those of g and of g * xhat, by slice."""


def chunk_library(function: Function, name: str, chunk: Array) -> str:
    library = identify.library_of(function, name, chunk)
    if library not in ("numpy", "cupy"):
        need = "have chunks that are NumPy or CuPy arrays"
        raise TypeError(complaint(function, name, need, type(chunk).__name__))
    return library


@functools.cache
def _function(name: str, norm: Norm, slots: tuple[str, ...], scalars: tuple[str, ...]) -> Function:
    """A public function whose slices span axes. Plans are cached by its identity."""
    return Function(name, norm, "axes", slots, scalars)


@dataclass(frozen=True)
class Work:
    """A call without its arrays. Its public methods are the tasks."""

    name: str
    recipe: Recipe
    request: Request
    scalars: Scalars

    @classmethod
    def of(cls, call: Call, scalars: Scalars) -> Self:
        request = call.request._replace(
            axis=call.reduced,
            num_groups=None,
            dtype=call.outputs["out"].dtype if "out" in call.outputs else None,
            dynamic_scale=None if call.request.dynamic_scale is None else LAST_AXIS,
            keepdims=True,
        )
        return cls(call.function.name, call.recipe, request, scalars)

    def token(self) -> str:
        """Text that differs whenever the work does."""
        return repr((self.name, self.request[1:], self.scalars))

    def whole(self, blocks: Blocks, shapes: Shapes) -> Arrays:
        """All outputs of a piece that holds whole slices, or whose statistics are given."""
        results = dict.fromkeys(self.recipe.arrays & {"out", "total"})
        return self._kernel(self._arrays(blocks, shapes) | results, self.request)

    def total(self, blocks: Blocks, shapes: Shapes) -> Arrays:
        """x + residual, rounded as the kernels round it."""
        arrays = self._arrays(blocks, shapes) | {"out": None, "total": None}
        request = self.request._replace(return_stats=False, post=())
        return {"total": self._kernel(arrays, request)["total"]}

    @np.errstate(all="ignore")
    def measure(self, blocks: Blocks, shapes: Shapes) -> Moments:
        """The float64 moments of the parts of slices that a piece holds."""
        arrays, recipe = self._arrays(blocks, shapes), self.recipe
        m = _wide_math(arrays["x"])
        x = arrays["x"] = m.value(arrays["x"])
        counted = m.xp.broadcast_to(recipe.counted(m, arrays), x.shape) if recipe.masked else None
        if recipe.arithmetic == "float64":
            return measure(m, recipe.measuring, x, self._axes, counted)
        # For narrower x, a float64 kernel's statistics have range and digits to spare.
        request = self._plain._replace(skip_nan=recipe.skips_nan)
        stats = self._kernel(arrays, request, eps=0.0)
        count = m.count(x, self._axes) if counted is None else m.count_true(counted, self._axes)
        m2 = stats["norm_out"] ** 2 if recipe.norm is Norm.L2 else stats["var_out"] * count
        zero = m.value(0.0)
        return Moments(count, m.value(1.0), stats.get("mean_out", zero), zero, m2)

    @np.errstate(all="ignore")
    def merge(self, *pieces: Moments) -> Moments:
        merge = functools.partial(self.recipe.measuring.merge, _wide_math(pieces[0].m2))
        return functools.reduce(merge, pieces)

    @np.errstate(all="ignore")
    def statistics(self, slice_: Moments) -> Arrays:
        m, by = self._normalizer(slice_)
        return self.recipe.statistics(m, self._numbers(m), slice_, by)

    @np.errstate(all="ignore")
    def apply(self, blocks: Blocks, shapes: Shapes, slice_: Moments) -> Arrays:
        """y and the statistics, given the moments of the whole slices."""
        arrays = self._arrays(blocks, shapes)
        m, by = self._normalizer(slice_)
        arrays |= self._standardizing(m, arrays["x"], slice_, by)
        request = self.request._replace(return_stats=False, skip_nan=False)
        return {**self._kernel_with_given(arrays, request), **self.statistics(slice_)}

    @np.errstate(all="ignore")
    def partial_sums(self, blocks: Blocks, shapes: Shapes, slice_: Moments) -> dict[str, Any]:
        """The piece's part of the slices' sums and of the other gradients."""
        arrays = self._arrays(blocks, shapes)
        m, by = self._normalizer(slice_, arrays.pop("saved_rstd", None))
        xhat, outputs = self._to_xhat(m, arrays, slice_, by, self.request)
        g = outputs.pop("out")
        return {**outputs, "sums": (m.sum(g, self._axes), m.sum(g * xhat, self._axes))}

    @staticmethod
    @np.errstate(all="ignore")
    def add_sums(*pieces: Sums) -> Sums:
        sum_g, sum_gx = map(sum, zip(*pieces, strict=True))
        return sum_g, sum_gx

    @np.errstate(all="ignore")
    def input_gradient(self, blocks: Blocks, shapes: Shapes, slice_: Moments, sums: Sums) -> Arrays:
        """dx, given the moments and the sums of the whole slices."""
        arrays = self._arrays(blocks, shapes)
        dresidual = arrays.pop("dresidual", None)
        m, by = self._normalizer(slice_, arrays.pop("saved_rstd", None))
        only_dx = self.request._replace(param_grads=False, return_operand_grads=False)
        xhat, outputs = self._to_xhat(m, arrays, slice_, by, only_dx)
        along = self.recipe.measuring.projection(by, slice_.count, *sums)
        dx = formulas.input_gradient(m, self.recipe.norm, outputs["out"], xhat, along, by)
        dx = self.recipe.kept(m, arrays, dx)
        dx = dx if dresidual is None else dx + dresidual
        return {"out": dx.astype(dtypes.numpy_dtype(str(self.request.dtype)), copy=False)}

    @property
    def _axes(self) -> tuple[int, ...]:
        assert isinstance(self.request.axis, tuple)
        return self.request.axis

    def _arrays(self, blocks: Blocks, shapes: Shapes) -> dict[str, Array]:
        arrays = {}
        for name, block in zip(shapes, blocks, strict=True):
            # A Dask array's declared type of chunk may be wrong.
            library = chunk_library(self.request.function, name, block)
            if library == "numpy" and compat.is_cupy_array(x := blocks[0]):
                block = compat.array_namespace(x).asarray(block, device=x.device)
            # A gradient has its input's dtype, and must not be narrow before it is summed.
            if gradient_name(name) in self.recipe.summed:
                wide = dtypes.widest_arithmetic([self.recipe.arithmetic, block.dtype.name])
                block = block.astype(wide, copy=False)
            arrays[name] = block.reshape(shapes[name])
        return arrays

    @property
    def _plain(self) -> Request:
        """For a call on the same slices, under the same mask, that does nothing more."""
        return Request(self.request.function, self._axes, further=self.request.further)

    def _numbers(self, m: ArrayMath) -> Arrays:
        return dict(zip(self.recipe.scalars, map(m.value, self.scalars), strict=True))

    def _normalizer(self, slice_: Moments, rstd: Array = None) -> tuple[ArrayMath, Normalizer]:
        m = _wide_math(slice_.m2)
        saved = {} if rstd is None else {"saved_rstd": m.value(rstd)}
        return m, self.recipe.normalizer(m, {**self._numbers(m), **saved}, slice_)

    def _standardizing(self, m: ArrayMath, x: Array, slice_: Moments, by: Normalizer) -> Arrays:
        """The x, mean and var from which a kernel makes xhat, when eps is 0."""
        narrow = ArrayMath(m.xp, "float32", m.device)
        if self.recipe.arithmetic == "float32" and m.xp.all(formulas.can_restore(narrow, by.rstd)):
            return {"x": x, "mean": formulas.mean(slice_), "var": by.rstd**-2}
        # Otherwise a mean and a variance would lack the digits or the range.
        return _already_standard(m, formulas.normalized(m, self.recipe.norm, m.value(x), by))

    def _to_xhat(
        self, m: ArrayMath, arrays: Arrays, slice_: Moments, by: Normalizer, request: Request
    ) -> tuple[Array, dict[str, Array]]:
        """xhat, and the backward pass as far as xhat: its `out` is g."""
        given = {**self._standardizing(m, arrays["x"], slice_, by), "where": arrays.get("where")}
        xhat = self._kernel_with_given(given, self._plain._replace(dtype=self.recipe.arithmetic))[
            "out"
        ]
        request = request._replace(dtype=self.recipe.arithmetic)
        return xhat, self._kernel_with_given({**arrays, **_already_standard(m, xhat)}, request)

    def _kernel_with_given(self, arrays: Arrays, request: Request) -> dict[str, Array]:
        if not self.recipe.norm.centered:
            arrays = {name: array for name, array in arrays.items() if name != "mean"}
        norm = Norm.STANDARD if self.recipe.norm.centered else Norm.RMS
        return self._kernel({**arrays, "out": None}, request, norm, eps=0.0)

    def _kernel(
        self, arrays: Arrays, request: Request, norm: Norm | None = None, **own: float
    ) -> dict[str, Array]:
        """One kernel call, on one thread: Dask already runs a task on each core."""
        slots = ("x", *sorted(arrays.keys() - {"x", "where", *request.operands()}))
        names = ("eps", "weight_offset") if own else request.function.scalars
        function = _function(self.name, norm or self.recipe.norm, slots, names)
        request = request._replace(function=function)
        numbers = dict(zip(self.recipe.scalars, self.scalars, strict=True)) | own
        scalars = tuple(numbers[name] for name in request.scalars())
        given = {name: array for name, array in arrays.items() if array is not None}
        library = chunk_library(function, "x", given["x"])
        if not _libraries.has_kernels(library):
            call = _libraries.checked(request, given)
            return _generic.evaluate(call, given, scalars, followed=False)
        plan, adopted = _libraries.planned(library, request, given)
        with threads.limited_to(1):
            return dict(
                zip(plan.blueprint.call.outputs, plan.outputs(adopted, scalars), strict=True)
            )


def _wide_math(like: Array) -> ArrayMath:
    return ArrayMath(compat.array_namespace(like), "float64", compat.device(like))


def _already_standard(m: ArrayMath, xhat: Array) -> Arrays:
    return {"x": xhat, "mean": m.value(0.0), "var": m.value(1.0)}
