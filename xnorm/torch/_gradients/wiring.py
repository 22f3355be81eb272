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

    def __init__(self, request: Request, needs: Needs, in_place: bool) -> None:
        """If `in_place`, the forward call writes to the caller's tensors by itself."""
        self.function = function = request.function
        self.slots = slots = request.slots()
        given = [name for name, need in zip(slots, needs, strict=True) if need is not None]
        self.needed = [name for name, need in zip(slots, needs, strict=True) if need]
        self.pick_trained = picker(tuple(map(slots.index, self.needed)))
        """Of what lies by slot. Each further input would cost the graph's node some time."""

        self.scaled = request.dynamic_scale is not None
        """Whether y has a dynamic scale, so that there is no backward call."""

        # The forward call, which also gives the statistics that the backward call can use.
        if function.normalizes:
            takes_saved = "saved_rstd" in BACKWARD_OF[function].standing_slots
        else:
            takes_saved = function.norm.centered
        saves = takes_saved and "var" not in given and not self.scaled
        self.saving = request._replace(saves=saves)
        computed = self.saving.outputs(given)
        self.outputs = [
            name for name in request.outputs(given) if not (in_place and ROLES[name].updates)
        ]
        self.pick_outputs = picker(tuple(map(computed.index, self.outputs)))
        self.constants = [
            i for i, name in enumerate(self.outputs) if ROLES[name].updates or name == "count_out"
        ]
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
        unread = ("residual", "momentum_array", *roles.written(given))
        saved = {n: slots.index(n) for n in given if n in own and n not in unread}
        for i, name in enumerate(computed, len(slots)):
            if name == "total" or (saves and name in function.saved):
                saved[_SAVED_AS.get(name, name)] = i
        self.saved = list(saved)
        for_steps = map(slots.index, self.before_add.saved if self.before_add else ())
        self.pick_saved = picker((*saved.values(), *for_steps))

        self.given_statistics = [n for n in roles.by_slice(self.needed) if n not in unread]
        """The inputs whose gradients no kernel computes."""
        self.statistics = [n for n in self.outputs if n in function.statistics]
        """The outputs whose gradients no backward call takes."""
        self.request = self.request._replace(
            further=tuple(name for name in request.further if name not in unread)
        )
        if function.normalizes:
            self._wire_backward_call()
        self.is_plain = self.request.pre == request.pre and not (
            self.scaled or self.statistics or self.given_statistics
        )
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
    """None if the kernels have no backward pass for the call, or may not write to its tensors."""
    given = {n: need for n, need in zip(request.slots(), needs, strict=True) if need is not None}
    spoils = any(given[name] or name not in roles.RUNNING for name in roles.written(given))
    if request.function.backward or "weights" in given or (in_place and spoils):
        return None
    return Wiring(request, needs, in_place)


def _gradient_of(name: str) -> str:
    return "out" if name in ("x", "residual") else gradient_name(name)


def _by_name(names: Sequence[str | None], among: Sequence[str | None]) -> Callable[[Any], Any]:
    """It picks from values that are followed by a None, which stands for all that are absent."""
    return operator.itemgetter(*(among.index(n) if n and n in among else -1 for n in names))
