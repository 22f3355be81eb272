"""The formulas in the operations of any array-API library."""

import math
from collections.abc import Mapping
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm import _dtypes
from xnorm import _formulas as formulas
from xnorm._arguments import complaint
from xnorm._call import Array, Call, Options
from xnorm._formulas import Moments, Normalizer
from xnorm._math import Value
from xnorm._recipe import At


class ArrayMath:
    """`Math` over one library's arrays of one dtype, on one device."""

    def __init__(self, xp: Any, dtype: str, device: Any) -> None:
        self.bits = int(dtype[-2:])
        self.xp = xp
        self.dtype = getattr(xp, dtype)
        self.device = device
        self.abs, self.sqrt, self.round = xp.abs, xp.sqrt, xp.round
        self.exp, self.expm1, self.log, self.log1p = xp.exp, xp.expm1, xp.log, xp.log1p

    def value(self, v: Value) -> Value:
        """A number or an array, in the arithmetic dtype."""
        if isinstance(v, float):
            return self.xp.asarray(v, dtype=self.dtype, device=self.device)
        return self.xp.astype(v, self.dtype, copy=False)

    def narrow(self, v: Value) -> Value:
        return v

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.xp.where(condition, self.value(yes), self.value(no))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def pow(self, v: Value, exponent: Value) -> Value:
        return self.xp.pow(v, self.value(exponent))


def run(
    call: Call, options: Options, arrays: Mapping[str, Array], scalars: tuple[float, ...]
) -> dict[str, Array]:
    """The call's outputs by name."""
    x = arrays["x"]
    xp, device = compat.array_namespace(x), compat.device(x)
    targets = {name: arrays[name] for name in call.outputs if name in arrays}
    _check_arrays(call, xp, arrays, targets)
    m = ArrayMath(xp, call.recipe.arithmetic, device)
    inputs = {
        name: xp.reshape(_adopted(m, arrays[name]), call.aligned[name])
        for name in call.recipe.arrays - call.outputs.keys()
    }
    # Libraries built on NumPy would warn of what the formulas expect and select away.
    with np.errstate(all="ignore"):
        if 0 in call.shape:
            values: At = {n: xp.zeros(call.aligned[n], device=device) for n in call.outputs}
        else:
            values = _Evaluation(m, call, inputs, scalars).outputs()
        outputs = {
            name: xp.reshape(_rounded(m, values[name], call.aligned[name], dtype), shape)
            for name, (shape, dtype) in call.outputs.items()
        }
    for name, target in targets.items():
        target[...] = outputs[name]
    return outputs | targets


def _check_arrays(
    call: Call, xp: Any, arrays: Mapping[str, Array], targets: Mapping[str, Array]
) -> None:
    function, device = call.function, compat.device(arrays["x"])
    for name, array in arrays.items():
        other = device if isinstance(array, np.ndarray) else compat.device(array)
        # An array that JAX is tracing has no device.
        if other is not None and device is not None and other != device:
            raise ValueError(complaint(function, name, f"be on x's device {device}", other))
    for name, target in targets.items():
        if not compat.is_writeable_array(target):
            got = f"an array of {xp.__name__}, which cannot be written in place"
            raise TypeError(complaint(function, name, "be None", got))
    if len(targets) == 2 and targets["out"] is targets["total"]:
        raise ValueError(complaint(function, "out", "not overlap residual_out", "the same array"))
    for _, dtype in call.outputs.values():
        if not hasattr(xp, dtype):
            raise TypeError(complaint(function, "dtype", f"be one that {xp.__name__} has", dtype))


def _adopted(m: ArrayMath, array: Array) -> Array:
    """An argument that was a list or a number arrives as a NumPy array."""
    if not isinstance(array, np.ndarray):
        return array
    return m.xp.asarray(array.tolist(), dtype=m.dtype, device=m.device)


def _rounded(m: ArrayMath, v: Value, shape: tuple[int, ...], dtype: str) -> Array:
    xp = m.xp
    if dtype in _dtypes.QUANTIZED:
        limits = np.iinfo(dtype)
        v = m.where(xp.isnan(v), 0.0, m.round(m.value(v)))
        v = m.where(
            v < limits.min, float(limits.min), m.where(v > limits.max, float(limits.max), v)
        )
    return xp.astype(xp.broadcast_to(v, shape), getattr(xp, dtype))


class _Evaluation:
    """One call, with whole arrays as the values."""

    def __init__(
        self, m: ArrayMath, call: Call, inputs: Mapping[str, Array], scalars: tuple[float, ...]
    ) -> None:
        self.m, self.call, self.recipe, self.inputs = m, call, call.recipe, inputs
        named = {**inputs, **dict(zip(self.recipe.scalars, scalars, strict=True))}
        self.at = {name: m.value(value) for name, value in named.items()}
        self.count = m.value(float(math.prod(call.shape[axis] for axis in call.reduced)))

    def outputs(self) -> At:
        m, recipe, at = self.m, self.recipe, self.at
        outputs = {}
        if recipe.source == "total":
            outputs["total"] = self._total()
            at["total"] = m.value(outputs["total"])
        # Saved statistics would spare little here, where no slice can be treated on its own.
        slice_ = None if recipe.given else self._moments(at[recipe.source])
        if slice_ is None:
            by = recipe.given_normalizer(m, at)
        else:
            by = formulas.normalizer(m, recipe.norm, slice_, at["eps"])
        xhat = recipe.normalized(m, at, by)
        if recipe.backward:
            return self._gradients(xhat, by)
        return {
            **outputs,
            "out": recipe.output(m, at, xhat),
            **recipe.statistics(m, at, slice_, by),
        }

    def _total(self) -> Array:
        xp, dtype = self.m.xp, self.call.outputs["total"].dtype
        terms = {name: self.inputs[name] for name in ("x", "residual") if name in self.inputs}
        wide = _dtypes.widest_arithmetic(
            [dtype, *(_dtypes.name_of(a.dtype) for a in terms.values())]
        )
        total = self.recipe.total({n: xp.astype(a, getattr(xp, wide)) for n, a in terms.items()})
        return xp.astype(total, getattr(xp, dtype))

    def _sum(self, v: Value, axes: tuple[int, ...] | None = None) -> Value:
        axes = self.call.reduced if axes is None else axes
        return self.m.xp.sum(v, axis=axes, dtype=self.m.dtype, keepdims=True) if axes else v

    def _moments(self, x: Value) -> Moments:
        """Arrays cannot branch by slice, so every slice takes every step."""
        m, norm = self.m, self.recipe.norm
        scale = formulas.scale_for(m, self._sum(x * x) / self.count)

        def measure(pivot: Value) -> Moments:
            d = formulas.deviation(m, norm, x, scale, pivot)
            return formulas.moments(
                m, norm, self.count, scale, pivot, self._sum(d), self._sum(d * d)
            )

        slice_ = measure(m.value(0.0))
        for _ in range(formulas.PIVOT_MOVES if norm.centered else 0):
            slice_ = measure(formulas.recentered(m, slice_).pivot)
        return slice_

    def _gradients(self, xhat: Value, by: Normalizer) -> At:
        m, recipe, at = self.m, self.recipe, self.at
        upstream = recipe.upstream(m, at, xhat)
        g = recipe.weighted(at, upstream)
        along = None
        if not recipe.given:
            along = formulas.projection(
                recipe.norm, by, self.count, self._sum(g), self._sum(g * xhat)
            )
        outputs = {"out": recipe.input_gradient(m, at, g, xhat, along, by.rstd)}
        for name in recipe.gradients:
            summed = tuple(axis for axis, size in enumerate(self.call.aligned[name]) if size == 1)
            outputs[name] = self._sum(upstream * xhat if name == "dweight" else upstream, summed)
        return outputs
