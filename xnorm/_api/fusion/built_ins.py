"""xnorm's own functions, called on stand-ins. Each output is a `call` line of the trace."""

import functools
from dataclasses import dataclass
from typing import Any

from xnorm._core import call_graph, checks, dtypes, roles
from xnorm._core.call import Call, Scalars, Spec
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options, Request, known_request
from xnorm._graph.array_spellings import reshape
from xnorm._graph.tracing import StandIn
from xnorm._libraries import identify


@dataclass(frozen=True, eq=False)
class BuiltIn:
    call: Call
    obstacle: str | None
    arrays: tuple[str, ...]
    """The roles of its lines' first words. The request's numbers follow them."""


def record(
    trace: Any, function: Function, options: Options, arrays: Arrays, scalars: Scalars
) -> Any:
    """Record a call of `dispatch`, and return its result. If no graph can hold it, say why."""
    request = known_request(function, options)
    given = request.by_name(arrays)
    if written := roles.written(given):
        if not {*written} <= {*roles.RUNNING} or any(type(given[n]) is StandIn for n in written):
            trace.refuse("writing")
        return "running statistics"
    given = {name: v if type(v) is StandIn else _operand(trace, v) for name, v in given.items()}
    specs = [
        (name, Spec(tuple(v.shape), dtypes.cached_name_of(v.dtype))) for name, v in given.items()
    ]
    found = _checked(request, tuple(specs))
    if found.obstacle:
        return found.obstacle
    call, place = found.call, len(trace.built_ins)
    trace.built_ins += (found,)
    # A seed broadcasts as it is. A view of it would count as arithmetic on a large integer.
    shapes = {**call.aligned} | {n: () for n in found.arrays[1:] if given[n].shape == ()}
    words = [_shaped(trace, trace.value(given[name]), shapes[name]).name for name in found.arrays]
    words += map(trace.word, scalars)
    outputs = {}
    for name, (shape, dtype) in call.outputs.items():
        dropped = () if call.aligned[name] == call.shape else call.reduced
        line = f"call[{','.join(map(str, (place, name, dtype, *dropped)))}]"
        y = StandIn(trace, trace.line(line, words))
        is_shaped = not dropped and shape == call.shape
        outputs[name] = y if is_shaped else StandIn(trace, reshape(trace, y, shape).name)
    return request.result(outputs)


def _operand(trace: Any, value: Any) -> Any:
    """Return an argument as an array. A list or a number joins x's library."""
    if hasattr(value, "shape"):
        return value
    array = identify.from_plain(trace.function, "an operand", value)
    is_tensor = trace.library == "torch"
    return trace.dialect.module.as_tensor(array, device=trace.like.device) if is_tensor else array


def _shaped(trace: Any, v: StandIn, shape: tuple[int, ...]) -> StandIn:
    return v if trace.shape(v) == shape else reshape(trace, v, shape)


@functools.lru_cache(maxsize=1024)
def _checked(request: Request, specs: tuple[tuple[str, Spec], ...]) -> BuiltIn:
    call = checks.check(request, dict(specs))
    obstacle = call_graph.obstacle(call)
    if request.function.backward:
        obstacle = "its gradients"
    elif not all(spec.dtype in dtypes.FLOATS for spec in call.outputs.values()):
        obstacle = obstacle or "a quantized result"
    return BuiltIn(call, obstacle, tuple(name for name, _ in specs if name in call.aligned))
