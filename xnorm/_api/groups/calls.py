"""A built-in function's call with `by`."""

import functools
from typing import Any

import array_api_compat as compat

from xnorm._api.groups import Groups, assembled, reading, running, uncompiled
from xnorm._api.groups.axes import cut_axis
from xnorm._core import call_graph, checks, dtypes, process
from xnorm._core.call import Call, Scalars, Spec, complaint, label
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._core.request import Options, Request, known_request
from xnorm._core.roles import Span
from xnorm._core.slicing import Slicing
from xnorm._core.summary import grouped
from xnorm._graph.tracing import StandIn
from xnorm._libraries import identify

_SAVED = ("saved_mean", "saved_var", "saved_rstd")
"""Saved statistics only spare work, and a graph measures again."""
_REFUSED = {
    "a rotation": "post.rotate",
    "dynamic scales": "dynamic_scale",
    "gradients to accumulate": "accumulate",
}
"""The options behind `call_graph.obstacle`."""


def run(
    function: Function, options: Options, values: Arrays, scalars: Scalars, by: Any, using: Any
) -> Any:
    """Compute a public function. `using` is the summary among its arrays, if that has groups.

    The arguments before `by` are those of `dispatch`.
    """
    return uncompiled(_run, function, options, values, scalars, by, using)


def _run(
    function: Function, options: Options, values: Arrays, scalars: Scalars, by: Any, using: Any
) -> Any:
    if by is None:
        need = "say which group each element is in, since using is a summary by groups"
        raise ValueError(complaint(function, "by", need, None))
    if type(values[0]) is StandIn:
        need = "be left out inside a fused function: pass it to the fused function itself"
        raise TypeError(complaint(function, "by", need, type(by).__name__))
    if identify.has_labels(values[0]):
        labels = process.imported("xnorm._api.labels.calls")
        return labels.run(on_plain, function, options, values, scalars, by, using)
    groups, request = as_groups(function, by), known_request(function, options)
    if "count" in request.further:
        given = request.by_name(values) | identify.gather(function, ["x"], values[:1])[1]
        slicing = Slicing(request, tuple(given["x"].shape))
        place = slicing.place_of_groups(cut_axis(function, groups, slicing.shape, slicing.reduced))
        summaries = process.imported("xnorm._api.groups.summaries")
        values = request.by_slot(given | summaries.looked_up(function, given, using, groups, place))
    return on_plain(function, options, values, scalars, groups)


def on_sparse(function: Function, options: Options, values: Arrays, scalars: Scalars) -> Any:
    sparse = process.imported("xnorm._api.groups.sparse")
    return sparse.run(on_plain, function, options, values, scalars)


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
            specs.append((name, Spec(tuple(array.shape), dtypes.cached_name_of(given[name].dtype))))
    shape = tuple(x.shape)
    slicing = Slicing(request, shape)
    cut = cut_axis(function, groups, shape, slicing.reduced)
    call = _checked(request, tuple(specs), cut, partition.count)
    if library not in ("numpy", "cupy", "torch", "dask"):  # It may have no float64.
        call = process.imported("xnorm._generic").within_reach(call, compat.array_namespace(x), x)
    graph = call_graph.function_of(call, (partition.shape, cut))
    arrays = tuple([given[name] for name in graph.inputs if name in given])
    buffers = tuple([given.get(name) for name in graph.outputs])
    found = running.run(graph, partition, library, arrays, scalars, buffers)
    result = request.result(dict(zip(graph.outputs, found, strict=True)))
    if function.summarizes:
        return grouped(result, groups.labels, slicing.place_of_groups(cut))
    return result


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def _checked(request: Request, specs: tuple[tuple[str, Spec], ...], cut: int, count: int) -> Call:
    """Return the call that there would be without groups."""
    function, named = request.function, dict(specs)
    slicing = Slicing(request, named["x"].shape)
    place, plain = slicing.place_of_groups(cut), slicing.stats_shape
    own = (*plain[:place], count, *plain[place + (cut in slicing.stats_axes) :])
    for name, (shape, dtype) in specs:
        if function.span(name) is Span.SLICES:
            if shape != own:
                need = f"have shape {own}, with a value for each of the {count} groups"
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
