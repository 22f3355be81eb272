"""Steps that run on a value v in the same kernel: on x as `pre`, or on the result as `post`.

Examples
--------
>>> from xnorm import post
>>> x = np.array([-1.0, 1.0])
>>> xnorm.layer_norm(x, eps=0, post=["relu", post.multiply(3), post.add([10, 20])])
array([10., 23.])

A function of v in plain Python is a step too: see `function`.

An operand is a number, or an array that broadcasts to x. A backward function gives the arrays'
gradients with `return_operand_grads`. At a kink the derivative is PyTorch's.
"""

import functools
import inspect
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from xnorm._core import dtypes
from xnorm._graph import expressions, spellings, user_functions
from xnorm._graph.expressions import Expression
from xnorm._graph.steps import ACTIVATIONS as ACTIVATIONS
from xnorm._graph.steps import Drawn, Step
from xnorm._graph.tracing import operation, traced
from xnorm._math import threefry

__all__ = [
    "Step", "abs", "add", "clip", "divide", "dropout", "elu", "equal", "exp", "function", "gate",
    "gelu", "gelu_tanh", "greater", "greater_equal", "hardsigmoid", "hardswish", "less",
    "less_equal", "linear", "log", "maximum", "minimum", "mish", "modulate", "multiply",
    "not_equal", "pow", "relu", "rotate", "round", "sigmoid", "silu", "softplus", "sqrt", "square",
    "subtract", "tanh", "where",
]  # fmt: skip

_Operand: TypeAlias = Any
_Arguments: TypeAlias = tuple[Any, ...]
_P = ParamSpec("_P")


_BUILT_IN: dict[str, Expression] = {}
_fma, _where = operation("fma"), operation("where")


def _step(
    formula: Callable[..., Any] | None = None,
) -> Callable[[Callable[_P, _Arguments]], Callable[_P, Step]]:
    """Define a step, on a function that checks and returns its arguments.

    `formula` takes v and those arguments. By default it is the operation of the step's name.
    """

    def define(checked: Callable[_P, _Arguments]) -> Callable[_P, Step]:
        name, parameters = checked.__name__, inspect.signature(checked).parameters
        expression = _BUILT_IN[name] = traced(formula or operation(name), list(parameters))

        @functools.wraps(checked)
        def step(*args: _P.args, **kwargs: _P.kwargs) -> Step:
            try:
                return Step(name, expression, checked(*args, **kwargs))
            except (TypeError, ValueError) as error:
                raise type(error)(f"post.{name}: {error}") from None

        step.__annotations__["return"] = Step
        if all(one.default is not one.empty for one in parameters.values()):
            ACTIVATIONS[name] = step()  # type: ignore[call-arg]
        return step

    return define


def _rule(name: str) -> dict[str, str]:
    """Pickles of formats 1 and 2 call this for a step's first two fields."""
    return {"name": name, "expression": _BUILT_IN[name]}


Step.__module__ = Drawn.__module__ = __name__


def _is_number(value: object) -> bool:
    if isinstance(value, np.generic):
        return dtypes.is_real(value.dtype.name)
    return isinstance(value, (float, numbers.Real))


def _number(name: str, value: Any, need: str = "be a number") -> float:
    if not _is_number(value):
        got = repr(value) if value is None or np.isscalar(value) else type(value).__name__
        raise TypeError(f"{name} must {need}, got {got}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must {need}, got an integer beyond float64") from None


def _finite(name: str, value: Any) -> float:
    number = _number(name, value, "be a finite number")
    if not dtypes.is_finite(number):
        raise ValueError(f"{name} must be a finite number, got {number}")
    return number


def _bound(name: str, value: Any, unbounded: float) -> float:
    number = unbounded if value is None else _number(name, value, "be a number or None")
    if math.isnan(number):
        raise ValueError(f"{name} must be a number or None, got {number}")
    return number


def _operand(value: _Operand, name: str = "operand") -> _Operand:
    """A number as a float. An array is left for the call to check, against its x."""
    if type(value) is float or type(value) is np.ndarray:
        return value
    if value is None or isinstance(value, (numbers.Number, np.generic, str, bytes)):
        return _number(name, value, "be a real number or an array")
    return value


def function(f: Callable[..., Any], *operands: _Operand) -> Step:
    """``f(v, *operands)``, for an elementwise function in plain Python, with derived gradients.

    f is called now, with stand-ins. They take Python's operators, the functions of
    `v.__array_namespace__()`, and NumPy's, CuPy's and PyTorch's names for those. If it computes an
    array from what it reads outside, each call that takes the step calls f again.

    Examples
    --------
    >>> from xnorm import post
    >>> def snake(v, alpha):
    ...     return v + np.sin(alpha * v) ** 2 / alpha
    >>> xnorm.layer_norm(np.array([-1.0, 1.0]), eps=0, post=post.function(snake, np.pi / 2))
    array([-0.36338023,  1.63661977])
    """
    return user_functions.step_of(f, operands, _operand, is_kept=True)


# Activations


@_step()
def abs() -> _Arguments:
    """The absolute value of v."""
    return ()


@_step()
def exp() -> _Arguments:
    """e to the power v."""
    return ()


@_step()
def log() -> _Arguments:
    """The natural logarithm of v."""
    return ()


@_step()
def sqrt() -> _Arguments:
    """√v."""
    return ()


@_step()
def square() -> _Arguments:
    """v²."""
    return ()


@_step()
def tanh() -> _Arguments:
    """The hyperbolic tangent of v."""
    return ()


@_step()
def sigmoid() -> _Arguments:
    """1 / (1 + exp(−v))."""
    return ()


@_step()
def mish() -> _Arguments:
    """v · tanh(softplus(v))."""
    return ()


@_step()
def round() -> _Arguments:
    """The nearest whole number, half to even. Its derivative is 0."""
    return ()


@_step()
def gelu() -> _Arguments:
    """v · (1 + erf(v / √2)) / 2."""
    return ()


@_step()
def gelu_tanh() -> _Arguments:
    """v · (1 + tanh(√(2/π) · (v + 0.044715 v³))) / 2."""
    return ()


@_step()
def relu(slope: float = 0) -> _Arguments:
    """v where v > 0, else slope · v."""
    return (_finite("slope", slope),)


@_step(lambda v, alpha: spellings.elu(v.trace, v, alpha))
def elu(alpha: float = 1) -> _Arguments:
    """v where v > 0, else alpha · (exp(v) − 1)."""
    return (_finite("alpha", alpha),)


@_step()
def silu(beta: float = 1) -> _Arguments:
    """v · sigmoid(beta · v), also called swish."""
    return (_finite("beta", beta),)


@_step()
def softplus(beta: float = 1) -> _Arguments:
    """log(1 + exp(beta · v)) / beta."""
    if _finite("beta", beta) == 0:
        raise ValueError(f"beta must not be zero, got {beta}")
    return (float(beta),)


@_step()
def hardsigmoid(alpha: float = 1 / 6, beta: float = 0.5) -> _Arguments:
    """alpha · v + beta, clipped to [0, 1]."""
    return _finite("alpha", alpha), _finite("beta", beta)


@_step()
def hardswish(alpha: float = 1 / 6, beta: float = 0.5) -> _Arguments:
    """v · hardsigmoid(v)."""
    return _finite("alpha", alpha), _finite("beta", beta)


@_step()
def clip(min: float | None, max: float | None) -> _Arguments:
    """v, held within [min, max]. None leaves that side open."""
    low, high = _bound("min", min, -math.inf), _bound("max", max, math.inf)
    if low > high:
        raise ValueError(f"min must be at most max ({max}), got {min}")
    return low, high


@_step(_fma)
def linear(alpha: float, beta: float) -> _Arguments:
    """alpha · v + beta."""
    return _finite("alpha", alpha), _finite("beta", beta)


@_step()
def pow(exponent: float) -> _Arguments:
    """v to a power. A negative v gives NaN unless the exponent is whole."""
    return (_finite("exponent", exponent),)


# Steps with an operand


@_step(lambda v, operand, scale: _fma(operand, scale, v))
def add(operand: _Operand, scale: float = 1) -> _Arguments:
    """v + scale · operand. The operand may be the call's `out`, to accumulate into it."""
    return _operand(operand), _finite("scale", scale)


@_step()
def subtract(operand: _Operand) -> _Arguments:
    """v − operand."""
    return (_operand(operand),)


@_step()
def multiply(operand: _Operand) -> _Arguments:
    """v · operand."""
    return (_operand(operand),)


@_step()
def divide(operand: _Operand) -> _Arguments:
    """v / operand."""
    return (_operand(operand),)


@_step()
def maximum(operand: _Operand) -> _Arguments:
    """The larger of v and the operand, or NaN if either is."""
    return (_operand(operand),)


@_step()
def minimum(operand: _Operand) -> _Arguments:
    """The smaller of v and the operand, or NaN if either is."""
    return (_operand(operand),)


@_step()
def greater(operand: _Operand) -> _Arguments:
    """1 where v > operand, else 0."""
    return (_operand(operand),)


@_step()
def greater_equal(operand: _Operand) -> _Arguments:
    """1 where v ≥ operand, else 0."""
    return (_operand(operand),)


@_step()
def less(operand: _Operand) -> _Arguments:
    """1 where v < operand, else 0."""
    return (_operand(operand),)


@_step()
def less_equal(operand: _Operand) -> _Arguments:
    """1 where v ≤ operand, else 0."""
    return (_operand(operand),)


@_step()
def equal(operand: _Operand) -> _Arguments:
    """1 where v = operand, else 0."""
    return (_operand(operand),)


@_step()
def not_equal(operand: _Operand) -> _Arguments:
    """1 where v ≠ operand, else 0."""
    return (_operand(operand),)


@_step(lambda v, condition, other: _where(condition, v, other))
def where(condition: _Operand, other: _Operand) -> _Arguments:
    """v where the condition is true or nonzero, else `other`."""
    return _operand(condition, "condition"), _operand(other, "other")


@_step(lambda v, scale, shift: _fma(v, 1 + scale, shift))
def modulate(scale: _Operand, shift: _Operand) -> _Arguments:
    """v · (1 + scale) + shift, as in adaLN."""
    return _operand(scale, "scale"), _operand(shift, "shift")


def gate(operand: _Operand, activation: str | Step = "silu") -> Step:
    """v · activation(operand). The activation is given by name, or as a step."""
    step = ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
    if not isinstance(step, Step) or step.name not in ACTIVATIONS:
        error = ValueError if isinstance(activation, (str, Step)) else TypeError
        need = f"be one of {', '.join(ACTIVATIONS)}"
        raise error(f"post.gate: activation must {need}, got {activation!r}")
    try:
        name = "gate/" + step.name
        return Step(name, _BUILT_IN[name], (_operand(operand), *step.arguments))
    except (TypeError, ValueError) as error:
        raise type(error)(f"post.gate: {error}") from None


def _gated(activation: Expression) -> Expression:
    return traced(
        lambda v, operand, *numbers: v * v.trace.inline(activation, operand, numbers),
        ["operand", *expressions.parameters(activation)],
    )


_BUILT_IN.update({f"gate/{name}": _gated(step.expression) for name, step in ACTIVATIONS.items()})


# Steps that need an element's place


def rotate(
    cos: _Operand, sin: _Operand, *, interleaved: bool = False, width: int | None = None
) -> Step:
    """The rotary embedding of the last axis, or of its first `width` elements.

    Each pair (a, b) becomes (a · cos − b · sin, b · cos + a · sin). A pair is (i, i + width / 2),
    or (2i, 2i + 1) if `interleaved`. `cos` and `sin` broadcast to x but for their last axis, which
    has an entry for each pair, or for each rotated element.

    Examples
    --------
    >>> xnorm.elementwise([1.0, 2.0, 3.0], xnorm.post.rotate([0.0], [1.0], width=2))
    array([-2.,  1.,  3.])
    """
    for name, table in (("cos", cos), ("sin", sin)):
        if table is None or isinstance(table, (numbers.Number, np.generic, str, bytes)):
            raise TypeError(f"post.rotate: {name} must be an array, got {table!r}")
    if width is not None:
        if isinstance(width, bool) or not isinstance(width, numbers.Integral):
            raise TypeError(f"post.rotate: width must be an int or None, got {width!r}")
        if not 0 < (width := operator.index(width)) < 2**53 or width % 2:
            raise ValueError(f"post.rotate: width must be positive and even, got {width}")
    name = "rotate_interleaved" if interleaved else "rotate"
    return Step("rotate", f"cos sin|{name} v cos sin {width or 0}|t0", (cos, sin))


def _dropping(uniform: str, seed: list[str]) -> Expression:
    return traced(
        lambda v, share, gain, *seed: _where(operation(uniform)(*seed) < share, 0.0, v * gain),
        ["share", "gain", *seed],
    )


_DROPOUT = _dropping("uniform", [f"seed{i}" for i in range(4)])
_DROPOUT_BY_ARRAY = _dropping("uniform_by_array", ["seed"])


def dropout(p: float, seed: _Operand = None) -> Step:
    """0 with probability p, and else v / (1 − p).

    The seed and an element's index in x decide alone, so no mask is stored, and every device gives
    the same one. `seed` is an int below 2⁶⁴, or an integer array of one element. With None, which
    needs tensors, each call draws one from PyTorch's generator.

    Examples
    --------
    >>> xnorm.elementwise(np.ones(6), xnorm.post.dropout(0.5, seed=1))
    array([2., 2., 2., 0., 0., 0.])
    """
    if not _is_number(p):
        raise TypeError(f"post.dropout: p must be a number, got {p!r}")
    if not 0 <= p < 1:
        raise ValueError(f"post.dropout: p must lie in [0, 1), got {p}")
    # The next of the generator's numbers, so that rounding to float32 does not move the threshold.
    levels = 2.0**threefry.FRACTION_BITS
    own = math.ceil(float(p) * levels) / levels, 1 / (1 - float(p))
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        if not 0 <= (seed := int(seed)) < 2**64:
            raise ValueError(f"post.dropout: seed must lie in [0, 2**64), got {seed}")
        return Step("dropout", _DROPOUT, (*own, *threefry.quarters(seed)))
    if isinstance(seed, (numbers.Number, np.generic, str, bytes)):
        raise TypeError(f"post.dropout: seed must be an int, an array or None, got {seed!r}")
    return Step("dropout", _DROPOUT_BY_ARRAY, (*own, Drawn() if seed is None else seed))


def _pytorchs_dropout(
    trace: Any, x: Any, /, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    y = dropout(p)(x) if training and p else x
    return x.overwritten(y) if inplace else y


spellings.TORCH["dropout"] = _pytorchs_dropout
