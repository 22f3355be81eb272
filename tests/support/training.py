"""Chains of steps with operands, and the check of all their gradients by finite differences."""

import numpy as np

from tests.support import reference, reference_post
from tests.support.samples import GEOMETRIES, Case, normal

CASES = GEOMETRIES | {
    "rows": Case("layer_norm", (3, 5, 40)),
    "long": Case("rms_norm", (2, 2, 33_000)),
    "long_groups_last": Case("group_norm", (2, 24, 24, 8), {"num_groups": 2, "channel_axis": -1}),
}
BATCHES = {
    "first": Case("batch_norm", (3, 12, 5, 8)),
    "last": Case("batch_norm", (3, 5, 8, 12), {"channel_axis": -1}),
    "flat": Case("batch_norm", (50, 3)),
    "long_first": Case("batch_norm", (9, 3, 60, 70)),
    "long_last": Case("batch_norm", (9, 20, 30, 24), {"channel_axis": -1}),
}
EXTENTS = ("element", "row", "column", "channel", "sample")
NO_GRADIENT = ("greater", "greater_equal", "less", "less_equal", "equal", "not_equal")


def operand_shape(case, extent):
    shape, ndim = case.shape, len(case.shape)
    channel = case.slicing.get("channel_axis", 1) % ndim
    axes = {
        "element": range(ndim),
        "row": range(ndim - 1),
        "column": [ndim - 1],
        "channel": [channel],
        "sample": [
            0,
            channel if "num_groups" in case.slicing or "axis" in case.slicing else ndim - 1,
        ],
    }[extent]
    full = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return full[min(axes) :]


def chains(rng, shapes):
    """Two chains that hold every step with an operand between them. `shapes` gives each's shape."""

    def operand(mean=0.0):
        return normal(rng, next(shapes), "float64", mean, 0.4)

    return (
        [
            ("add", operand(), 0.5),
            ("gate", operand(1)),
            ("maximum", operand(-1)),
            ("divide", operand(3)),
        ],
        [
            ("multiply", operand(1)),
            ("where", operand() > -0.3, operand()),
            ("modulate", operand(), operand()),
            ("subtract", operand()),
            ("minimum", operand(1)),
        ],
    )


def assert_finite_differences(backend, case, rng, pre, after):
    """Every gradient of the call, along a random direction, against the reference's change."""
    x, dy = (normal(rng, case.shape, "float64") for _ in range(2))
    options = case.options(rng, "float64")

    def outputs():
        measured = reference_post.apply(pre, x)[0]
        return reference.Forward(case.function, measured, post=after, **options).y

    y = backend.call(case.function, x, pre=pre, post=after, **options)
    np.testing.assert_allclose(y, outputs().astype(float), rtol=1e-11, atol=1e-11)
    usual, of_operands = backend.call(
        case.backward, dy, x, pre=pre, post=after, return_operand_grads=True, **options
    )
    pairs = [(x, usual)]
    if case.function != "l2_normalize":
        pairs = list(zip((x, options["weight"], options["bias"]), usual, strict=True))
    operands = [(s[0], a) for s in pre + after for a in s[1:] if isinstance(a, np.ndarray)]
    for (name, array), gradient in zip(operands, of_operands, strict=True):
        if name in NO_GRADIENT or array.dtype == bool:
            assert gradient is None
        else:
            pairs.append((array, gradient))

    for array, gradient in pairs:
        assert (gradient.shape, gradient.dtype) == (array.shape, array.dtype)
        step, start, ends = 1e-7 * rng.normal(size=array.shape), array.copy(), []
        for sign in (1, -1):
            array[...] = start + sign * step
            ends.append(outputs())
        array[...] = start
        expected = float((dy * (ends[0] - ends[1])).sum() / 2)
        scale = np.sqrt(((gradient * step) ** 2).sum())
        assert abs((gradient * step).sum() - expected) <= 1e-5 * scale + 1e-13
