"""Which tensors pass from a forward call to its backward call, worked out once for each kind."""

from collections.abc import Sequence

from xnorm._core import roles
from xnorm._core.blueprint import picker
from xnorm._core.functions import BACKWARD_OF, Function, Options
from xnorm._core.roles import ROLES, Span
from xnorm._math.formulas import Norm
from xnorm._math.recipe import gradient_name

Needs = tuple[bool | None, ...]
"""For each slot, whether its tensor requires grad, or None if it has none."""

_SAVED_AS = {"total": "x", "mean_out": "saved_mean", "rstd_out": "saved_rstd"}


class Wiring:
    def __init__(self, function: Function, options: Options, needs: Needs, in_place: bool) -> None:
        """If `in_place`, the forward call writes to the caller's tensors by itself."""
        self.function, self.options = function, options
        self.slots = slots = function.slots(options)
        given = [name for name, need in zip(slots, needs, strict=True) if need is not None]
        self.needed = [name for name, need in zip(slots, needs, strict=True) if need]

        self.scaled = options.scale_block is not None
        """Whether y has a dynamic scale, so that there is no backward call."""

        # The forward call, which also gives the statistics that the backward call can use.
        saves = function.norm is not Norm.L2 and "var" not in given and not self.scaled
        # An operator has no word for `saves`.
        self.saving = (
            options._replace(saves=saves)
            if in_place
            else options._replace(by_products=saves or options.by_products)
        )
        computed = function.outputs(self.saving, given)
        self.outputs = [
            name
            for name in function.outputs(options, given)
            if not (in_place and ROLES[name].updates)
        ]
        self.pick_outputs = picker(tuple(map(computed.index, self.outputs)))
        self.constants = [i for i, name in enumerate(self.outputs) if ROLES[name].updates]
        self.result = picker(function.result(options, {n: i for i, n in enumerate(self.outputs)}))

        # Each is found among the forward call's arguments, followed by its outputs.
        saved = {n: slots.index(n) for n in given if n not in ("residual", *roles.written(given))}
        for i, name in enumerate(computed, len(slots)):
            if name == "total" or (saves and name in _SAVED_AS):
                saved[_SAVED_AS[name]] = i
        self.saved = list(saved)
        self.pick_saved = picker(tuple(saved.values()))

        # The backward call finds its arguments among the saved tensors and the outputs' gradients.
        self.backward = BACKWARD_OF[function]
        self.backward_options = options._replace(
            dtype=None,
            by_products="weight" in self.needed or "bias" in self.needed,
            further=tuple(name for name in options.further if not roles.written([name])),
            operand_grads=tuple(n for n in options.differentiable_operands() if n in self.needed)
            or None,
        )
        self.scalar_count = len(self.backward_options.scalars)
        at_hand = [*saved, *({"out": "dy", "total": "dresidual"}.get(n) for n in self.outputs)]
        self.pick_backward = picker(_places(self.backward.slots(self.backward_options), at_hand))
        wanted = [_gradient_of(name) if name in self.needed else None for name in slots]
        found = self.backward.outputs(self.backward_options, saved)
        self.pick_gradients = picker(_places([None, None, None, *wanted], found))

        self.given_statistics = [n for n in self.needed if ROLES[n].span is Span.SLICES]
        """The inputs whose gradients no kernel computes."""
        self.statistics = [n for n in self.outputs if n in function.statistics]
        """The outputs whose gradients no kernel takes."""


def _gradient_of(name: str) -> str:
    return "out" if name in ("x", "residual") else gradient_name(name)


def _places(names: Sequence[str | None], among: Sequence[str | None]) -> tuple[int | None, ...]:
    return tuple(among.index(name) if name and name in among else None for name in names)
