"""The memory order that PyTorch's operations would give the result of a trace."""

from typing import Any

from xnorm._graph import shapes
from xnorm._graph.array_tracing import ArrayTrace
from xnorm._graph.shapes import Axis

_ORDERS = {"rms_norm": "standard", "batch_norm": "standard", "group_norm": "group norm"}
_CONTIGUOUS = ("contiguous", "layer_norm", "instance_norm")
"""The memory orders of the operators whose results do not have that of their input."""


def order_of(trace: ArrayTrace, result: str, inputs: list[str], in_memory: Axis = ()) -> str:
    """Return the order's name in `compatibility.ORDERS`.

    `in_memory` has the inputs' labels from the outermost, if it is known how they lie.
    """
    described = trace.described()
    orders: dict[str, Any] = dict.fromkeys(inputs, "input")
    for i, (operation, literals, words) in enumerate(map(shapes.parsed, trace.lines)):
        if operation == "like":
            operation, words = "".join(literals), words[1:]
        order = _ORDERS.get(operation) or next(filter(None, map(orders.get, words)), None)
        own = described[f"t{i}"]
        copies = operation == "reshape" and not all(_is_run(axis, in_memory) for axis in own.axes)
        if order and (operation in _CONTIGUOUS or (copies and in_memory and order == "input")):
            order = own.labels
        orders[f"t{i}"] = None if operation in shapes.REDUCTIONS else order
    order, axes = orders.get(result), described[inputs[0]].axes
    if len(axes) > 2 and order == sum((axes[0], *axes[2:], axes[1]), ()):
        return "channels last"
    return order if isinstance(order, str) else "contiguous"


def _is_run(axis: Axis, labels: Axis) -> bool:
    return any(labels[start : start + len(axis)] == axis for start in range(len(labels) + 1))
