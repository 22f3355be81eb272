"""Steps in plain Python: what stand-ins take and refuse, and the results on every backend."""

import math
import operator
import pickle

import array_api_compat
import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.processes import run
from tests.support.programs import Program
from xnorm import post
from xnorm._host.llvm import compiler

inf, nan = np.inf, np.nan
V = np.array([-2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 1.5, 7.25])
A = np.array([0.5, 2.0, 3.0, 1.5, 0.5, 0.1, 4.0, 2.0])
MASK = V * V > 0.5


def value(step, v=V):
    """On the generic path, which compiles nothing."""
    xp = pytest.importorskip("array_api_strict")
    step = step if isinstance(step, post.Step) else post.function(step)
    arguments = [xp.asarray(a) if isinstance(a, np.ndarray) else a for a in step.arguments]
    step = post.Step(step.name, step.expression, tuple(arguments))
    return np.asarray(xnorm.elementwise(xp.asarray(v), step))


def alone(backend, side, f, v, *operands):
    """The value and the gradients of its sum. With a variance of 1, f receives exactly v."""
    steps = {side: post.function(f, *map(backend.from_numpy, operands)), "eps": 0}
    (dx, _, _), of_operands = backend.call(
        "rms_norm_backward", np.ones_like(v), v, fixed_var=1, return_operand_grads=True, **steps
    )
    return backend.call("rms_norm", v, var=1, **steps), dx, *of_operands


def seeds(backend, quick, thorough):
    marks = [pytest.mark.thorough]
    return [pytest.param(backend, i, marks=marks * (i >= quick)) for i in range(thorough)]


@pytest.mark.parametrize(
    ("backend", "seed"),
    [*seeds("host", 2, 20), *seeds("generic", 10, 40), *seeds("cuda", 0, 5)],
    indirect=["backend"],
)
def test_random_functions_agree_with_numpy(backend, seed):
    program = Program(seed)
    inputs = [one.astype(["float32", "float64"][seed % 2]) for one in program.inputs]
    program.check(*alone(backend, "pre" if seed % 3 == 2 else "post", program, *inputs))


def test_the_check_of_random_functions_can_fail():
    program = Program(0)
    results = alone(backends.get("generic"), "post", program, *program.inputs)
    for place in range(4):
        with pytest.raises(AssertionError):
            program.check(*(one * (1 + 1e-5 * (i == place)) for i, one in enumerate(results)))


def _in_place(v):
    w = np.ones_like(v)
    alias = w
    w += A
    w *= v
    w **= 2
    return alias - v


BINARY = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"
SPELLINGS = [
    lambda v: -v + abs(v) * +v,
    lambda v: v**0 + v**1 + v**2 + v**3.0 + v**6 + v**7,
    lambda v: (v + 9) ** -1 + (v + 9) ** -6 + (v + 9) ** 0.5,
    lambda v: (v > 0) & (v < 2) | ~(v > -2) ^ MASK,
    lambda v: MASK & (v > 0) | False,
    lambda v: (v > 0) * v + (v < 0).astype(np.float32) + v.astype(bool),
    lambda v: sum(divmod(v, -0.75)),
    lambda v: np.float32(2) * v + np.int64(3) - True + [1, 2, 3, 4, 5, 6, 7, 8],
    lambda v: np.absolute(v) + np.fabs(v) + np.arctan(v) + np.arcsinh(v) + np.rint(v),
    lambda v: np.power(2, v) + np.true_divide(v, A) + np.mod(v, A) + np.negative(v),
    lambda v: np.round(v) + np.round(v / 3, 2) + np.around(v * 9, decimals=-1) + v.round(1),
    lambda v: np.clip(v, -1, A) + np.clip(v, None, 1) + np.clip(v, min=0) + v.clip(max=1),
    lambda v: np.clip(v, a_min=A, a_max=2) + np.clip(1.0, v, None),
    lambda v: np.clip(v, nan, 1),
    lambda v: np.clip(v, 0, np.where(MASK, nan, 1)),
    lambda v: np.where(MASK, v, 3) + np.where(v, 1, 2) + np.ones_like(v) - np.zeros_like(v),
    lambda v: np.logical_xor(v, MASK) * 1 + np.logical_and(v, 2) + np.invert(v > 0),
    lambda v: array_api_compat.array_namespace(v, v * 2).sin(v * v.__array_namespace__().pi),
    lambda v: v.__array_namespace__().sqrt(2.0) * v.__array_namespace__().exp(A) * v,
    _in_place,
]


@pytest.mark.parametrize("f", SPELLINGS)
def test_a_stand_in_means_what_an_array_does(f):
    np.testing.assert_allclose(value(f), f(V), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("other", [1.5, -2, A], ids=["float", "int", "array"])
@pytest.mark.parametrize("name", BINARY.split())
def test_operators_on_either_side(name, other):
    combine, v = getattr(operator, name), V + 0.125 * (name in ("floordiv", "mod"))
    for f in (lambda v: combine(v, other), lambda v: combine(other, v)):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(value(f, v), f(v), rtol=1e-14, atol=1e-15)


def test_remainders_have_python_s_special_cases():
    a, b = np.meshgrid(*[[0.0, -0.0, 1, -1, 0.1, 3, -4.5, inf, -inf, nan]] * 2)
    with np.errstate(all="ignore"):
        found = xnorm.elementwise(a, lambda v: v % b)
        np.testing.assert_allclose(found, a % b, rtol=1e-15)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(b[found == 0]))
        # The array API lets an infinite operand follow either Python or division.
        finite = np.isfinite(a) & np.isfinite(b)
        np.testing.assert_array_equal(
            xnorm.elementwise(a, lambda v: v // b)[finite], (a // b)[finite]
        )


def test_python_s_and_scipy_s_functions():
    special = pytest.importorskip("scipy.special")
    found = value(lambda v: special.erf(v) + special.expit(v) + round(v) + math.floor(v))
    np.testing.assert_allclose(found, special.erf(V) + special.expit(V) + V.round() + V // 1)


@pytest.mark.thorough
def test_cupy_s_functions():
    cupy = pytest.importorskip("cupy")
    from cupyx.scipy import special

    def f(xp, v):
        y = xp.where(v > 0, xp.power(v, 2.5), xp.arctan(v)) + xp.clip(v, -1, 1) + xp.rint(v)
        return xp.divide(xp.abs(y), xp.maximum(2, xp.logaddexp(v, 1)))

    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(value(lambda v: f(cupy, v)), f(np, V))
    found = value(lambda v: special.erf(v) * special.expit(v))
    np.testing.assert_allclose(found, np.vectorize(math.erf)(V) / (1 + np.exp(-V)))
    with pytest.raises(TypeError, match="dtype"):
        post.function(lambda v: cupy.exp(v, dtype="float16"))


def test_steps_can_be_called_on_stand_ins():
    def f(v, a):
        return post.function(lambda u, b: u * b + A, a)(post.gate(a, "gelu")(post.elu(2)(v)))

    chain = [post.elu(2), post.gate(A, "gelu"), post.multiply(A), post.add(A)]
    np.testing.assert_allclose(value(post.function(f, A)), xnorm.elementwise(V, chain))
    with pytest.raises(TypeError, match="on a stand-in"):
        post.relu()(V)


def test_only_arrays_that_were_passed_have_entries_in_operand_grads():
    outside = A[::-1].copy()
    step = post.function(lambda v, k, a, unused: v * a * k * outside + outside, 3, A, A)
    _, (of_pre, da, unused, last) = xnorm.elementwise_backward(
        np.ones(8),
        V,
        [lambda v: v + 0 * outside, post.add(0 * A), step, post.add(A)],
        return_operand_grads=True,
    )
    np.testing.assert_allclose([of_pre, da, last], [3 * A * outside, 3 * V * outside, np.ones(8)])
    assert unused is None


@pytest.mark.parametrize(
    "backend", ["host", "generic", pytest.param("cuda", marks=pytest.mark.thorough)], indirect=True
)
def test_an_untaken_branch_adds_nothing(backend):
    y, dv, da = alone(backend, "post", lambda v, a: np.where(v > 0, a * np.sqrt(v), v / 2), V, A)
    root = np.sqrt(np.where(V > 0, V, 1))
    np.testing.assert_allclose(y, np.where(V > 0, A * root, V / 2))
    np.testing.assert_allclose(dv, np.where(V > 0, A / 2 / root, 0.5))
    np.testing.assert_allclose(da, np.where(V > 0, root, 0))


def test_a_new_number_is_never_stale_and_compiles_nothing(monkeypatch):
    monkeypatch.setenv("XNORM_CACHE_DIR", "")
    cap, compiled, compile_ = 1, [], compiler.compiled

    def capped(v):
        return cap * np.tanh(v / cap) + abs(v) ** (cap / 100)

    xnorm.rms_norm(V)  # What all kernels share is compiled apart.
    monkeypatch.setattr(compiler, "compiled", lambda *a: compiled.append(a) or compile_(*a))
    for cap in (30, 1, 0.5, np.float32(2), 7):  # noqa: B007
        y = xnorm.rms_norm(V, eps=0, post=capped)
        np.testing.assert_allclose(y, capped(V / np.sqrt(np.mean(V * V))), rtol=1e-7)
    assert len(compiled) == 1


@pytest.mark.thorough
def test_a_second_process_finds_the_kernel_on_disk(tmp_path):
    script = """
        import numpy as np, xnorm
        from unittest import mock
        from xnorm._host.llvm import compiler

        with mock.patch.object(compiler, "compiled", wraps=compiler.compiled) as compiled:
            y = xnorm.rms_norm(np.ones(4), eps=0, post=lambda v: np.sin(v * {k}))
        assert np.allclose(y, np.sin({k}))
        print(compiled.call_count)
    """
    first, second = (int(run(script.format(k=k), XNORM_CACHE_DIR=str(tmp_path))) for k in (2, 3))
    assert first > second == 0


def test_numbers_and_names_stay_out_of_the_expression():
    def secret(v, hidden):
        return post.silu(4321)(v) * 8765.5 + hidden + v**987 + np.clip(v, None, 654)

    expression = post.function(secret, 321).expression
    assert not [word for word in ("secret", "hidden", "21", "65", "98") if word in expression]


def _adds_to(v, a):
    a += v
    return a


def _adds_to_outside(v, kept=A):
    kept += v
    return kept


def _endless(v):
    while True:
        v = v * v + v


REFUSED = [
    (lambda v, a: v if v > 0 else a, TypeError, r"cannot branch.*xp\.where"),
    (lambda v, a: max(v, 0), TypeError, r"xp\.maximum"),
    (lambda v, a: 0 < v < 1, TypeError, "& | ~"),
    (lambda v, a: float(v), TypeError, r"xp\.exp"),
    (lambda v, a: math.exp(v), TypeError, r"xp\.exp"),
    (lambda v, a: np.asarray(v), TypeError, "hold no number"),
    (lambda v, a: v[0], TypeError, "index the array before the call"),
    (lambda v, a: A[v], (TypeError, IndexError), "hold no number|valid indices"),
    (lambda v, a: v.sum(), TypeError, "sum looks at other elements.*as an operand"),
    (lambda v, a: v.max(0), TypeError, "max looks at other elements"),
    (lambda v, a: np.max(v, 0), TypeError, "max looks at other elements"),
    (lambda v, a: np.add.reduce(v), TypeError, "looks at other elements"),
    (lambda v, a: v @ a, TypeError, "looks at other elements"),
    (lambda v, a: np.add.outer(v, a), TypeError, "has no outer"),
    (lambda v, a: np.tan(v), TypeError, "has no tan: write it with .* sin"),
    (lambda v, a: v.__array_namespace__().tan(v), TypeError, "has no tan"),
    (lambda v, a: v.shape, TypeError, "has no shape"),
    (lambda v, a: v << 1, TypeError, "__array_namespace__"),
    (lambda v, a: (v > 0) + (v > 1), TypeError, r"write p \| q"),
    (lambda v, a: MASK + (v > 1), TypeError, "sum of two conditions"),
    (lambda v, a: (v > 0) * (v < 1) + (v > 2), TypeError, "sum of two conditions"),
    (lambda v, a: np.maximum(v > 0, v > 1) + (v > 2), TypeError, "sum of two conditions"),
    (lambda v, a: (v > 0) + True, TypeError, "sum of two conditions"),
    (lambda v, a: np.True_ + (v > 0), TypeError, "sum of two conditions"),
    (lambda v, a: (v > 0) + MASK.tolist(), TypeError, "sum of two conditions"),
    (lambda v, a: abs(v > 0) + (v > 0), TypeError, "sum of two conditions"),
    (lambda v, a: np.where(v > 1, v > 2, True) + (v > 0), TypeError, "sum of two conditions"),
    (lambda v, a: np.ones_like(v > 1) + (v > 0), TypeError, "sum of two conditions"),
    (lambda v, a: np.floor(v > 1) * True + MASK, TypeError, "sum of two conditions"),
    (lambda v, a: (v > 0) * np.arange(8) % 2, TypeError, "rounds these large integers"),
    (lambda v, a: np.where(v > 0, 2**40, 0) - np.arange(8), TypeError, "rounds these large"),
    (lambda v, a: v & 1, TypeError, "take conditions"),
    (lambda v, a: (v > 0) & a, TypeError, "take conditions"),
    (lambda v, a: v.astype(int), TypeError, "leave the cast out"),
    (lambda v, a: np.exp(v, where=MASK), TypeError, "exp: .*'where'"),
    (lambda v, a: np.exp(v, dtype="float16"), TypeError, "exp: .*'dtype'"),
    (lambda v, a: np.where(v), TypeError, "where: "),
    (lambda v, a: np.round(v, a), TypeError, "decimals must be a number"),
    (lambda v, a: post.relu(a)(v), TypeError, "slope must be a finite number"),
    (lambda v, a: v * 1j, TypeError, "real number"),
    (lambda v, a: v + "1", TypeError, "real number"),
    (lambda v, a: None, TypeError, "must return one value computed from v, got NoneType"),
    (lambda v, a: (v, v), TypeError, "got tuple"),
    (lambda v, a: (v * 2, a * 2)[1], TypeError, "got a value of its operands"),
    (lambda v, a: post.function(lambda u: u * v)(v), TypeError, "another call"),
    (lambda v, a: post.function(lambda u: v)(v), TypeError, "another call"),
    (lambda v, a: np.exp(v, out=A), ValueError, "may not write"),
    (_adds_to, ValueError, "may not write"),
    (lambda v, a: _adds_to_outside(v), ValueError, "may not write"),
    (lambda v, a: _endless(v), ValueError, "at most 256 operations"),
]


@pytest.mark.parametrize(("f", "error", "words"), REFUSED)
def test_a_refusal_says_what_to_write(f, error, words):
    before = A.copy()
    with pytest.raises(error, match=words):
        post.function(f, A)
    np.testing.assert_array_equal(A, before)


def test_a_stand_in_that_was_kept_is_refused():
    kept = []
    post.function(lambda v: kept.append(v) or v)
    for step in (lambda v: v + kept[0], post.add(kept[0]), post.function(operator.add, kept[0])):
        with pytest.raises(TypeError, match=r"another call|got xnorm\.StandIn"):
            xnorm.layer_norm(V, post=step)


def _repeated(count):
    def f(v):
        for _ in range(count):
            v = v + 1
        return v

    return f


def _sines(count):
    def f(v):
        for _ in range(count):
            v = np.sin(v)
        return v

    return f


@pytest.mark.thorough
@backends.on_kernels
def test_the_longest_chain_of_costly_operations(backend):
    v = np.append(V, 1e12)
    y, dv = alone(backend, "post", _sines(256), v)
    np.testing.assert_allclose(y, _sines(256)(v), rtol=1e-12)
    np.testing.assert_allclose(dv, np.prod([np.cos(_sines(i)(v)) for i in range(256)], 0), 1e-11)


@pytest.mark.thorough
def test_a_longer_chain_adds_only_calls_to_the_hosts_kernel(monkeypatch):
    """LLVM's time grows with the square of a function's branches."""
    monkeypatch.setenv("XNORM_CACHE_DIR", "")
    sources, compile_ = [], compiler.compiled
    xnorm.rms_norm(V)
    monkeypatch.setattr(compiler, "compiled", lambda *a: sources.append(a[0]) or compile_(*a))
    for count in (63, 255):
        xnorm.layer_norm_backward(V, V, post=_sines(count))
    short, long = sources
    assert long.count("\nbr ") == short.count("\nbr ")
    assert long.count("\n") < 3 * short.count("\n")


@pytest.mark.thorough
def test_a_cuda_kernel_holds_one_copy_of_a_long_chain():
    cupy = pytest.importorskip("cupy")
    from tests.support import cuda_tools, nvrtc

    with cuda_tools.emulating() as machine:
        x = cupy.empty((64, 768), np.float32)
        xnorm.layer_norm_backward(x, x, post=_sines(64))
        (launch,) = machine.launches
    # The values and the slopes, in each of the two passes.
    assert 64 < nvrtc.ptx(launch.source, 90).count("call.uni") < 5 * 64


def test_a_call_has_256_operations_and_no_more():
    np.testing.assert_allclose(value(_repeated(256)), V + 256)
    out = np.zeros(8)
    for steps in ({"post": _repeated(257)}, {"pre": _repeated(128), "post": _repeated(129)}):
        with pytest.raises(ValueError, match="at most 256 operations"):
            xnorm.rms_norm(V, out=out, **steps)
    assert not out.any()


@pytest.mark.thorough
@backends.on_kernels
def test_the_kernels_take_the_most_numbers(backend):
    def f(v, count=192):
        for i in range(count):
            v = np.clip(v, -i - 1, i + 1)
        return v

    y, dv = alone(backend, "post", f, V)
    np.testing.assert_array_equal([y, dv], [V.clip(-1, 1), abs(V) <= 1])
    with pytest.raises(ValueError, match="at most 384 numbers and operands, got 386"):
        backend.call("rms_norm", V, post=lambda v: f(v, 193))


def test_integers_that_survive_rounding_are_taken():
    step = post.function(
        lambda v, i, small: v * (i == 3) + small % 2, np.array([3, 2**24 + 1]), np.int16([4, 7])
    )
    np.testing.assert_array_equal(xnorm.elementwise(np.float32([5, 6]), step), [5, 1])


def test_a_sum_of_two_masks_is_refused():
    with pytest.raises(TypeError, match="sum of two conditions"):
        post.function(lambda v, p, q: v * (p + q), V > 0, V > 1)


@backends.on("cuda")
def test_more_operands_than_a_cuda_parameter_holds_are_refused(backend):
    step = post.function(lambda v, *operands: sum(operands, v), *[backend.from_numpy(A)] * 250)
    x = backend.from_numpy(V)
    with pytest.raises(ValueError, match=r"too many operands for a CUDA kernel.* of its 4096"):
        xnorm.layer_norm_backward(x, x, post=step, return_operand_grads=True)


def test_a_step_pickles_without_its_function():
    step = pickle.loads(pickle.dumps(post.function(lambda v, a: np.sin(a * v) + 2 * V, A)))
    np.testing.assert_allclose(value(step), np.sin(A * V) + 2 * V)


@pytest.mark.parametrize(
    ("good", "bad"),
    [("sin t0", "sin t7"), ("sin t0", "tan t0"), ("|t1", "|t9"), ("|t1", ";t1"), ("r0|", "r |")],
)
def test_a_damaged_pickle_is_refused(good, bad):
    stored = pickle.dumps(post.function(lambda v: np.sin(2 * v)))
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(stored.replace(good.encode(), bad.encode()))
