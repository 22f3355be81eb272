"""The `forward` of a module that is converted to a fused call.

It traces the inherited `forward` once for each kind of call: the arguments' shapes and dtypes, and
all that the code reads of the module. Each call that cannot be traced goes to that `forward`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm.torch._conversion.form import Fusion
from xnorm.torch._conversion.fused_call import Compute, fused_call
from xnorm.torch._conversion.memory_order import arranger, order_of
from xnorm.torch._conversion.module_trace import Example
from xnorm.torch._conversion.sandbox import PLAIN, Enclosure, is_constant, is_watched, summary
from xnorm.torch._conversion.symbols import Refusal
from xnorm.torch._internals import GLOBAL_HOOKS
from xnorm.torch._modules.compatibility import suits_kernels
from xnorm.torch._modules.patches import Bindings
from xnorm.torch._tensors.routes import watched
from xnorm.torch._tracing.calls import current_dialect


class _Route(NamedTuple):
    """What becomes of one kind of call, as long as the code's bindings hold."""

    bindings: Bindings
    compute: Compute | None = None
    arranged: Callable[[Tensor], Tensor] = arranger("input")
    is_graph: bool = False


def fused_forward(original: Any, fusion: Fusion) -> Callable[..., Any]:
    routes = _Routes(original, fusion)

    @functools.wraps(fusion.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the inherited operations by itself.
        if not torch.compiler.is_compiling() and (y := routes.call(self, args, kwargs)) is not None:
            return y
        return original.forward(self, *args, **kwargs)

    return forward


class _Routes:
    """The routes of all modules of one generated class."""

    def __init__(self, original: Any, fusion: Fusion) -> None:
        self._original, self._fusion = original, fusion
        self._known: tuple[tuple[str, ...], dict[Any, _Route]] = (), {}
        """The attributes that any call has read, and the routes by keys that have those."""

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result, or None if the call is one for the inherited `forward`."""
        values = (*args, *kwargs.values())
        if not values or type(x := values[0]) not in PLAIN or not suits_kernels(x):
            return None
        # A parametrization adds a child, and a class that would keep the module alive in a key.
        if len(children := module._modules) != len(self._fusion.children):
            return None
        for name, kind in self._fusion.children:
            if type(child := children.get(name)) is not kind:
                return None
            if child is not None and is_watched(child):
                return None
        if x.layout is not torch.strided or (children and any(GLOBAL_HOOKS)):
            return None
        names, routes = self._known
        state = {name: _attribute(module, name) for name in names}
        call = type(module), current_dialect(x), x.stride(), *kwargs, *map(summary, values)
        route = routes.get((call, *map(summary, state.values())))
        if route is None or not route.bindings.hold():
            if not self._fusion.bindings.hold():
                return None
            enclosure = Enclosure(module, self._original)
            route = _route(enclosure, args, kwargs)
            if not enclosure.seen.keys() <= {*names} or len(routes) >= MOST_BLUEPRINTS:
                names, routes = self._known = (*dict.fromkeys([*names, *enclosure.seen]),), {}
            state = {name: _attribute(module, name) for name in names}
            routes[call, *map(summary, state.values())] = route
        # Whatever watches a graph is shown PyTorch's operations, of which the module's are fewer.
        if route.compute is None or (route.is_graph and watched()):
            return None
        y = route.compute(values, state)
        return None if y is None else route.arranged(y)


def _attribute(module: Any, name: str) -> Any:
    """Return an attribute as it is stored, sooner than `sandbox.look_up`."""
    state = module.__dict__
    if name in state:
        return state[name]
    for held in (state["_parameters"], state["_buffers"], state["_modules"]):
        if name in held:
            return held[name]
    child, _, inner = name.partition(".")
    if inner and (owner := state["_modules"].get(child)) is not None:
        return _attribute(owner, inner)
    return getattr(type(module), name, ...)


def _route(enclosure: Enclosure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Route:
    values, inherited = [*args, *kwargs.values()], _Route(enclosure.bindings)
    if not all(type(one) in PLAIN or is_constant(one) for one in values):
        return inherited
    x = values[0]
    given = [Example(tuple(v.shape), v.dtype) if type(v) in PLAIN else v for v in values]
    named = dict(zip(kwargs, given[len(args) :], strict=True))
    try:
        found = fused_call(enclosure, current_dialect(x), given[: len(args)], named)
    except Refusal:
        return inherited
    tensors = [one for one in (*values, *enclosure.seen.values()) if isinstance(one, Tensor)]
    if not all(type(one) in PLAIN and one.device == x.device and one.numel() for one in tensors):
        return inherited
    inputs = [*found.trace.given.values()]
    axes = found.trace.described()[inputs[0]].axes
    in_memory = sum([axes[i] for i in sorted(range(x.ndim), key=x.stride, reverse=True)], ())
    order = arranger(order_of(found.trace, found.result, inputs, in_memory))
    return _Route(enclosure.bindings, found.compute, order, not found.function)
