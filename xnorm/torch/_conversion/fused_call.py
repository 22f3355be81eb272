"""From the trace of a module's call to the one call of xnorm's that gives the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from xnorm._api import forward
from xnorm._api.fusion import results
from xnorm._graph.tracing import StandIn
from xnorm.torch._conversion.module_trace import Example, ModuleTrace
from xnorm.torch._conversion.sandbox import Enclosure
from xnorm.torch._conversion.symbols import Refusal, Share, Unfit
from xnorm.torch._gradients import graphs
from xnorm.torch._modules.dropout import as_step
from xnorm.torch._operators.seeds import drawn_seed
from xnorm.torch._tracing.dialect import TensorDialect

Compute: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Tensor | None]
"""A function of a call's arguments, and of the module's attributes by their names.

It returns None for a call that it cannot follow, and has then changed nothing.
"""

_MISFITS = (TypeError, ValueError, IndexError, OverflowError)


class FusedCall(NamedTuple):
    compute: Compute
    function: str
    """The name of the classic norm that it runs, or "" for a graph."""
    has_steps: bool
    trace: ModuleTrace
    result: str


def fused_call(
    enclosure: Enclosure,
    dialect: TensorDialect,
    args: list[Any],
    keywords: dict[str, Any],
    mode: bool | None = None,
) -> FusedCall:
    """Trace `forward` on arguments that are examples or constants. A `Refusal` says why not."""
    trace = ModuleTrace(enclosure, dialect, mode)
    y = trace.forward(args, keywords)
    x = next(one for one in [*args, *keywords.values()] if type(one) is Example)
    try:
        if type(y) is not StandIn or y.shape != x.shape:  # type: ignore[attr-defined]
            raise Unfit("its forward does not return one tensor of its input's shape")
        if not trace.normalizes(y.name):
            raise Refusal("its forward does not divide by a statistic of its input")
        if len(trace.classics) == 1 and not trace.updates():
            again = ModuleTrace(enclosure, dialect, mode)
            if found := _classic(again, args, keywords, trace.dtype(y)):
                return FusedCall(*found, trace, y.name)
        if any("momentum" in one.options for one in trace.classics):
            raise Refusal("its forward does more than a BatchNorm and elementwise steps")
        return FusedCall(_graph(trace, y.name), "", False, trace, y.name)
    except _MISFITS as error:
        raise Unfit(f"its forward fails on stand-in tensors with {error!r}") from None


def _classic(
    trace: ModuleTrace, args: list[Any], keywords: dict[str, Any], dtype: torch.dtype
) -> tuple[Compute, str, bool] | None:
    """Return the call of a tuned kernel, if all that follows a norm of the input is a step."""

    def steps(v: StandIn) -> Any:
        trace.normalized = v
        return trace.forward(args, keywords)

    try:
        step = as_step(steps)
    except (Refusal, *_MISFITS):
        return None
    ((name, x, tensors, options),) = trace.classics
    attributes = {word: attribute for attribute, (word, _) in trace.held.items()}
    held = [(role, attributes.get(one.name, "")) for role, one in tensors.items()]
    channels, momentum = trace.shape(x)[1:2], options.pop("momentum", None)
    is_valid = type(momentum) is Share or momentum is None or 0 <= momentum <= 1
    if not (
        x.name == trace.given.get(0)
        and all(attribute for _, attribute in held)
        and all(trace.shape(one) == channels for one in tensors.values())
        and ("mean" in tensors) == ("var" in tensors)
        and type(options["eps"]) is float
        and options["eps"] > 0
        and is_valid
    ):
        return None
    has_steps = not step.expression.endswith("|v")
    options |= {"post": step} if has_steps else {}
    options |= {"dtype": dtype} if dtype != trace.dtype(x) else {}
    function, grow = getattr(forward, name), _growth(trace)
    counts = {id(count): attribute for attribute, count in trace.counts.items()}
    share = (counts[id(momentum.count)], momentum.added) if type(momentum) is Share else None

    def compute(values: Sequence[Any], state: Mapping[str, Any]) -> Tensor:
        named = {role: state[attribute] for role, attribute in held}
        if momentum is not None:
            named["running"] = named.pop("mean"), named.pop("var")
            named["momentum"] = 1 / (state[share[0]] + share[1]).double() if share else momentum
        elif "mean" in named and torch.is_grad_enabled():  # They may move before backward.
            named["mean"], named["var"] = named["mean"].clone(), named["var"].clone()
        # Counted first, as checkpointing leaves its second run once the statistics have moved.
        grow(state)
        return function(values[0], **named, **options)  # type: ignore[no-any-return]

    return compute, name, has_steps


def _graph(trace: ModuleTrace, result: str) -> Compute:
    updates, grow = trace.updates(), _growth(trace)
    results.lower(trace, (result, *updates.values()))
    program, given, seeds = trace.program, trace.given, trace.seeds
    if not program.is_plain:
        raise Refusal("its forward computes with integers")
    numbers = tuple(map(float, program.pick_numbers(trace.numbers)))
    buffers = trace.enclosure.module._buffers
    held = [(word, name, name in buffers) for name, (word, _) in trace.held.items()]

    def compute(values: Sequence[Any], state: Mapping[str, Any]) -> Tensor | None:
        arrays = {word: values[place] for place, word in given.items()}
        if updates:  # The trace would not see a write through a tensor that shares the memory.
            tensors = [*arrays.values(), *(state[name] for _, name, _ in held)]
            storages = [one.untyped_storage() for one in tensors]
            if any(storages.count(state[name].untyped_storage()) > 1 for name in updates):
                return None
        is_saved = torch.is_grad_enabled()  # A buffer may then move before backward.
        for word, name, is_buffer in held:
            arrays[word] = state[name].clone() if is_buffer and is_saved else state[name]
        for word in seeds:
            arrays[word] = drawn_seed(next(iter(arrays.values())))
        y, *new = graphs.compute(program.graph_function, program.pick_arrays(arrays), numbers)
        for name, value in zip(updates, new, strict=True):
            state[name].copy_(value)
        grow(state)
        return y

    return compute


def _growth(trace: ModuleTrace) -> Callable[[Mapping[str, Any]], None]:
    """Return a function that adds to the module's counts what `forward` would."""
    added = [(name, count.added) for name, count in trace.counts.items() if count.added]

    def grow(state: Mapping[str, Any]) -> None:
        for name, batches in added:
            state[name].add_(batches)

    return grow
