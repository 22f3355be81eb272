"""Each backward function is the derivative of xnorm's own forward function."""

import numpy as np
import pytest

from tests.support.samples import OPERATIONS, Case, each, for_backward, normal

pytestmark = pytest.mark.thorough

RAMP = np.linspace(-2, 3, 120).reshape(3, 1, 40)
SILU = [("silu",)]

CASES = OPERATIONS | {
    "offset": Case("rms_norm", (6, 40), {"weight_offset": 1.0, "eps": 0.5}),
    "below_eps": Case("l2_normalize", (6, 40), {"eps": 6.3}),
    "two_axes": Case("layer_norm", (4, 3, 5), {"axis": (0, 2)}),
    "per_sample": Case("layer_norm", (3, 4, 40), {"weight": RAMP, "bias": RAMP**2}),
    "given": Case("layer_norm", (3, 4, 40), {"mean": RAMP[..., :1], "var": RAMP[..., 1:2] ** 2}),
    "groups_silu": Case("group_norm", (3, 12, 5, 8), {"num_groups": 3, "post": SILU}),
    "gated": Case("rms_norm", (3, 4, 40), {"post": [("tanh",), ("multiply", RAMP)]}),
    "l2_post": Case("l2_normalize", (6, 40), {"post": SILU}),
}


def assert_derivatives(loss, at, gradients, rng):
    """Compare with central differences along a few random directions of each argument."""
    for name, gradient in gradients.items():
        for step in normal(rng, (3, *at[name].shape), "float64", std=1e-6):
            above, below = (loss(**at | {name: at[name] + h}) for h in (step, -step))
            error = np.vdot(gradient, step) - (above - below) / 2
            assert abs(error) < 1e-7 * np.sum(abs(gradient * step)), name


@each(CASES)
def test_finite_differences(backend, case, rng):
    dy, x = normal(rng, (2, *case.shape), "float64")
    at = {"x": x} | case.options(rng, "float64") | case.slicing
    result = backend.call(case.backward, dy, **for_backward(at))
    if case.function == "l2_normalize":
        gradients = {"x": result}
    else:
        gradients = dict(zip(("x", "weight", "bias"), result, strict=True))
    assert_derivatives(
        lambda **at: np.vdot(dy, backend.call(case.function, **at)), at, gradients, rng
    )


@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_finite_differences_through_the_residual(backend, norm, rng):
    dy, dtotal, x, residual = normal(rng, (4, 6, 40), "float64")
    parameters = Case(norm, x.shape).options(rng, "float64")

    def loss(**at):
        y, total = backend.call(f"add_{norm}", **at)
        return np.vdot(dy, y) + np.vdot(dtotal, total)

    dx, dweight, dbias = backend.call(
        f"{norm}_backward", dy, x + residual, **parameters, dresidual=dtotal
    )
    gradients = {"x": dx, "residual": dx, "weight": dweight, "bias": dbias}
    assert_derivatives(loss, {"x": x, "residual": residual} | parameters, gradients, rng)
