"""LayerNorm, RMSNorm and L2 normalization over the last axes."""

import numpy as np
import pytest

import xnorm
from tests.support.backends import FLOATS, on, on_kernels
from tests.support.bounds import assert_same_bits, check
from tests.support.samples import ROW_NORMS, Case, normal, pairs

norms = pytest.mark.parametrize("function", ROW_NORMS)
affine_norms = pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])

# On both sides of each size at which vectors, warps or blocks fill up.
WIDTHS = (1, 2, 3, 7, 8, 24, 31, 32, 33, 63, 64, 65, 128, 129, 768, 769, 1024, 3072, 3080, 4099)
WIDTHS += (6144, 6152, 8192, 16384, 16392, 32771, 65536)


def check_widths(backend, function, dtype, widths, rng):
    for width in widths:
        case = Case(function, (9 if width < 1000 else 2, width))
        case.check(backend, rng, normal(rng, case.shape, dtype, mean=0.5, std=2))


@on("host", "generic")
@norms
def test_widths(backend, function, dtype, rng):
    check_widths(backend, function, dtype, WIDTHS, rng)


@on("cuda")
@pairs(
    ("function", "dtype"),
    ROW_NORMS,
    FLOATS,
    quick=[
        ("l2_normalize", "float16"),
        ("rms_norm", "bfloat16"),
        ("layer_norm", "float32"),
        ("layer_norm", "float64"),
    ],
)
@pytest.mark.thorough
def test_widths_on_cuda(backend, function, dtype, rng):
    check_widths(backend, function, dtype, WIDTHS, rng)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((40,), -1), ((40,), 0), ((2, 3, 2, 40), 3), ((3, 5, 8), (1, 2)), ((3, 5, 8), (-1, -2))],
)
@norms
def test_leading_and_trailing_axes(backend, function, shape, axis, rng):
    Case(function, shape, {"axis": axis}).check(backend, rng, normal(rng, shape))


@pytest.mark.parametrize(
    ("function", "absent"),
    [("layer_norm", ["weight"]), ("layer_norm", ["weight", "bias"]), ("rms_norm", ["bias"])],
    ids=str,
)
def test_each_parameter_is_optional(backend, function, absent, rng):
    case = Case(function, (6, 40))
    case.check(backend, rng, normal(rng, case.shape), weight_offset=1, **dict.fromkeys(absent))


@affine_norms
def test_weight_offset_is_added_before_any_rounding(backend, function, dtype, rng):
    case = Case(function, (6, 40))
    weight = normal(rng, 40, dtype, std=1e-3)
    case.check(backend, rng, normal(rng, case.shape, dtype), weight=weight, weight_offset=1.0)


@pytest.mark.parametrize("eps", [None, 0, 0.0, 1e-15, 1e-3, np.float32(2), 1e15])
@norms
def test_eps(backend, function, eps, rng):
    """The rows' sizes straddle every eps, the defaults too."""
    x = normal(rng, (12, 40), std=np.logspace(-14, 8, 12)[:, None])
    Case(function, x.shape).check(backend, rng, x, **{} if eps is None else {"eps": eps})


@pytest.mark.parametrize(
    ("function", "x_dtype", "parameter_dtype", "dy_dtype", "out_dtype"),
    [
        ("layer_norm", "bfloat16", "float32", "bfloat16", None),
        ("rms_norm", "float16", "float32", "float32", "float32"),
        ("layer_norm", "float32", "float16", "float16", "bfloat16"),
        ("layer_norm", "float32", "float64", "float64", None),
        ("rms_norm", "float32", "int32", "float32", "float64"),
        ("rms_norm", "float64", "float32", "float32", "float32"),
        ("l2_normalize", "float64", None, "bfloat16", "float16"),
    ],
)
@pytest.mark.thorough
def test_mixed_dtypes(backend, function, x_dtype, parameter_dtype, dy_dtype, out_dtype, rng):
    case = Case(function, (6, 40))
    x, dy = normal(rng, case.shape, x_dtype), normal(rng, case.shape, dy_dtype)
    case.check(backend, rng, x, dy=dy, dtype=out_dtype, **case.options(rng, parameter_dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@norms
def test_statistics(backend, function, dtype, rng):
    case = Case(function, (2, 3, 40))
    x, options = normal(rng, case.shape, dtype, mean=5), case.options(rng, dtype)
    x[0, 0] *= 1e-14  # far below eps, which must not show in var or norm
    flag = "return_norm" if function == "l2_normalize" else "return_stats"
    y, _ = check(backend, function, x, **options, **{flag: True})
    assert_same_bits(y, backend.call(function, x, **options))


@pytest.mark.parametrize(
    ("function", "width"), [("layer_norm", 40), ("rms_norm", 40), ("layer_norm", 20000)]
)
def test_saved_statistics_cost_no_accuracy(backend, function, width, rng):
    case = Case(function, (3, width))
    x, options = normal(rng, case.shape, mean=[[0], [2000], [-1e6]]), case.options(rng)
    _, stats = check(backend, function, x, **options, return_stats=True)
    check(backend, case.backward, normal(rng, case.shape), x, **options, stats=stats)


@affine_norms
def test_without_parameter_gradients(backend, function, rng):
    case = Case(function, (6, 40))
    dy, x = normal(rng, (2, *case.shape))
    check(backend, case.backward, dy, x, **case.options(rng), param_grads=False)


@pytest.mark.parametrize(
    ("function", "width"), [*((function, 40) for function in ROW_NORMS), ("layer_norm", 20000)]
)
def test_in_place(backend, function, width, rng):
    case = Case(function, (3, width))
    options = case.options(rng)
    dy, x = normal(rng, (2, *case.shape), mean=3)
    for index in range(2):
        inputs = dy.copy(), x.copy()
        result = check(backend, case.backward, *inputs, **options, out=inputs[index])
        assert (result if function == "l2_normalize" else result.dx) is inputs[index]
    assert check(backend, function, x, **options, out=x) is x


def test_constant_rows_give_exactly_the_bias(backend, dtype, rng):
    for width in (1, 40, 768):
        options = Case("layer_norm", (5, width)).options(rng, dtype)
        x = np.array([[0], [0.1], [-1234.567], [1e-3], [60000]]).repeat(width, 1).astype(dtype)
        for eps in (1e-5, 0):
            y = backend.call("layer_norm", x, **options, eps=eps)
            np.testing.assert_array_equal(y, np.broadcast_to(options["bias"], x.shape))


@affine_norms
def test_rstd_of_no_variance_and_no_eps_is_zero(backend, function, rng):
    x, options = np.zeros((6, 40), "float32"), Case(function, (6, 40)).options(rng)
    _, stats = check(backend, function, x, **options, eps=0, return_stats=True)
    assert not stats.rstd.any()
    assert not check(backend, f"{function}_backward", x + 1, x, **options, eps=0).dx.any()


@norms
def test_same_bits_on_every_run(backend, function):
    case = Case(function, (50, 768))
    x = normal(np.random.default_rng(1), case.shape)
    first, second = (case.check(backend, np.random.default_rng(2), x) for _ in range(2))
    assert_same_bits(first, second)


@on("host")
@pytest.mark.parametrize("shape", [(1031, 769), (20011, 40), (13, 65536)])
@norms
def test_same_bits_on_any_number_of_threads(backend, function, shape, set_threads, rng):
    case = Case(function, shape)
    dy, x = normal(rng, (2, *shape))
    options = case.options(rng)
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        assert xnorm.get_num_threads() == threads
        y = backend.call(function, x, **options)
        results.append((y, backend.call(case.backward, dy, x, **options)))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@on_kernels
@pytest.mark.parametrize(
    ("function", "width", "batches"),
    [
        *((function, 40, (3, 256, 4098)) for function in ROW_NORMS),
        ("layer_norm", 769, (3, 256)),
        ("layer_norm", 65536, (2, 9)),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch(backend, function, width, batches, rng):
    case = Case(function, (max(batches), width))
    dy, x = normal(rng, (2, *case.shape), mean=1)
    options = case.options(rng)

    def last_row(rows):
        y = backend.call(function, x[-rows:], **options)
        gradients = backend.call(case.backward, dy[-rows:], x[-rows:], **options)
        return y[-1], (gradients if function == "l2_normalize" else gradients.dx)[-1]

    alone = last_row(1)
    for rows in batches:
        assert_same_bits(last_row(rows), alone)
