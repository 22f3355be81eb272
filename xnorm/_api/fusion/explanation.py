"""The text of `explain`: a call's kernels, and the bytes that each reads and writes."""

import math
from collections.abc import Collection

from xnorm._api.fusion import results
from xnorm._api.fusion.arguments import Arguments
from xnorm._api.fusion.tracing import FusedTrace
from xnorm._core import dtypes
from xnorm._graph.expressions import OUTSIDE
from xnorm._graph.nodes import OFFSETS, ORDER

_ITEM_SIZES = {"bfloat16": 2, **dict.fromkeys(dtypes.FLOAT8, 1)}


def explanation(trace: FusedTrace, arguments: Arguments) -> str:
    results.require_whole(trace, "explain")
    function, schedule = trace.graph_function, trace.graph_function.schedule
    ports = {**function.inputs, **function.outputs}
    names = {name: "an outside array" for name in trace.arrays if name.startswith(OUTSIDE)}
    names |= {f"array{place}": arguments.name(place) for place in arguments.places}
    for word, (array, part) in trace.program.sources.items():
        names[word] = f"a part of {names[array]}" if part else names[array]

    by = function.graph.grouped

    def count(labels: Collection[int]) -> int:
        implied = by.group if by and by.element in labels else None
        return math.prod([function.sizes[label] for label in labels if label != implied])

    def size(name: str) -> int:
        dtype = ports[name].dtype if name in ports else function.graph.arithmetic
        labels = sum(ports[name].axes, ()) if name in ports else schedule.temporaries[name]
        return count(labels) * (_ITEM_SIZES.get(dtype) or dtypes.numpy_dtype(dtype).itemsize)

    def listed(verb: str, arrays: list[str]) -> str:
        each = ", ".join([f"{names.get(name, name)} ({size(name):,})" for name in arrays])
        return f"  {verb} {sum(map(size, arrays)):,} bytes" + f": {each}" * bool(arrays)

    kernels, known = () if function.is_empty else schedule.kernels, {*function.inputs}
    lines = [f"{function.function.name}: {_so_many(len(kernels), 'kernel')}"]
    lines[0] += f", in {function.graph.arithmetic}"
    for number, (recipe, domain, over, arrays, _) in enumerate(kernels, 1):
        rounds = len(recipe.summaries)
        groups = {by.group} if by and by.element in over else set()
        slices = f"{_so_many(count({*domain} - over - groups), 'slice')} of {count(over):,}"
        own = [*dict.fromkeys(name for name in arrays.values() if name)]
        if groups:
            slices += f", cut into {_so_many(count(groups), 'group')}"
            own += [name for name in (OFFSETS, ORDER) if name in ports]
        work = f"{_so_many(rounds, 'round')} over {slices}"
        lines.append(f"kernel {number}: {work if rounds else _so_many(count(domain), 'element')}")
        order = [*ports, *schedule.temporaries].index
        lines.append(listed("reads", sorted([n for n in own if n in known], key=order)))
        lines.append(listed("writes", sorted([n for n in own if n not in known], key=order)))
        known.update(own)
    return "\n".join(lines)


def _so_many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
