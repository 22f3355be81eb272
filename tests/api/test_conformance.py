"""Every public function on every array library, and under JAX's transformations."""

import contextlib
import functools

import numpy as np
import pytest

import xnorm
from tests.support import backends, reference_post
from tests.support.bounds import check, judge
from tests.support.defined import REFERENCES, check_defined
from tests.support.samples import OPERATIONS, Case, each, for_backward, normal
from tests.support.statistics import check_statistics
from xnorm import post

OLDEST_STANDARD, NEWEST_STANDARD = "2022.12", "2025.12"

CASES = {
    "layer_norm": Case("layer_norm", (4, 6, 5), {"axis": (0, 2)}),
    "rms_norm": Case("rms_norm", (4, 6, 5)),
    "l2_normalize": Case("l2_normalize", (4, 6, 5), {"axis": 1}),
    "group_norm": Case("group_norm", (4, 6, 5), {"num_groups": 2}),
    "instance_norm": Case("instance_norm", (4, 6, 5), {"channel_axis": -1}),
    "batch_norm": Case("batch_norm", (4, 6, 5)),
}
ADDING = ("add_layer_norm", "add_rms_norm")
ROWS = ("rows", "rms_rows", "l2_rows")


class Strict(backends.Generic):
    def __init__(self, device="CPU_DEVICE"):
        super().__init__()
        self.device = self.xp.Device(device)

    def from_numpy(self, array, writable=False):
        return super().from_numpy(array, writable).to_device(self.device)

    def to_numpy(self, array):
        assert array.device == self.device
        return super().to_numpy(array.to_device(self.xp.Device("CPU_DEVICE")))


class Torch(backends.Backend):
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def from_numpy(self, array, writable=False):
        return self.torch.tensor(array)

    def to_numpy(self, array):
        assert type(array) is self.torch.Tensor
        return array.numpy()

    def dtype(self, name):
        return getattr(self.torch, name)


class Jax(backends.Backend):
    def __init__(self):
        self.jax = pytest.importorskip("jax")

    def from_numpy(self, array, writable=False):
        return self.jax.numpy.asarray(array)

    def to_numpy(self, array):
        assert isinstance(array, self.jax.Array)
        return np.asarray(array)


class Dask(backends.Backend):
    def __init__(self):
        self.da = pytest.importorskip("dask.array")

    def from_numpy(self, array, writable=False):
        return self.da.from_array(array, 3)

    def to_numpy(self, array):
        assert type(array) is self.da.Array
        return array.compute(scheduler="synchronous")


LIBRARIES = {
    "strict_oldest": Strict,
    "strict_newest": Strict,
    "strict_second_device": functools.partial(Strict, "device1"),
    "strict_no_float64": functools.partial(Strict, "no_float64"),
    "numpy_read_only": functools.partial(backends.get, "host"),
    "cupy": functools.partial(backends.get, "cuda"),
    "torch": Torch,
    "jax": Jax,
    "dask": Dask,
}
IMMUTABLE = ("jax", "dask")
WITHOUT_FLOAT64 = ("strict_no_float64", "jax")


def among(names):
    return pytest.mark.parametrize("library", names, indirect=True)


def apart_from(names):
    return among([name for name in LIBRARIES if name not in names])


@pytest.fixture(params=list(LIBRARIES))
def library(request):
    """Each library in turn. Its `to_numpy` checks a result's namespace and device."""
    library, flags = LIBRARIES[request.param](), contextlib.nullcontext()
    if isinstance(library, Strict):
        flags = library.xp.ArrayAPIStrictFlags(
            api_version=OLDEST_STANDARD if request.param == "strict_oldest" else NEWEST_STANDARD,
            boolean_indexing=False,
            data_dependent_shapes=False,
            enabled_extensions=(),
        )
    with flags:
        yield library


def test_the_cases_cover_every_function():
    defined = {*REFERENCES, *(f"{name}_backward" for name in REFERENCES)}
    public = {name for name in xnorm.__all__ if "norm" in name} - defined
    assert public == {*CASES, *ADDING, "l2_norm", *(case.backward for case in CASES.values())}


@pytest.mark.thorough
@apart_from(["strict_newest", "strict_second_device", "numpy_read_only", "cupy"])
@pytest.mark.parametrize("name", REFERENCES)
def test_defined_functions(library, name, rng):
    x, where = normal(rng, (4, 6, 5), mean=2), rng.random((6, 5)) < 0.7
    check_defined(library, name, x, axis=(0, 2), where=where & (np.arange(6) > 0)[:, None])


@among(["jax", "torch"])
def test_the_maximum_scales_to_exactly_one(library, rng):
    assert (library.call("minmax_scale", normal(rng, (200, 33))).max(1) == 1).all()


@each(CASES)
def test_forward_and_backward(library, case, rng):
    x, dy = normal(rng, (2, *case.shape), mean=2)
    options = case.options(rng)
    if case.function == "l2_normalize":
        check(library, case.function, x, **options, return_norm=True)
    else:
        _, stats = check(library, case.function, x, **options, return_stats=True)
        options |= {"stats": stats, "dresidual": dy}
    check(library, case.backward, dy, x, **options)


@pytest.mark.parametrize("function", ADDING)
def test_adding(library, function, rng):
    x, residual = normal(rng, (2, 4, 6, 5))
    check(library, function, x, residual, normal(rng, 5), return_stats=True)


def test_statistics_and_masks(library, rng):
    x = normal(rng, (4, 6, 5), mean=2)
    check(library, "layer_norm", x, where=x > 1)
    np.testing.assert_allclose(library.call("l2_norm", x), np.linalg.norm(x, axis=-1), 1e-6)
    check_statistics(library, np.where(x > 1, x, np.nan), (0, 2), 1, skip_nan=True)


def test_given_statistics_steps_and_lists(library, rng):
    x, operand = normal(rng, (2, 4, 6, 5))
    steps = [("gelu",), ("where", operand > 0, 2.0), ("multiply", operand)]
    options = {"mean": x[..., :1], "var": abs(x[:, :1, :1]), "post": steps}
    check(library, "layer_norm", x, [1, 2, 3, 4, 5], **options, dtype="int8")
    check(library, "layer_norm_backward", operand, x, [1, 2, 3, 4, 5], **for_backward(options))


def test_empty(library):
    x, weight = np.ones((0, 5), "float32"), np.ones(5, "float32")
    y, stats = library.call("layer_norm", x, weight, return_stats=True)
    dx, dweight, _ = library.call("layer_norm_backward", x, x, weight)
    assert (y.shape, dx.shape, stats.rstd.shape) == (x.shape, x.shape, (0, 1))
    assert (y.dtype, dweight.dtype, dweight.tolist()) == (x.dtype, x.dtype, [0] * 5)


def test_normalized_shape_is_refused(library):
    x = library.from_numpy(np.ones((4, 5), "float32"))
    for shape in (5, x.shape[1:], x.shape):
        with pytest.raises(TypeError, match="normalized_shape"):
            xnorm.layer_norm(x, shape, x[0, :])


@apart_from(WITHOUT_FLOAT64)
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_float64(library, dtype, rng):
    check(library, "rms_norm", normal(rng, (4, 6, 5), dtype, std=9))


@among(WITHOUT_FLOAT64)
def test_without_float64(library, rng):
    x = normal(rng, (4, 5))
    check(library, "rms_norm", x.astype("int8"))
    assert library.call("rms_norm_backward", x, x, [0.5] * 5).dweight.dtype == x.dtype
    with pytest.raises(TypeError, match=r"rms_norm: x must be an array of floats.*no float64"):
        library.call("rms_norm", x.astype("int32"))
    with pytest.raises(TypeError, match=r"rms_norm: dtype must be one that .* has.*got float64"):
        library.call("rms_norm", x, dtype="float64")


@among(["strict_newest"])
def test_given_float64_mean_keeps_its_digits(library, rng):
    x = normal(rng, (4, 50), mean=1e5)
    check(library, "layer_norm", x, mean=np.full((4, 1), 1e5 + 0.003), var=np.ones((4, 1)))


@apart_from(IMMUTABLE)
def test_in_place(library, rng):
    x, residual = normal(rng, (2, 4, 5))
    y, total = check(library, "add_rms_norm", x, residual, out=x, residual_out=residual)
    assert y is x
    assert total is residual


@among(IMMUTABLE)
@pytest.mark.parametrize("name", ["out", "residual_out"])
def test_out_where_arrays_are_immutable(library, name, rng):
    x, out = normal(rng, (4, 5)), np.full((4, 5), 7, "float32")
    with pytest.raises(TypeError, match=f"add_rms_norm: {name} must be None.*written in place"):
        library.call("add_rms_norm", x, x, **{name: out})
    assert (out == 7).all()


@among(["strict_newest", "numpy_read_only"])
def test_one_read_only_output_leaves_the_other_unwritten(library):
    x, out = np.ones((4, 5)), np.zeros((4, 5))
    read_only = np.zeros((4, 5))
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="residual_out must be writable"):
        library.call("add_rms_norm", x, x, out=out, residual_out=read_only)
    assert not out.any()


@among(["strict_second_device"])
def test_arrays_on_two_devices(library):
    with pytest.raises(ValueError, match="weight must be on x's device"):
        xnorm.rms_norm(library.from_numpy(np.ones(5)), library.xp.ones(5))


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def to_numpy(result):
    return backends.mapped(np.asarray, result)


def hard_rows(rng, width=40):
    """Ordinary rows, then large means, extreme magnitudes, a constant row and a zero row."""
    moments = [(0, 1), (1e4, 1), (-1e7, 1), (0, 1e9), (0, 1e18), (1e30, 1e25), (0, 1e36)]
    moments += [(0, 1e-8), (0, 1e-17), (1e-25, 1e-29), (1234.567, 0), (1e30, 0), (0, 0)]
    return np.stack([normal(rng, width, "float32", *each) for each in moments])


def differentiated(jax, case, dy, x, options):
    """What the backward function returns, but by `jax.grad` of the forward function."""
    parameters = {name: options[name] for name in ("weight", "bias") if name in options}
    steps = reference_post.build(options.get("post", []), jax.numpy.asarray)

    def loss(x, parameters):
        y = getattr(xnorm, case.function)(x, **options | parameters | {"post": steps})
        return (y * dy).sum()

    dx, found = jax.jit(jax.grad(loss, (0, 1)))(x, parameters)
    return to_numpy(xnorm.Gradients(dx, found["weight"], found["bias"]) if found else dx)


@each(OPERATIONS, *ROWS)
@pytest.mark.parametrize("eps", [0.0, 1e-5])
@pytest.mark.thorough
def test_jit_keeps_the_accuracy(jax, case, eps, rng):
    x = hard_rows(rng)
    dy, parameters = normal(rng, x.shape), case.options(rng)
    extras = {"return_norm" if case.function == "l2_normalize" else "return_stats": True}
    for name, args, options in (case.function, (x,), extras), (case.backward, (dy, x), {}):
        function = jax.jit(functools.partial(getattr(xnorm, name), eps=eps, **options))
        judge(
            to_numpy(function(*args, **parameters)), name, *args, eps=eps, **parameters, **options
        )


@each(OPERATIONS, *ROWS)
@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_grad_of_hard_rows(jax, case, eps, rng):
    x = hard_rows(rng)
    dy, options = normal(rng, x.shape), case.options(rng) | {"eps": eps}
    judge(differentiated(jax, case, dy, x, options), case.backward, dy, x, **options)


@each(CASES, "layer_norm", "group_norm")
def test_grad_through_steps(jax, case, rng):
    x, dy, operand = normal(rng, (3, *case.shape))
    x[0] = 0
    steps = [("silu",), ("multiply", operand), ("gelu",), ("mish",), ("softplus",), ("tanh",)]
    options = case.options(rng) | {"post": steps}
    judge(differentiated(jax, case, dy, x, options), case.backward, dy, x, **options)


def test_grad_of_every_activation(jax):
    """Given statistics of 0 and 1 hand x itself to the step, with kinks at 0 and at the clip."""
    x = np.array([-90, -2, -1, 0, 0.5, 2, 30], "float32")
    given = {"mean": 0, "var": 1, "eps": 0}
    steps = [*post.ACTIVATIONS.values(), post.clip(-1, 2), post.pow(3), post.maximum(1)]

    def slopes(x):
        def total(x, step):
            return xnorm.layer_norm(x, **given, post=step).sum()

        ones = jax.numpy.ones_like(x)
        return [
            (
                jax.grad(total)(x, step),
                xnorm.layer_norm_backward(ones, x, **for_backward(given), post=step).dx,
            )
            for step in steps
        ]

    for step, (found, expected) in zip(steps, jax.jit(slopes)(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=repr(step))


def test_second_derivatives_and_those_of_the_statistics(jax, rng):
    jnp, x = jax.numpy, normal(rng, 5, mean=2)

    def plain(x):
        rstd = 1 / jnp.sqrt(x.var() + 0.5)
        return (x - x.mean()) * rstd, x.mean(), x.var(), rstd, jnp.linalg.norm(x)

    def fused(x):
        y, stats = xnorm.layer_norm(x, eps=0.5, return_stats=True)
        return y, *stats, xnorm.l2_normalize(x, return_norm=True)[1]

    def derivatives(function):
        def flat(x):
            return jnp.hstack(function(x))

        return jax.jit(lambda x: (jax.jacrev(flat)(x), jax.hessian(flat)(x)))(x)

    for found, expected in zip(derivatives(fused), derivatives(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@each(CASES, "rms_norm", "group_norm")
def test_vmap(jax, case, rng):
    x, dy = normal(rng, (2, 3, *case.shape))
    weight = normal(rng, (3, *case.parameter_shape))
    for name, args in (case.function, (x,)), (case.backward, (dy, x)):
        function = jax.vmap(functools.partial(getattr(xnorm, name), **case.slicing))
        results = to_numpy(jax.jit(function)(*args, weight=weight))
        for i in range(3):
            one = backends.mapped(lambda array, i=i: array[i], results)
            judge(one, name, *(a[i] for a in args), weight=weight[i], **case.slicing)
