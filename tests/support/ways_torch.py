"""The ways in which PyTorch can run a row of `product.py`."""

import functools

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import xnorm.torch  # noqa: F401  (defines the operators)
from tests.support import product

WAYS = {}
way = functools.partial(product.way, WAYS)
grad = functools.partial(torch.autograd.grad, materialize_grads=True)


def inputs_of(row, requires_grad=False, dtype=torch.float64):
    tensors = [torch.tensor(product.INPUTS[name]) for name in row.names]
    return [
        t.to(dtype).requires_grad_(requires_grad and name in row.variables)
        if t.is_floating_point()
        else t
        for name, t in zip(row.names, tensors, strict=True)
    ]


def variables_of(row, inputs):
    return tuple([t for name, t in zip(row.names, inputs, strict=True) if name in row.variables])


def directions_of(row):
    return tuple(torch.tensor(product.direction(name)) for name in row.variables)


def as_arrays(**found):
    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    return {kind: [whole(t.detach()).numpy() for t in tensors] for kind, tensors in found.items()}


def trained(row, function, dtype=torch.float64, place=lambda tensor: tensor):
    """The results and gradients of a function that stands for the row's."""
    inputs = list(map(place, inputs_of(row, True, dtype)))
    results = function(*inputs)
    gradients = grad(row.loss(results, torch.sin), variables_of(row, inputs))
    return as_arrays(results=results, gradients=gradients)


def twice(row, function, place=lambda tensor: tensor):
    inputs = list(map(place, inputs_of(row, True)))
    results, variables = function(*inputs), variables_of(row, inputs)
    gradients = grad(row.loss(results, torch.sin), variables, create_graph=True)
    pairs = zip(gradients, map(place, directions_of(row)), strict=True)
    along = functools.reduce(torch.add, [(gradient * d).sum() for gradient, d in pairs])
    return as_arrays(results=results, gradients=gradients, second=grad(along, variables))


def of_variables(row):
    """A function from the variables to the loss and the results, and its arguments."""
    inputs, function, names = inputs_of(row), row.bound(), row.variables
    named = dict(zip(row.names, inputs, strict=True))

    def loss(*variables):
        results = function(*{**named, **dict(zip(names, variables, strict=True))}.values())
        return row.loss(results, torch.sin), results

    return loss, variables_of(row, inputs)


def compiled(function, fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager", **options)


@way("eager")
def _(row):
    return trained(row, row.bound())


@way("inference", "no derivative")
def _(row):
    with torch.inference_mode():
        return as_arrays(results=row.bound()(*inputs_of(row)))


@way("double backward")
def _(row):
    return twice(row, row.bound())


class Tagged(torch.Tensor):
    pass


@way("subclass")
def _(row):
    return trained(row, lambda *inputs: row.bound()(*(t.as_subclass(Tagged) for t in inputs)))


@way("autocast")
def _(row):
    return trained(row, torch.autocast("cpu")(row.bound()), torch.float32)


def recomputed(row, **options):
    def run(*inputs):
        return checkpoint.checkpoint(lambda: row.bound()(*inputs), use_reentrant=False, **options)

    return trained(row, run)


@way("checkpoint")
def _(row):
    return recomputed(row)


@way("selective checkpoint")
def _(row):
    def saving():
        return checkpoint.create_selective_checkpoint_contexts(
            [torch.ops.xnorm.norm_kernel.default]
        )

    return recomputed(row, context_fn=saving)


def batched(function):
    """The function, as the second of two in a batch."""

    def second(*inputs):
        pairs = [torch.stack([t.detach().flip(0), t]) for t in inputs]
        return [y[1] for y in torch.vmap(function)(*pairs)]

    return second


@way("vmap")
def _(row):
    return trained(row, batched(row.bound()))


@way("vmap alone", "no derivative")
def _(row):
    return as_arrays(results=batched(row.bound())(*inputs_of(row)))


def by_func_grad(row, wrap):
    loss, variables = of_variables(row)
    gradient = torch.func.grad(loss, tuple(range(len(variables))), has_aux=True)
    gradients, results = wrap(lambda *variables: gradient(*variables))(*variables)
    return as_arrays(results=results, gradients=gradients)


@way("func.grad")
def _(row):
    return by_func_grad(row, lambda function: function)


@way("func.jvp", "forward mode")
def _(row):
    _, tangent, results = torch.func.jvp(*of_variables(row), directions_of(row), has_aux=True)
    return as_arrays(results=results, tangent=[tangent])


def by_duals(row, wrap):
    loss, variables = of_variables(row)
    directions = directions_of(row)

    def with_tangent(*variables):
        with forward_ad.dual_level():
            pairs = zip(variables, directions, strict=True)
            total, results = loss(*[forward_ad.make_dual(v, d) for v, d in pairs])
            return forward_ad.unpack_dual(total).tangent, [y.detach() for y in results]

    tangent, results = wrap(with_tangent)(*variables)
    return as_arrays(results=results, tangent=[tangent])


@way("dual", "forward mode")
def _(row):
    return by_duals(row, lambda function: function)


@way("compile")
def _(row):
    # With fullgraph, an older PyTorch does not pass on an error's words.
    fullgraph = row.fullgraph and "" not in row.errors
    return trained(row, compiled(row.bound(), fullgraph, dynamic=True))


@way("compile without grad", "no derivative")
def _(row):
    with torch.no_grad():
        return as_arrays(results=compiled(row.bound(), row.fullgraph)(*inputs_of(row, True)))


@way("compiled dual", "forward mode")
def _(row):
    return by_duals(row, functools.partial(compiled, fullgraph=row.fullgraph))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@functools.cache
def exported(row):
    options = {} if row.fullgraph else {"strict": False}
    return torch.export.export(Calling(row.bound()), tuple(inputs_of(row)), **options)


@functools.cache
def decomposed(row):
    return exported(row).run_decompositions().module()


@way("export", "recorded")
def _(row):
    return trained(row, exported(row).module())


@way("decomposed export", "decomposed")
def _(row):
    return twice(row, decomposed(row))


@way("vmap of a decomposed export", "decomposed")
def _(row):
    return trained(row, batched(decomposed(row)))


@way("make_fx", "recorded")
def _(row):
    return trained(row, make_fx(row.bound())(*inputs_of(row)))


@way("make_fx with grad")
def _(row):
    return trained(row, make_fx(row.bound())(*inputs_of(row, True)))
