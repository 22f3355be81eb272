"""Deciding what becomes of each of a model's modules, and carrying that out."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from xnorm.torch._conversion import classes
from xnorm.torch._conversion.classes import MARK, OWN
from xnorm.torch._conversion.detection import Known, Verdict, judge
from xnorm.torch._conversion.form import Finding
from xnorm.torch._conversion.subclass import subclass
from xnorm.torch._conversion.survey import Record, Survey
from xnorm.torch._modules.batch_norm import NormWithSteps
from xnorm.torch._modules.steps import WithSteps

_FUNCTIONS = {nn.LayerNorm: "layer_norm", nn.RMSNorm: "rms_norm", nn.GroupNorm: "group_norm"}
"""The classes that are converted without `detect`. The rest of `OWN` are BatchNorms."""
_NAMED_AS_NORM = re.compile(r"norm(?!al(?!iz))", re.IGNORECASE)
_ENDS_AS_NORM = re.compile(r"norm(\dd)?$", re.IGNORECASE)


def replace(model: nn.Module, rms_types: tuple[type[nn.Module], ...], detect: bool) -> int:
    known: Known = {}
    changes = list(_changes(model, rms_types, detect, known))
    for module, kind in changes:
        classes.set_class(module, kind)
    if not changes and (left := [r for r in survey(model, known) if r.action != "converted"]):
        kinds = ", ".join(dict.fromkeys(record.kind.__name__ for record in left))
        convertible = sum(record.action == "convertible" for record in left)
        advice = (
            f"detect=True would convert {convertible}" if convertible else "survey_norms says why"
        )
        message = f"replace_norms converted none of {len(left)} norms ({kinds}): {advice}"
        warnings.warn(message, stacklevel=3)
    return len(changes)


def _changes(
    model: nn.Module, rms_types: tuple[type[nn.Module], ...], detect: bool, known: Known
) -> Iterator[tuple[nn.Module, type[nn.Module]]]:
    for path, module in model.named_modules():
        kind: Any = type(module)
        if _is_xnorms(module) or not classes.runs_own_forward(module):
            continue
        if kind in _FUNCTIONS or (detect and kind in OWN):
            yield module, OWN[kind]
        elif kind in rms_types or (detect and _has_only_steps(module)):
            finding, reason, _ = judge(module, known)
            form = finding.form if isinstance(finding, Finding) else None
            if kind in rms_types and not (form and form.function == "rms_norm"):
                reason = f"it computes {form.describe()}" if form else reason
                where = f"{path or 'model'} ({kind.__name__})"
                raise ValueError(f"replace_norms: {where} must be an RMSNorm, but {reason}")
            if finding:
                yield module, subclass(kind, finding)


def restore(model: nn.Module) -> int:
    converted = [module for module in model.modules() if _was_converted(module)]
    changes = [(module, classes.unconverted(type(module))) for module in converted]
    changes = [(module, kind) for module, kind in changes if kind is not type(module)]
    for module, kind in changes:
        classes.set_class(module, kind)
    return len(changes)


def _is_xnorms(module: nn.Module) -> bool:
    return hasattr(type(module), MARK) or isinstance(module, WithSteps)


def _has_only_steps(module: nn.Module) -> bool:
    """Whether the children, if any, could be activations, dropout or identities."""
    children = [child for child in module._modules.values() if child is not None]
    return not any(
        one._modules or one._parameters or one._buffers or _is_named(one, _NAMED_AS_NORM)
        for one in children
    )


def _was_converted(module: nn.Module) -> bool:
    """Whether the module has a class to go back to. One with options was built as xnorm's."""
    options = {"post", "channel_axis", "weight_offset", "result_dtype"}
    is_plain = options.isdisjoint(vars(module)) and "drop" not in module._modules
    return hasattr(type(module), MARK) or (_is_xnorms(module) and is_plain)


def survey(model: nn.Module, known: Known) -> Survey:
    records = (_record(path, module, known) for path, module in model.named_modules())
    return Survey(record for record in records if record)


def _record(path: str, module: nn.Module, known: Known) -> Record | None:
    kind = type(module)
    if isinstance(module, NormWithSteps):  # Its child has the record.
        return None
    if mark := getattr(kind, MARK, None):
        return Record(path, mark.original, "converted", mark.finding.describe())
    theirs = next((theirs for theirs in OWN if isinstance(module, theirs)), kind)
    function = _FUNCTIONS.get(theirs, "batch_norm")
    if _is_xnorms(module):
        return Record(path, theirs if _was_converted(module) else kind, "converted", function)
    if not _has_only_steps(module) and kind not in OWN:
        # A block around a norm, such as adaLN, is not one itself.
        inner = any(_is_named(child, _NAMED_AS_NORM) for child in list(module.modules())[1:])
        if inner or not _is_named(module, _ENDS_AS_NORM):
            return None
        return Record(path, kind, "skipped", f"it has children: {', '.join(module._modules)}")

    verdict = Verdict(None) if kind in OWN else judge(module, known)
    if not (verdict.resembles_norm or _is_named(module, _NAMED_AS_NORM)):
        return None
    if not classes.runs_own_forward(module):
        return Record(path, kind, "skipped", "its forward was reassigned")
    if verdict.reason and not verdict.finding:
        return Record(path, kind, "skipped", verdict.reason)
    found = verdict.finding.describe() if verdict.finding else function
    return Record(
        path, kind, "convertible", found + "; needs detect=True" * (kind not in _FUNCTIONS)
    )


def _is_named(module: nn.Module, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for kind in type(module).__mro__)
