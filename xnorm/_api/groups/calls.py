"""A built-in function's call with `by`."""

import functools
from typing import Any

import array_api_compat as compat

from xnorm._api.groups import Groups, assembled, reading, running, uncompiled
from xnorm._api.groups.axes import cut_axis
from xnorm._core import call_graph, checks, dtypes
from xnorm._core.call import Call, Scalars, Spec, complaint, label
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._core.request import Options, Request, known_request
from xnorm._core.roles import Span
from xnorm._core.slicing import Slicing
from xnorm._graph.tracing import StandIn
from xnorm._libraries import identify

_SAVED = ("saved_mean", "saved_var", "saved_rstd")
"""These only spare work, and a graph measures again."""
_REFUSED = {
    "a rotation": "post.rotate",
    "dynamic scales": "dynamic_scale or a float4 dtype",
    "gradients to accumulate": "accumulate",
}
"""The options behind `call_graph.obstacle`."""


def run(function: Function, options: Options, values: Arrays, scalars: Scalars, by: Any) -> Any:
    """Compute a public function. The arguments before `by` are those of `dispatch`."""
    return uncompiled(_run, function, options, values, scalars, by)


def _run(function: Function, options: Options, values: Arrays, scalars: Scalars, by: Any) -> Any:
    if type(values[0]) is StandIn:
        need = "be left out inside a fused function: pass it to the fused function itself"
        raise TypeError(complaint(function, "by", need, type(by).__name__))
    if identify.has_labels(values[0]):
        raise TypeError(complaint(function, "x", "be a plain array, with by", "labels"))
    return on_plain(function, options, values, scalars, as_groups(function, by))


def as_groups(function: Function, by: Any) -> Groups:
    if isinstance(by, Groups):
        return by
    return assembled(*reading.of_labels(f"{function.name}: by", by), None)


def on_plain(
    function: Function, options: Options, values: Arrays, scalars: Scalars, groups: Groups
) -> Any:
    """Compute a call on plain arrays of any library, whose axes are numbered.

    An array that spans slices, be it given or returned, has the groups in place of their axis.
    """
    request, partition = known_request(function, options), groups._partition
    library, given = identify.gather(function, request.slots(), values)
    x, specs = given["x"], list[tuple[str, Spec]]()
    for name, array in given.items():
        if library == "torch" and not compat.is_torch_array(array):
            given[name] = compat.array_namespace(x).asarray(array, device=x.device, copy=True)
        if name not in _SAVED:
            specs.append((name, Spec(tuple(array.shape), _name_of(given[name].dtype))))
    shape = tuple(x.shape)
    cut = cut_axis(function, groups, shape, Slicing(request, shape).reduced)
    call = _checked(request, tuple(specs), cut, partition.count)
    graph = call_graph.function_of(call, (partition.shape, cut))
    arrays = tuple([given[name] for name in graph.inputs if name in given])
    buffers = tuple([given.get(name) for name in graph.outputs])
    found = running.run(graph, partition, library, arrays, scalars, buffers)
    return request.result(dict(zip(graph.outputs, found, strict=True)))


_name_of = functools.lru_cache(maxsize=64)(dtypes.name_of)


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def _checked(request: Request, specs: tuple[tuple[str, Spec], ...], cut: int, count: int) -> Call:
    """Return the call that there would be without groups."""
    function, named = request.function, dict(specs)
    slicing = Slicing(request, named["x"].shape)
    place, plain = sum(axis < cut for axis in slicing.stats_axes), slicing.stats_shape
    grouped = (*plain[:place], count, *plain[place + (cut in slicing.stats_axes) :])
    for name, (shape, dtype) in specs:
        if function.span(name) is Span.SLICES:
            if shape != grouped:
                need = f"have shape {grouped}, with a value for each of the {count} groups"
                raise ValueError(complaint(function, name, need, shape))
            named[name] = Spec(plain, dtype)
    call = checks.check(request, named)
    if obstacle := call_graph.obstacle(call):
        raise TypeError(f"{function.name}: by cannot go with {_REFUSED.get(obstacle, obstacle)}")
    for name, dtype in call.bits_of.items():
        raise TypeError(
            f"{function.name}: by cannot go with an {label(function, name)} for the bits of {dtype}"
        )
    return call
