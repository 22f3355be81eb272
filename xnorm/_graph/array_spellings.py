"""The reductions, views and casts of whole arrays, in the array API's and NumPy's spellings.

As in `spellings.py`, each takes the trace, and then the library's own arguments.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import array_api_compat as compat
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from xnorm._graph import spellings
from xnorm._graph.operations import OPERATIONS
from xnorm._graph.shapes import category
from xnorm._graph.spellings import Dialect, Spelling, Table
from xnorm._graph.tracing import StandIn, expose

# Reductions


def _axes(trace: Any, x: Any, axis: Any) -> str:
    axes = (
        range(len(trace.shape(x))) if axis is None else axis if hasattr(axis, "__len__") else [axis]
    )
    return ",".join([str(operator.index(one)) for one in axes])


def reduced(
    trace: Any, operation: str, x: Any, axis: Any, keepdims: bool, dtype: Any = None, *more: Any
) -> Any:
    """Record a reduction. With a dtype, both x and the result are cast to it."""
    axes = axis if type(axis) is int else _axes(trace, x, axis)
    x = x if dtype is None else cast(trace, x, dtype)
    words = [trace.word(x), trace.word(*more)] if more else [trace.word(x)]
    name = trace.line(f"{operation}[{axes}]", words)
    y = StandIn(trace, name if keepdims else trace.line(f"squeeze[{axes}]", [name]))
    return y if dtype is None else cast(trace, y, dtype)


def _total(operation: str) -> Spelling:
    return lambda trace, x, /, axis=None, dtype=None, *, keepdims=False: reduced(
        trace, operation, x, axis, keepdims, dtype
    )


def _extreme(operation: str) -> Spelling:
    return lambda trace, x, /, axis=None, *, keepdims=False: reduced(
        trace, operation, x, axis, keepdims
    )


def _spread(operation: str) -> Spelling:
    return lambda trace, x, /, axis=None, dtype=None, *, ddof=0, correction=0, keepdims=False: (
        reduced(trace, operation, x, axis, keepdims, dtype, correction or ddof)
    )


def vector_norm(
    trace: Any, x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    if ord == 2:
        return reduced(trace, "norm", x, axis, keepdims)
    if ord not in (1, math.inf):
        raise TypeError(f"ord must be 1, 2 or infinity, got {ord!r}")
    magnitudes = abs(trace.value(x) * 1.0)  # The norm of integers is a float.
    return reduced(trace, "sum" if ord == 1 else "max", magnitudes, axis, keepdims)


def norm(trace: Any, x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """Record `linalg.norm`, which takes two axes for a matrix."""
    if ord not in (None, "fro") and "," in _axes(trace, x, axis):
        raise TypeError("the norm of a matrix is not traced: write linalg.vector_norm")
    ord = 2 if ord in (None, "fro") else ord
    return vector_norm(trace, x, axis=axis, keepdims=keepdims, ord=ord)


# Views


def view(trace: Any, x: Any, operation: str) -> StandIn:
    """Record a view. Neither it nor x may be written to, since the other would not follow."""
    y = StandIn(trace, trace.line(operation, [trace.word(x)]))
    y.holds = "array"
    if type(x) is StandIn:
        x.holds = "array"
    return y


def unpacked(items: tuple[Any, ...]) -> Any:
    """Return the sizes or axes of a call such as `x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items


def _sizes(trace: Any, shape: Iterable[Any]) -> str:
    return ",".join([str(trace.size(size)) for size in shape])


def reshape(trace: Any, x: Any, /, *sizes: Any, shape: Any = None) -> Any:
    sizes = unpacked(sizes if shape is None else (shape,))
    return view(trace, x, f"reshape[{_sizes(trace, sizes)}]")


def broadcast_to(trace: Any, x: Any, /, shape: Any) -> Any:
    return view(trace, x, f"broadcast[{_sizes(trace, unpacked((shape,)))}]")


def permute(trace: Any, x: Any, /, *order: Any, axes: Any = None) -> Any:
    """Record a permutation, which by default reverses the axes."""
    if (axes := unpacked(order) or axes) in (None, (None,)):
        axes = range(len(trace.shape(x)))[::-1]
    return view(trace, x, f"permute[{_axes(trace, x, axes)}]")


def swap_axes(trace: Any, x: Any, /, axis1: int, axis2: int) -> Any:
    order = list(range(len(trace.shape(x))))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return permute(trace, x, order)


def move_axes(trace: Any, x: Any, /, source: Any, destination: Any) -> Any:
    rank = len(trace.shape(x))
    source, destination = (normalize_axis_tuple(axes, rank) for axes in (source, destination))
    order = [axis for axis in range(rank) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return permute(trace, x, order)


def expand_dims(trace: Any, x: Any, /, axis: Any = 0) -> Any:
    rank = len(trace.shape(x)) + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = normalize_axis_tuple(axis, rank)
    return view(trace, x, f"index[{','.join(['None' if i in new else ':' for i in range(rank)])}]")


def squeeze(trace: Any, x: Any, /, axis: Any = None) -> Any:
    axis = [i for i, size in enumerate(trace.shape(x)) if size == 1] if axis is None else axis
    return view(trace, x, f"squeeze[{_axes(trace, x, axis)}]")


def _indexed(trace: Any, x: StandIn, index: Any, /) -> Any:
    items = [_spelled(trace, item) for item in (index if type(index) is tuple else (index,))]
    if {"None", "...", ":"}.issuperset(items):
        return view(trace, x, f"index[{','.join(items)}]")
    if x.name not in trace.inputs:
        trace.refuse("indexing")
    return view(trace, x, f"slice[{','.join(items)}]")


def _spelled(trace: Any, item: Any) -> str:
    if item is None or item is ...:
        return "None" if item is None else "..."
    if type(item) is slice:
        bounds = (
            (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
        )
        return ":".join(["" if bound is None else str(operator.index(bound)) for bound in bounds])
    if type(item) is not int and not isinstance(item, np.integer):
        trace.refuse("indexing")
    return str(item)


# Casts


def cast(trace: Any, x: Any, /, dtype: Any, *, copy: bool = True) -> Any:
    dtype = trace.dialect.dtype(dtype)
    if not copy and trace.dtype(x) == dtype:
        return x
    return StandIn(trace, trace.line(_cast_to(dtype), [trace.word(x)]))


@functools.lru_cache(maxsize=64, typed=True)
def _cast_to(dtype: Any) -> str:
    """NumPy takes microseconds to name a dtype."""
    return f"astype[{getattr(dtype, 'name', None) or str(dtype).rpartition('.')[2]}]"


def of_floats(spelling: Spelling) -> Spelling:
    """Return the spelling for floats alone, if its formula would give integers the wrong dtype."""

    def checked(trace: Any, x: Any, /, *args: Any, **options: Any) -> Any:
        if category(dtype := trace.dtype(x)) < 2:
            raise TypeError(f"expected an array of floats, got {dtype}: cast it first")
        return spelling(trace, x, *args, **options)

    return checked


def _filled(number: int) -> Spelling:
    return lambda trace, x, /, dtype=None: cast(
        trace,
        broadcast_to(trace, number, trace.shape(x)),
        trace.dtype(x) if dtype is None else dtype,
    )


def _created(name: str) -> Spelling:
    """Return a function that takes no stand-in, and that the call's own library computes."""
    return lambda trace, *args, **options: getattr(compat.array_namespace(trace.example()), name)(
        *args, **options
    )


def _as_array(trace: Any, x: Any, /, dtype: Any = None, **options: Any) -> Any:
    if type(x) is not StandIn:
        return _created("asarray")(trace, x, dtype=dtype, **options)
    return (
        x if dtype is None and not options else cast(trace, x, dtype or trace.dtype(x), **options)
    )


FUNCTIONS: Table = {
    **spellings.FUNCTIONS,
    **{name: _total(name) for name in ("sum", "mean")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _spread(name) for name in ("var", "std")},
    "vector_norm": vector_norm,
    "reshape": reshape,
    "broadcast_to": broadcast_to,
    "permute_dims": permute,
    "moveaxis": move_axes,
    "expand_dims": expand_dims,
    "squeeze": squeeze,
    "astype": cast,
    "round": of_floats(spellings.FUNCTIONS["round"]),
    "zeros_like": _filled(0),
    "ones_like": _filled(1),
    "asarray": _as_array,
    **{name: _created(name) for name in ("arange", "linspace", "zeros", "ones", "full", "eye")},
}
"""The namespace of whole arrays, by the array API's names."""

_NUMPY: Table = {
    **spellings.NUMPY,
    **FUNCTIONS,
    "amax": _extreme("max"),
    "amin": _extreme("min"),
    "norm": norm,
    **{name: of_floats(spellings.NUMPY[name]) for name in ("around", "rint", "fabs")},
    "transpose": permute,
    "swapaxes": swap_axes,
    **dict.fromkeys(["ravel", "flatten"], lambda trace, x, /: reshape(trace, x, -1)),
    "copy": lambda trace, x, /: trace.value(x),
    "__getitem__": _indexed,
    "__len__": lambda trace, x, /: trace.shape(x)[0],
}

_REFUSALS = {
    "branching": "a fused function cannot branch on an array's values: write xp.where(x > 0, a, b)",
    "reading": "a fused function gets stand-ins, which hold no number: write x for float(x) or "
    "np.asarray(x), and xp.exp(x) for math.exp(x)",
    "indexing": "a fused function can index only with None, : and ..., or take basic slices of an "
    "argument: write xp.where(mask, a, x) for x[mask] = a",
    "writing": "a fused function may not write to an argument, a view or `out=`: write a = a + b",
}


_ATTRIBUTES: Table = {
    "shape": lambda trace, x: trace.shape(x),
    "dtype": lambda trace, x: trace.dtype(x),
    "ndim": lambda trace, x: len(trace.shape(x)),
    "size": lambda trace, x: math.prod(trace.shape(x)),
    "device": lambda trace, x: compat.device(trace.example()),
    "T": permute,
    "mT": lambda trace, x: swap_axes(trace, x, -1, -2),
}
_CONSTANTS: Table = {
    name: lambda trace, _, name=name: getattr(trace.dialect.module, name)
    for name in """bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 finfo
    iinfo""".split()  # noqa: SIM905
}
_CONSTANTS["linalg"] = lambda trace, namespace: namespace


class ArrayDialect(Dialect):
    """The names and the dtypes of NumPy's whole arrays, which are CuPy's too."""

    functions, numpy, torch = FUNCTIONS, _NUMPY, Table()
    methods = Table((name, one) for name, one in _NUMPY.items() if hasattr(np.ndarray, name))
    attributes, constants = _ATTRIBUTES, _CONSTANTS
    module: Any = np

    def advice(self, action: str) -> str:
        known = ", ".join(sorted(self.functions))
        other = f"compute it outside the function, or write it with {known}"
        return _REFUSALS.get(action, f"xnorm cannot fuse {action}: {other}")

    def dtype(self, given: Any) -> Any:
        """Return the library's dtype for a name, or for whatever else its casts take."""
        return np.dtype(given)

    def dtype_of(self, array: Any) -> Any:
        return array.dtype

    def operand(self, value: Any) -> Any:
        """Return a value that a function combines with a stand-in, as an array or Python number."""
        array = np.asarray(value) if isinstance(value, list | tuple | float | int) else value
        if not isinstance(getattr(array, "dtype", None), np.dtype) or array.dtype.kind in "cOSU":
            raise TypeError(f"expected a real number or an array, got {type(value).__name__}")
        return array

    def result_dtype(self, operation: str, operands: tuple[tuple[Any, int], ...]) -> Any:
        """Return the dtype of an operation's result, from each operand's dtype and rank."""
        samples = [one(1) if isinstance(one, type) else np.ones(1, one) for one, _ in operands]
        if operation in ("var", "std", "norm"):
            return getattr(np.linalg if operation == "norm" else np, operation)(samples[0]).dtype
        if hasattr(np, operation):
            return getattr(np, operation)(*samples).dtype
        # The rest, such as the activations, give floats.
        reads = OPERATIONS[operation].reads or ("value",) * len(samples)
        values = [one for one, read in zip(samples, reads, strict=True) if read == "value"]
        return np.sqrt(sum(values)).dtype


NUMPY = ArrayDialect()
expose(NUMPY)
