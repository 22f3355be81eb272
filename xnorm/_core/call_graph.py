"""A checked call of a built-in function as nodes of a graph, and as a `GraphFunction`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from xnorm._core import dtypes, process, roles
from xnorm._core.call import Call, Shape
from xnorm._core.graph_function import Axes, GraphFunction, Port
from xnorm._core.grouping import GROUP, GroupShape, with_groups
from xnorm._core.roles import ROLES, Span
from xnorm._graph import definitions
from xnorm._graph.expressions import Expression
from xnorm._graph.gradients import gradients
from xnorm._graph.nodes import Node, NodeGraph
from xnorm._graph.statistics import Slices
from xnorm._math import formulas
from xnorm._math.formulas import Norm

_MOST_FUNCTIONS = 512
_FUNCTIONS: dict[object, GraphFunction] = {}


def obstacle(call: Call) -> str | None:
    """Return what the call has that no graph can hold, if anything."""
    recipe, request = call.recipe, call.request
    has = {
        "a rotation": recipe.rotation,
        "dynamic scales": recipe.format,
        "running statistics": "running_mean" in call.given,
        "saved statistics": "saved_rstd" in call.given,
        "gradients to accumulate": recipe.accumulated,
        "only a piece of x": request.stage or request.within,
    }
    return next((name for name, found in has.items() if found), None)


def outputs_of(
    call: Call, graph: NodeGraph, nodes: Mapping[str, Node], axes: Axes
) -> dict[str, Node]:
    """Return a forward call's outputs by name. Only `total` is rounded to its dtype.

    `nodes` has the arrays and the numbers by role, and `axes` the labels along `call.shape`.
    """
    found = _Forward(call, graph, nodes, axes).outputs()
    return {name: found[name] for name in call.outputs}


def function_of(call: Call, by: tuple[GroupShape, int] | None = None) -> GraphFunction:
    """Return a call that has no `obstacle` as a function, forward or backward.

    Its inputs and outputs have the names of their roles, and the arrays' own shapes. Its numbers
    are the request's. A label is an axis of `call.shape`.

    `by` has groups, and the axis that they cut. An array that spans slices then has them there.
    """
    if any(type(size) is not int for size in call.shape):  # A tracer's symbols cannot be keys.
        return _function(call, by)
    key = by, call.request, call.recipe.arithmetic, *call.given.items(), *call.outputs.items()
    with process.preparing:
        if (found := _FUNCTIONS.pop(key, None)) is None:
            found = _function(call, by)
        _FUNCTIONS[key] = found
        if len(_FUNCTIONS) > _MOST_FUNCTIONS:
            del _FUNCTIONS[next(iter(_FUNCTIONS))]
        return found


def _function(call: Call, by: tuple[GroupShape, int] | None) -> GraphFunction:
    def own_axes(name: str, shape: Shape, aligned: Shape) -> Axes:
        axes = axes_of(shape, aligned)
        if by is None:
            return axes
        cut, span = by[1], call.function.span(name)
        if span is Span.SLICES:
            kept = call.request.keepdims
            place = cut if kept else cut - sum(axis < cut for axis in call.reduced)
            return (*axes[:place], (GROUP,), *axes[place + kept :])
        # The axis needs its label even if it has one element.
        return (*axes[:cut], (cut,), *axes[cut + 1 :]) if span is Span.ELEMENTS else axes

    # A graph has one dtype, in which it must hold these too.
    exact = [call.given[n].dtype for n in ("mean", "var") if n in call.given]
    exact += [call.given[n].dtype for n in ("x", "residual") if n in call.given]
    arithmetic = dtypes.widest_arithmetic([call.recipe.arithmetic, *exact])
    m = NodeGraph(arithmetic, by and by[0].along(by[1]))
    inputs = {}
    for name in roles.inputs(call.given):
        if (aligned := call.aligned.get(name, call.aligned.get(f"d{name}"))) is not None:
            axes = own_axes(name, call.given[name].shape, aligned)
            inputs[name] = Port(m.input(name, sum(axes, ())), axes, call.given[name].dtype)
    numbers = call.request.scalars()
    nodes = {name: m.number(name) for name in numbers} | {n: p.node for n, p in inputs.items()}
    x_axes = own_axes("x", call.shape, call.shape)
    found = _Forward(call, m, nodes, x_axes).outputs()
    if call.function.backward:
        wanted = [nodes[ROLES[name].gradient_of or "x"] for name in call.outputs]
        derived = gradients([(found["out"], nodes["dy"])], wanted)
        found = dict(zip(call.outputs, derived, strict=True))
        if "dresidual" in nodes:
            found["out"] += nodes["dresidual"]
    outputs = {
        name: Port(
            found[name], own_axes(name, shape, call.aligned[name]), call.bits_of.get(name, dtype)
        )
        for name, (shape, dtype) in call.outputs.items()
    }
    sizes = {axis: size for axis, size in enumerate(call.shape) if x_axes[axis]}
    function = GraphFunction(
        call.function, m, sizes, inputs, numbers, outputs, int(call.function.backward)
    )
    return with_groups(function, by[0], x_axes) if by else function


def axes_of(shape: Shape, aligned: Shape) -> Axes:
    """Return the labels along each axis of an array that has this aligned shape."""
    labels, found = iter([axis for axis, size in enumerate(aligned) if size != 1]), []
    for size in shape:
        own: tuple[int, ...] = ()
        while math.prod([aligned[label] for label in own]) != size:
            own += (next(labels),)
        found.append(own)
    return tuple(found)


@dataclass
class _Forward:
    call: Call
    m: NodeGraph
    at: Mapping[str, Node]
    axes: Axes
    found: dict[str, Node] = field(default_factory=dict)
    defined: list[Node] = field(default_factory=list)
    """Where one of these conditions is false, the steps of `post` are given NaN."""

    def outputs(self) -> dict[str, Node]:
        """Return all that the function can give. For a backward call, those of its forward one."""
        call, m, at, found = self.call, self.m, self.at, self.found
        v = self._through(call.recipe.before_add or call.recipe.pre, at["x"])
        if call.function.adds:
            v = v + at["residual"] if "residual" in at else v
            v = found["total"] = m.rounded_to(v, call.outputs["total"].dtype)
        every = frozenset(sum(self.axes, ()))
        over = frozenset([label for axis in call.reduced for label in self.axes[axis]])
        v = m.broadcast(v, every)
        shown = counted = m.as_number(at["where"]) != 0.0 if "where" in at else None
        # Given statistics have no NaN to skip, but the steps' gradients have.
        has_steps = call.recipe.pre or call.recipe.post
        if call.recipe.skips_nan or (call.request.skip_nan and has_steps):
            self.defined.append(v == v)
            counted = v == v if counted is None else counted & (v == v)
        weights = None
        if "weights" in at:
            given = m.broadcast(m.where(at["weights"] < 0.0, math.nan, at["weights"]), every)

            def rule(g: Node) -> Iterator[tuple[Node, Node]]:
                """A weight of 0 has no gradient where it hides what no variance could hold."""
                d = v - slices.center(slices.kept(v))
                yield given, m.where((given != 0.0) | (d * d < math.inf), g, 0.0)

            weights = m.written(given, "weights", rule)
        slices = Slices(m, over, None if counted is None else m.broadcast(counted, every), weights)

        if call.function.definition:
            # Masked here too, so that no step's gradient meets what is left out.
            numbers = [at[name] for name in call.function.scalars]
            definition = getattr(definitions, call.function.definition)
            y = left_out = definition(slices, slices.kept(v) if call.recipe.pre else v, *numbers)
        else:
            y, left_out = self._affine(self._normalized(slices, slices.kept(v))), m.node(0.0)
        for defined in self.defined:
            y = m.where(defined, y, math.nan)
        if call.recipe.post:
            y = self._through(call.recipe.post, y)
            # A step may make a number of what is undefined. If none does, no gradient passes.
            for defined in self.defined:
                y = m.where(defined | (y == y), y, math.nan)
        if shown is not None and y is not left_out:
            y = m.where(shown, y, m.held(left_out))
        statistics = {name: m.broadcast(one, every - over) for name, one in found.items()}
        is_reduced = call.function.reduces_to is not None
        return statistics | {"out": m.broadcast(y, every - over if is_reduced else every)}

    def _affine(self, xhat: Node) -> Node:
        at = self.at
        if "weight" not in at:
            return xhat + at["bias"] if "bias" in at else xhat
        weight = at["weight"] + at["weight_offset"]
        return self.m.fma(xhat, weight, at["bias"]) if "bias" in at else xhat * weight

    def _through(self, steps: Expression | None, v: Node) -> Node:
        m = self.m
        index = sum(self.axes, ())
        return m.as_number(m.inline(steps, {**self.at, "v": v}, index) if steps else v)

    def _normalized(self, slices: Slices, v: Node) -> Node:
        """Return xhat, and note the statistics."""
        m, at, found, norm = self.m, self.at, self.found, self.call.recipe.norm
        if norm is Norm.NONE:
            return v
        if "var" in at:
            return self._by_given(slices, v)
        correction = at.get("correction")
        xhat, found["rstd_out"] = slices.xhat_and_rstd(v, at["eps"], norm, correction)
        if norm is Norm.L2:
            found["norm_out"] = slices.norm(v)
            return xhat
        found["count_out"], found["var_out"] = slices.count(), slices.var(v, correction, norm)
        if norm.centered:
            found["mean_out"] = slices.center(v)
        if correction is None:
            for name in ("mean_out", "var_out", "rstd_out") if m.grouped else ():
                if name in found:  # Only a group can be empty in a kernel.
                    found[name] = m.where(slices.count() == 0.0, 0.0, found[name])
            return xhat
        # What is undefined is NaN, and has no gradient.
        count = slices.count()
        found["mean_out"] = m.where(count == 0.0, math.nan, found["mean_out"])
        found["var_out"] = m.where(count <= correction, math.nan, found["var_out"])
        self.defined.append(~(count <= correction))
        return xhat

    def _by_given(self, slices: Slices, v: Node) -> Node:
        m, at, norm = self.m, self.at, self.call.recipe.norm
        mean, var = at["mean"] if norm.centered else None, at["var"]
        if "count" in at:
            summary = at["count"], var, at["correction"]
            self.defined.append(defined := formulas.has_scores(*summary))
            var = m.where(defined, formulas.summarized_variance(m, *summary), math.inf)
        by = formulas.given_normalizer(m, mean, var, at["eps"])

        def of_xhat(g: Node) -> Iterator[tuple[Node, Node]]:
            dv = slices.kept(formulas.input_gradient(m, norm, g, xhat, None, live))
            yield from [(v, dv), (var, slices.kept(-0.5 * dv * xhat * live.rstd))]
            yield from [] if mean is None else [(mean, -dv)]

        def of_slope(g: Node) -> Iterator[tuple[Node, Node]]:
            yield var, -0.5 * g * live.slope * live.rstd * live.rstd

        live = by._replace(slope=m.written(by.slope, "given", of_slope))
        xhat = m.written(slices.kept(formulas.normalized(m, norm, v, by)), "given", of_xhat)
        self.found |= {"var_out": var, "rstd_out": live.rstd}
        self.found |= {} if mean is None else {"mean_out": mean}
        return xhat
