"""A graph as a primitive of JAX, whose tangent and transpose are the graph's own derivatives."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xnorm._core.call import Array, Scalars
from xnorm._core.graph_function import GraphFunction
from xnorm._generic import nodes


@dataclass(frozen=True)
class _Program:
    """A function as JAX calls it: with its numbers, and then the inputs of these names."""

    function: GraphFunction
    names: tuple[str, ...]
    batches: tuple[tuple[bool, ...], ...] = ()
    """For each `vmap`, outermost first, which arguments have its axis. Every output has."""
    tangent_of: tuple["_Program", tuple[int, ...]] | None = None
    """Another program, and those of its arguments whose tangents are this one's last."""

    def run(self, *arguments: Array) -> Any:
        count = len(self.function.numbers)

        def run(*own: Array) -> Any:
            named = dict(zip(self.names, own[count:], strict=True))
            return nodes.computed(self.function, named, own[:count])

        for mapped in reversed(self.batches):
            run = jax.vmap(run, in_axes=tuple(0 if has else None for has in mapped))
        return run(*arguments)

    def named(self, places: Sequence[int]) -> list[str]:
        return [self.names[place - len(self.function.numbers)] for place in places]

    def derived(self, function: GraphFunction, like: Sequence[int | None]) -> "_Program":
        """Return a derivative. Each further argument is batched like one of these, or an output."""
        batches = [(*old, *[i is None or old[i] for i in like]) for old in self.batches]
        names = (*self.names, *[*function.inputs][-len(like) :])
        return _Program(function, names, tuple(batches))


def computed(function: GraphFunction, arrays: Mapping[str, Array], numbers: Scalars) -> Any:
    # A number beyond float32 becomes infinite, as it does in a kernel.
    with np.errstate(over="ignore"):
        return _called(_Program(function, (*arrays,)), *numbers, *arrays.values())


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _called(program: _Program, *arguments: Array) -> Any:
    return _graph.bind(*arguments, program=program)


def _with_tangents(primals: Any, tangents: Any, *, program: _Program) -> Any:
    function, outputs = program.function, _graph.bind(*primals, program=program)
    arrays = range(len(function.numbers), len(primals))
    moving = tuple(i for i in arrays if type(tangents[i]) is not ad.Zero)
    found = {}
    if moving:
        linear = program.derived(function.tangent(program.named(moving)), moving)
        linear = replace(linear, tangent_of=(program, moving))
        values = _graph.bind(*primals, *[tangents[i] for i in moving], program=linear)
        found = dict(zip(function.float_outputs, values, strict=True))
    return outputs, [
        found[name] if name in found else ad.Zero(jax.typeof(output).to_tangent_aval())
        for name, output in zip(function.outputs, outputs, strict=True)
    ]


def _transposed(cotangents: Any, *arguments: Any, program: _Program) -> Any:
    assert program.tangent_of
    original, moving = program.tangent_of
    start, function = len(arguments) - len(moving), original.function
    pairs = zip(function.float_outputs, cotangents, strict=True)
    arriving = {name: v for name, v in pairs if type(v) is not ad.Zero}
    wanted = {
        i: own for i, own in enumerate(moving, start) if type(arguments[i]) is ad.UndefinedPrimal
    }
    found = [None] * len(arguments)
    if arriving:
        backward = function.backward([*arriving], original.named([*wanted.values()]))
        batches = tuple(mapped[:start] for mapped in program.batches)
        derived = replace(original, batches=batches).derived(backward, [None] * len(arriving))
        values = _graph.bind(*arguments[:start], *arriving.values(), program=derived)
        for i, v in zip(wanted, values, strict=True):
            shared = [level for level, mapped in enumerate(program.batches) if not mapped[i]]
            found[i] = _summed_to(v, arguments[i].aval, shared)
    return found


def _summed_to(v: Array, kind: Any, shared: Sequence[int]) -> Any:
    """Return a gradient, summed over the batches and the devices that share its argument."""

    def spread(argument: Array) -> Array:
        return jnp.expand_dims(argument, shared) + jnp.zeros_like(v)

    zeros = ad.instantiate_zeros(ad.Zero(kind))  # type: ignore[no-untyped-call]
    return jax.vjp(spread, zeros)[1](v)[0]


def _batched(arguments: Any, axes: Any, *, program: _Program) -> Any:
    batches = (tuple(axis is not None for axis in axes), *program.batches)
    pairs = zip(arguments, axes, strict=True)
    moved = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    outputs = _graph.bind(*moved, program=replace(program, batches=batches))
    return outputs, [0] * len(outputs)


def _kinds(*kinds: Any, program: _Program) -> Any:
    return jax.make_jaxpr(_runner(program))(*kinds).out_avals


@functools.lru_cache(maxsize=256)
def _runner(program: _Program) -> Any:
    """Return one function for equal programs, so that JAX traces it once."""
    return jax.jit(program.run, inline=True)


def _run(*arguments: Array, program: _Program) -> Any:
    return _runner(program)(*arguments)


_graph: Any = Primitive("xnorm_graph")
_graph.multiple_results = True
_graph.def_impl(_run)
_graph.def_abstract_eval(_kinds)
mlir.register_lowering(_graph, mlir.lower_fun(_run))
ad.primitive_jvps[_graph] = _with_tangents
ad.primitive_transposes[_graph] = _transposed
batching.primitive_batchers[_graph] = _batched
