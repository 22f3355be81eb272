"""Stand-ins for tensors and their sizes. They hold formulas, and have only a norm's operations.

A stand-in has no values and no batch size, so code that would depend on either is refused.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias

import torch

from xnorm.torch._conversion import algebra
from xnorm.torch._conversion.algebra import Formula
from xnorm.torch._modules import compatibility

Axis: TypeAlias = tuple[int | str, ...]
"""The axes of x that an axis of a stand-in runs through. It has size 1 if there are none."""

WIDTH: Axis = ("groups", "within")
"""The axis of the features or channels. It alone may be cut in two."""


class Refusal(Exception):
    """Why a module is left alone."""


class Unfit(Refusal):
    """A reason that an input of another shape may not have."""


class Number:
    """A size that each call decides, or an eps that may change."""

    def __init__(self, formula: Formula, call: "Call") -> None:
        self.formula, self.call = formula, call

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Value):
            return NotImplemented
        return Number(algebra.multiply(self.formula, formula_of(other)), self.call)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Number":
        if self is not self.call.width:
            self._refuse()
        self.call.divisors.add(divisor)
        return Number(algebra.divide(self.formula, formula_of(divisor)), self.call)

    def __eq__(self, other: object) -> bool:
        return self.formula == formula_of(other) or self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        if self is self.call.width:
            raise Unfit("its forward depends on a width that no attribute gives")
        raise Refusal("its forward depends on the batch size or on a length")

    def __repr__(self) -> str:
        raise Unfit("its forward reports its input's shape")

    __bool__ = __index__ = __float__ = __hash__ = __mod__ = __pow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __truediv__ = _refuse


def formula_of(value: Any) -> Formula:
    if isinstance(value, Value | Number):
        return value.formula
    if not isinstance(value, int | float):
        raise TypeError(f"expected a number or a tensor, got {type(value).__name__}")
    return algebra.constant(value)


@dataclass
class Call:
    """What the stand-ins of one call share, and what they note of it."""

    dtypes: set[torch.dtype | None]
    """Those to which it may round."""
    autocast: str | None
    width: Any = None
    sizes: dict[int | str, Any] = field(default_factory=dict)
    split: tuple[int, int] | None = None
    """The shape to which the width was cut."""
    divisors: set[int] = field(default_factory=set)
    constants: dict[float, None] = field(default_factory=dict)
    operations: list[str] = field(default_factory=list)
    narrow: set[str] = field(default_factory=set)
    """The operations that were given 16 bits, which autocast may widen."""

    def size(self, axis: Iterable[int | str]) -> Any:
        sizes = [self.sizes[part] for part in axis if part not in WIDTH]
        parts = [self.sizes[part] for part in axis if part in WIDTH]
        sizes += [self.width] if len(parts) == len(WIDTH) else parts
        return functools.reduce(lambda a, b: a * b, sizes) if sizes else 1

    def cut(self, groups: Formula) -> None:
        """Cut the width into this many groups, if that is a proper part of it."""
        within = algebra.divide(formula_of(self.width), groups)
        count, size = _whole(groups), _whole(within)
        fits = count and size if isinstance(self.width, int) else count or size
        if fits and 1 not in (count, size) and not self.split:
            self.split = (count, -1) if count else (-1, size)
            self.sizes["groups"] = count or Number(groups, self)
            self.sizes["within"] = size or Number(within, self)


def _whole(formula: Formula) -> int:
    """The whole number that it is, or else 0."""
    ((product, number),) = formula
    return 0 if product or number % 1 else int(number)


def _arithmetic(operation: Callable[[Formula, Formula], Formula]) -> tuple[Any, Any, Any]:
    """An operator, its reflection, and its form in place."""

    def in_place(a: "Value", b: Any) -> "Value":
        result = a._with(b, operation)
        if a.shared:
            raise Refusal("its forward writes to its input, its state or a view")
        a.formula = result.formula
        return a

    return (
        lambda a, b: a._with(b, operation),
        lambda a, b: a._with(b, lambda p, q: operation(q, p)),
        in_place,
    )


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. Its public methods are PyTorch's."""

    call: Call
    formula: Formula
    axes: tuple[Axis, ...]
    dtype: torch.dtype
    order: str | Axis | None = None
    """In memory: a name from `pytorch.ORDERS`, or x's axes from the outermost."""
    shared: bool = True
    """Whether another tensor may have its memory."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"its forward uses Tensor.{name}, which no norm of xnorm's needs")

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("its forward compares or reads the values of a tensor")

    __bool__ = __float__ = __iter__ = __repr__ = __hash__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    # Arithmetic

    def _new(self, operation: str, formula: Formula, **changes: Any) -> "Value":
        dtype, call = self.dtype, self.call
        call.operations.append(operation)
        if dtype.itemsize == 2:
            call.narrow.add(operation)
            dtype = torch.float32 if compatibility.widens(operation, call.autocast) else dtype
        return replace(self, formula=formula, dtype=dtype, shared=False, **changes)

    def _with(self, other: Any, operation: Callable[[Formula, Formula], Formula]) -> "Value":
        formula = operation(self.formula, formula_of(other))
        self.call.operations.append("arithmetic")
        if not isinstance(other, Value):
            self.call.constants |= {} if isinstance(other, Number) else {other: None}
            return replace(self, formula=formula, shared=False)
        rank = max(self.ndim, other.ndim)
        pairs = list(zip(*(((),) * (rank - v.ndim) + v.axes for v in (self, other)), strict=True))
        axes = tuple(a or b for a, b in pairs)
        if any(a and b and a != b for a, b in pairs) or len(set(flat := _flat(axes))) < len(flat):
            raise Unfit("its forward broadcasts unlike axes against each other")
        dtype = torch.promote_types(self.dtype, other.dtype)
        return Value(self.call, formula, axes, dtype, self.order or other.order, shared=False)

    __add__, __radd__, __iadd__ = add, _, add_ = _arithmetic(algebra.add)
    __sub__, __rsub__, __isub__ = sub, _, sub_ = _arithmetic(algebra.subtract)
    __mul__, __rmul__, __imul__ = mul, _, mul_ = _arithmetic(algebra.multiply)
    __truediv__, _, __itruediv__ = div, _, div_ = _arithmetic(algebra.divide)

    def __rtruediv__(self, other: Any) -> Any:
        return self.reciprocal() * other

    def __neg__(self) -> Any:
        return self * -1

    def addcmul(self, tensor1: Any, tensor2: Any) -> Any:
        return self + tensor1 * tensor2

    def pow(self, exponent: float, operation: str = "pow.Tensor_Scalar") -> "Value":
        return self._new(operation, algebra.power(self.formula, float(exponent)))

    __pow__ = pow
    square = functools.partialmethod(pow, 2)
    sqrt = functools.partialmethod(pow, 0.5, "sqrt")
    rsqrt = functools.partialmethod(pow, -0.5, "rsqrt")

    def reciprocal(self) -> "Value":
        return self._new("reciprocal", algebra.divide(algebra.constant(1), self.formula))

    def clamp_min(self, min: Any = None, max: Any = None) -> "Value":
        if max is not None:
            raise Refusal("its forward clamps values")
        return self._with(min, functools.partial(algebra.applied, "clamp_min"))

    clamp = clamp_min

    def sigmoid(self) -> "Value":
        return self._new("sigmoid", algebra.applied("sigmoid", self.formula))

    # Reductions

    def _reduced(
        self, operation: str, dim: Any = None, keepdim: bool = False, *, axis: Any = None
    ) -> "Value":
        dims = axis if dim is None else dim
        dims = {range(self.ndim)[d] for d in ([dims] if isinstance(dims, int) else dims or ())}
        axes = tuple(() if i in dims else a for i, a in enumerate(self.axes))
        axes = tuple(a for i, a in enumerate(axes) if keepdim or i not in dims)
        if not (dims and axes):
            raise Unfit("its forward reduces a whole tensor to one number")
        reduced = frozenset(_flat(self.axes[i] for i in dims))
        formula = algebra.mean(self.formula, reduced)
        if operation != "mean.dim":
            formula = algebra.multiply(formula, formula_of(self.call.size(reduced)))
        return self._new(operation, formula, axes=axes, order=None)

    mean = functools.partialmethod(_reduced, "mean.dim")
    sum = functools.partialmethod(_reduced, "sum.dim_IntList")

    def var(
        self, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Any:
        if unbiased if correction is None else correction:
            raise Refusal("its forward takes an unbiased variance")
        deviation = self - self.mean(dim, True)
        return (deviation * deviation).mean(dim, keepdim)

    def norm(self, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
        if p != 2:
            raise Refusal(f"its forward takes an L{p} norm")
        return (self * self)._reduced("linalg_vector_norm", dim, keepdim).sqrt()

    # Dtypes and shapes

    def _view(self, **changes: Any) -> "Value":
        self.shared = True
        return replace(self, **changes)

    def to(self, dtype: Any) -> "Value":
        dtype = dtype.dtype if isinstance(dtype, Value) else dtype
        if dtype not in self.call.dtypes:
            raise Refusal(f"its forward converts to {dtype}")
        return self if dtype == self.dtype else replace(self, dtype=dtype, shared=False)

    type = type_as = to

    def contiguous(self) -> "Value":
        return self._view(order=self.order and _flat(self.axes))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.call.size, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def dim(self) -> int:
        return len(self.axes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def permute(self, *dims: Any) -> "Value":
        order = [range(self.ndim)[d] for d in _sequence(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise Unfit(f"its forward permutes {len(order)} axes")
        return self._view(axes=tuple(self.axes[d] for d in order))

    def transpose(self, dim0: int, dim1: int) -> "Value":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def movedim(self, source: int, destination: int) -> "Value":
        order = list(range(self.ndim))
        order.insert(range(self.ndim)[destination], order.pop(source))
        return self.permute(order)

    def __getitem__(self, index: Any) -> "Value":
        index, axes = list(index) if isinstance(index, tuple) else [index], iter(self.axes)
        if any(i not in (None, ..., slice(None)) for i in index):
            raise Refusal("its forward picks elements of a tensor")
        at = index.index(...) if ... in index else len(index)
        index[at : at + 1] = [slice(None)] * (self.ndim - index.count(slice(None)))
        return self._view(axes=tuple(() if i is None else next(axes) for i in index))

    def unsqueeze(self, dim: int) -> "Value":
        return self[(slice(None),) * range(self.ndim + 1)[dim] + (None,)]

    def squeeze(self, dim: int) -> "Value":
        axes = list(self.axes)
        if axes.pop(dim):
            raise Unfit("its forward squeezes an axis whose size may or may not be 1")
        return self._view(axes=tuple(axes))

    def reshape(self, *shape: Any) -> "Value":
        call, parts, axes = self.call, list(_flat(self.axes)), []
        sizes = [formula_of(size) for size in _sequence(shape)]
        if (rest := algebra.constant(-1)) in sizes:
            known = [size for size in sizes if size != rest]
            total = formula_of(call.size(parts))
            sizes[sizes.index(rest)] = functools.reduce(algebra.divide, known, total)
        for size in sizes:
            axis: Axis = ()
            while parts and _whole(left := algebra.divide(size, formula_of(call.size(axis)))) != 1:
                if parts[0] == "groups":
                    call.cut(left)
                count = 2 if parts[0] == "groups" and not call.split else 1
                axis, parts = (*axis, *parts[:count]), parts[count:]
            axes.append(axis)
        if parts or [formula_of(call.size(axis)) for axis in axes] != sizes:
            raise Unfit("its forward reshapes across the axes of its input")
        return self._view(axes=tuple(axes))

    view = reshape

    def reshape_as(self, other: "Value") -> "Value":
        return self.reshape(other.shape)

    view_as = reshape_as

    def expand_as(self, other: "Value") -> "Value":
        return self._view(axes=(self + other).axes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Value":
        return self.reshape(*self.shape[:start_dim], -1, *self.shape[end_dim:][1:])

    def unflatten(self, dim: int, sizes: Any) -> "Value":
        return self.reshape(*self.shape[:dim], *sizes, *self.shape[dim:][1:])

    # Last, since it hides the builtin from the annotations above.
    float = functools.partialmethod(to, torch.float32)


def _flat(axes: Iterable[Axis]) -> Axis:
    return tuple(part for axis in axes for part in axis)


def _sequence(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if isinstance(arguments[0], tuple | list) else arguments
