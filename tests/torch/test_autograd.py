"""Derivatives of calls on PyTorch tensors, eagerly and under PyTorch's transforms and compiler."""

import functools
import itertools

import pytest

import xnorm
from xnorm import _generic, post
from xnorm._generic import nodes

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.thorough
F = torch.nn.functional
assert_close = torch.testing.assert_close

X, C, STATS = (2, 4, 3), (4,), (2, 4, 1)

KEPT = torch.tensor([[1, 1, 1], [1, 0, 1], [0, 0, 0], [1, 1, 0]], dtype=torch.bool)


def holed(x):
    return x.masked_fill(~KEPT.to(x.device), torch.nan)


def flat(result):
    if isinstance(result, tuple):
        return tuple(tensor for part in result if part is not None for tensor in flat(part))
    return (result,)


# A function of tensors, and their shapes.
CALLS = {
    "layer": (lambda x, w, b: xnorm.layer_norm(x, w, b, axis=1), X, C, C),
    "rms": (lambda x, w: xnorm.rms_norm(x, w, axis=1, weight_offset=1), X, C),
    "group": (lambda x, w, b: xnorm.group_norm(x, 2, w, b, post="silu"), X, C, C),
    "instance": (lambda x, b: xnorm.instance_norm(x, bias=b), X, C),
    "l2": (lambda x: xnorm.l2_normalize(x, return_norm=True), X),
    "add": (lambda x, r, w: xnorm.add_rms_norm(x, r, w, axis=1), X, X, C),
    "add_stats": (lambda x, r: xnorm.add_layer_norm(x, r, return_stats=True), X, X),
    "add_nothing": (lambda x: xnorm.add_layer_norm(x, None), X),
    "operand": (lambda x, g: xnorm.rms_norm(x, post=[post.multiply(g), "tanh"]), X, (4, 1)),
    "x_as_operand": (lambda x: xnorm.add_rms_norm(x, x, post=post.multiply(x)), X),
    "given": (
        lambda x, m, v: xnorm.layer_norm(x, mean=m, var=v.exp(), return_stats=True),
        *(X, STATS, (4, 1)),
    ),
    "pre": (
        lambda x, z, w: xnorm.layer_norm(x, w, axis=1, pre=post.gate(z), return_stats=True),
        *(X, X, C),
    ),
    "modulated": (
        lambda x, s, t: xnorm.rms_norm(
            x, pre=post.add(t), post=[post.modulate(s, t), post.less(s), post.add(x)]
        ),
        *(X, (2, 1, 3), (3,)),
    ),
    "batch": (lambda x, w, b: xnorm.batch_norm(x, w, b), X, C, C),
    "masked": (
        lambda x, w: xnorm.layer_norm(holed(x), w, where=KEPT.to(x.device), return_stats=True),
        X,
        (3,),
    ),
    "masked_gate": (
        lambda x, z: xnorm.rms_norm(x, where=KEPT.to(x.device), post=post.gate(holed(z))),
        X,
        X,
    ),
    "moments": (lambda x: xnorm.moments(holed(x), axis=(1, 2), correction=1, skip_nan=True), X),
    "l2_norm": (lambda x: xnorm.l2_norm(holed(x), axis=None, where=KEPT.to(x.device)), X),
    "z": (
        lambda x: xnorm.standardize(
            holed(x), axis=(1, 2), correction=1, skip_nan=True
        ).nan_to_num(),
        X,
    ),
    "softmax": (lambda x, w: xnorm.softmax(x, axis=1, pre=post.multiply(w)), X, (3,)),
    "backward": (lambda dy, x, w: xnorm.layer_norm_backward(dy, x, w, axis=1), X, X, C),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def leaves(request):
    """Makes random tensors that require grad."""
    torch.manual_seed(0)

    def make(*shapes, dtype=torch.float64):
        options = {"dtype": dtype, "device": request.param, "requires_grad": True}
        return [torch.randn(shape, **options) for shape in shapes]

    return make


def results_and_gradients(function, inputs):
    outputs = flat(function(*inputs))
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), inputs)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(leaves, name, monkeypatch):
    """Both run on the kernels."""
    monkeypatch.delattr(_generic, "evaluate")
    monkeypatch.delattr(nodes, "_Evaluation")
    function, *shapes = CALLS[name]
    inputs = leaves(*shapes)

    def outputs(*tensors):
        return flat(function(*tensors))

    assert all(y.requires_grad for y in outputs(*inputs))
    assert torch.autograd.gradcheck(outputs, inputs)
    assert torch.autograd.gradgradcheck(outputs, inputs, fast_mode=True)


@pytest.mark.parametrize("way", ["compiled", "replayed"])
def test_recorded_gradients_of_statistics_stay_on_the_kernels(leaves, way, monkeypatch):
    def function(x, weights):
        return xnorm.moments(x.mT, weights=weights * weights)

    def gradients(*inputs, **options):
        return torch.autograd.grad(sum(function(*inputs)).sin().sum(), inputs, **options)

    monkeypatch.delattr(_generic, "evaluate")
    monkeypatch.delattr(nodes, "_Evaluation")
    inputs = leaves(X, 4)
    if way == "compiled":
        pair = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"), function
    else:
        pair = (
            make_fx(lambda x, w: gradients(x, w))(*inputs),
            functools.partial(gradients, create_graph=True),
        )
    assert_close(*(results_and_gradients(f, inputs) for f in pair))


def test_forward_mode_and_batched_gradients(leaves):
    function, *shapes = CALLS["layer"]
    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, leaves(*shapes), **checks)


def test_training_stays_on_the_kernels_and_uses_the_saved_statistics(leaves, monkeypatch):
    monkeypatch.delattr(_generic, "evaluate")
    x, weight, dy = leaves((6, 40), 40, (6, 40), dtype=torch.bfloat16)
    y, stats = xnorm.layer_norm(x, weight, return_stats=True)
    gradients = torch.autograd.grad(y, [x, weight], dy, retain_graph=True)
    with torch.no_grad():
        expected = xnorm.layer_norm_backward(dy, x, weight, stats=stats)
    assert_close(gradients, expected[:2], rtol=0, atol=0)
    stats.rstd.data *= 2
    assert not torch.equal(torch.autograd.grad(y, x, dy)[0], expected.dx)


def test_operand_gradients_come_from_the_kernels(leaves, monkeypatch):
    def by_pytorch(x, z, scale, shift):
        return F.layer_norm(x * F.silu(z), [3]) * (1 + scale) + shift

    def fused(x, z, scale, shift):
        return xnorm.layer_norm(x, pre=post.gate(z), post=post.modulate(scale, shift))

    monkeypatch.delattr(_generic, "evaluate")
    inputs = leaves(X, X, (2, 1, 3), (2, 1, 3))
    assert_close(results_and_gradients(fused, inputs), results_and_gradients(by_pytorch, inputs))


@pytest.mark.parametrize("way", ["eager", "subclass", "compiled"])
def test_batch_norm_trains_and_updates_as_pytorch_does(leaves, way):
    class Tagged(torch.Tensor):
        pass

    def ours(x, weight, bias):
        x = x.as_subclass(Tagged) if way == "subclass" else x
        return xnorm.batch_norm(x, weight, bias, running=tuple(running[0]), momentum=0.3)

    def theirs(x, weight, bias):
        return F.batch_norm(x, *running[1], weight, bias, training=True, momentum=0.3)

    inputs = leaves(X, C, C)
    running = [[torch.ones_like(inputs[1]) for _ in range(2)] for _ in range(2)]
    step = torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours
    for _ in range(2):
        assert_close(results_and_gradients(step, inputs), results_and_gradients(theirs, inputs))
    assert_close(*running)
    assert not any(tensor.requires_grad for tensor in running[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_buffers_are_written_without_grad(leaves, compiled):
    def step(x, weight, var, dweight):
        _, stats = xnorm.rms_norm(x, weight, return_stats=True, stats_out=(None, var, None))
        xnorm.rms_norm_backward(
            x, x, weight, stats=stats, grads_out=(dweight, None), accumulate=True
        )

    x, weight = leaves(X, 3)
    var, dweight = x.new_zeros(STATS), x.new_ones(3, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"stats_out\.var must be None while an argument requires"):
        step(x, weight, var, dweight)
    with torch.no_grad():
        (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)(
            x, weight, var, dweight
        )
        assert_close(var, x.square().mean(-1, keepdim=True))
        assert_close(dweight, 1 + xnorm.rms_norm_backward(x, x, weight).dweight.float())


def test_export_with_rows_that_depend_on_the_data():
    class Kept(torch.nn.Module):
        def forward(self, x, keep, weight):
            rows = x[keep]
            y, total = xnorm.add_rms_norm(self.norm(rows), rows, weight, post=post.gate(rows))
            return xnorm.group_norm(y, 2, weight), total

    model, x, weight = Kept(), torch.randn(6, 8), torch.randn(8)
    model.norm = xnorm.torch.LayerNorm(8)
    program = torch.export.export(model, (x, x[:, 0] > -9, weight))
    for form in (program, program.run_decompositions()):
        for rows in (0, 1, 4):
            inputs = (x, torch.arange(6) < rows, weight)
            assert_close(form.module()(*inputs), model(*inputs))


def test_each_gradient_has_its_inputs_dtype(leaves):
    (x,), (residual, weight) = leaves(X, dtype=torch.bfloat16), leaves(X, 3, dtype=torch.float32)
    _, actual = results_and_gradients(xnorm.add_rms_norm, [x, residual, weight])
    _, expected = results_and_gradients(
        lambda x, r, w: (F.rms_norm(x + r, [3], w, 1e-6).bfloat16(), x + r), [x, residual, weight]
    )
    assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_total_is_differentiable_beside_an_int8_result(leaves):
    x, residual = leaves(X, X)
    y, total = xnorm.add_rms_norm(x, residual, dtype=torch.int8)
    assert not y.requires_grad
    assert_close(torch.autograd.grad(total.sum(), [x, residual]), [torch.ones_like(x)] * 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_of_a_dynamic_scales_results_only_the_total_has_a_gradient(leaves, compiled):
    def step(x, weight):
        return xnorm.add_rms_norm(x, x, weight, dtype=torch.float8_e4m3fn, dynamic_scale=32)

    x, weight = leaves((3, 64), 64, dtype=torch.float32)
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    y, total, scales = step(x, weight)
    restored = y.float() * scales.repeat_interleave(32, -1)
    assert_close(restored, F.rms_norm(x, [64], weight), rtol=2**-4, atol=1e-4)
    assert_close(torch.autograd.grad(total.sum(), x)[0], torch.full_like(x, 2))
    for place, leaf in itertools.product([0, 2], [x, weight]):
        with pytest.raises(RuntimeError, match="add_rms_norm: y and its scales have no derivative"):
            torch.autograd.grad(step(x, weight)[place].float().sum(), leaf)


@pytest.mark.parametrize("way", ["eager", "compiled", "vmap", "dual"])
def test_a_list_of_tensors_is_refused(leaves, way):
    def step(x, a, b):
        return xnorm.rms_norm(x, [a, b])

    def nested(x, a, b):
        return xnorm.rms_norm(x, post=post.add([(1.0, b)]))

    x, a, b = leaves((2, 2), (), ())
    wrap = {
        "compiled": functools.partial(torch.compile, backend="aot_eager"),
        "vmap": functools.partial(torch.vmap, in_dims=(0, None, None)),
        "dual": lambda f: lambda *inputs: torch.func.jvp(f, inputs, inputs),
    }.get(way, lambda f: f)
    for function in (step, nested):
        with pytest.raises(TypeError, match="must be a tensor, or hold numbers, got a sequence of"):
            wrap(function)(x, a, b)


def test_pytorchs_order_of_arguments_is_refused_when_compiled(leaves):
    def function(x, weight):
        return xnorm.layer_norm(x, x.shape[-1:], weight)

    with pytest.raises(TypeError, match="normalized_shape"):
        torch.compile(function, backend="aot_eager")(*leaves(X, 3))


@pytest.mark.parametrize("outer", ["grad", "jvp"])
def test_out_is_refused_where_only_an_outer_transform_takes_a_derivative(outer):
    def function(x):
        return torch.vmap(lambda h: xnorm.rms_norm(h, out=h))(x * 2).sum()

    x = torch.randn(2, 3)
    with pytest.raises(ValueError, match="out must be None while an argument requires grad or has"):
        torch.func.grad(function)(x) if outer == "grad" else torch.func.jvp(function, (x,), (x,))


@pytest.mark.parametrize("way", ["decomposed", "make_fx"])
def test_a_recorded_model_trains(way):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)

        def forward(self, x):
            return x + self.linear(xnorm.layer_norm(x, self.norm.weight, self.norm.bias))

    def gradients(module, owner):
        leaves = [x, owner.norm.weight, owner.norm.bias]
        return torch.autograd.grad(module(x).sin().sum(), leaves)

    model, x = Block(), torch.randn(3, 8, requires_grad=True)
    expected = gradients(lambda x: x + model.linear(model.norm(x)), model)
    if way == "make_fx":
        graph = make_fx(model)(x)
    else:
        graph = torch.export.export(model, (x,)).run_decompositions().module()
    assert "xnorm.norm_kernel" in graph.code
    assert_close(gradients(graph, model if way == "make_fx" else graph), expected)


def test_gradient_that_has_no_memory(leaves):
    (x,) = leaves(X)
    (dx,) = torch.autograd.grad(xnorm.layer_norm(x).sgn().sum(), x)
    assert not dx.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_result_may_be_changed_in_place(leaves, dtype):
    inputs = leaves((6, 40), dtype=dtype)
    assert_close(
        results_and_gradients(lambda x: xnorm.layer_norm(x).relu_(), inputs),
        results_and_gradients(lambda x: xnorm.layer_norm(x).relu(), inputs),
    )


def test_out_needs_no_grad_and_counts_as_a_change(leaves):
    x, weight = leaves(X, 3)
    x = x.detach()
    y = xnorm.layer_norm(x, weight)
    with pytest.raises(ValueError, match="out must be None while an argument requires grad"):
        xnorm.layer_norm(x, weight, out=x)
    with torch.no_grad():
        xnorm.layer_norm(x, weight, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_checkpointing(leaves):
    function, *shapes = CALLS["operand"]
    inputs = leaves(*shapes)

    def recomputed(*tensors):
        return torch.utils.checkpoint.checkpoint(function, *tensors, use_reentrant=False)

    assert_close(results_and_gradients(recomputed, inputs), results_and_gradients(function, inputs))


def test_functions_ignore_autocast(leaves):
    (x,) = leaves((6, 40), dtype=torch.bfloat16)
    with torch.autocast(x.device.type):
        assert xnorm.layer_norm(x).dtype == torch.bfloat16


@pytest.mark.parametrize("transform", ["jacrev", "jacfwd", "hessian"])
def test_torch_func_agrees_with_pytorch_even_on_a_constant_row(leaves, transform):
    x, weight = (tensor.detach() for tensor in leaves((3, 4), 4))
    x[1] = 0

    def by_definition(row):
        return (row - row.mean()) / (row.var(correction=0) + 1e-5).sqrt() * weight

    actual, expected = (
        torch.func.vmap(getattr(torch.func, transform)(function))(x)
        for function in (lambda row: xnorm.layer_norm(row, weight), by_definition)
    )
    assert_close(actual, expected)


def test_opcheck(leaves):
    xnorm.layer_norm(torch.ones(2))  # registers the operators
    x, residual, weight = leaves((4, 2, 3), (4, 2, 3), 3, dtype=torch.float32)
    x = x.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    options = (
        repr(("add_layer_norm", ("post", ((post.relu().expression, (False,)),)))),
        [1e-5, 0.0, 0.5],
    )
    torch.library.opcheck(
        torch.ops.xnorm.norm.default, ([x, residual, weight, None, None, None], *options)
    )
    x, dy, weight = x.detach(), residual.detach(), weight.detach()
    options = repr(("layer_norm_backward", ("param_grads", True))), [1e-5, 0.0]
    tensors = [x, dy, weight, None, None, None, None, dy, None, None, None]
    torch.library.opcheck(torch.ops.xnorm.norm_kernel.default, (tensors, *options))
    options = repr(("l2_norm",)), [0.0, 0.0], "norm_out", "x"
    torch.library.opcheck(torch.ops.xnorm.norm_gradients.default, ([x, dy[..., :1]], *options))


@pytest.mark.parametrize("scalars", [[], [1e-5, 0.0, 1.0]])
def test_the_operator_counts_its_scalars(scalars):
    xnorm.layer_norm(x := torch.ones(2))
    with pytest.raises(ValueError, match="scalars must hold eps, weight_offset, got"):
        torch.ops.xnorm.norm([x, *[None] * 5], "('layer_norm',)", scalars)


@pytest.mark.parametrize(
    "request_",
    [
        "('layer_norm'",
        "('power_norm',)",
        "('layer_norm', ('later_option', 1))",
        "('layer_norm', ('post', (('|exit v|t0', ()),)))",
        "print('layer_norm')",
    ],
)
def test_a_damaged_operator_is_refused(request_):
    xnorm.layer_norm(x := torch.ones(2))
    with pytest.raises(ValueError, match="an exported call is damaged, or comes from a later"):
        torch.ops.xnorm.norm([x, *[None] * 5], request_, [1e-5, 0.0])


def test_a_compiled_call_takes_numbers_that_change(leaves):
    def function(x, number):
        y = xnorm.layer_norm(x, eps=number, post=post.relu(number))
        return xnorm.standardize(y, correction=number)

    compiled, (x,) = torch.compile(function, fullgraph=True, backend="aot_eager"), leaves(X)
    for number in (0.25, 0.5, 1, 2):
        assert_close(compiled(x, number), function(x, number))


def test_one_compiled_graph_serves_every_shape(leaves):
    def block(x, residual, weight):
        y, total = xnorm.add_rms_norm(x, residual, weight, post=["silu", post.add(2.0)])
        return xnorm.layer_norm(y.mT, axis=(1, 2), dtype=torch.float32), total

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((2, 5, 8), "default"), ((3, 7, 12), "fail_on_recompile")]:
        inputs = leaves(shape, shape, shape[-1])
        with torch.compiler.set_stance(stance):
            actual = results_and_gradients(compiled, inputs)
        assert_close(actual, results_and_gradients(block, inputs))


@pytest.mark.parametrize("name", ["operand", "pre", "masked", "moments", "l2_norm"])
def test_compiled_operand_gets_its_gradient(leaves, name):
    function, *shapes = CALLS[name]
    compiled, inputs = torch.compile(function, fullgraph=True, backend="aot_eager"), leaves(*shapes)
    assert_close(results_and_gradients(compiled, inputs), results_and_gradients(function, inputs))


def test_compiled_in_place(leaves):
    def update(x, residual):
        xnorm.add_layer_norm(x, residual, [1, 2, 3], out=x, residual_out=residual)

    actual = [tensor.detach() for tensor in leaves(X, X)]
    expected = xnorm.add_layer_norm(*actual, [1, 2, 3])
    torch.compile(update, fullgraph=True, backend="aot_eager")(*actual)
    assert_close(tuple(actual), expected)


def test_inductor_accepts_the_strides_of_the_results(leaves):
    def function(x, weight):
        return xnorm.group_norm(x.mT, 3, weight), xnorm.l2_norm(x.mT)

    inputs = leaves(X, 3)
    compiled = torch.compile(function, fullgraph=True)
    assert_close(results_and_gradients(compiled, inputs), results_and_gradients(function, inputs))
