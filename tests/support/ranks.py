"""The checks of tests/torch/test_distributed.py, which each of two gloo ranks runs."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

import xnorm.torch
from tests.support import product, two_ranks, ways_torch
from tests.support.modules import converted, randomized
from tests.support.plain_functions import SHAPES, bias_norm, regrouped, response_norm
from xnorm import _generic, post
from xnorm._core.plan import Plan

R, P = Replicate(), Partial()


@functools.cache
def line_of_ranks():
    return init_device_mesh("cpu", (2,))


class OnKernels:
    """Fails unless plans ran this many times within it, and the generic path did not."""

    def __init__(self, count):
        self.count = count
        self.spies = [
            mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            for owner, name in [(Plan, "run"), (_generic, "evaluate")]
        ]

    def __enter__(self):
        self.mocks = [spy.start() for spy in self.spies]

    def __exit__(self, error, *_):
        mock.patch.stopall()
        counts = [one.call_count for one in self.mocks]
        assert error or counts == [self.count, 0], counts


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare(mesh, function, shapes, placements, gradients, run=None, plans=2):
    """Against whole tensors, with no communication, and with these placements of the gradients."""
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    shards = [distribute_tensor(t, mesh, [p]) for t, p in zip(tensors, placements, strict=True)]
    y, dy = function(*tensors), torch.randn(shapes[0], dtype=torch.float64)
    dy_shard = distribute_tensor(dy, mesh, placements[:1])
    with OnKernels(plans), CommDebugMode() if run is None else mock.MagicMock() as traffic:
        y_shard = (run or function)(*shards)
        found = torch.autograd.grad(y_shard, shards, dy_shard)
    assert run or traffic.get_total_counts() == 0
    assert [t.placements[0] for t in (y_shard, *found)] == [placements[0], *gradients]
    assert_close(list(map(whole, (y_shard, *found))), [y, *torch.autograd.grad(y, tensors, dy)])


def data_parallel(mesh):
    for rows in (4, 5, 1):
        shapes = [(rows, 3, 8), (8,), (8,)]
        compare(mesh, xnorm.layer_norm, shapes, [Shard(0), R, R], [Shard(0), P, P])


def sequence_parallel_with_steps(mesh):
    def function(x, weight, z, scale):
        return xnorm.rms_norm(x, weight, post=[post.gate(z), post.multiply(scale)])

    shapes, by_token = [(2, 6, 8), (8,), (2, 6, 8), (2, 1, 8)], Shard(1)
    compare(mesh, function, shapes, [by_token, R, by_token, R], [by_token, P, by_token, P])


def head_parallel(mesh):
    for weight, placement, gradient in [((8,), R, P), ((4, 8), Shard(0), Shard(0))]:
        shapes = [(2, 3, 4, 8), weight]
        compare(mesh, xnorm.rms_norm, shapes, [Shard(2), placement], [Shard(2), gradient])


def groups_and_channels(mesh):
    shapes, placements = [(2, 8, 5), (8,)], [Shard(1), Shard(0)]
    for function in (lambda x, w: xnorm.group_norm(x, 4, w), xnorm.instance_norm, xnorm.batch_norm):
        compare(mesh, function, shapes, placements, placements)


def given_statistics_need_no_exchange(mesh):
    def function(x, weight, mean):
        return xnorm.batch_norm(x, weight, mean=mean, var=mean * mean + 1)

    tensors = [torch.randn(shape, requires_grad=True) for shape in [(5, 3, 4), (3,), (3,)]]
    x, *others = (
        distribute_tensor(t, mesh, [p]) for t, p in zip(tensors, [Shard(0), R, R], strict=True)
    )
    with OnKernels(1), CommDebugMode() as traffic:
        y = function(x, *others)
    assert traffic.get_total_counts() == 0
    found = torch.autograd.grad(whole(y).sin().sum(), [x, *others])
    expected = torch.autograd.grad(function(*tensors).sin().sum(), tensors)
    assert_close(list(map(whole, found)), list(expected))


def a_weight_that_broadcasts(mesh):
    def function(x, weight):
        return xnorm.layer_norm(x, weight, axis=(0, 1))

    compare(mesh, function, [(4, 3, 8), (8,)], [Shard(2), Shard(0)], [Shard(2), Shard(0)])


def compiled(mesh):
    run = torch.compile(lambda *a: xnorm.layer_norm(*a), fullgraph=True, backend="aot_eager")
    compare(mesh, xnorm.layer_norm, [(4, 8), (8,)], [Shard(0), R], [Shard(0), P], run)
    across = [Shard(1), Shard(0)]
    compare(mesh, xnorm.layer_norm, [(4, 8), (8,)], across, across, run, plans=4)


def statistics_and_backward_functions(mesh):
    x, dy, weight = torch.randn(5, 8), torch.randn(5, 8), torch.randn(8)
    x_shard, dy_shard = (distribute_tensor(t, mesh, [Shard(0)]) for t in (x, dy))
    sharded_weight = distribute_tensor(weight, mesh, [Shard(0)])
    with OnKernels(2):
        y, stats = xnorm.layer_norm(x_shard, sharded_weight, return_stats=True)
        dx, dweight, _ = xnorm.layer_norm_backward(dy_shard, x_shard, sharded_weight, stats=stats)
    expected, whole_stats = xnorm.layer_norm(x, weight, return_stats=True)
    assert_close(list(map(whole, (y, *stats))), [expected, *whole_stats])
    assert_close((whole(dx), whole(dweight)), xnorm.layer_norm_backward(dy, x, weight)[:2])


def masks_statistics_and_scales(mesh):
    x, where = torch.randn(3, 6, 64), torch.rand(6, 64) < 0.5
    x_shard, where_shard = (
        distribute_tensor(x, mesh, [Shard(1)]),
        distribute_tensor(where, mesh, [R]),
    )
    for count, call in [
        (1, lambda x, where: xnorm.moments(x, axis=(0, 2), where=where)),
        (2, lambda x, where: [xnorm.l2_norm(x, axis=0), xnorm.standardize(x, where=where)]),
        (1, lambda x, _: xnorm.rms_norm(x, dtype=torch.int8, dynamic_scale=32)),
    ]:
        with OnKernels(count):
            found = call(x_shard, where_shard)
        assert_close(list(map(whole, found)), list(call(x, where)))


def partial_sums_are_added_first(mesh):
    x = torch.randn(2, 4, 8)
    with OnKernels(1):
        y = xnorm.rms_norm(DTensor.from_local(x[dist.get_rank()], mesh, [P]))
    assert_close(whole(y), xnorm.rms_norm(x.sum(0)))


def collectives(traffic):
    counts = traffic.get_comm_counts().items()
    return {str(operator).rpartition(".")[2]: count for operator, count in counts if count}


GATHER, SUM = {"all_gather_into_tensor": 1}, {"all_reduce": 1}


def slices_that_span_ranks(mesh):
    """Moments are gathered and projections summed, and nothing else moves."""

    def gated(x, w, z):
        return xnorm.layer_norm(x, w, pre=post.gate(z), post="silu")

    width, first = Shard(2), Shard(0)
    for function, shapes, placements, gradients in [
        (xnorm.layer_norm, [(2, 6, 8), (8,), (8,)], [width, first, first], None),
        (xnorm.rms_norm, [(3, 5, 7), (7,)], [width, first], None),
        (xnorm.l2_normalize, [(1, 8)], [Shard(1)], None),
        (lambda x: xnorm.standardize(x, correction=1), [(2, 7)], [Shard(1)], None),
        (gated, [(2, 3, 7), (7,), (2, 3, 7)], [width, first, width], None),
        (lambda *a: sum(xnorm.add_rms_norm(*a)), [(2, 3, 8)] * 2, [width, width], None),
        (xnorm.batch_norm, [(5, 3, 5), (3,)], [first, R], [first, P]),
        (lambda x, w: xnorm.group_norm(x, 3, w), [(2, 6, 5), (6,)], [width, R], [width, P]),
    ]:
        tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        shards = [distribute_tensor(t, mesh, [p]) for t, p in zip(tensors, placements, strict=True)]
        expected, dy = function(*tensors), torch.randn(shapes[0], dtype=torch.float64)
        dy_shard = distribute_tensor(dy, mesh, placements[:1])
        with OnKernels(2), CommDebugMode() as forward:
            y = function(*shards)
        with OnKernels(2), CommDebugMode() as backward:
            found = torch.autograd.grad(y, shards, dy_shard)
        assert (collectives(forward), collectives(backward)) == (GATHER, SUM)
        assert [t.placements[0] for t in (y, *found)] == [placements[0], *(gradients or placements)]
        wanted = [expected, *torch.autograd.grad(expected, tensors, dy)]
        assert_close(list(map(whole, (y, *found))), wanted)


def slices_that_span_ranks_at_extremes(mesh):
    x, dy = torch.randn(2, 5, 16)
    x[0] += 1e6
    x[1] *= 1e37
    x[2] *= 1e-30
    x[3, :8] = 0
    where = torch.ones(5, 16, dtype=torch.bool)
    where[3, 8:] = where[4, :8] = False
    x_shard, dy_shard, mask = (distribute_tensor(t, mesh, [Shard(1)]) for t in (x, dy, where))
    y = xnorm.layer_norm(x_shard, where=mask, eps=0.0)
    dx = xnorm.layer_norm_backward(dy_shard, x_shard, where=mask, eps=0.0).dx
    exact = xnorm.layer_norm_backward(dy.double(), x.double(), where=where, eps=0.0).dx
    size = exact.abs().amax(1, keepdim=True).clamp_min(1e-300)
    assert_close(whole(y), xnorm.layer_norm(x.double(), where=where, eps=0.0).float())
    assert_close((whole(dx) / size).float(), (exact / size).float())


def a_rank_with_no_samples(mesh):
    x, weight = torch.randn(1, 3, 5, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    arrays = [x.requires_grad_(), weight.requires_grad_(), torch.zeros(3), torch.ones(3)]
    placements = [Shard(0), R, R, R]
    shards = [distribute_tensor(t, mesh, [p]) for t, p in zip(arrays, placements, strict=True)]

    def step(x, weight, *running):
        y = whole(xnorm.batch_norm(x, weight, running=running))
        return [y, *map(whole, (*torch.autograd.grad(y.sin().sum(), (x, weight)), *running))]

    assert_close(step(*shards), step(*arrays))


def slices_that_are_brought_together(mesh):
    """The stages cannot take groups that ranks share unevenly, nor a scale over the cut."""
    x, weight = torch.randn(2, 6, 64), torch.randn(6)
    for cut, call in [
        (1, lambda x, w: [xnorm.group_norm(x, 3, w)]),
        (2, lambda x, _: xnorm.rms_norm(x, dtype=torch.int8, dynamic_scale=True)),
    ]:
        shards = distribute_tensor(x, mesh, [Shard(cut)]), distribute_tensor(weight, mesh, [R])
        with OnKernels(1):
            found = call(*shards)
        assert found[0].placements == (Shard(cut),)
        assert_close(list(map(whole, found)), list(call(x, weight)))


def dropout_is_that_of_the_whole_array(mesh):
    x, step = torch.randn(3, 4, 5), post.dropout(0.5, 3)
    calls = [
        lambda x: xnorm.elementwise(x, step),
        lambda x: xnorm.group_norm(x, 2, pre=step, post=step),
        lambda x: xnorm.add_rms_norm(x, x, pre=step)[0],
    ]
    square = init_device_mesh("cpu", (1, 2))
    for cut in range(3):
        for on, placements in [(mesh, [Shard(cut)]), (square, [Shard(cut)] * 2)]:
            for call in calls:
                assert_close(whole(call(distribute_tensor(x, on, placements))), call(x))


def ranks_agree_on_a_drawn_seed(mesh):
    def dropping(x):
        return xnorm.elementwise(x, post.dropout(0.5))

    torch.manual_seed(dist.get_rank())
    x = distribute_tensor(torch.ones(200, requires_grad=True), mesh, [R])
    for run in (dropping, torch.compile(dropping, fullgraph=True, backend="aot_eager")):
        y = run(x)
        both = DTensor.from_local(y.to_local().detach()[None], mesh, [Shard(0)]).full_tensor()
        assert_close(both[0], both[1])
        assert_close(torch.autograd.grad(y.sum(), x)[0].to_local(), both[0])
        assert not torch.equal(run(x).to_local(), both[0])


def block_formats(mesh):
    x = torch.randn(4, 64)
    options = {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e4m3fn", "dynamic_scale": 16}
    expected = xnorm.rms_norm(x, out=torch.empty(4, 32, dtype=torch.uint8), **options)
    for cut in (0, 1):
        shard = distribute_tensor(x, mesh, [Shard(cut)])
        out = distribute_tensor(torch.zeros(4, 32, dtype=torch.uint8), mesh, [Shard(cut)])
        y, scales = xnorm.rms_norm(shard, out=out, **options)
        assert_close((whole(y), whole(scales.float())), (expected[0], expected[1].float()))
    with pytest.raises(ValueError, match="scale_layout must be None for a DTensor"):
        xnorm.rms_norm(shard, out=out, scale_layout="128x4", **options)


def a_whole_weight_gets_a_whole_gradient(mesh):
    x, weight = torch.randn(4, 6, 3), torch.randn(4, 1, requires_grad=True)
    for cut, placement in [(0, R), (1, P)]:
        shards = distribute_tensor(x, mesh, [Shard(cut)]), distribute_tensor(weight, mesh, [R])
        found, expected = (
            torch.autograd.grad(whole(xnorm.layer_norm(*a, axis=(0, 1))).sin().sum(), a[1])[0]
            for a in (shards, (x, weight))
        )
        assert found.placements == (placement,)
        assert_close(whole(found), expected)


def modules_whose_width_is_sharded(mesh):
    def step(module, x):
        (y := whole(module(x.requires_grad_()))).sin().sum().backward()
        return [y, *(whole(t.grad) for t in (x, *module.parameters()))]

    for theirs in (nn.LayerNorm(8), nn.LayerNorm(8, bias=False), nn.RMSNorm(8)):
        theirs, x = randomized(theirs).double(), torch.randn(2, 6, 8, dtype=torch.float64)
        ours = distribute_module(converted(theirs), mesh)
        assert_close(step(ours, distribute_tensor(x, mesh, [Shard(2)])), step(theirs, x))


def under_torch_func(mesh):
    x = torch.randn(2, 6, 8, dtype=torch.float64)
    for norm in (xnorm.layer_norm, xnorm.rms_norm):
        gradient = torch.func.grad(lambda x, norm=norm: norm(x, eps=0.5).sin().sum())
        assert_close(whole(gradient(distribute_tensor(x, mesh, [Shard(2)]))), gradient(x))


def a_buffer_is_added_to_once(mesh):
    x, dy, weight = torch.randn(4, 8), torch.randn(4, 8), torch.randn(8)
    buffer = distribute_tensor(torch.ones(8), mesh, [R])
    shards = [distribute_tensor(t, mesh, [Shard(0)]) for t in (dy, x, weight)]
    with OnKernels(1):
        xnorm.rms_norm_backward(*shards, grads_out=(buffer, None), accumulate=True)
    assert_close(whole(buffer), 1 + xnorm.rms_norm_backward(dy, x, weight).dweight)


def plain_tensors_beside_a_dtensor(mesh):
    x = torch.randn(4, 8)
    shard = distribute_tensor(x, mesh, [Shard(0)])
    y = xnorm.rms_norm(shard, post=post.add(torch.tensor(2.0)))
    assert_close(whole(y), xnorm.rms_norm(x) + 2)
    with pytest.raises(TypeError, match="weight must be a DTensor, as x is"):
        xnorm.rms_norm(shard, x[0])
    with pytest.raises(TypeError, match="x must be a DTensor, as weight is"):
        xnorm.rms_norm(x, shard)


def compare_twice(mesh, ours, plain, shapes, placement):
    """Compare the values, the gradients and second derivatives with those of whole tensors."""

    def derivatives(f, *tensors):
        y = f(*tensors)
        first = torch.autograd.grad(y, tensors, y.detach(), create_graph=True)
        return [y, *first, *torch.autograd.grad(first[0], tensors[0], tensors[0].detach())]

    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    shards = [distribute_tensor(t, mesh, [R if i else placement]) for i, t in enumerate(tensors)]
    found = derivatives(ours, *shards)
    assert [t.placements for t in found[1:-1]] == [t.placements for t in shards]
    assert_close(list(map(whole, found)), derivatives(plain, *tensors))


def defined_functions(mesh):
    for placement, shape in [(Shard(0), (3, 7)), (Shard(1), (3, 7)), (Shard(0), (1, 7))]:
        for name in ("softmax", "logsumexp"):
            ours, plain = getattr(xnorm, name), functools.partial(getattr(torch, name), dim=-1)
            compare_twice(mesh, ours, plain, [shape], placement)


def a_softmax_across_ranks_exchanges_only_summaries(mesh):
    x, steps = 100 * torch.randn(3, 7), {"post": post.dropout(0.5, 3)}
    shard = distribute_tensor(x, mesh, [Shard(1)])
    with CommDebugMode() as traffic:
        xnorm.softmax(shard, **steps)
    with OnKernels(2):
        y = xnorm.softmax(shard, **steps)
    assert (collectives(traffic), y.placements) == (GATHER, shard.placements)
    assert_close(whole(y), xnorm.softmax(x, **steps))


def fused_functions(mesh):
    for f, axis in [(bias_norm, 0), (bias_norm, 2), (response_norm, 1), (regrouped, 2)]:
        compare_twice(mesh, xnorm.fuse(f), f, SHAPES[f], Shard(axis))
    x = distribute_tensor(torch.ones(SHAPES[bias_norm][0]), mesh, [Shard(0)])
    with pytest.raises(TypeError, match="argument 1 must be a DTensor"):
        xnorm.fuse(bias_norm)(x, torch.ones(6), torch.ones(()))


def groups_are_refused(mesh):
    x = distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])
    for by in [0, 1, 0, 1], [0, None, 0, 1]:
        for call in [
            functools.partial(xnorm.softmax, x, axis=0),
            functools.partial(xnorm.softmax, x, axis=0, out=x.clone()),
            functools.partial(xnorm.logsumexp_backward, x[:2], x, axis=0),
            functools.partial(xnorm.fuse(lambda v: v - v.mean(0)), x),
        ]:
            with pytest.raises(TypeError, match="by does not take a DTensor"):
                call(by=by)


def two_dimensional_mesh(_):
    mesh, x = init_device_mesh("cpu", (1, 2)), torch.randn(2, 6, 8).transpose(0, 1)
    shard = distribute_tensor(x.transpose(0, 1), mesh, [Shard(0), Shard(1)]).transpose(0, 1)
    with OnKernels(1):
        y = xnorm.l2_normalize(shard)
    assert (y.placements, y.stride()) == (shard.placements, shard.stride())
    assert_close(whole(y), xnorm.l2_normalize(x))
    for axis in (0, 1):
        assert_close(whole(xnorm.logsumexp(shard, axis=axis)), x.logsumexp(axis))


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.gain


def network():
    return randomized(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4), nn.Linear(4, 8), Custom()))


def assert_same_gradients(ours, theirs):
    gradients = [[whole(p.grad) for p in model.parameters()] for model in (ours, theirs)]
    assert_close(*gradients)


def tensor_parallel_model(mesh):
    theirs, x = network().double(), torch.randn(2, 6, 8, dtype=torch.float64)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
        "3": SequenceParallel(use_local_output=True),
    }
    ours = parallelize_module(converted(theirs), mesh, plan)
    with OnKernels(4):
        ours(x.chunk(2, 1)[dist.get_rank()]).sin().sum().backward()
    theirs(x).sin().sum().backward()
    assert_same_gradients(ours, theirs)


def fsdp2(mesh):
    for convert_first in (True, False):
        theirs, x = network().double(), torch.randn(2, 3, 8, dtype=torch.float64)
        ours = converted(theirs) if convert_first else copy.deepcopy(theirs)
        for module in (ours[0], ours[3], ours):
            fully_shard(module, mesh=mesh)
        assert convert_first or xnorm.torch.replace_norms(ours, detect=True) == 2
        with OnKernels(4):
            ours(x[dist.get_rank()]).sin().mean().backward()
        theirs(x).sin().mean().backward()
        assert_same_gradients(ours, theirs)
        assert xnorm.torch.restore_norms(ours) == 2
        with OnKernels(0):
            assert_close(ours(x), theirs(x))


def on_shards(cut, derive, row):
    """The inputs of x's shape are cut along this axis, and the others are on both ranks."""
    mesh = line_of_ranks()

    def place(t):
        return distribute_tensor(t, mesh, [Shard(cut) if t.shape == product.SHAPE else R])

    return derive(row, row.bound(), place=place)


WAYS = {}
for name, cut, derive in [
    ("cut by sample", 0, ways_torch.trained),
    ("cut by channel", 1, ways_torch.trained),
    ("cut along the width", 2, ways_torch.trained),
    ("cut along the width, double backward", 2, ways_torch.twice),
]:
    product.way(WAYS, name)(functools.partial(on_shards, cut, derive))


def cell(row, way, _):
    product.check(product.ROWS[row], WAYS[way])


SINGLE_CHECKS = [
    data_parallel,
    sequence_parallel_with_steps,
    head_parallel,
    groups_and_channels,
    given_statistics_need_no_exchange,
    a_weight_that_broadcasts,
    compiled,
    statistics_and_backward_functions,
    masks_statistics_and_scales,
    partial_sums_are_added_first,
    slices_that_span_ranks,
    slices_that_span_ranks_at_extremes,
    a_rank_with_no_samples,
    slices_that_are_brought_together,
    dropout_is_that_of_the_whole_array,
    ranks_agree_on_a_drawn_seed,
    block_formats,
    a_whole_weight_gets_a_whole_gradient,
    modules_whose_width_is_sharded,
    under_torch_func,
    a_buffer_is_added_to_once,
    plain_tensors_beside_a_dtensor,
    defined_functions,
    a_softmax_across_ranks_exchanges_only_summaries,
    fused_functions,
    groups_are_refused,
    two_dimensional_mesh,
    tensor_parallel_model,
    fsdp2,
]
CHECKS = {check.__name__: check for check in SINGLE_CHECKS} | {
    f"{row}, {way}": functools.partial(cell, row, way) for row in product.ROWS for way in WAYS
}


def on_the_mesh(check):
    return check(line_of_ranks())


if __name__ == "__main__":
    two_ranks.serve({name: functools.partial(on_the_mesh, check) for name, check in CHECKS.items()})
