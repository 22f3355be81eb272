"""xnorm's own functions, called on stand-ins. Each output is a `call` line of the trace."""

import functools
from dataclasses import dataclass
from typing import Any

from xnorm._core import call_graph, checks, dtypes, roles
from xnorm._core.call import Call, Scalars, Spec, complaint
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options, Request, known_request
from xnorm._core.roles import ROLES, Span
from xnorm._graph.array_spellings import reshape
from xnorm._graph.tracing import StandIn


@dataclass(frozen=True, eq=False)
class BuiltIn:
    call: Call
    obstacle: str | None
    arrays: tuple[str, ...]
    """The roles of its lines' first words. The request's numbers follow them."""


def record(
    trace: Any, function: Function, options: Options, arrays: Arrays, scalars: Scalars
) -> Any:
    """Record a call, whose arguments are those of `dispatch`, and return its result."""
    request = known_request(function, options)
    given = {name: trace.value(array) for name, array in request.by_name(arrays).items()}
    for name in roles.written(given):
        need = "be left out in a fused function, which may write no array"
        raise TypeError(complaint(function, name, need, "an array"))
    specs = [(name, Spec(tuple(v.shape), _name_of(v.dtype))) for name, v in given.items()]
    found = _checked(request, tuple(specs))
    if found.obstacle:
        raise TypeError(
            f"{function.name} with {found.obstacle} has no place in a fused function: return its "
            "arguments, and call it on the results"
        )
    call, place = found.call, len(trace.built_ins)
    trace.built_ins += (found,)
    words = [_shaped(trace, given[name], call.aligned[name]).name for name in found.arrays]
    words += map(trace.word, scalars)
    outputs = {}
    for name, (shape, dtype) in call.outputs.items():
        dropped = call.reduced if ROLES[name].span is Span.SLICES else ()
        line = f"call[{','.join(map(str, (place, name, dtype, *dropped)))}]"
        y = StandIn(trace, trace.line(line, words))
        is_shaped = not dropped and shape == call.shape
        outputs[name] = y if is_shaped else StandIn(trace, reshape(trace, y, shape).name)
    return request.result(outputs)


def _shaped(trace: Any, v: StandIn, shape: tuple[int, ...]) -> StandIn:
    return v if trace.shape(v) == shape else reshape(trace, v, shape)


_name_of = functools.lru_cache(maxsize=64)(dtypes.name_of)


@functools.lru_cache(maxsize=1024)
def _checked(request: Request, specs: tuple[tuple[str, Spec], ...]) -> BuiltIn:
    call = checks.check(request, dict(specs))
    obstacle = call_graph.obstacle(call)
    if request.function.backward:
        obstacle = "its gradients"
    elif not all(spec.dtype in dtypes.FLOATS for spec in call.outputs.values()):
        obstacle = obstacle or "a quantized result"
    return BuiltIn(call, obstacle, tuple(name for name, _ in specs if name in call.aligned))
