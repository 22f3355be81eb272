"""Checks of the steps that need an element's place: a rotation, and dropout."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from xnorm._core import dtypes
from xnorm._core.call import Spec, complaint
from xnorm._core.functions import Function
from xnorm._graph.expressions import Expression, Graph, graph
from xnorm._math.rotation import Rotation


class Places(NamedTuple):
    rotation: Rotation | None
    seeds: list[str]
    """The arrays that dropout takes its seeds from."""
    is_random: bool


def of_steps(
    function: Function, specs: Mapping[str, Spec], pre: Expression | None, post: Expression | None
) -> Places:
    if pre and graph(pre).rotations:
        need = "hold no rotation, which goes in post"
        raise ValueError(complaint(function, "pre", need, "post.rotate"))
    # A graph holds no rotation, and only a graph keeps undefined z-scores from gradients.
    needs_graph = function.definition or "correction" in function.scalars
    if needs_graph and post and graph(post).rotations:
        need = "hold no rotation, which elementwise can apply to the result"
        raise ValueError(complaint(function, "post", need, "post.rotate"))
    rotation = _rotation(function, specs, graph(post)) if post and graph(post).rotations else None
    graphs = {side: graph(steps) for side, steps in (("pre", pre), ("post", post)) if steps}
    for side, steps in graphs.items():
        _check_seeds(function, specs, side, steps)
    seeds = [name for steps in graphs.values() for name in steps.read_as["seed"]]
    return Places(rotation, seeds, any(steps.is_random for steps in graphs.values()))


def _rotation(function: Function, specs: Mapping[str, Spec], post: Graph) -> Rotation:
    (rotation, *others), x_shape = post.rotations, specs["x"].shape
    if others:
        raise ValueError(complaint(function, "post", "hold at most one rotation", 1 + len(others)))
    if any(name not in specs or name in post.read_as["value"] for name in rotation.tables):
        need = "rotate by tables that are passed as arrays, and that nothing else reads"
        raise ValueError(complaint(function, "post", need, "others"))
    if len(set(rotation.tables)) == 1:  # Past the rotated width, their entries differ.
        raise ValueError(complaint(function, "post", "rotate by two tables", "one as cos and sin"))
    if not x_shape or rotation.width > x_shape[-1]:
        need = f"have a last axis of the rotation's width, {rotation.width or 2} or more"
        raise ValueError(complaint(function, "x", need, f"shape {x_shape}"))
    if (width := rotation.width or x_shape[-1]) % 2:
        need = "have an even last axis, or the rotation an even width"
        raise ValueError(complaint(function, "x", need, width))
    for name in rotation.tables:
        if (shape := specs[name].shape)[-1:] not in ((width // 2,), (width,)):
            need = f"have a last axis of {width // 2} or {width}, to rotate {width} elements"
            raise ValueError(complaint(function, name, need, f"shape {shape}"))
    by_pair = [name for name in rotation.tables if specs[name].shape[-1] != width]
    return rotation._replace(by_pair=tuple(by_pair))


def _check_seeds(function: Function, specs: Mapping[str, Spec], side: str, steps: Graph) -> None:
    for name in steps.read_as["seed"]:
        if name not in specs or name in steps.read_as["value"] + steps.read_as["table"]:
            need = "drop out by a seed that is passed as an array, and that nothing else reads"
            raise ValueError(complaint(function, side, need, "another"))
        shape, dtype = specs[name]
        if dtype not in dtypes.INTEGERS or dtype == "bool":
            raise TypeError(complaint(function, name, "hold an integer", f"dtype {dtype}"))
        if math.prod(shape) != 1:
            raise ValueError(complaint(function, name, "have one element", f"shape {shape}"))
