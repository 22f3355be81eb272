"""Finding which of xnorm's functions a module computes, by comparing formulas.

`forward` runs on stand-ins once for each rank, mixture of dtypes and mode. A converted module takes
just those calls on which the formula was its form's. A module without a form is fused, if it
normalizes an example.
"""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from xnorm.torch._conversion.form import Finding, Form, Fusion, Shape, Signature
from xnorm.torch._conversion.fused_call import FusedCall, fused_call
from xnorm.torch._conversion.memory_order import Order
from xnorm.torch._conversion.module_trace import Example
from xnorm.torch._conversion.sandbox import Enclosure, look_up, summary
from xnorm.torch._conversion.symbols import Refusal, Unfit
from xnorm.torch._conversion.trial import Case, Trial, without_ones
from xnorm.torch._internals import without_torch_functions
from xnorm.torch._tracing.dialect import tensor_dialect, widened_by_autocast

_RANKS = (6, 5, 4, 3, 2)
"""The ranks of x, in the order tried. With more axes, fewer forms have the same formula."""

_LENGTHS, _WIDTH = (2, 3, 5, 7, 11), 6720
"""The sizes of an example for `fuse`. Any usual number of groups divides the width."""

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ROOTS_OF_SUMS = [("norm",), ("mean", "sqrt"), ("var", "sqrt")]
_OF_NORMS = {"rsqrt", "normalize", "layer_norm", "rms_norm", "group_norm", "instance_norm"}


class Verdict(NamedTuple):
    finding: Finding | Fusion | None
    reason: str = ""
    """Why there is none, or why a `Fusion` has no form."""
    resembles_norm: bool = True


Known: TypeAlias = dict[tuple[Any, ...], list[tuple[dict[str, Any], Verdict]]]
"""The verdicts on a class with its children's, each with the attributes that it rests on."""


def judge(module: nn.Module, known: Known) -> Verdict:
    verdicts = known.setdefault((type(module), *_children(module)), [])
    # Even the shape of a tensor subclass could run code of its own.
    with without_torch_functions():
        for read, verdict in verdicts:
            if all(summary(look_up(module, name)) == value for name, value in read.items()):
                return verdict
        try:
            search = _Search(module)
        except Refusal as refusal:
            return Verdict(None, str(refusal), resembles_norm=False)
        try:
            verdict = Verdict(search.find(), search.no_form)
        except Refusal as refusal:
            resembles = search.took_root or not _OF_NORMS.isdisjoint(search.enclosure.names)
            verdict = Verdict(None, str(refusal), resembles)
        verdicts.append(({n: summary(v) for n, v in search.enclosure.seen.items()}, verdict))
    return verdict


def _children(module: nn.Module) -> tuple[tuple[str, type], ...]:
    return tuple((name, type(child)) for name, child in module._modules.items())


class _Search:
    def __init__(self, module: nn.Module) -> None:
        self.enclosure = Enclosure(module)
        self.settings: dict[str, Any] = {}
        self.orders: dict[int, Order] = {}
        self.took_root = False
        self.no_form = "it has children"
        """Why the module has no form, by the trial that got furthest."""
        self.matched: set[Any] = set()
        """The trials that were found to compute a form, each with that form."""

    def find(self) -> Finding | Fusion:
        """Return the module's form if it has one, as that serves more kinds of call."""
        signature = inspect.signature(self.enclosure.function)
        counts = [count for count in (2, 1) if _takes(signature, count)]
        if not counts:
            raise Refusal("its forward does not take one input, or two")
        for count in () if self.enclosure.module._modules else counts:
            refusals = []
            for trial in map(Trial, self._cases(torch.float32 if count == 2 else None)):
                try:
                    return self._finding(*self._form(trial.run(self.enclosure)))
                except Refusal as refusal:
                    refusals.append((trial.trace.progress(), type(refusal) is Refusal, refusal))
            self.no_form = str(max(refusals, key=lambda one: one[:2])[2])
        return self._fusion(counts[-1])

    def _fusion(self, count: int) -> Fusion:
        """Return how the module is fused, if it is in either mode."""
        calls: dict[bool, FusedCall] = {}
        refusals: dict[bool, Refusal] = {}
        for training in (True, False):
            try:
                calls[training] = self._fused_call(count, training)
            except Refusal as refusal:
                refusals[training] = refusal
        if not calls:
            raise refusals[True]
        call = next(iter(calls.values()))
        description = call.function + ", with steps" * call.has_steps or "a fused function"
        for training, reason in refusals.items():
            description += f"; not in {'training' if training else 'eval'} mode, where {reason}"
        enclosure = self.enclosure
        return Fusion(
            description, _children(enclosure.module), enclosure.bindings, enclosure.function
        )

    def _fused_call(self, count: int, training: bool) -> FusedCall:
        """Return the call on the first example that fits. Real calls are traced anew."""
        dialect, misfits = tensor_dialect(torch.float32, frozenset()), []
        for rank in (4, 3, 2, 5):
            for channels_first, sizes in self._layouts(rank):
                shape, sizes = list(_LENGTHS[:rank]), sizes or (_WIDTH,)
                start = 1 if channels_first else rank - len(sizes)
                shape[start : start + len(sizes)] = sizes
                inputs = [Example(tuple(shape), torch.float32)] * count
                try:
                    return fused_call(self.enclosure, dialect, inputs, {}, training)
                except Unfit as misfit:
                    misfits.append(misfit)
        # An error on stand-ins most often says only that the example was wrong.
        raise min(misfits, key=lambda misfit: "fails on" in str(misfit))

    def _cases(self, gate: torch.dtype | None) -> Iterator[Case]:
        return (Case(rank, gate, *layout) for rank in _RANKS for layout in self._layouts(rank))

    def _layouts(self, rank: int) -> Iterator[tuple[bool, Shape | None]]:
        """Yield whether the channels come first, with any width and then with the sizes read."""
        tried: list[Shape | None] = [None]
        for sizes in tried:
            if len(sizes or ()) < 2:
                yield True, sizes
            yield False, sizes
            found = dict.fromkeys(map(_as_sizes, self.enclosure.seen.values()))
            tried += [sizes for sizes in found if sizes not in tried and len(sizes or ()) <= rank]

    def _form(self, trial: Trial) -> tuple[Form, Trial]:
        case, operations = trial.case, trial.operations()
        self.took_root |= any(map(operations.issuperset, _ROOTS_OF_SUMS))
        if not (form := next(filter(trial.computes, trial.forms()), None)):
            raise Refusal("its formula is none of xnorm's norms")
        for name, value in trial.settings.items():
            if type(value) in (int, float) and value == form.eps:
                with suppress(Refusal):
                    following = Trial(case._replace(eps=name)).run(self.enclosure)
                    if following.computes(form._replace(eps=name)):
                        return form._replace(eps=name), following
        return form, trial

    def _finding(self, form: Form, first: Trial) -> Finding:
        self.settings, self.orders = {}, {}
        self._verified(form, first.case)
        results: dict[Signature, torch.dtype | None] = {}
        under_autocast: dict[Signature, torch.dtype | None] = {}
        gates = (None, *_FLOATS) if form.gate else (None,)
        least = len(first.case.sizes or [None]) + first.case.channels_first
        ranks = range(least, max(_RANKS) + 1)
        for rank, x, gate, tensors in itertools.product(ranks, _FLOATS, gates, _FLOATS):
            if not form.tensors and tensors != x:
                continue
            case = first.case._replace(rank=rank, x=x, gate=gate, tensors=tensors)
            signature = (rank, x, gate, *[tensors] * len(form.tensors))
            results[signature], narrow = self._result(form, case)
            for device in ("cpu", "cuda"):
                if narrow & widened_by_autocast(device):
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
            tuple(self.orders.items()),
            tuple((name, type(value), value) for name, value in self.settings.items()),
            tuple(sorted(self.enclosure.methods)),
            self.enclosure.bindings,
            self.enclosure.function,
        )

    def _result(self, form: Form, case: Case) -> tuple[torch.dtype | None, set[str]]:
        try:
            return self._verified(form, case)
        except Refusal:
            return None, set()

    def _verified(self, form: Form, case: Case) -> tuple[torch.dtype, set[str]]:
        """Return the result's dtype in both modes, and the operations that gave 16 bits."""
        dtypes, narrow = set(), set()
        for training in (False, True):
            if training and "training" not in self.enclosure.seen:
                break
            trial = Trial(case._replace(training=training)).run(self.enclosure)
            self.settings |= trial.settings
            dtypes.add(trial.dtype)
            narrow |= trial.narrow_operations()
            key = (form, trial.key())
            if len(dtypes) > 1 or not (key in self.matched or trial.computes(form)):
                raise Refusal("its forward computes something else in training mode")
            self.matched.add(key)
        if case.rank not in self.orders:
            self.orders[case.rank] = trial.order()
        return dtypes.pop(), narrow


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * (1 + count))
    except TypeError:
        return False
    return True


def _as_sizes(value: Any) -> Shape | None:
    if issubclass(type(value), Tensor):
        value = without_ones(Tensor.size(value))
    sizes = tuple(value) if type(value) in (tuple, torch.Size) else (value,)
    return sizes if sizes and all(type(size) is int and size > 1 for size in sizes) else None
