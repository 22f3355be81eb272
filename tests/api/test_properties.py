"""The promises, on calls that Hypothesis draws.

By default each property meets a few examples, the same on every run. For a long search, give each
property some minutes of new ones, and read their number from the output:

    XNORM_SEARCH_MINUTES=4 pytest tests/api/test_properties.py -k host -s
"""

import itertools
import os
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import xnorm
from tests.support import bounds, reference, reference_post
from tests.support.backends import FLOATS, mapped, on_kernels
from tests.support.bounds import assert_same_bits
from tests.support.samples import NORMS, for_backward, laid_out
from tests.support.strategies import MOST_ELEMENTS, STATED_DECADES, VALUES, Alias, calls, cases

pytestmark = [on_kernels, pytest.mark.thorough]

MINUTES = float(os.environ.get("XNORM_SEARCH_MINUTES", 0))
SEEDS = st.integers(0, 2**32).map(np.random.default_rng)


def for_all(examples, *strategies):
    """Run the decorated property. Nearly every example compiles a kernel."""

    def search(holds):
        count, deadline = itertools.count(), time.monotonic() + 60 * MINUTES

        @settings(
            max_examples=100 if MINUTES else examples,
            derandomize=not MINUTES,
            database=None,
            deadline=None,
            print_blob=True,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.tuples(*strategies))
        def batch(example):
            if not MINUTES or time.monotonic() < deadline:
                next(count)
                holds(*example)

        batch()
        while time.monotonic() < deadline:
            batch()
        print(f"{next(count)} examples")

    return search


class Run:
    """A drawn call's arrays, in the backend's memory, and as they were before it ran."""

    def __init__(self, backend, call):
        self.backend, self.call, self.rng = backend, call, np.random.default_rng(call.seed)
        self.function = call.function.removeprefix("add_").removesuffix("_backward")
        self.arrays = {}
        parents = {}
        for name, argument in call.arguments.items():
            if isinstance(argument, Alias):
                layout = call.arguments[argument.of].layout
                self.arrays[name] = argument.view(parents[argument.of], layout)
                continue
            shape, dtype, layout, values = argument
            parent = layout.parent(values.make(self.rng, shape, dtype, self._decades(name)))
            parents[name] = backend.from_numpy(parent, writable=True)
            self.arrays[name] = parents[name][*layout.index(), ...]
        if call.statistics:
            self.arrays |= getattr(self, f"_{call.statistics}_statistics")()
        self.before = self._keywords({name: self.read(a) for name, a in self.arrays.items()})

    def __call__(self):
        """The results, as copies in NumPy."""
        keywords = self._keywords(self.arrays)
        if "post" in keywords:
            keywords["post"] = reference_post.build(keywords["post"], lambda array: array)
        return self.read(getattr(xnorm, self.call.function)(**keywords))

    def read(self, result):
        return mapped(lambda array: self.backend.to_numpy(array).copy("K"), result)

    def _keywords(self, arrays):
        keywords = self.call.options | arrays
        if self.call.function.startswith("add_"):
            keywords.setdefault("residual", None)
        if self.call.function.endswith("_backward"):
            keywords = for_backward(keywords)
        elif "out" in keywords and self.read(self.arrays["out"]).dtype.kind in "iu":
            keywords["dtype"] = self.arrays["out"].dtype
        if "post" in keywords:
            operands = [keywords.pop("operand")] if "operand" in keywords else []
            keywords["post"] = [(keywords["post"], *operands)]
        return keywords

    def _decades(self, name):
        """How far from 1 an array may lie. Only x has all of its dtype's range."""
        if name == "x" and not self.call.function.startswith("add_"):
            return np.inf
        total = self.call.arguments.get("residual_out", self.call.arguments["x"])
        total = self.call.arguments[total.of] if isinstance(total, Alias) else total
        if name in ("x", "residual"):
            # The total must be finite.
            return {"float16": 4, "float64": 307}.get(total.dtype, 38)
        return STATED_DECADES[reference.arithmetic(total.dtype)]

    def _slicing(self):
        names = ("axis", "channel_axis", "num_groups", "eps")
        return {name: self.call.options[name] for name in names if name in self.call.options}

    def _saved_statistics(self):
        forward = getattr(xnorm, self.function)
        return {"stats": forward(self.arrays["x"], return_stats=True, **self._slicing())[1]}

    def _given_statistics(self):
        """Of the size of x's own, shared along some axes, and in any memory order."""
        rng = self.rng
        own = reference.Forward(self.function, self.read(self.arrays["x"]), **self._slicing())
        mean, var = own.as_stats(own.mean), own.as_stats(own.var)
        shared = tuple(np.flatnonzero(rng.random(mean.ndim) < 0.3))
        center = mean.mean(shared, keepdims=True)
        var = (var + (mean - center) ** 2).max(shared, keepdims=True)
        var = var * 10 ** rng.uniform(-2, 2, var.shape)
        dtype = rng.choice([own.arithmetic, "float64"])
        limits = np.finfo(dtype)
        given = {"var": np.clip(var, limits.tiny, limits.max)}
        if own.centered:
            given["mean"] = np.where(abs(center) < limits.tiny, 0, center)
        return {
            name: self.backend.from_numpy(laid_out(v.astype(dtype), rng.permutation(v.ndim)))
            for name, v in given.items()
        }


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_any_call_is_accurate_and_repeatable(backend, backward, set_threads):
    @for_all(36, calls(backend.name, backward), st.integers(2, 9))
    def _(call, threads):
        set_threads(1)
        run = Run(backend, call)
        result = run()
        bounds.judge(result, call.function, **run.before)

        written = {one.of for one in call.arguments.values() if isinstance(one, Alias)}
        for name in call.arguments.keys() - written - {"out", "residual_out", "operand"}:
            assert_same_bits(run.read(run.arrays[name]), run.before[name])
        set_threads(threads)
        assert_same_bits(Run(backend, call)(), result)


def test_add_has_the_bits_of_the_plain_function_of_its_total(backend):
    @for_all(12, calls(backend.name, backward=False, adds=True, aliases=False))
    def _(call):
        run = Run(backend, call)
        y, total, *stats = run()
        run.call = call._replace(function=run.function, options=call.options | {"dtype": y.dtype})
        run.arrays.pop("residual", None)
        run.arrays["x"] = run.arrays.pop("residual_out", backend.from_numpy(total))
        assert_same_bits(run(), (y, *stats) if stats else y)


def dense_arguments(case, dtype, values, rng):
    """x and dy in C order, and the other arguments."""
    return (
        values.make(rng, case.shape, dtype),
        rng.normal(size=case.shape).astype(dtype),
        case.options(rng, dtype),
    )


def y_and_dx(backend, case, x, dy, options):
    gradients = backend.call(case.backward, dy, x, **options)
    return backend.call(case.function, x, **options), getattr(gradients, "dx", gradients)


def batches(backend):
    """Cases whose first axis counts samples."""

    def batched(case):
        axes = np.atleast_1d(case.slicing.get("axis", 1)) % max(2, len(case.shape))
        return len(case.shape) > 1 and case.shape[0] > 1 and 0 not in axes

    return cases(MOST_ELEMENTS[backend.name], NORMS).filter(batched)


def test_a_sample_has_the_same_bits_alone_and_beside_nan(backend):
    @for_all(12, batches(backend), st.sampled_from(FLOATS), VALUES, SEEDS)
    def _(case, dtype, values, rng):
        x, dy, options = dense_arguments(case, dtype, values, rng)
        together = y_and_dx(backend, case, x, dy, options)
        one = rng.integers(len(x)) + np.arange(1)
        expected = tuple(result[one] for result in together)
        assert_same_bits(y_and_dx(backend, case, x[one], dy[one], options), expected)

        for array in (x, dy):
            kept = array[one]
            array[rng.random(x.shape) < 0.3] = rng.choice([np.nan, np.inf, -np.inf])
            array[one] = kept
        beside_nan = y_and_dx(backend, case, x, dy, options)
        assert_same_bits(tuple(result[one] for result in beside_nan), expected)


def test_a_constant_slice_gives_exactly_the_bias(backend):
    centered = cases(MOST_ELEMENTS[backend.name], ("layer_norm", "group_norm", "instance_norm"))

    @for_all(12, centered, st.sampled_from(FLOATS), VALUES, SEEDS, st.booleans())
    def _(case, dtype, values, rng, zero_eps):
        x, dy, options = dense_arguments(case, dtype, values, rng)
        exact = reference.Forward(case.function, x, **options)
        x[...] = exact.over_slice(np.max, exact.x).astype(np.float64)
        y, dx = y_and_dx(backend, case, x, dy, options | {"eps": 0.0 if zero_eps else 1e-5})
        np.testing.assert_array_equal(y.astype(exact.wide), np.broadcast_to(exact.bias, y.shape))
        assert not (zero_eps and dx.any())
