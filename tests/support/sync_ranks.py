"""The checks of tests/torch/test_sync_batch_norm.py, which each of two gloo ranks runs."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import xnorm.torch
from tests.support import two_ranks
from tests.support.modules import Operations, converted, randomized
from xnorm import post


class Plain(nn.BatchNorm2d):
    def forward(self, x, shortcut):
        return (super().forward(x) + shortcut).relu()


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 3, 1, bias=False), norm

    def forward(self, x):
        return self.norm(self.convolution(x), shortcut=x)


def blocks(**options):
    """Ours in any dtype, and PyTorch's for one process in float64."""
    theirs = randomized(Block(Plain(3, **options)))
    ours = Block(xnorm.torch.SyncBatchNorm(3, post="relu", **options))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def own(whole, sizes):
    return whole.split(sizes)[dist.get_rank()]


def trains_as_one_process(sizes, dtype=torch.float64, image=(2, 5), wrap=None, **options):
    ours, theirs = blocks(**options)
    model = DistributedDataParallel(ours.to(dtype))
    model = wrap(model) if wrap else model
    tolerance = {"check_dtype": False, "rtol": 0, "atol": 2000 * torch.finfo(dtype).eps}
    for layout in (torch.contiguous_format, torch.channels_last, torch.contiguous_format):
        x = torch.randn(sum(sizes), 3, *image).double().to(memory_format=layout).requires_grad_()
        part = own(x, sizes).detach().to(dtype).requires_grad_()
        y, expected = model(part), theirs(x)
        # DistributedDataParallel takes the mean of the ranks' gradients.
        (2 * y.sin().sum()).backward()
        expected.sin().sum().backward()
        assert_close([y, part.grad / 2], [own(expected, sizes), own(x.grad, sizes)], **tolerance)
        assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)), **tolerance)
        assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)


def collectives(operations):
    names = [name.partition("::")[2] for name in operations.names if "c10d" in name]
    return [name for name in names if name != "wait_tensor"]


def one_collective_each_way():
    ours, x = blocks()[0], torch.randn(2, 3, 2, 2)
    with Operations() as forward:
        y = ours(x)
    with Operations() as backward:
        y.sum().backward()
    with Operations() as inference:
        ours.eval()(x)
    found = [(collectives(one), one.kernels) for one in (forward, backward, inference)]
    assert found == [(["all_gather_into_tensor"], 2), (["all_reduce"], 2), ([], 1)], found


def too_few_values_move_nothing():
    for sizes in ([0, 0], [0, 1]):
        module = randomized(xnorm.torch.SyncBatchNorm(3))
        before = copy.deepcopy([module.running_mean, module.running_var])
        y = module(own(torch.randn(sum(sizes), 3), sizes))
        y.sum().backward()
        assert_close([module.running_mean, module.running_var], before)
        assert_close(y, module.bias.expand_as(y))
        assert_close(module.weight.grad, torch.zeros(3))


def a_large_mean():
    x = torch.randn(7, 3, 50) + 1e4
    y = xnorm.torch.SyncBatchNorm(3)(own(x, [5, 2]))
    assert_close(y, own(nn.BatchNorm1d(3).double()(x.double()), [5, 2]).float())


def autocast_and_conversion():
    x, theirs = torch.randn(5, 3, 4).bfloat16(), nn.BatchNorm1d(3)
    ours = converted(nn.SyncBatchNorm(3))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(own(x, [1, 4])), own(theirs(x), [1, 4]))
    assert_close(ours.state_dict(), theirs.state_dict())


def a_learned_operand():
    x, slope = torch.randn(5, 3).double(), nn.Parameter(torch.randn(3).double())
    module = xnorm.torch.SyncBatchNorm(3, post=[post.multiply(slope), "tanh"]).double()
    model = DistributedDataParallel(module)
    for sizes in ([2, 3], [0, 5]):
        module.zero_grad()
        (2 * model(own(x, sizes)).sum()).backward()
        expected = (
            nn.BatchNorm1d(3).double()(x) * (twin := slope.detach().requires_grad_())
        ).tanh()
        assert_close(slope.grad, *torch.autograd.grad(expected.sum(), twin))


def a_group_of_its_own():
    group, x = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()], torch.randn(5, 3)
    part = own(x, [2, 3])
    assert_close(xnorm.torch.SyncBatchNorm(3, process_group=group)(part), nn.BatchNorm1d(3)(part))
    both = xnorm.torch.SyncBatchNorm(3, process_group=dist.new_group([0, 1]))
    assert_close(both(part), own(nn.BatchNorm1d(3)(x), [2, 3]))


def other_derivatives_are_refused():
    module = xnorm.torch.SyncBatchNorm(3, track_running_stats=False)
    x = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(module, (x,), (x,))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.vmap(module)(x[None])


def converted_for_the_ranks():
    """By xnorm's conversion or PyTorch's, a BatchNorm with steps keeps them and synchronizes."""
    x = torch.randn(5, 3, 2, 2)
    for home in (xnorm.torch, nn):
        model = nn.Sequential(xnorm.torch.BatchNorm2d(3, post="relu"))
        model = home.SyncBatchNorm.convert_sync_batchnorm(model)
        model = model if home is nn else DistributedDataParallel(model)
        assert_close(model(own(x, [1, 4])), own(nn.BatchNorm2d(3)(x).relu(), [1, 4]))


def checkpointed(wrap):
    """Keys in state dicts, of the optimizer too, are those of the plain model."""
    theirs, x = blocks()[1], torch.randn(4, 3, 2, 2).double()
    expected = copy.deepcopy(theirs.state_dict())
    ours = wrap(Block(xnorm.torch.SyncBatchNorm(3, post="relu")).double())
    whole = state_dict.StateDictOptions(full_state_dict=True)
    state_dict.set_model_state_dict(ours, dict(expected), options=whole)
    assert_close(dict(state_dict.get_model_state_dict(ours, options=whole)), dict(expected))
    (2 * ours(own(x, [2, 2])).sin().sum()).backward()
    theirs(x).sin().sum().backward()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in (ours, theirs)]
    for optimizer in optimizers:
        optimizer.step()
    stored = state_dict.get_state_dict(ours, optimizers[0])
    fresh = torch.optim.SGD(ours.parameters(), 0.1, 0.9)
    state_dict.set_state_dict(ours, fresh, model_state_dict=stored[0], optim_state_dict=stored[1])
    model, optimizer = state_dict.get_state_dict(ours, fresh, options=whole)
    assert_close(dict(model), dict(theirs.state_dict()))
    assert_close(optimizer["state"], state_dict.get_state_dict(theirs, optimizers[1])[1]["state"])


def sharded(model):
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model


def pytorchs_own_is_still_refused_on_the_cpu():
    with pytest.raises(ValueError, match="only work with GPU"):
        DistributedDataParallel(nn.Sequential(xnorm.torch.SyncBatchNorm(3), nn.SyncBatchNorm(3)))


def compiled(model):
    torch.compiler.reset()
    model.module.compile(fullgraph=True, backend="aot_eager")
    return model


TRAINING = {
    "even": {"sizes": [2, 2]},
    "uneven": {"sizes": [5, 2]},
    "first empty": {"sizes": [0, 3]},
    "last empty": {"sizes": [3, 0]},
    "one value on a rank": {"sizes": [1, 4], "image": (1, 1)},
    "float32": {"sizes": [1, 3], "dtype": torch.float32},
    "cumulative": {"sizes": [0, 3], "momentum": None},
    "untracked and bare": {"sizes": [2, 1], "track_running_stats": False, "affine": False},
    "compiled": {"sizes": [3, 2], "wrap": compiled, "momentum": None},
    "compiled and empty": {"sizes": [0, 2], "wrap": compiled},
}
CHECKS = {name: functools.partial(trains_as_one_process, **case) for name, case in TRAINING.items()}
CHECKS |= {
    check.__name__: check
    for check in [
        one_collective_each_way,
        too_few_values_move_nothing,
        a_large_mean,
        autocast_and_conversion,
        a_learned_operand,
        a_group_of_its_own,
        other_derivatives_are_refused,
        converted_for_the_ranks,
        pytorchs_own_is_still_refused_on_the_cpu,
    ]
}
CHECKS["checkpoint of DDP"] = functools.partial(checkpointed, DistributedDataParallel)
CHECKS["checkpoint of FSDP2"] = functools.partial(checkpointed, sharded)


if __name__ == "__main__":
    two_ranks.serve(CHECKS)
