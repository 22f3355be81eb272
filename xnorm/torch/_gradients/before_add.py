"""The steps before a residual add. Their gradients follow from the total's, in a second call."""

import functools
from collections.abc import Collection, Sequence

import torch

from xnorm._core import dtypes
from xnorm._core.blueprint import picker
from xnorm._core.call import Scalars
from xnorm._core.functions import ELEMENTWISE_BACKWARD
from xnorm._core.request import Request
from xnorm._graph import nodes
from xnorm._graph.expressions import Expression, graph
from xnorm._graph.gradients import gradients
from xnorm._graph.nodes import NodeGraph
from xnorm._graph.recipe import gradient_name
from xnorm._graph.steps import argument_names, joined
from xnorm.torch._tensors.schema import Tensors


class BeforeAdd:
    def __init__(self, request: Request, needed: Collection[str]) -> None:
        """`needed` are the slots whose gradients are wanted, among them x or a step's operand."""
        operands = argument_names("pre", request.pre, arrays=True)
        own = dict(zip(operands, argument_names("post", request.pre, arrays=True), strict=True))
        trained = [name for name in operands if name in needed]
        self._request = Request(
            ELEMENTWISE_BACKWARD,
            post=request.pre,
            return_operand_grads=bool(trained),
            constants=tuple(own[name] for name in operands if name not in trained),
            further=("first_index",) * bool(request.within),
            within=request.within,
        )
        self._reads_x = _slopes_read_v(joined("pre", request.pre) or "", trained)
        self.saved = ["x"] * self._reads_x + [*self._request.further, *operands]
        """The slots of the forward call that `call` needs."""
        numbers = ELEMENTWISE_BACKWARD.scalars + argument_names("pre", request.pre, arrays=False)
        self._pick_scalars = picker(tuple(map(request.scalars().index, numbers)))

        slots, found = request.slots(), self._request.outputs(())
        outputs = {"x": "out", **{name: gradient_name(own[name]) for name in trained}}
        self.places = {
            slots.index(name): found.index(output) if name in needed and output in found else None
            for name, output in outputs.items()
        }
        """For a slot of the forward call, where its gradient is among the outputs of `call`."""

    def call(
        self, saved: Sequence[torch.Tensor], dtotal: torch.Tensor, scalars: Scalars, x: torch.dtype
    ) -> tuple[Request, Tensors, Scalars]:
        """An x that no slope reads, as with dropout, was not kept. Any tensor stands for it."""
        first, *others = saved if self._reads_x else (dtotal, *saved)
        # The steps ran in the total's arithmetic.
        first = first.double() if dtotal.dtype == torch.float64 else first
        tensors = first, dtotal, None, *others
        return _with_dtype(self._request, x), tensors, self._pick_scalars(scalars)


@functools.lru_cache(maxsize=256)
def _with_dtype(request: Request, x: torch.dtype) -> Request:
    return request._replace(dtype=dtypes.default_result(dtypes.name_of(x)))


def _slopes_read_v(expression: Expression, trained: Collection[str]) -> bool:
    """Whether the gradients of v and of the trained operands depend on v."""
    m = NodeGraph("float32")
    at = {name: m.input(name, [0]) for name in ("v", "dy", *graph(expression).parameters)}
    result = m.inline(expression, at, [0])
    found = gradients([(result, at["dy"])], [at[name] for name in ("v", *trained)])
    return at["v"] in {*nodes.needed(found)}
