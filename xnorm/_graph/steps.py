"""What a step is, and a chain of them. The built-in steps are defined in `xnorm.post`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from xnorm._graph import expressions
from xnorm._graph.expressions import Expression
from xnorm._graph.tracing import StandIn, Trace

MAX_STEPS = 32
"""The limit for `pre` and `post` together."""
MAX_ARGUMENTS = 384
"""The limit for all steps of a call, since a CUDA kernel's parameters have 4 KiB."""

Side: TypeAlias = Literal["pre", "post"]

Chain: TypeAlias = tuple[tuple[Expression, tuple[bool, ...]], ...]
"""Steps without their values: each expression, and which of its arguments are arrays."""


class Drawn:
    """Stands for a seed that each call draws from PyTorch's generator."""

    def __repr__(self) -> str:
        return "None"


@dataclass(frozen=True, eq=False)
class Step:
    """A step of `pre` or `post` with its arguments, each a Python float or an array."""

    name: str
    """The function that made the step, with a gate's activation, as in `gate/silu`."""
    expression: Expression
    arguments: tuple[Any, ...]
    renewed: Callable[[], "Step"] | None = None
    """Makes the step again, if its function computed an argument, which so can go stale."""

    def __call__(self, v: Any) -> Any:
        """The step's result, within the function of another."""
        if type(v) is not StandIn:
            need = "be called on a stand-in, within post.function (for arrays, use elementwise)"
            raise TypeError(f"a step must {need}, got {type(v).__name__}")
        step = self if self.renewed is None else self.renewed()
        # Each use draws a seed of its own, as it would in a chain.
        arguments = [Drawn() if type(one) is Drawn else one for one in step.arguments]
        return v.trace.inline(step.expression, v, arguments)

    def __repr__(self) -> str:
        if self.name == "function":
            return f"post.function({', '.join(map(repr, (self.expression, *self.arguments)))})"
        if self.name == "dropout":
            _, gain, *seed = self.arguments
            if len(seed) > 1:
                seed = [sum(int(part) << 16 * i for i, part in enumerate(seed))]
            return f"post.dropout({1 - 1 / gain:.12g}, {seed[0]!r})"
        if self.name == "rotate":
            (found,), (cos, sin) = expressions.graph(self.expression).rotations, self.arguments
            options = f"interleaved={found.interleaved}, width={found.width or None}"
            return f"post.rotate({cos!r}, {sin!r}, {options})"
        name, _, activation = self.name.partition("/")
        if activation:
            operand, *numbers = self.arguments
            return f"post.{name}({operand!r}, {Step(activation, '', tuple(numbers))!r})"
        return f"post.{name}({', '.join(map(repr, self.arguments))})"

    def __copy__(self) -> "Step":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds arrays of its own, which the function would not read."""
        step = self if self.renewed is None else self.renewed()
        return {"name": step.name, "expression": step.expression, "arguments": step.arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state.pop("rule", {}), **state)  # see `xnorm.post._rule`
        names = expressions.graph(vars(self).get("expression")).parameters
        name, arguments = vars(self).get("name"), vars(self).get("arguments")
        if type(name) is not str or type(arguments) is not tuple or len(arguments) != len(names):
            raise ValueError(f"a stored step is damaged: post.{name} has the wrong arguments")


ACTIVATIONS: dict[str, Step] = {}
"""The built-in steps that need no argument, by name."""


def argument_name(side: Side, position: int, parameter: str) -> str:
    """What a call knows an argument of one of its steps as."""
    return f"{side}{position}_{parameter}"


def argument_names(side: Side, chain: Chain, *, arrays: bool) -> tuple[str, ...]:
    """The names of a chain's arrays, or else of its numbers."""
    return tuple(
        [
            argument_name(side, position, parameter)
            for position, (expression, kinds) in enumerate(chain)
            for i, parameter in enumerate(expressions.parameters(expression))
            if kinds[i] == arrays
        ]
    )


def joined(side: Side, chain: Chain) -> Expression | None:
    """A chain as one expression, whose parameters have the names that the call knows."""
    trace = Trace()
    v = StandIn(trace, "v")
    for position, (expression, _) in enumerate(chain):
        names = [argument_name(side, position, p) for p in expressions.parameters(expression)]
        v = trace.inline(expression, v, [trace.parameter(name) for name in names])
    return trace.expression(v) if chain else None
