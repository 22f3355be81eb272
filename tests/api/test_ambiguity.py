"""Arguments that could be read in two ways have one reading, or are refused."""

import numpy as np
import pytest

import xnorm
from tests.support.bounds import check
from tests.support.libraries import backend_for, every_way
from tests.support.samples import Case, normal


@pytest.mark.parametrize("name", ["mean", "var"])
@pytest.mark.parametrize("norm", ["layer", "rms", "group", "instance", "batch"])
def test_a_backward_function_has_no_mean_or_var(norm, name):
    x, function = np.ones((2, 4, 3)), getattr(xnorm, f"{norm}_norm_backward")
    groups = {"num_groups": 2} if norm == "group" else {}
    with pytest.raises(TypeError, match=f"argument '{name}': .* stats=, .* fixed_var=$"):
        function(x, x, **groups, **{name: 1.0})
    with pytest.raises(TypeError, match=r"_backward\(\) got an unexpected keyword argument 'esp'$"):
        function(x, x, **groups, esp=1.0)


@every_way
def test_fixed_statistics_are_constants(way):
    dy, x = np.float32([[[1, -2, 3, 5]], [[1, 2, 4, 9]]])
    fixed = {"fixed_mean": 4.0, "fixed_var": 4.0, "eps": 0}
    dx = backend_for(way, 2).call("layer_norm_backward", dy, x, **fixed).dx
    assert dx.tolist() == [[0.5, -1, 1.5, 2.5]]


@every_way
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("layer_norm", (4, 6), {"axis": 0}), (6,)),
        (Case("rms_norm", (4, 5, 6), {"axis": (0, 1)}), (5, 6)),
        (Case("layer_norm", (4, 5, 6), {"axis": (0, 2)}), (5, 1)),
        (Case("group_norm", (2, 4, 6), {"num_groups": 2}), (6,)),
        (Case("instance_norm", (2, 4, 6)), (6,)),
        (Case("batch_norm", (2, 4, 6)), (6,)),
    ],
    ids=lambda value: getattr(value, "function", str(value)),
)
def test_a_parameter_of_the_wrong_length_takes_no_other_axis(way, name, case, shape):
    backend, x = backend_for(way, len(case.shape)), np.ones(case.shape, np.float32)
    for function, arrays in [(case.function, [x]), (case.backward, [x, x])]:
        with pytest.raises(ValueError, match=f"^{function}: {name} must .* along ax.* broadcast"):
            backend.call(function, *arrays, **{name: np.ones(shape, np.float32)}, **case.slicing)


@every_way
def test_a_parameter_with_sizes_of_one_lies_along_the_axes(way, rng):
    backend, case = backend_for(way, 3), Case("layer_norm", (4, 4, 4), {"axis": (0, 2)})
    x, weight = normal(rng, case.shape), normal(rng, (4, 1))
    y, (_, dweight, _) = case.check(backend, rng, x, weight=weight, bias=None)
    xhat = backend.call("layer_norm", x, axis=(0, 2))
    np.testing.assert_allclose(y, xhat * weight[:, None], atol=1e-5)
    assert dweight.shape == (4, 1)


@pytest.mark.parametrize("way", ["host", "cuda", "generic", "tensors"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_integer_out_needs_a_call_that_asks_for_rounding(way, dtype):
    backend, x = backend_for(way, 2), np.array([[1, 2, 4, 9]], dtype)
    for function, *others in [("standardize",), ("l2_normalize",), ("add_rms_norm", x)]:
        with pytest.raises(TypeError, match=f"^{function}: out must hold floats, .* {dtype}$"):
            backend.call(function, x, *others, out=x)
    assert x.tolist() == [[1, 2, 4, 9]]

    check(backend, "layer_norm", x, out=np.zeros_like(x), dtype=dtype)
    check(backend, "layer_norm", x, out=np.zeros_like(x), post=[("multiply", 50.0)])
    assert backend.call("rms_norm", x, pre="square", out=x).tolist() == [[0, 0, 0, 2]]


@every_way
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_unit_vector_is_not_rounded_to_zeros(way, dtype):
    backend, x = backend_for(way, 2), np.ones((2, 16), np.float32)
    for options in ({}, {"pre": "relu"}):
        with pytest.raises(ValueError, match=f"dtype must hold floats.* dynamic_scale .* {dtype}"):
            backend.call("l2_normalize", x, dtype=dtype, **options)
    assert (backend.call("l2_normalize", x, dtype=dtype, post=[("multiply", 100.0)]) == 25).all()
