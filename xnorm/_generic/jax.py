"""What JAX needs beyond the array API."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xnorm._core.call import Array, Call, Scalars
from xnorm._core.request import Request
from xnorm._generic import evaluate
from xnorm._generic.adoption import adopted
from xnorm._libraries import checked
from xnorm._math.values import Value


def run(call: Call, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    """As one program, whose arguments are the arrays and the numbers."""
    integers, x = call.recipe.integers, arrays["x"]
    own = {n: adopted(call.function, n, a, x, n in integers) for n, a in arrays.items()}
    # A number beyond float32 becomes infinite, as it does in a kernel.
    with np.errstate(over="ignore"):
        outputs: dict[str, Array] = _program(call.request, own, scalars)
    return outputs


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _program(request: Request, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    # Checked anew, since JAX may have narrowed a NumPy argument.
    call = checked(request, arrays)
    return evaluate(call, arrays, scalars, followed=True)


def tried(
    tries: int, totals_at: Callable[..., Any], next_try: Callable[..., Any], totals: Any, trial: Any
) -> Any:
    """Return the last try's totals and trial values, from the first's. Most data needs no other."""

    def state(number: Value, totals: Any, trial: Any) -> Any:
        # A loop's values keep their shapes, and how they lie over the devices.
        trial = [jax.numpy.ones_like(totals[0]) * v for v in trial]
        again, following = next_try(totals, trial, number == 1)
        return number, totals, trial, again.any() & (number < tries), following

    def again(last: Any) -> Any:
        return state(last[0] + 1, totals_at(last[4]), last[4])

    first = state(jax.numpy.asarray(1), totals, trial)
    return jax.lax.while_loop(lambda last: last[3], again, first)[1:3]


@jax.custom_jvp
def quantized(v: Value) -> Value:
    """v, as a result of `dynamic_scale`. Its tangent is NaN, and a cotangent is an error."""
    return v


def _refuse(*_: Any) -> Any:
    raise TypeError(
        "xnorm: with dynamic_scale, y and the scales have no gradient, but a backward pass reached "
        "them. Differentiate a call without dynamic_scale, or use jax.lax.stop_gradient on them."
    )


# A custom_vjp could refuse too, but would also deny the total its tangent.
_undefined: Any = Primitive("xnorm_undefined_tangent")
_undefined.def_impl(lambda t: t * math.nan)
_undefined.def_abstract_eval(lambda t: t)
mlir.register_lowering(_undefined, mlir.lower_fun(_undefined.impl, multiple_results=False))
batching.defvectorized(_undefined)  # type: ignore[no-untyped-call]
ad.deflinear2(_undefined, _refuse)  # type: ignore[no-untyped-call]
quantized.defjvps(lambda t, *_: _undefined.bind(t))
