"""A call of a public function once it is checked, and the wording of what a check refuses."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from xnorm._core.functions import STANDARDIZE_BACKWARD, Function
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span
from xnorm._graph.norm_recipe import NormRecipe

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Scalars: TypeAlias = tuple[float, ...]
"""A call's numbers, in the order of `Request.scalars`."""


class Spec(NamedTuple):
    """All that the checks need to know of an array."""

    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Call:
    """A valid call, apart from its arrays' contents and memory layout."""

    request: Request
    recipe: NormRecipe
    shape: Shape
    """x's shape. Where slices are groups, the channel axis is two: groups, and their channels."""
    reduced: tuple[int, ...]
    """The axes of `shape` that a slice spans, ascending."""
    aligned: Mapping[str, Shape]
    """For each array in memory, the reshape that makes it broadcast against `shape`.

    The last axis is shorter in a rotation's tables, in dynamic scales and in packed float4. Tiled
    scales lie along it alone.
    """
    outputs: Mapping[str, Spec]
    bits_of: Mapping[str, str]
    """For each output that is bytes, the small float whose bits they are."""
    given: Mapping[str, Spec]
    """The caller's arrays, with any buffers."""

    @property
    def function(self) -> Function:
        return self.request.function

    @property
    def is_graph(self) -> bool:
        """Whether `call_graph.function_of` computes it. `recipe` then only describes it."""
        if self.function is STANDARDIZE_BACKWARD and (self.recipe.pre or self.recipe.post):
            # The recipe would lose what the steps make of the scores that are NaN.
            return not (self.recipe.rotation or self.request.within)
        return self.function.definition is not None

    @property
    def index_strides(self) -> Shape:
        """The step of an element's index along each axis of `shape`."""
        whole = self.request.within or self.shape
        return tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))

    def summed_shape(self, gradient: str) -> Shape:
        """That to which its terms are summed. A table's are summed by element, and then folded."""
        rotation, shape = self.recipe.rotation, self.aligned[gradient]
        is_table = rotation and ROLES[gradient].gradient_of in rotation.tables
        return (*shape[:-1], self.shape[-1]) if is_table else shape

    def lies_as_x(self, output: str) -> bool:
        """Whether a new array for this output takes x's memory order, and not C's."""
        of_elements = output == "total" or output in self.recipe.stored
        if self.function.span(output) is Span.SLICES:
            return False
        x_like = self.outputs.get("out") or self.outputs[output]
        return of_elements and len(self.outputs[output].shape) == len(x_like.shape)

    def when_empty(self, output: str) -> float:
        """What an output holds if x has no elements."""
        if output in ("scale_out", "piece_scale"):
            return 1.0
        if self.function.reduces_to is not None and not self.function.backward:
            return self.function.reduces_to
        return math.nan if self.recipe.measuring.corrected and not self.request.stage else 0.0


def label(function: Function, name: str) -> str:
    """An argument's name, as the caller knows it."""
    if name in ("count", "mean", "var") and "var" not in function.standing_slots:
        return f"using.{name}"
    if function.backward and name in ("mean", "var"):
        return f"fixed_{name}"
    if name.startswith("array") and name[5:].isdigit():
        return f"argument {name[5:]}"
    with contextlib.suppress(KeyError):
        name = ROLES[name].label
    if function.is_elementwise and name.startswith("post"):
        return "steps" + name.removeprefix("post")
    return name


def complaint(function: Function, name: str, need: str, got: object) -> str:
    return f"{function.name}: {label(function, name)} must {need}, got {got}"
