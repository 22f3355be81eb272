"""The backend of CuPy's arrays: a `cupy.ElementwiseKernel` where each element stands alone.

It gets each array as unsigned integers, laid out by the problem's loops. So it walks memory in
x's order, and rounds as the other kernels do, whatever class CuPy has for a narrow float.
"""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

from xnorm._core import roles
from xnorm._core.call import Scalars
from xnorm._core.geometry import Problem
from xnorm._core.interfaces import Program, Stream
from xnorm._cuda import functions, runtime, source, strategies
from xnorm._graph.norm_recipe import NormRecipe


def prepare(problem: Problem, /) -> Callable[[int], Program]:
    if not (_stands_alone(problem) and _suits_cupy(problem)):
        return strategies.prepare(problem)
    kernel = _kernel(problem)
    return lambda size: Program(_runner(kernel, problem.resized(size)))


def _stands_alone(problem: Problem) -> bool:
    """Not in dropout, where neighbours share a draw of random numbers.

    Nor for a graph with several loops, as CuPy would divide each element's index by their sizes.
    """
    recipe = problem.recipe
    if len(problem.dims) > 1 and not isinstance(recipe, NormRecipe):
        return False
    return not (recipe.rounds or recipe.summed or recipe.by_rows or recipe.integers)


def _suits_cupy(problem: Problem) -> bool:
    """Its loads need aligned items, and each array's shape and strides are a kernel's parameter."""
    aligned = all(
        step % dtype.itemsize == 0
        for name, (_, dtype, alignment) in problem.arguments.items()
        for step in (alignment, *(dim.strides[name] for dim in problem.dims))
    )
    array_bytes = 16 + 16 * max(len(problem.dims), 1)
    needed = (len(problem.arguments) + 1) * array_bytes + 8 * len(problem.recipe.scalars)
    return aligned and needed <= runtime.MOST_PARAMETER_BYTES


def _kernel(problem: Problem) -> Any:
    """It takes the numbers, the inputs and the outputs."""
    recipe, real = problem.recipe, source.C_TYPES[problem.recipe.arithmetic]
    inputs, outputs = roles.inputs(problem.arguments), roles.outputs(problem.arguments)
    items = {name: source.C_TYPES[a.dtype.name] for name, a in problem.arguments.items()}
    bits = {name: f"uint{8 * a.dtype.itemsize} {name}" for name, a in problem.arguments.items()}

    values = {name: name for name in recipe.scalars}
    values |= {name: f"loaded<real, {items[name]}>({name})" for name in inputs}
    values["source"] = values["x"]
    lines = [f"const Element at = {{{', '.join(values.values())}}};"]
    lines.append("const Outputs found = last_pass(at, {}, {});")
    lines += [f"store<{items[name]}>({name}, found.{name});" for name in outputs]
    operation = "\n".join(lines)
    macros = (
        "#define real real_of_xnorm  // CuPy's headers have a function of this name",
        f"#define REAL_TYPE {real}",
    )
    mathematics = functions.printed(functions.Printing(recipe, recipe.arithmetic), operation)
    preamble = (
        source.basics(items.values(), "\n".join(macros), mathematics),
        source.read("elementwise.cuh"),
        f"struct Element {{ {' '.join(f'real {name};' for name in values)} }};",
    )
    numbers = [f"{recipe.arithmetic} {name}" for name in recipe.scalars]
    return runtime.elementwise_kernel(
        ", ".join(numbers + [bits[name] for name in inputs]),
        ", ".join(bits[name] for name in outputs),
        operation,
        f"xnorm_{problem.name}",
        "\n".join(preamble),
    )


def _runner(kernel: Any, problem: Problem) -> Callable[[Sequence[int], Scalars, Stream], None]:
    name, device, dims = problem.name, problem.device, problem.dims
    narrowed = functools.partial(
        array.array, "f" if problem.recipe.arithmetic == "float32" else "d"
    )
    shape, views = tuple(dim.size for dim in dims) or (1,), []
    for each in (*roles.inputs(problem.arguments), *roles.outputs(problem.arguments)):
        slot, dtype, _ = problem.arguments[each]
        strides = tuple(dim.strides[each] for dim in dims) or (dtype.itemsize,)
        views.append((slot, runtime.viewer(shape, strides, f"u{dtype.itemsize}", device)))

    def run(addresses: Sequence[int], scalars: Scalars, stream: Stream) -> None:
        if runtime.current_device() != device:
            with runtime.on_device(device):
                return run(addresses, scalars, stream)
        arrays = [view(addresses[slot]) for slot, view in views]
        arguments = [*narrowed(scalars), *arrays]
        runtime.push_range(name)
        try:
            runtime.launch_elementwise(kernel, arguments)
        finally:
            runtime.pop_range()
        return None

    return run
