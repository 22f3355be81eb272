"""Steps in plain Python, in PyTorch's spellings, under autograd and torch.compile, in modules."""

import io
import operator
import pickle

import numpy as np
import pytest

import xnorm
from tests.support.programs import Program
from xnorm import post

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.thorough

V = torch.tensor([-4.0, -2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 6.0, 7.25, 30.0], dtype=torch.float64)
A = torch.linspace(0.5, 3, 10, dtype=torch.float64)


def in_pytorch(x, step):
    """torch.func takes the generic path, which it differentiates by itself."""
    return torch.func.vmap(lambda one: xnorm.elementwise(one, step))(x[None])[0]


def _in_place(v):
    w = torch.ones_like(v)
    w.mul_(A).add_(v, alpha=2)
    functional.relu(w, inplace=True)
    return w


SPELLINGS = [
    *(nn.ReLU(), nn.LeakyReLU(0.2), nn.ELU(1.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish()),
    *(nn.Softplus(), nn.Softplus(2, 1), nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh()),
    *(nn.ReLU6(), functional.relu6, functional.sigmoid, functional.tanh, torch.relu),
    lambda v: torch.special.erf(v) + torch.special.expit(v) + torch.arctan(v) + torch.neg(v),
    lambda v: torch.add(v, A, alpha=3) * torch.sub(A, v, alpha=0.5) + torch.mul(input=v, other=A),
    lambda v: v * torch.div(v, A, rounding_mode="trunc") + v.div(A, rounding_mode="floor"),
    lambda v: torch.clamp(v, -1, 1) + v.clamp(min=0) + torch.clamp_max(v, A) + v.clamp_min(1),
    lambda v: torch.max(v, A) + v.min(A) + torch.pow(2, v) + v.pow(exponent=2),
    lambda v: torch.where(v > 0, v, 0.5) + v.where(v < 1, A) + A.where(torch.gt(v, 0), v),
    lambda v: A * v + (A - v) + A / (v + 9) + A**v + A % (v + 9),
    lambda v: ((A > 1) & (v > 2 * A)).float() * v + torch.round(v / 7, decimals=1),
    _in_place,
]


@pytest.mark.parametrize("f", SPELLINGS)
def test_values_and_gradients_are_pytorch_s(f):
    v = V.clone().requires_grad_()
    found, wanted = in_pytorch(v, f), f(v)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), v) for y in (found, wanted)))


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda v, a: torch.sum(v), TypeError, "looks at other elements"),
        (lambda v, a: torch.max(v, 0), TypeError, "use maximum"),
        (lambda v, a: torch.equal(v, a), TypeError, "looks at other elements"),
        (lambda v, a: functional.softmax(v, -1), TypeError, "looks at other elements"),
        (lambda v, a: functional.selu(v), TypeError, "has no selu"),
        (lambda v, a: functional.leaky_relu(v, a), TypeError, "negative_slope must be a number"),
        (lambda v, a: functional.gelu(v, approximate="fast"), TypeError, "approximate"),
        (lambda v, a: v.div(a, rounding_mode="up"), TypeError, "rounding_mode"),
        (lambda v, a: torch.exp(v, out=A), ValueError, "may not write"),
        (lambda v, a: v * functional.relu(a, inplace=True), ValueError, "may not write"),
        (lambda v, a: A.add_(v), ValueError, "may not write"),
        (lambda v, a: operator.iadd(A, v), ValueError, "may not write"),
        (lambda v, a: operator.iand(A > 0, v > 0), ValueError, "may not write"),
    ],
)
def test_refusals(f, error, words):
    with pytest.raises(error, match=words):
        post.function(f, A)


@pytest.mark.parametrize("run", [xnorm.elementwise, in_pytorch])
@pytest.mark.parametrize("seed", range(5))
def test_autograd_of_random_functions(run, seed):
    program = Program(seed)
    v, a, outside = leaves = [torch.tensor(one, requires_grad=True) for one in program.inputs]
    y = run(v, post.function(lambda v, a: program(v, a, outside), a))
    program.check(*(t.detach().numpy() for t in (y, *torch.autograd.grad(y.sum(), leaves))))


@pytest.mark.parametrize("run", [xnorm.elementwise, in_pytorch])
def test_an_untaken_branch_adds_nothing_to_second_derivatives(run):
    def f(v, a):
        return torch.where(v > 0.1, a * v.sqrt() * v.log(), v * v) + v.abs().sqrt().floor()

    inputs = [one.clone().requires_grad_() for one in (V.masked_fill(V == 0.5, 0) * 1.1, A)]

    def call(v, a):
        return run(v, post.function(f, a))

    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def _by_namespace(v, a):
    xp = v.__array_namespace__()
    inside = xp.logical_and(v > 0, xp.logical_not(v > 2))
    return xp.where(inside, xp.tanh(v) * xp.pi, xp.clip(xp.exp(xp.negative(a * v)), max=2.0))


def _by_operators(v, a):
    v *= 2
    left = a * v + (a - v) + a / (1 + v * v) + a**v + (a < v)
    return left + (v - a) / a + abs(v) ** a + v**3 + v % a + v // a + (v <= a) + post.gelu()(+v)


def _by_newer_operators(v, a):
    return -v * a * ((v > 0) & (v < a) | (-1 >= v))  # noqa: SIM300


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize(
    "f", [_by_namespace, _by_operators, *[_by_newer_operators] * (torch.__version__ >= "2.13")]
)
def test_torch_compile_makes_no_graph_break(f, outside):
    def call(x, a):
        return xnorm.layer_norm(x, post=(lambda v: f(v, a)) if outside else post.function(f, a))

    torch.compiler.reset()
    leaves = [one.clone().requires_grad_() for one in (V, A)]
    results = [run(*leaves) for run in (call, torch.compile(call, backend="eager", fullgraph=True))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in results))


def test_a_compiled_function_sees_each_new_number():
    def call(x, k):
        return xnorm.elementwise(x, lambda v: k * abs(v) ** k)

    compiled = torch.compile(call, backend="eager", fullgraph=True)
    for k in (0.5, 1.5, 2.0, 2.5, 3.0):
        torch.testing.assert_close(compiled(V, k), k * abs(V) ** k)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(A.clone())

    def forward(self, x):
        return xnorm.rms_norm(x, post=lambda v: v + torch.sin(self.alpha * v) ** 2 / self.alpha)


def test_an_exported_program_needs_no_function():
    file = io.BytesIO()
    torch.export.save(torch.export.export(Snake(), (V,)), file)
    v = functional.rms_norm(V + 1, (10,), eps=1e-6)
    torch.testing.assert_close(torch.export.load(file).module()(V + 1), v + (A * v).sin() ** 2 / A)


def test_a_module_takes_a_function_without_arrays():
    from xnorm.torch import LayerNorm

    step = post.function(lambda v, k: torch.where(v > 0, k * v.sqrt(), v / 2), 3)
    module = pickle.loads(pickle.dumps(LayerNorm(10, dtype=V.dtype, post=step)))
    x = V.clone().requires_grad_()
    v = functional.layer_norm(x, (10,))
    wanted = torch.where(v > 0, 3 * v.abs().sqrt(), v / 2)
    slope = torch.autograd.grad(wanted.sum(), x)
    for run in (module, torch.fx.symbolic_trace(nn.Sequential(module))):
        torch.testing.assert_close(y := run(x), wanted)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), slope)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return v.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def rounded_without_grad(v):
    with torch.no_grad():
        error = v.round() - v
    return v + error


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("f", [lambda v: StraightThrough.apply(v), rounded_without_grad])
def test_a_gradient_of_the_functions_own_is_refused(f, compiled):
    def call(x):
        return xnorm.elementwise(x, f)

    torch.compiler.reset()
    with pytest.raises(TypeError, match=r"would ignore torch\.no_grad\(\) or an autograd"):
        (torch.compile(call, backend="eager") if compiled else call)(V.clone().requires_grad_())


def test_a_function_that_breaks_the_graph_is_still_watched():
    def f(v):
        torch._dynamo.graph_break()
        return StraightThrough.apply(v)

    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(TypeError, match="would ignore"):
        torch.compile(lambda x: xnorm.elementwise(x, f), backend="eager")(V)


def test_dropout_within_a_function_is_a_step():
    torch.manual_seed(0)
    y = xnorm.elementwise(A.repeat(100), lambda v: functional.dropout(v * 2, 0.75))
    torch.testing.assert_close(y, (8 * A.repeat(100)).where(y != 0, 0))
    assert 0.7 < (y == 0).double().mean() < 0.8
    assert xnorm.elementwise(A, lambda v: nn.Dropout().eval()(v * 2)).equal(2 * A)


def test_dropout_within_a_compiled_module():
    steps = nn.Sequential(nn.ReLU(), nn.Dropout(0.5))
    torch.compiler.reset()
    call = torch.compile(lambda x: xnorm.elementwise(x, steps), backend="eager", fullgraph=True)
    assert set(call(torch.ones(100)).tolist()) == {0, 2}


def test_a_compiled_function_takes_a_tensor_as_it_was_at_its_use():
    def f(v):
        a = torch.ones(10)
        y = v * a
        a *= 2
        return y

    torch.compiler.reset()
    call = torch.compile(lambda x: xnorm.elementwise(x, f), backend="aot_eager", fullgraph=True)
    assert call(V).equal(V)


def test_a_tensor_may_not_change_once_it_is_used():
    factor = A.clone()
    with pytest.raises(ValueError, match="may not change an array that it has used"):
        xnorm.elementwise(V, lambda v: v * factor + v * factor.mul_(2))


@pytest.mark.parametrize(
    "step",
    [
        lambda: post.multiply(1 / np.sqrt(4)),
        lambda: lambda v: v * np.sqrt(0.25),
        lambda: lambda v: abs(v) * v.sign() * [0.5],
    ],
)
def test_a_compiled_step_takes_numpys_numbers(step):
    torch.compiler.reset()
    halved = torch.compile(lambda x: xnorm.elementwise(x, step()), backend="aot_eager")
    torch.testing.assert_close(halved(V), V / 2)
