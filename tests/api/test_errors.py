"""A wrong call names the function, the argument, the need and the value, and writes nothing."""

import inspect
import itertools
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import xnorm
from tests.support import backends
from tests.support.backends import on, on_kernels
from xnorm import post

SHAPE = (4, 6, 8)
FUNCTIONS = [name for name in xnorm.__all__ if "norm" in name and name != "l2_norm"]
UNTOUCHED = 77


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def parameters(function):
    return inspect.signature(getattr(xnorm, function)).parameters


def assert_refused(backend, function, wrong, error, *words):
    """Make a valid call but for the `wrong` arguments. Its message must hold these words."""
    outputs = {name: UNTOUCHED * ones(*SHAPE) for name in backends.OUTPUTS}
    valid = {name: ones(*SHAPE) for name in ("x", "dy", "residual")} | {"num_groups": 3} | outputs
    arguments = {name: valid[name] for name in parameters(function) if name in valid} | wrong
    with pytest.raises(error, match=f"^{function}: .+ must .+, got .+") as caught:
        backend.call(function, **arguments)
    for word in words:
        assert re.search(rf"(?<!\w){re.escape(word)}(?!\w)", str(caught.value)), caught.value
    assert all((out == UNTOUCHED).all() for out in outputs.values())


# The argument at fault, its value, the error, and what else the message shows.
WRONG_ARGUMENTS = [
    ("x", None, TypeError, ["None"]),
    ("x", ones(), ValueError, ["()"]),
    ("x", ones(*SHAPE, dtype="complex64"), TypeError, ["complex64"]),
    ("dy", None, TypeError, ["None"]),
    ("dy", ones(4, 6, 1), ValueError, ["(4, 6, 8)", "(4, 6, 1)"]),
    ("dy", ones(*SHAPE, dtype="complex64"), TypeError, ["complex64"]),
    ("residual", ones(4, 6, 7), ValueError, ["(4, 6, 8)", "(4, 6, 7)"]),
    ("dresidual", ones(4, 6, 7), ValueError, ["(4, 6, 8)", "(4, 6, 7)"]),
    ("weight", ones(5), ValueError, ["(4, 6, 8)", "(5,)"]),
    ("weight", ones(1, *SHAPE), ValueError, ["(1, 4, 6, 8)"]),
    ("weight", ones(8, dtype="complex128"), TypeError, ["complex128"]),
    ("weight", "ones", TypeError, ["str"]),
    ("bias", ones(8, 6), ValueError, ["(8, 6)"]),
    ("bias", [[1, 2], [3]], ValueError, []),
    ("axis", 3, ValueError, ["3"]),
    ("axis", -4, ValueError, ["-4"]),
    ("axis", (2, -1), ValueError, ["(2, -1)"]),
    ("axis", (), ValueError, ["()"]),
    ("axis", 1.0, TypeError, ["1.0"]),
    ("axis", True, TypeError, ["True"]),
    ("axis", (0, True), TypeError, ["True"]),
    ("axis", None, TypeError, ["None"]),
    ("channel_axis", 0, ValueError, ["0"]),
    ("channel_axis", -3, ValueError, ["-3"]),
    ("channel_axis", 3, ValueError, ["3"]),
    ("channel_axis", (1, 2), TypeError, ["(1, 2)"]),
    ("num_groups", 4, ValueError, ["6", "4"]),
    ("num_groups", 12, ValueError, ["6", "12"]),
    ("num_groups", 0, ValueError, ["0"]),
    ("num_groups", -3, ValueError, ["-3"]),
    ("num_groups", 3.0, TypeError, ["3.0"]),
    ("num_groups", None, TypeError, ["None"]),
    ("eps", -1e-5, ValueError, ["-1e-05"]),
    ("eps", np.inf, ValueError, ["inf"]),
    ("eps", np.nan, ValueError, ["nan"]),
    ("eps", 10**400, ValueError, []),
    ("eps", "1e-5", TypeError, ["'1e-5'"]),
    ("eps", 1j, TypeError, ["1j"]),
    ("weight_offset", np.nan, ValueError, ["nan"]),
    ("weight_offset", None, TypeError, ["None"]),
    ("post", "swoosh", ValueError, ["'swoosh'", "silu"]),
    ("post", "clip", ValueError, ["'clip'"]),
    ("post", ("relu",) * 33, ValueError, ["32", "33"]),
    ("post", [("relu",), ("multiply", ones(5))], ValueError, ["(4, 6, 8)", "(5,)"]),
    ("post", [("add", ones(2, *SHAPE))], ValueError, ["(2, 4, 6, 8)"]),
    ("post", [("multiply", ones(8, dtype="complex64"))], TypeError, ["complex64"]),
    ("post", post.relu, TypeError, ["function"]),
    ("post", 3, TypeError, ["functions of v", "int"]),
    ("dtype", "int32", TypeError, ["int32"]),
    ("dtype", "complex64", TypeError, ["complex64"]),
    ("dtype", "float64", TypeError, ["out", "float32", "float64"]),
    ("out", ones(4, 6, 7), ValueError, ["(4, 6, 8)", "(4, 6, 7)"]),
    ("out", ones(1, *SHAPE), ValueError, ["(1, 4, 6, 8)"]),
    ("out", ones(*SHAPE, dtype="int32"), TypeError, ["int32"]),
    ("out", ones(*SHAPE).tolist(), TypeError, ["list"]),
    ("residual_out", ones(4, 6), ValueError, ["(4, 6, 8)", "(4, 6)"]),
    ("residual_out", ones(*SHAPE, dtype="int8"), TypeError, ["int8"]),
    ("stats", ones(4, 6, 1), TypeError, ["Stats"]),
]


def functions_with(*names):
    found = [f for f in FUNCTIONS if all(name in parameters(f) for name in names)]
    assert found
    return found


@pytest.mark.parametrize(
    ("name", "value", "error", "words"), WRONG_ARGUMENTS, ids=[row[0] for row in WRONG_ARGUMENTS]
)
def test_wrong_argument(backend, name, value, error, words):
    if name == "x" and value is None:
        backend = backends.get("host")  # Nothing says which library the call is of.
    for function in functions_with(name):
        if (name, function[:2]) == ("axis", "l1") and value is None:
            continue  # It takes None for every axis.
        assert_refused(backend, function, {name: value}, error, name, *words)


def test_the_wording(backend):
    with pytest.raises(ValueError, match="weight") as caught:
        backend.call("layer_norm", ones(4, 768), ones(512))
    assert str(caught.value) == (
        "layer_norm: weight must have shape (768,) or broadcast to x (4, 768), got (512,)"
    )


def test_groups_need_a_batch_axis(backend):
    for function in functions_with("channel_axis"):
        assert_refused(backend, function, {"x": ones(6)}, ValueError, "x", "(6,)")


def test_gradients_are_not_quantized(backend):
    for function in functions_with("dy"):
        assert_refused(backend, function, {"out": ones(*SHAPE, dtype="int8")}, TypeError, "int8")
        assert_refused(backend, function, {"out": None, "dtype": "uint8"}, TypeError, "uint8")


def test_given_statistics(backend):
    for both in [("mean", "var"), ("fixed_mean", "fixed_var")]:
        for function, name in itertools.product(functions_with(*both), both):
            assert_refused(backend, function, {name: ones()}, ValueError, *both)
            wrong = dict.fromkeys(both, ones()) | {name: ones(*SHAPE)}
            assert_refused(backend, function, wrong, ValueError, name, "(4, 6, 8)")
    assert_refused(backend, "rms_norm", {"var": ones(4, 6)}, ValueError, "(4, 6, 1)", "(4, 6)")


def test_saved_statistics_of_another_call(backend):
    fits, other = ones(4, 6, 1), ones(4, 1, 1)
    for function, stats, words in [
        ("layer_norm_backward", (other, other, other), ["(4, 6, 1)", "(4, 1, 1)"]),
        ("layer_norm_backward", (fits, fits, other), ["rstd", "(4, 1, 1)"]),
        ("layer_norm_backward", (fits, fits, None), ["rstd"]),
        ("layer_norm_backward", (None, fits, fits), ["mean"]),
        ("rms_norm_backward", (fits, fits, fits), ["mean"]),
        ("group_norm_backward", (ones(4, 2),) * 3, ["(4, 3)", "(4, 2)"]),
    ]:
        wrong = {"stats": xnorm.Stats(*stats)}
        assert_refused(backend, function, wrong, ValueError, "stats", *words)


def test_saved_and_given_statistics_exclude_each_other(backend):
    var = ones(4, 6, 1)
    wrong = {"stats": xnorm.Stats(None, var, var), "fixed_var": var}
    assert_refused(backend, "rms_norm_backward", wrong, ValueError, "stats", "fixed_var")


@on("host")
@pytest.mark.parametrize("name", backends.OUTPUTS)
def test_read_only_output(backend, name):
    out = UNTOUCHED * ones(*SHAPE)
    out.flags.writeable = False
    for function in functions_with(name):
        assert_refused(backend, function, {name: out}, ValueError, name, "read-only")


@on_kernels
@pytest.mark.parametrize("strides", [(0, 32, 4), (192, 32, 0), (192, 28, 4), (192, 32, 2)], ids=str)
@pytest.mark.parametrize("name", backends.OUTPUTS)
def test_output_that_overlaps_itself(backend, name, strides):
    memory = UNTOUCHED * ones(*SHAPE)
    for function in functions_with(name):
        wrong = {name: as_strided(memory, SHAPE, strides)}
        assert_refused(backend, function, wrong, ValueError, name, "overlap")
    assert (memory == UNTOUCHED).all()


@pytest.mark.parametrize("function", ["add_layer_norm", "add_rms_norm"])
def test_one_array_for_both_outputs(backend, function):
    out = UNTOUCHED * ones(*SHAPE)
    wrong = {"out": out, "residual_out": out}
    assert_refused(backend, function, wrong, ValueError, "out", "residual_out")
    assert (out == UNTOUCHED).all()


def test_outputs_that_overlap_in_part(backend):
    x = backend.from_numpy(ones(4, 8))
    memory = backend.from_numpy(UNTOUCHED * ones(7, 8), writable=True)
    with pytest.raises(ValueError, match=r"^add_rms_norm: out must not overlap residual_out"):
        xnorm.add_rms_norm(x, x, out=memory[:4, :], residual_out=memory[3:, :])
    assert (backend.to_numpy(memory) == UNTOUCHED).all()


@pytest.mark.parametrize("name", ["x", "weight", "dy", "out"])
@pytest.mark.parametrize(
    "dtype", ["U3", "S3", "object", "datetime64[s]", "timedelta64[s]", "f4,f4", "clongdouble"]
)
def test_arrays_of_other_things_than_real_numbers(name, dtype):
    for function in functions_with(name):
        wrong = {name: np.zeros(SHAPE, dtype)}
        assert_refused(backends.get("host"), function, wrong, TypeError, name)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "out"])
def test_masked_arrays(name):
    arguments = {"x": ones(*SHAPE), name: np.ma.masked_array(ones(*SHAPE))}
    with pytest.raises(TypeError, match=f"^layer_norm: {name} must .*mask.*MaskedArray"):
        xnorm.layer_norm(**arguments)


def test_sparse_arrays():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(TypeError, match=r"^layer_norm: x must .*dense.*csr_array"):
        xnorm.layer_norm(sparse.csr_array(ones(4, 8)))


@pytest.mark.parametrize(
    ("x", "error"),
    [
        (3.0, ValueError),
        ([[1, 2], [3]], ValueError),
        ("12", TypeError),
        (["1", "2"], TypeError),
        ([1j, 2], TypeError),
        ([1, None], TypeError),
        ({1, 2}, TypeError),
        pytest.param([np.ma.array([1.0, 2.0], mask=[0, 1])], TypeError, id="masked row"),
        pytest.param([10**400, 1], ValueError, id="beyond float64"),
    ],
    ids=repr,
)
def test_plain_values_that_are_no_array(x, error):
    with pytest.raises(error, match=r"^rms_norm: x must "):
        xnorm.rms_norm(x)


def with_stranger(name, x, stranger):
    """The arguments of a backward call on x, of which the one of this name is the stranger."""
    return {"dy": x, "x": x} | {name: post.multiply(stranger) if name == "post" else stranger}


ARRAY_ARGUMENTS = ["dy", "weight", "bias", "dresidual", "out", "post"]


@pytest.mark.parametrize("name", ARRAY_ARGUMENTS)
def test_arrays_of_two_libraries(backend, name):
    x = backend.from_numpy(ones(*SHAPE))
    for other in sorted(backends.BY_NAME.keys() - {backend.name}):
        stranger = backends.get(other).from_numpy(ones(*SHAPE), writable=True)
        library = type(stranger).__module__.partition(".")[0]
        with pytest.raises(TypeError, match=f"^layer_norm_backward: {name}.* must .*{library}"):
            xnorm.layer_norm_backward(**with_stranger(name, x, stranger))


@on("generic")
@pytest.mark.parametrize("name", ARRAY_ARGUMENTS)
def test_arrays_on_two_devices(backend, name):
    x = backend.from_numpy(ones(*SHAPE))
    stranger = backend.xp.asarray(ones(*SHAPE), device=backend.xp.Device("device1"))
    with pytest.raises(ValueError, match=f"^layer_norm_backward: {name}.* must .*device1"):
        xnorm.layer_norm_backward(**with_stranger(name, x, stranger))


@on("cuda")
@pytest.mark.parametrize("name", ARRAY_ARGUMENTS)
def test_arrays_on_two_gpus(backend, name):
    """The call is refused before the stranger is read, so its device need not exist."""
    cupy, x = backend.cupy, backend.from_numpy(ones(*SHAPE))
    memory = cupy.cuda.UnownedMemory(x.data.ptr, x.nbytes, x, device_id=1)
    stranger = cupy.ndarray(SHAPE, x.dtype, cupy.cuda.MemoryPointer(memory, 0))
    with pytest.raises(ValueError, match=f"^layer_norm_backward: {name}.* must .*device.*0.*1"):
        xnorm.layer_norm_backward(**with_stranger(name, x, stranger))


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_wrong_number_of_threads(n, error, set_threads):
    set_threads(3)
    with pytest.raises(error, match=f"^set_num_threads: n must .+, got {n}$"):
        set_threads(n)
    assert xnorm.get_num_threads() == 3
