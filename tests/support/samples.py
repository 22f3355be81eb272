"""Random arguments for every function, and one example of each geometry."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.bounds import check

ROW_NORMS = ("layer_norm", "rms_norm", "l2_normalize")
NORMS = (*ROW_NORMS, "group_norm", "instance_norm")


def normal(rng, shape, dtype="float32", mean=0.0, std=1.0):
    return np.asarray(rng.normal(mean, std, shape)).astype(dtype)


def laid_out(array, order):
    """The same values, with the axes in this order in memory, outermost first."""
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def for_backward(options):
    """A forward call's options, with given statistics under their backward names."""
    return {f"fixed_{name}" if name in ("mean", "var") else name: v for name, v in options.items()}


class Case(NamedTuple):
    """A function, the shape of x, and the options that cut it into slices."""

    function: str
    shape: tuple[int, ...]
    slicing: dict = {}  # noqa: RUF012 (never changed)

    @property
    def backward(self):
        return f"{self.function}_backward"

    @property
    def centered(self):
        return self.function not in ("rms_norm", "l2_normalize")

    @property
    def parameter_shape(self):
        grouped = self.function in ("group_norm", "instance_norm", "batch_norm")
        axes = self.slicing.get("channel_axis", 1) if grouped else self.slicing.get("axis", -1)
        return tuple(self.shape[axis] for axis in sorted(np.atleast_1d(axes) % len(self.shape)))

    def options(self, rng, dtype="float32"):
        """The slicing, with a random weight and bias if the function takes them."""
        names = () if self.function == "l2_normalize" else ("weight", "bias")
        return self.slicing | {name: normal(rng, self.parameter_shape, dtype) for name in names}

    def check(self, backend, rng, x, **options):
        """Check forward and backward. What `options` leaves open is random, in x's dtype."""
        options = self.options(rng, x.dtype) | options
        dy = options.pop("dy", None)
        if dy is None:
            dy = np.empty_like(x)
            dy[...] = normal(rng, x.shape)
        return (
            check(backend, self.function, x, **options),
            check(backend, self.backward, dy, x, **for_backward(options)),
        )


GEOMETRIES = {
    "rows": Case("layer_norm", (6, 40)),
    "columns": Case("layer_norm", (3, 12, 40), {"axis": 1}),
    "groups_first": Case("group_norm", (3, 12, 5, 8), {"num_groups": 3}),
    "groups_last": Case("group_norm", (3, 5, 8, 12), {"num_groups": 3, "channel_axis": -1}),
}
OPERATIONS = GEOMETRIES | {
    "rms_rows": Case("rms_norm", (6, 40)),
    "rms_columns": Case("rms_norm", (3, 12, 40), {"axis": 1}),
    "l2_rows": Case("l2_normalize", (6, 40)),
    "l2_columns": Case("l2_normalize", (3, 12, 40), {"axis": 1}),
    "instances": Case("instance_norm", (3, 4, 5, 8)),
}


def each(cases, *names):
    """Parametrize `case` over a dictionary of cases, or over those of these names."""
    names = names or tuple(cases)
    return pytest.mark.parametrize("case", [cases[name] for name in names], ids=names)


def pairs(names, firsts, seconds, quick):
    """Parametrize over every pair. Each costs new kernels, so all but the `quick` ones are slow."""
    every = list(itertools.product(firsts, seconds))
    assert set(quick) <= set(every)
    return pytest.mark.parametrize(
        names,
        [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in every],
    )
