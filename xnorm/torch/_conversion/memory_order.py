"""The memory order that PyTorch's operations would give the result of a trace."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from xnorm._graph import shapes
from xnorm._graph.array_tracing import ArrayTrace
from xnorm._graph.shapes import Axis
from xnorm.torch._modules.compatibility import ORDERS

Order: TypeAlias = str | tuple[int, ...]
"""A name in `ORDERS`, or the axes from the outermost."""

_ORDERS = {"rms_norm": "standard", "batch_norm": "standard", "group_norm": "group norm"}
_CONTIGUOUS = ("contiguous", "layer_norm", "instance_norm")
"""The memory orders of the operators whose results do not have that of their input."""


def order_of(trace: ArrayTrace, result: str, inputs: list[str], in_memory: Axis = ()) -> Order:
    """`in_memory` has the inputs' labels from the outermost, if it is known how they lie."""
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
    if not isinstance(order, tuple):
        return order or "contiguous"
    if len(axes) == 4 and order == sum((axes[0], *axes[2:], axes[1]), ()):
        return "channels last"
    starts = [order.index(axis[0]) if axis and axis[0] in order else -1 for axis in axes]
    outermost = tuple(sorted(range(len(axes)), key=starts.__getitem__))
    is_permuted = sum(axes, ()) != order == sum([axes[i] for i in outermost], ())
    return outermost if is_permuted else "contiguous"


def arranger(order: Order) -> Callable[[Tensor], Tensor]:
    """Return the function that puts a result in an order."""
    if isinstance(order, str):
        return ORDERS[order]
    back = tuple(map(order.index, range(len(order))))
    return lambda y: y.permute(order).contiguous().permute(back)


def _is_run(axis: Axis, labels: Axis) -> bool:
    return any(labels[start : start + len(axis)] == axis for start in range(len(labels) + 1))
