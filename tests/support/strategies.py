"""Hypothesis strategies for whole calls.

Hypothesis draws a call's description, which shrinks and prints. A seed then fills in the values.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.support import reference
from tests.support.backends import FLOATS
from tests.support.samples import NORMS, Case

INTEGERS = ("int8", "uint8", "int16", "int32", "bool")
MOST_ELEMENTS = {"host": 600_000, "cuda": 80_000}
STATED_DECADES = {"float32": 15, "float64": 100}
"""Nonzero dy, weight and eps lie within this many powers of ten of 1."""

# Vectors, warps, tiles, blocks of sums and pieces all end at powers of two.
NEAR_POWERS = st.builds(lambda power, d: 2**power + d, st.integers(3, 17), st.integers(-1, 1))
SIZES = st.integers(1, 9) | st.integers(10, 200) | NEAR_POWERS


def rarely(strategy, otherwise=None):
    return st.integers(0, 3).flatmap(lambda n: strategy if n == 3 else st.just(otherwise))


class Values(NamedTuple):
    """Numbers of one pattern, whose size lies between the ends of a range, at 0 to 1."""

    pattern: str = "normal"
    size: float | None = None
    """None is a size of 1."""
    mean_bits: int | None = None
    """The mean is 2**mean_bits standard deviations."""

    def make(self, rng, shape, dtype, decades=math.inf):
        if dtype not in FLOATS:
            low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            return rng.integers(low, high, shape, endpoint=True).astype(dtype)
        limits = ml_dtypes.finfo(dtype)
        low = max(float(limits.tiny), 1.01 * 10.0**-decades)
        high = min(float(limits.max), 0.99 * 10.0**decades)

        def between(fraction):
            return low ** (1 - fraction) * high**fraction

        v, size = rng.normal(size=shape), 1 if self.size is None else between(self.size)
        some_axes = [rng.choice([1, n]) for n in shape]
        match self.pattern:
            case "constant along axes":
                v = np.broadcast_to(rng.normal(size=some_axes), shape)
            case "two values":
                v = np.sign(v)
            case "sparse":
                v = np.where(rng.random(shape) < 0.02, v, 0)
            case "outlier":
                v = np.where(rng.random(shape) < 3 / v.size, 1, v * 1e-4)
            case "sorted":
                v = np.sort(v, None).reshape(shape)
            case "sizes by axes":
                size = between(rng.random(some_axes))
            case "sizes rising":
                size = between(np.linspace(*rng.random(2), v.size).reshape(shape))
        if self.mean_bits is not None:
            v = 1 + v * 2.0 ** -(self.mean_bits % (limits.nmant + 3))
        with np.errstate(over="ignore"):
            v = np.clip(v * size, -high, high)
        return np.where(abs(v) < low, 0, v).astype(dtype)


PATTERNS = ("constant along axes", "two values", "sparse", "outlier", "sorted")
VALUES = st.builds(
    Values,
    st.just("normal") | st.sampled_from((*PATTERNS, "sizes by axes", "sizes rising")),
    st.none() | st.integers(0, 100).map(lambda percent: percent / 100),
    st.none() | st.integers(0, 54),
)


class Layout(NamedTuple):
    """Where an array lies in a larger one, its parent."""

    order: tuple[int, ...]
    steps: tuple[int, ...]
    """0 broadcasts the first element."""
    margin: int | None = None
    """The axis along which the parent has one more element, at its start."""
    swapped: bool = False
    misalignment: int = 0

    def index(self, shift=0):
        """The array's place in its parent. A shift of 1 moves it onto the margin."""
        ends = slice(None, -1) if shift else slice(1, None)
        return tuple(ends if a == self.margin else slice(None) for a in range(len(self.order)))

    def parent(self, values):
        shape = [n + (axis == self.margin) for axis, n in enumerate(values.shape)]
        spans = [n * abs(step) or 1 for n, step in zip(shape, self.steps, strict=True)]
        dtype = values.dtype
        if self.swapped and dtype.name != "bfloat16":
            dtype = dtype.newbyteorder()
        memory = np.full(math.prod(spans) * dtype.itemsize + self.misalignment, 0xFF, np.uint8)
        dense = np.ndarray([spans[a] for a in self.order], dtype, memory, self.misalignment)
        steps = [slice(None, None, step or 1) for step in self.steps]
        parent = dense.transpose(np.argsort(self.order))[*steps, ...]
        strides = [s if step else 0 for s, step in zip(parent.strides, self.steps, strict=True)]
        start = parent.ctypes.data - memory.ctypes.data
        parent = np.ndarray(shape, dtype, memory, start, strides)
        parent[*self.index(), ...] = values
        return parent


@st.composite
def layouts(draw, ndim, host, writable=False):
    axes = tuple(range(ndim))
    steps = st.sampled_from([1, 1, -1, 2, -2] + [0] * (not writable))
    return Layout(
        tuple(draw(rarely(st.permutations(axes), axes))),
        draw(rarely(st.tuples(*[steps] * ndim), (1,) * ndim)),
        draw(rarely(st.sampled_from(axes))) if axes else None,
        # CUDA has one byte order, and faults on a misaligned element.
        host and draw(rarely(st.booleans(), False)),
        host and draw(rarely(st.integers(0, 7), 0)),
    )


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    layout: Layout
    values: Values = Values()


class Alias(NamedTuple):
    """An output in the memory of an input."""

    of: str
    how: str

    def view(self, parent, layout):
        view = parent[layout.index(shift=self.how == "shifted")]
        return view[::-1] if self.how == "reversed" else view


class Call(NamedTuple):
    function: str
    options: dict
    arguments: dict
    """By name, an `Argument` or an `Alias`. "operand" is the array of the last step of `post`."""
    statistics: str | None
    seed: int


@st.composite
def cases(draw, most_elements, functions=NORMS):
    function = draw(st.sampled_from(functions))
    grouped = function in ("group_norm", "instance_norm")
    sizes, room = [], draw(st.sampled_from([2000, 20_000, most_elements]))
    for _ in range(draw(st.integers(1 + grouped, 4))):
        sizes.append(min(draw(SIZES), room))
        room //= sizes[-1]
    shape = tuple(draw(st.permutations(sizes)))
    axes = st.integers(-len(shape), len(shape) - 1)
    if not grouped:
        several = st.lists(axes, min_size=1, unique_by=lambda a: a % len(shape)).map(tuple)
        return Case(function, shape, {"axis": draw(st.just(-1) | axes | several)})
    slicing = {"channel_axis": draw(axes.filter(lambda a: a % len(shape)))}
    if function == "group_norm":
        channels = shape[slicing["channel_axis"]]
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        slicing["num_groups"] = draw(st.sampled_from(divisors))
    return Case(function, shape, slicing)


def within_stated_limits(arithmetic):
    return st.integers(-STATED_DECADES[arithmetic], STATED_DECADES[arithmetic]).map((10.0).__pow__)


@st.composite
def calls(draw, backend, backward, adds=None, aliases=True):
    """Any valid call within the stated limits."""
    host = backend == "host"
    adds = not backward and draw(rarely(st.just(True), False)) if adds is None else adds
    case = draw(cases(MOST_ELEMENTS[backend], NORMS[:2] if adds else NORMS))
    shape, l2 = case.shape, case.function == "l2_normalize"
    dtype = draw(st.sampled_from(FLOATS * 4 + INTEGERS))
    x = Argument(shape, dtype, draw(layouts(len(shape), host)), draw(VALUES))
    arguments, options = {"x": x}, dict(case.slicing)

    def argument(shape, dtypes=FLOATS, writable=False):
        usual = x.dtype if x.dtype in dtypes else "float32"
        layout = layouts(len(shape), host, writable)
        if shape == x.shape and not (writable and 0 in x.layout.steps):
            layout = rarely(layout, x.layout)
        return Argument(
            shape, draw(rarely(st.sampled_from(dtypes), usual)), draw(layout), draw(VALUES)
        )

    def broadcast_shape():
        first = draw(st.integers(0, len(shape)))
        return tuple(draw(st.sampled_from([1, n])) for n in shape[first:])

    def output(dtypes, taken=None):
        inputs = [
            name
            for name, one in arguments.items()
            if name not in ("residual_out", taken)
            if one.shape == shape and one.dtype in dtypes and 0 not in one.layout.steps
        ]
        if not (aliases and inputs and draw(st.booleans())):
            return argument(shape, dtypes, writable=True)
        ways = st.sampled_from(["same", "same", "shifted", "reversed"])
        return Alias(draw(st.sampled_from(inputs)), draw(ways))

    for name in () if l2 else ("weight", "bias"):
        if draw(st.integers(0, 3)):
            other = draw(rarely(st.just(True)))
            own = broadcast_shape() if other else case.parameter_shape
            arguments[name] = argument(own, (*FLOATS, "int8"))
    if backward:
        arguments["dy"] = argument(shape)
    if backward and not l2 and draw(rarely(st.just(True))):
        arguments["dresidual"] = argument(shape)
    if adds and draw(st.integers(0, 7)):
        arguments["residual"] = argument(shape, (*FLOATS, "int8"))
    if step := draw(rarely(st.sampled_from(["add", "multiply", "maximum", "silu", "relu"]))):
        options["post"] = step
        if step not in ("silu", "relu"):
            arguments["operand"] = argument(broadcast_shape())._replace(values=Values())

    if adds and draw(st.booleans()):
        arguments["residual_out"] = output(FLOATS)
    results = FLOATS if backward or (l2 and not step) else (*FLOATS, "int8", "uint8")
    if draw(st.booleans()):
        arguments["out"] = output(results, getattr(arguments.get("residual_out"), "of", None))
    else:
        options["dtype"] = draw(rarely(st.sampled_from(results)))

    arithmetic = "float32" if adds else reference.arithmetic(dtype)
    if (eps := draw(st.none() | st.just(0.0) | within_stated_limits(arithmetic))) is not None:
        options["eps"] = eps
    if not l2:
        options["weight_offset"] = draw(rarely(st.sampled_from([1.0, -0.5]), 0.0))
    if not backward:
        options["return_norm" if l2 else "return_stats"] = draw(st.booleans())
    elif not l2:
        options["param_grads"] = draw(rarely(st.just(False), True))
    kinds = [None] if l2 or adds else [None, None, "given", *["saved"] * 2 * backward]
    function = "add_" * adds + case.function + "_backward" * backward
    seed = draw(st.integers(0, 2**32))
    return Call(function, options, arguments, draw(st.sampled_from(kinds)), seed)
