"""PyTorch's spellings and dtypes, for tracing a function of whole tensors."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from xnorm._graph import array_spellings as arrays
from xnorm._graph import spellings
from xnorm._graph.array_spellings import ArrayDialect, reshape, unpacked
from xnorm._graph.operations import OPERATIONS
from xnorm._graph.shapes import category
from xnorm._graph.spellings import Spelling, Table
from xnorm._graph.tracing import StandIn, expose
from xnorm.torch._tracing.norms import NORMS

# Reductions


def _reduction(operation: str) -> Spelling:
    def spelling(
        trace: Any, x: Any, /, dim: Any = None, keepdim: bool = False, **options: Any
    ) -> Any:
        dim, keepdim = _all_if_empty(options.pop("axis", dim)), options.pop("keepdims", keepdim)
        return arrays.FUNCTIONS[operation](trace, x, axis=dim, keepdims=keepdim, **options)

    return spelling


def _all_if_empty(dim: Any) -> Any:
    return None if isinstance(dim, tuple | list) and not dim else dim


def _spread(operation: str) -> Spelling:
    reduction = _reduction(operation)

    def spelling(
        trace: Any, x: Any, /, dim: Any = None, unbiased: bool = True, *rest: Any, **options: Any
    ) -> Any:
        dim, unbiased = (None, dim) if type(dim) is bool else (dim, unbiased)
        if options.get("correction") is None:
            options["correction"] = int(unbiased)
        return reduction(trace, x, dim, *rest, **options)

    return spelling


class _UntracedIndices:
    def __eq__(self, *_: object) -> NoReturn:
        raise TypeError("the indices of max and min are not traced")

    __bool__ = __eq__


class _Extremes(NamedTuple):
    values: Any
    indices: Any = _UntracedIndices()


def _extreme(operation: str) -> Spelling:
    """Return `max` or `min`, which takes two tensors, or reduces one axis, or reduces all."""
    reduction = _reduction(operation)

    def spelling(trace: Any, x: Any, /, *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], StandIn | torch.Tensor):
            return trace.apply(f"{operation}imum", (x, *args))
        values = reduction(trace, x, *args, **options)
        return _Extremes(values) if args or options else values

    return spelling


def _norm(trace: Any, x: Any, /, p: Any = 2, *args: Any, **options: Any) -> Any:
    x = x if (dtype := options.pop("dtype", None)) is None else _to(trace, x, dtype)
    ord = options.pop("ord", 2 if p in ("fro", None) else p)
    return _reduction("vector_norm")(trace, x, *args, ord=ord, **options)


# Views, casts, and the elementwise functions whose dtypes need care


def _flatten(trace: Any, x: Any, /, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = trace.shape(x)
    joined = math.prod(shape[start_dim : range(len(shape))[end_dim] + 1])
    return reshape(trace, x, *shape[:start_dim], joined, *shape[end_dim:][1:])


def _unflatten(trace: Any, x: Any, /, dim: int, sizes: Any) -> Any:
    shape = trace.shape(x)
    return reshape(trace, x, *shape[:dim], *sizes, *shape[dim:][1:])


def _squeeze(trace: Any, x: Any, /, dim: Any = None) -> Any:
    """Drop those of the given axes whose size is 1."""
    ones = None if dim is None else [i for i in unpacked((dim,)) if trace.shape(x)[i] == 1]
    return arrays.squeeze(trace, x, ones)


def _expand(trace: Any, x: Any, /, *sizes: Any) -> Any:
    sizes, shape = unpacked(sizes), trace.shape(x)
    kept = [shape[i - len(sizes)] if trace.size(n) == -1 else n for i, n in enumerate(sizes)]
    return arrays.broadcast_to(trace, x, kept)


def _size(trace: Any, x: Any) -> Any:
    return lambda dim=None: trace.shape(x) if dim is None else trace.shape(x)[dim]


def _elu(trace: Any, x: Any, /, alpha: Any = 1.0) -> Any:
    """Record ELU, which autocast leaves alone, though it widens the `expm1` in the formula."""
    return trace.apply("like[]", (spellings.elu(trace, x, alpha), x))


def _to(trace: Any, x: Any, /, dtype: Any) -> Any:
    """Cast to a dtype, or to that of another tensor."""
    return arrays.cast(trace, x, getattr(dtype, "dtype", dtype), copy=False)


def _divide(trace: Any, a: Any, b: Any, /, *, rounding_mode: str | None = None) -> Any:
    divide = spellings.FUNCTIONS["divide"]
    divide = arrays.of_floats(divide) if rounding_mode == "trunc" else divide
    return divide(trace, a, b, rounding_mode=rounding_mode)


def _masked_fill(trace: Any, x: Any, /, mask: Any, value: Any) -> Any:
    if category(dtype := trace.dtype(x)) < 2:
        raise TypeError(f"expected a tensor of floats, got {dtype}: write torch.where")
    return trace.apply("where", (mask, value, x))


def _chunk(trace: Any, x: Any, /, chunks: int, dim: int = 0) -> Any:
    size, before = trace.shape(x)[dim], (slice(None),) * (dim % len(trace.shape(x)))
    step = max(-(-size // chunks), 1)
    starts = range(0, size or chunks, step)
    return tuple(trace.value(x)[(*before, slice(start, start + step))] for start in starts)


def _copy(trace: Any, x: Any, /, src: Any) -> Any:
    return x.overwritten(trace.value(src)) if type(x) is StandIn else trace.refuse("writing")


def _on_stand_in(function: Callable[..., Any]) -> Spelling:
    return lambda trace, x, /, *args, **options: function(trace.value(x), *args, **options)


_CASTS = ("bfloat16", "bool", "double", "float", "half")

_FUNCTIONS: Table = {
    **spellings.TORCH,
    **{name: arrays.of_floats(spellings.TORCH[name]) for name in ("hardtanh", "relu6")},
    **dict.fromkeys(["div", "divide"], _divide),
    **{name: arrays.FUNCTIONS[name] for name in ("zeros_like", "ones_like")},
    **{name: _reduction(name.removeprefix("a")) for name in ("sum", "mean", "amax", "amin")},
    **{name: _spread(name) for name in ("var", "std")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{function.__name__: _on_stand_in(function) for function in NORMS},
    **{name: functools.partial(_to, dtype=getattr(torch, name)) for name in _CASTS},
    **dict.fromkeys(["to", "type", "type_as"], _to),
    **dict.fromkeys(["norm", "linalg_vector_norm"], _norm),
    **dict.fromkeys(["reshape", "view"], reshape),
    **dict.fromkeys(["reshape_as", "view_as"], lambda t, x, y, /: reshape(t, x, t.shape(y))),
    **dict.fromkeys(["expand", "broadcast_to"], _expand),
    **dict.fromkeys(["movedim", "moveaxis"], arrays.move_axes),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "linalg_norm": lambda trace, x, /, ord=None, dim=None, keepdim=False: arrays.norm(
        trace, x, ord, dim, keepdim
    ),
    "expand_as": lambda trace, x, y, /: arrays.broadcast_to(trace, x, trace.shape(y)),
    "permute": lambda trace, x, /, *order, dims=None: arrays.permute(trace, x, *order, axes=dims),
    "transpose": lambda trace, x, /, dim0, dim1: arrays.swap_axes(trace, x, dim0, dim1),
    "unsqueeze": lambda trace, x, /, dim: arrays.expand_dims(trace, x, dim),
    "contiguous": lambda trace, x, /: arrays.view(trace, x, "contiguous"),
    "detach": lambda trace, x, /: arrays.view(trace, x, "detach"),
    "masked_fill": _masked_fill,
    "chunk": _chunk,
    "clone": lambda trace, x, /: trace.value(x),
    "copy_": _copy,
    "positive": lambda trace, x, /: x,
    "elu": _elu,
    "addcmul": lambda trace, x, /, tensor1, tensor2: x + trace.value(tensor1) * tensor2,
    "dim": lambda trace, x, /: len(trace.shape(x)),
    "numel": lambda trace, x, /: math.prod(trace.shape(x)),
}

_METHODS: Table = {
    **{name: one for name, one in _FUNCTIONS.items() if hasattr(torch.Tensor, name)},
    **{name: ArrayDialect.methods[name] for name in ("__getitem__", "__len__")},
    "where": spellings.METHODS["where"],
}

# Dtypes

_KEEP_INTEGERS = """add subtract multiply floor_divide remainder fma negative abs square pow sign
round floor ceil trunc where clip maximum minimum max min sum relu""".split()  # noqa: SIM905

_BY_THEIR_NAMES = """layer_norm rms_norm group_norm rsqrt reciprocal exp expm1 log log1p log2 log10
sinh cosh softplus logsumexp""".split()  # noqa: SIM905
_AUTOCAST_OPERATORS = {
    **{name: f"{name}.default" for name in _BY_THEIR_NAMES},
    **dict.fromkeys(["pow", "square"], "pow.Tensor_Scalar"),
    **{name: f"{name}.int" for name in ("softmax", "log_softmax")},
    "sum": "sum.dim_IntList",
    "norm": "linalg_vector_norm.default",
}
"""The operations that autocast may run in float32, each with its operator."""


@functools.cache
def widened_by_autocast(device: str | None) -> frozenset[str]:
    """Return the operations that autocast runs in float32, which differ between versions."""
    if device is None:
        return frozenset()
    key = getattr(torch.DispatchKey, f"Autocast{device.upper()}")
    return frozenset(
        name
        for name, overload in _AUTOCAST_OPERATORS.items()
        if operator.attrgetter(overload)(torch.ops.aten).has_kernel_for_dispatch_key(key)
    )


class TensorDialect(ArrayDialect):
    """The names and the dtypes of PyTorch's tensors."""

    # A NumPy scalar on the left of an operator calls NumPy's function.
    numpy, torch, methods = spellings.NUMPY, _FUNCTIONS, _METHODS
    attributes = ArrayDialect.attributes | {"size": _size}
    returns_self_for_plus = True

    def __init__(self, default: Any, widened: frozenset[str]) -> None:
        self.module, self._default, self._widened = torch, default, widened

    def dtype(self, given: Any) -> Any:
        found = getattr(torch, given, None) if type(given) is str else given
        if not isinstance(found, torch.dtype):
            raise TypeError(f"expected a dtype, got {given!r}")
        return found

    def operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        number = value.item() if getattr(value, "shape", None) == () else value
        if type(number) not in (bool, int, float):
            raise TypeError(f"expected a real number or a tensor, got {type(value).__name__}")
        return number

    def result_dtype(self, operation: str, operands: tuple[tuple[Any, int], ...]) -> Any:
        found = OPERATIONS.get(operation)
        if found and found.gives_condition:
            return torch.bool
        values = operands[found.conditions :] if found and operation != "relu" else operands[:1]
        dtype = self._promoted(values)
        if operation not in _KEEP_INTEGERS and not dtype.is_floating_point:
            dtype = self._default
        elif (operation, category(dtype)) in (("sum", 0), ("sum", 1), ("square", 0)):
            dtype = torch.int64
        if operation != "where" and all(isinstance(one, type) for one, _ in operands):
            return (bool, int, float)[category(dtype)]  # as in `alpha * b`, which Python computes
        # PyTorch divides a number by a tensor by way of the reciprocal.
        is_inverse = operation == "divide" and isinstance(values[0][0], type)
        if dtype.is_floating_point and ("reciprocal" if is_inverse else operation) in self._widened:
            return torch.promote_types(dtype, torch.float32)
        return dtype

    def _promoted(self, operands: tuple[tuple[Any, int], ...]) -> Any:
        """Promote within the highest category, where tensors with axes outrank the rest."""
        numbers = {bool: torch.bool, int: torch.int64, float: self._default}
        ranks = [(category(dtype), dtype not in numbers, ndim > 0) for dtype, ndim in operands]
        best = [one for (one, _), rank in zip(operands, ranks, strict=True) if rank == max(ranks)]
        return functools.reduce(torch.promote_types, [numbers.get(one, one) for one in best])


tensor_dialect = functools.cache(TensorDialect)
"""Returns the dialect for a default dtype, and a result of `widened_by_autocast`."""

expose(tensor_dialect(torch.float32, frozenset()))
