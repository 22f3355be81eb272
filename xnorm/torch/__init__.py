"""Replacements for the normalization modules of `torch.nn`, and the conversion of whole models."""

import sys
from collections.abc import Iterable

import torch
from torch import nn

if torch.__version__ < "2.7.dev0":
    # Before 2.7, operators lack what is used here, and `RMSNorm(eps=None)` means another eps.
    raise ImportError(f"xnorm needs PyTorch 2.7 or later, got {torch.__version__}")

from xnorm.torch import _operators  # noqa: F401  (registers the operators that exported programs name)
from xnorm.torch._conversion import conversion
from xnorm.torch._conversion.subclass import _blank, _reopen
from xnorm.torch._conversion.survey import Record, Survey
from xnorm.torch._modules.batch_norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    NormWithSteps,
    SyncBatchNorm,
    _ConvertedSyncBatchNorm,
)
from xnorm.torch._modules.norms import GroupNorm, LayerNorm, RMSNorm, _ignore
from xnorm.torch._modules.steps import _Steps, _Tie

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "LayerNorm",
    "NormWithSteps",
    "RMSNorm",
    "Record",
    "Survey",
    "SyncBatchNorm",
    "replace_norms",
    "restore_norms",
    "survey_norms",
]

_NAMED_BY_PICKLES = (_ConvertedSyncBatchNorm, _Steps, _Tie, _blank, _ignore, _reopen)
sys.modules["xnorm._models.steps"] = sys.modules[__name__]  # where stored format 3 finds `_Tie`


def replace_norms(
    model: nn.Module, *, rms_types: Iterable[type[nn.Module]] = (), detect: bool = False
) -> int:
    """Make a model's normalization modules run on xnorm, in place, and return how many.

    Each module stays the same object, and its class becomes a subclass of the one it had. So its
    parameters, hooks, mode and other owners are kept, and `model` may itself be a norm. It warns
    if it converts nothing while norms remain.

    Parameters
    ----------
    model : torch.nn.Module
        Its modules of exactly `torch.nn`'s LayerNorm, RMSNorm and GroupNorm are always converted.
    rms_types : classes
        Further classes, such as `LlamaRMSNorm`, to convert as `detect` would. If one is not found
        to be an RMSNorm, that is a ValueError and leaves the model unchanged.
    detect : bool
        Also convert PyTorch's BatchNorms, and every norm that xnorm can follow, whatever its class:
        a classic one, one whose children are only activations, dropout or identities, and any other
        that `xnorm.fuse` can take. Their code is run on stand-ins, which changes nothing.

    Examples
    --------
    >>> import torch, xnorm.torch
    >>> model = torch.nn.Sequential(torch.nn.InstanceNorm1d(4), torch.nn.LayerNorm(8))
    >>> xnorm.torch.replace_norms(model, detect=True)
    2
    """
    _check_model("replace_norms", model)
    others = tuple(rms_types) if isinstance(rms_types, Iterable) else None
    if others is None or not all(isinstance(k, type) and issubclass(k, nn.Module) for k in others):
        need = "be a sequence of module classes"
        raise TypeError(f"replace_norms: rms_types must {need}, got {rms_types!r}")
    return conversion.replace(model, others, detect)


def survey_norms(model: nn.Module) -> Survey:
    """Return a `Record` for each module that looks like a norm, by its name or its behaviour.

    Nothing is changed. `replace_norms(model, detect=True)` converts those that are "convertible".

    Examples
    --------
    >>> import torch, xnorm.torch
    >>> xnorm.torch.survey_norms(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.LayerNorm(8)))
    class      count  first  action       reason
    LayerNorm  1      1      convertible  layer_norm
    """
    _check_model("survey_norms", model)
    return conversion.survey(model, {})


def restore_norms(model: nn.Module) -> int:
    """Give each converted module its class back, and return how many.

    Modules that were built as `xnorm.torch`'s stay as they are.
    """
    _check_model("restore_norms", model)
    return conversion.restore(model)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a module, got {type(model).__name__}")
