"""Finding which of xnorm's functions a module computes, by comparing formulas.

`forward` runs on stand-ins once for each rank, mixture of dtypes and mode. A converted module takes
just those calls on which the formula was its form's.
"""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from xnorm.torch._conversion import algebra, functional
from xnorm.torch._conversion.form import BY_AXES, Finding, Form, Shape, Signature
from xnorm.torch._conversion.sandbox import Enclosure, is_constant, look_up
from xnorm.torch._conversion.symbols import WIDTH, Call, Number, Refusal, Unfit, Value
from xnorm.torch._internals import without_torch_functions
from xnorm.torch._modules import compatibility

_RANKS = (6, 5, 4, 3, 2)
"""In the order tried. With more axes, fewer forms have the same formula."""

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_AFFINE: list[tuple[str, ...]] = [(), ("weight",), ("bias",), ("weight", "bias")]
_OF_NORMS = {"rsqrt", "normalize", "layer_norm", "rms_norm", "group_norm", "instance_norm"}


class Verdict(NamedTuple):
    finding: Finding | None
    reason: str = ""
    """Why there is none."""
    resembles_norm: bool = True


Known: TypeAlias = dict[type[nn.Module], list[tuple[dict[str, Any], Verdict]]]
"""The verdicts on a class, each with the attributes that it rests on."""


def judge(module: nn.Module, known: Known) -> Verdict:
    verdicts = known.setdefault(type(module), [])
    # Even the shape of a tensor subclass could run code of its own.
    with without_torch_functions():
        for read, verdict in verdicts:
            if all(_summary(look_up(module, name)) == value for name, value in read.items()):
                return verdict
        try:
            search = _Search(module)
        except Refusal as refusal:
            return Verdict(None, str(refusal), resembles_norm=False)
        try:
            verdict = Verdict(search.find())
        except Refusal as refusal:
            resembles = search.took_root or not _OF_NORMS.isdisjoint(search.enclosure.names)
            verdict = Verdict(None, str(refusal), resembles)
        verdicts.append(({n: _summary(v) for n, v in search.enclosure.seen.items()}, verdict))
    return verdict


def _summary(value: Any) -> Any:
    """All of an attribute that a verdict can depend on."""
    if issubclass(type(value), Tensor):
        return Tensor, Tensor.size(value)
    return type(value), value if is_constant(value) else callable(value) and id(value)


class _Case(NamedTuple):
    """A call to try."""

    rank: int
    gate: torch.dtype | None
    channels_first: bool
    sizes: Shape | None
    """Of the axes of x along which the module's tensors lie. None is one axis of any size."""
    x: torch.dtype = torch.float32
    tensors: torch.dtype = torch.float32
    autocast: str | None = None
    training: bool = False
    eps: str | None = None
    """The attribute whose value is left open."""


class _Trial:
    """One call of `forward`, on stand-ins."""

    def __init__(self, case: _Case) -> None:
        self.case, count = case, len(case.sizes or [None])
        self.call = call = Call(
            {torch.float32, torch.float64, case.x, case.gate, case.tensors}, case.autocast
        )
        start = 1 if case.channels_first else case.rank - count
        sizes: list[Any] = [Number(algebra.symbol("size", (), i), call) for i in range(case.rank)]
        sizes[start : start + count] = case.sizes or sizes[start : start + 1]
        call.width, call.sizes = sizes[start + count - 1], dict(enumerate(sizes))
        call.sizes |= {"groups": call.width, "within": 1}
        axes = tuple(WIDTH if i == start + count - 1 else (i,) for i in range(case.rank))
        self.spanned = axes[start : start + count]
        self.x = Value(call, algebra.symbol("x", sum(axes, ())), axes, case.x, "input")
        gate = algebra.symbol("gate", sum(axes, ()))
        self.gate = Value(call, gate, axes, case.gate, "input") if case.gate else None
        self.tensors: dict[str, Value] = {}
        self.settings: dict[str, Any] = {}

    def run(self, enclosure: Enclosure) -> "_Trial":
        call = self.call
        self.y = enclosure.forward(
            [self.x] if self.gate is None else [self.x, self.gate], self._attribute
        )
        if type(self.y) is not Value or self.y.axes != self.x.axes:
            raise Unfit("its forward does not return one tensor of its input's shape")
        if not call.divisors <= {1, *(call.split or ())}:
            raise Unfit("its forward depends on a width that no attribute gives")
        return self

    def _attribute(self, name: str, value: Any) -> Any:
        if name == "training":
            return self.case.training
        if name == self.case.eps:
            return self._eps(name)
        if not issubclass(type(value), Tensor):
            self.settings[name] = value
            return value
        # Sharding may have cut or emptied a vector, so its length is checked only in each call.
        shape = tuple(Tensor.size(value))
        sizes, spanned = _without_ones(shape), iter(self.spanned)
        if shape and (
            sizes != self.case.sizes if len(shape) > 1 else len(sizes) != len(self.spanned)
        ):
            raise Unfit(f"its {name}, of shape {shape}, fits no norm of xnorm's")
        axes = tuple(() if size == 1 else next(spanned) for size in shape)
        formula = algebra.symbol("tensor", sum(axes, ()), name)
        return self.tensors.setdefault(name, Value(self.call, formula, axes, self.case.tensors))

    def _eps(self, eps: str | float) -> Any:
        return Number(algebra.symbol("eps"), self.call) if isinstance(eps, str) else eps

    def forms(self) -> Iterator[Form]:
        """Those that have the slices, the tensors and the constants that it was seen to use."""
        gates = itertools.product(("pre", "post"), functional.ACTIVATIONS)
        choices = list(gates) if self.case.gate else [None]
        epsilons = [float(number) for number in self.call.constants if 0 < number <= 1]
        for form, gate, eps in itertools.product(self._slicings(), choices, [*epsilons, 0.0]):
            fixed = ("mean", "var") * (form.function == "batch_norm")
            for roles in _AFFINE[: 1 if form.function == "l2_normalize" else None]:
                if len(roles + fixed) == len(self.tensors):
                    for names in itertools.permutations(self.tensors):
                        tensors = tuple(zip(roles + fixed, names, strict=True))
                        for offset in (0.0, 1.0)[: 1 + ("weight" in roles)]:
                            yield form._replace(
                                tensors=tensors, weight_offset=offset, eps=eps, gate=gate
                            )

    def _slicings(self) -> list[Form]:
        split, rank = self.call.split, self.case.rank
        if not self.case.channels_first:
            axes = [tuple(range(-count, 0)) for count in range(1, 2 if split else rank + 1)]
            return [Form(name, last, split=split) for last in axes for name in BY_AXES]
        if split:
            return [Form("group_norm", (1,), split[0])] if split[0] > 0 else []
        names = (*BY_AXES, "instance_norm", "batch_norm")
        return [*(Form(name, (1,)) for name in names), Form("group_norm", (1,), 1)]

    def computes(self, form: Form) -> bool:
        held, eps = dict(form.tensors), self._eps(form.eps)
        slicing = form._replace(tensors=(), weight_offset=0.0, eps=0.0, gate=None)
        if {*held.values()} != self.tensors.keys() or slicing not in self._slicings():
            return False
        if not all(tensor.ndim for tensor in self.tensors.values()):
            return False
        # Only the formulas matter here, so the tensors need not broadcast.
        named = {role: Number(self.tensors[name].formula, self.call) for role, name in held.items()}
        gate: dict[str, Any] = {}
        if form.gate and self.gate is not None:
            gate[form.gate[0]] = functional.ACTIVATIONS[form.gate[1]](self.gate)
        y = self.x * gate.get("pre", 1)
        try:
            y = _normalized(form, y, eps, named)
        except (Refusal, IndexError):
            return False
        if "weight" in named:
            y = y * named["weight"] + y * form.weight_offset
        return bool(((y + named.get("bias", 0)) * gate.get("post", 1)).formula == self.y.formula)

    def order(self) -> str:
        order, axes = self.y.order, self.x.axes
        if self.case.rank > 2 and order == sum((axes[0], *axes[2:], axes[1]), ()):
            return "channels last"
        return order if isinstance(order, str) else "contiguous"


def _normalized(form: Form, x: Any, eps: Any, named: dict[str, Number]) -> Any:
    if form.function == "batch_norm":
        return (x - named["mean"]) * (x * 0 + named["var"] + eps).rsqrt()
    if form.function == "group_norm":
        return functional.group_norm(x, form.groups, eps=eps)
    if form.function == "instance_norm":
        return functional.instance_norm(x, eps=eps)
    cut = x.unflatten(-1, form.split) if form.split else x
    if form.function == "l2_normalize":
        return functional.normalize(cut, 2, form.axes, eps).reshape_as(x)
    center = form.function == "layer_norm"
    return functional.standardized(cut, form.axes, eps, center=center).reshape_as(x)


class _Search:
    def __init__(self, module: nn.Module) -> None:
        self.enclosure = Enclosure(module)
        self.settings: dict[str, Any] = {}
        self.took_root = False
        self.matched: set[Any] = set()
        """The formulas that were found to be a form's, which most dtypes repeat."""

    def find(self) -> Finding:
        """The reason given is that of the trial which got furthest, with the fewest inputs."""
        reason = Refusal("its forward does not take one input, or one and a gate")
        signature = inspect.signature(self.enclosure.function)
        for gate in (torch.float32, None):
            try:
                signature.bind(*[None] * (3 if gate else 2))
            except TypeError:
                continue
            refusals = []
            for trial in map(_Trial, self._cases(gate)):
                try:
                    return self._finding(*self._form(trial.run(self.enclosure)))
                except Refusal as refusal:
                    progress = len(trial.call.operations)
                    refusals.append((progress, not isinstance(refusal, Unfit), refusal))
            *_, reason = max(refusals, key=lambda one: one[:2])
        raise reason

    def _cases(self, gate: torch.dtype | None) -> Iterator[_Case]:
        """Any width first, and then the sizes in the attributes that `forward` has read."""
        for rank in _RANKS:
            tried: list[Shape | None] = [None]
            for sizes in tried:
                if len(sizes or ()) < 2:
                    yield _Case(rank, gate, True, sizes)
                yield _Case(rank, gate, False, sizes)
                found = dict.fromkeys(map(_as_sizes, self.enclosure.seen.values()))
                tried += [
                    sizes for sizes in found if sizes not in tried and len(sizes or ()) <= rank
                ]

    def _form(self, trial: _Trial) -> tuple[Form, _Trial]:
        case = trial.case
        self.took_root |= {"mean.dim", "sqrt"} <= {*trial.call.operations}
        if not (form := next(filter(trial.computes, trial.forms()), None)):
            raise Refusal("its formula is none of xnorm's norms")
        for name, value in trial.settings.items():
            if type(value) in (int, float) and value == form.eps:
                with suppress(Refusal):
                    following = _Trial(case._replace(eps=name)).run(self.enclosure)
                    if following.computes(form._replace(eps=name)):
                        return form._replace(eps=name), following
        return form, trial

    def _finding(self, form: Form, first: _Trial) -> Finding:
        self.settings = {}
        self._verified(form, first.case)
        results: dict[Signature, torch.dtype | None] = {}
        under_autocast: dict[Signature, torch.dtype | None] = {}
        gates = (None, *_FLOATS) if form.gate else (None,)
        least = len(first.spanned) + first.case.channels_first
        ranks = range(least, max(_RANKS) + 1)
        for rank, x, gate, tensors in itertools.product(ranks, _FLOATS, gates, _FLOATS):
            if not form.tensors and tensors != x:
                continue
            case = first.case._replace(rank=rank, x=x, gate=gate, tensors=tensors)
            signature = (rank, x, gate, *[tensors] * len(form.tensors))
            results[signature], narrow = self._result(form, case)
            for device in ("cpu", "cuda"):
                if any(compatibility.widens(operation, device) for operation in narrow):
                    dtype, _ = self._result(form, case._replace(autocast=device))
                    if dtype != results[signature]:
                        under_autocast[device, *signature] = dtype
        shapes = [tuple(Tensor.size(self.enclosure.seen[name])) for _, name in form.tensors]
        return Finding(
            form,
            first.case.sizes,
            tuple(shape if len(shape) > 1 else None for shape in shapes),
            tuple(results.items()),
            tuple(under_autocast.items()),
            first.order(),
            tuple((name, type(value), value) for name, value in self.settings.items()),
            tuple(sorted(self.enclosure.methods)),
            self.enclosure.bindings,
            self.enclosure.function,
        )

    def _result(self, form: Form, case: _Case) -> tuple[torch.dtype | None, set[str]]:
        try:
            return self._verified(form, case)
        except Refusal:
            return None, set()

    def _verified(self, form: Form, case: _Case) -> tuple[torch.dtype, set[str]]:
        """The result's dtype in both modes, and the operations that were given 16 bits."""
        dtypes, narrow = set(), set()
        for training in (False, True):
            if training and "training" not in self.enclosure.seen:
                break
            trial = _Trial(case._replace(training=training)).run(self.enclosure)
            self.settings |= trial.settings
            dtypes.add(trial.y.dtype)
            narrow |= trial.call.narrow
            read = (bool(case.gate), *trial.tensors)
            key = (form, trial.x.axes, trial.call.split, read, trial.y.formula)
            if len(dtypes) > 1 or not (key in self.matched or trial.computes(form)):
                raise Refusal("its forward computes something else in training mode")
            self.matched.add(key)
        return dtypes.pop(), narrow


def _as_sizes(value: Any) -> Shape | None:
    if issubclass(type(value), Tensor):
        value = _without_ones(Tensor.size(value))
    sizes = tuple(value) if type(value) in (tuple, torch.Size) else (value,)
    return sizes if sizes and all(type(size) is int and size > 1 for size in sizes) else None


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
