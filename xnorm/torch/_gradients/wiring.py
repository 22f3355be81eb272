"""Which tensors pass from a forward call to its backward call, worked out once for each kind."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from xnorm._core import roles
from xnorm._core.blueprint import picker
from xnorm._core.functions import BACKWARD_OF
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._core.request import Request
from xnorm._core.roles import ROLES
from xnorm._graph.recipe import gradient_name
from xnorm.torch._gradients.before_add import BeforeAdd
from xnorm.torch._tensors.routes import Route

Needs = tuple[bool | None, ...]
"""For each slot, whether its tensor requires grad, or None if it has none."""

_SAVED_AS = {"total": "x", "mean_out": "saved_mean", "rstd_out": "saved_rstd"}


class Wiring:
    route: Route | None = None
    """If set, what computes the backward call."""
    backward: Request | None = None
    """The call that takes the gradients of y and the total, if it gives all that they reach."""

    def __init__(self, request: Request, needs: Needs, in_place: bool) -> None:
        """If `in_place`, the forward call writes to the caller's tensors by itself."""
        self.function = function = request.function
        self.slots = slots = request.slots()
        given = [name for name, need in zip(slots, needs, strict=True) if need is not None]
        self.needed = [name for name, need in zip(slots, needs, strict=True) if need]
        self.pick_trained = picker(tuple(map(slots.index, self.needed)))
        """Of what lies by slot. Each further input would cost the graph's node some time."""

        self.scaled = request.dynamic_scale is not None
        """Whether y has a dynamic scale, and so no gradient."""
        unread = ("residual", "momentum_array", *roles.written(given))
        trains_statistics = any(name not in unread for name in roles.by_slice(self.needed))
        has_backward = function in BACKWARD_OF and not (
            self.scaled or trains_statistics or "weights" in given
        )

        # The forward call, which also gives the statistics that the backward call can use.
        takes_saved = has_backward and "saved_rstd" in BACKWARD_OF[function].standing_slots
        saves = takes_saved and "var" not in given
        self.saving = request._replace(saves=saves or request.saves)
        computed = self.saving.outputs(given)
        self.outputs = [
            name for name in request.outputs(given) if not (in_place and ROLES[name].updates)
        ]
        self.pick_outputs = picker(tuple(map(computed.index, self.outputs)))
        counts = () if "weights" in given else ("count_out",)
        self.constants = [i for i, n in enumerate(self.outputs) if ROLES[n].updates or n in counts]
        self.result = picker(request.result({n: i for i, n in enumerate(self.outputs)}))

        self.request = request._replace(pre=()) if function.adds else request
        """The call from its total on, if it has one. The total is then known as x."""
        self.pick_scalars = picker(tuple(map(request.scalars().index, self.request.scalars())))
        own = self.request.slots()
        self.before_add = None
        if self.request != request and any(n == "x" or n not in own for n in self.needed):
            self.before_add = BeforeAdd(request, self.needed)
            self.needed = ["x", *(name for name in self.needed if name != "x" and name in own)]

        # Each is found among the forward call's arguments, followed by its outputs.
        saved = {n: slots.index(n) for n in given if n in own and n not in unread}
        for i, name in enumerate(computed, len(slots)):
            if name == "total" or (saves and name in function.saved):
                saved[_SAVED_AS.get(name, name)] = i
        self.saved = list(saved)
        for_steps = map(slots.index, self.before_add.saved if self.before_add else ())
        self.pick_saved = picker((*saved.values(), *for_steps))

        self.request = self.request._replace(
            further=tuple(name for name in request.further if name not in unread)
        )
        if has_backward:
            self._wire_backward_call()
        has_statistics = any(name in function.statistics for name in self.outputs)
        self.is_plain = has_backward and self.request.pre == request.pre and not has_statistics
        """Whether the backward call alone gives all gradients."""

    def _wire_backward_call(self) -> None:
        """It finds its arguments among the saved tensors and the outputs' gradients."""
        operands = self.request.operands()
        constants = tuple(name for name in operands if name not in self.needed)
        self.backward = self.request._replace(
            function=BACKWARD_OF[self.function],
            dtype=None,
            return_stats=False,
            param_grads="weight" in self.needed or "bias" in self.needed,
            return_operand_grads=constants != operands,
            constants=constants,
        )
        incoming = ({"out": "dy", "total": "dresidual"}.get(name) for name in self.outputs)
        self.pick_backward = _by_name(self.backward.slots(), [*self.saved, *incoming])
        wanted = [_gradient_of(name) if name in self.needed else None for name in self.slots]
        found = self.backward.outputs(self.saved)
        self.pick_gradients = _by_name(wanted, found)
        self.pick_returned = _by_name([None, *self.pick_trained(wanted)], found)


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def wiring_of(request: Request, needs: Needs, in_place: bool) -> Wiring | None:
    """None if the call adds to a buffer, or may not write to its tensors."""
    given = {n: need for n, need in zip(request.slots(), needs, strict=True) if need is not None}
    spoils = any(given[name] or name not in roles.RUNNING for name in roles.written(given))
    return None if request.accumulate or (in_place and spoils) else Wiring(request, needs, in_place)


def _gradient_of(name: str) -> str:
    return "out" if name in ("x", "residual") else gradient_name(name)


def _by_name(names: Sequence[str | None], among: Sequence[str | None]) -> Callable[[Any], Any]:
    """It picks from values that are followed by a None, which stands for all that are absent."""
    return operator.itemgetter(*(among.index(n) if n and n in among else -1 for n in names))
