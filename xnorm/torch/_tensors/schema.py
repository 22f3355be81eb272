"""A call as an operator's arguments, which exported programs hold."""

import ast
import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from xnorm._core.call import Scalars, complaint
from xnorm._core.functions import FUNCTIONS
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._core.request import Request
from xnorm._graph.expressions import graph

Tensors: TypeAlias = Sequence[Tensor | None]
"""A call's arrays, by slot."""

SCHEMA = "(Tensor?[] tensors, str request, float[] scalars) -> Tensor[]"

_OPTIONS = tuple(Request._field_defaults.items())


def spelled(request: Request) -> str:
    """Write a request as a literal, such as `('layer_norm', ('axis', 1))`."""
    options = []
    for i, (name, usual) in enumerate(_OPTIONS, 1):
        value: Any = request[i]
        if type(value) is int:
            value = operator.index(value)  # torch.compile may have made a symbol of it
        if value != usual:
            options.append((name, value))
    return repr((request.function.name, *options))


def parsed(text: str, scalars: Sequence[float]) -> tuple[Request, Scalars]:
    request, names = _parsed(text)
    if len(scalars) != len(names):
        need = f"hold {', '.join(names)}"
        raise ValueError(complaint(request.function, "scalars", need, list(scalars)))
    return request, tuple(scalars)


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def _parsed(text: str) -> tuple[Request, tuple[str, ...]]:
    """Return the request and its numbers' names, cached as a compiled graph asks at each call."""
    try:
        name, *options = ast.literal_eval(text)
        request = Request(FUNCTIONS[name], **dict(options))
        for expression, _ in request.pre + request.post:
            graph(expression)
        return request, request.scalars()
    except (SyntaxError, TypeError, ValueError, LookupError) as error:
        cause = "an exported call is damaged, or comes from a later xnorm"
        raise ValueError(f"{cause}: {text!r:.200}") from error
