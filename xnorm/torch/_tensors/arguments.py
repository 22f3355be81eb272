"""The checks and conversions of tensors that no plan sees."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from xnorm._core import memory, overlap
from xnorm._core.call import complaint
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Request
from xnorm._core.roles import RUNNING
from xnorm._libraries import checked, identify
from xnorm.torch import _internals
from xnorm.torch._tensors import library, routes
from xnorm.torch._tensors.library import DTYPES
from xnorm.torch._tensors.schema import Tensors

_PLAIN = (list, tuple, int, float, bool)


def ready(request: Request, values: Arrays) -> Tensors:
    """Return the arguments as dense tensors of readable dtypes on one device, or refuse them."""
    if _are_ready(values):
        return values
    function, device = request.function, values[0].device
    for name, value in zip(request.slots(), values, strict=True):
        if isinstance(value, (list, tuple)) and _holds_tensor(value):
            # Its values would be copied, and their derivatives left behind.
            got = "a sequence of tensors (join them with torch.stack)"
            raise TypeError(complaint(function, name, "be a tensor, or hold numbers", got))
    widest = torch.float32 if device.type == "mps" else torch.float64
    if torch.compiler.is_compiling():
        given = request.by_name(values)
        if "weight" in given:
            identify.refuse_shape(function, given["weight"], values[0].shape)
        for name, value in request.by_name(values).items():
            # torch.compile shows a NumPy scalar as an array.
            if type(value) in _PLAIN or (type(value) is np.ndarray and value.ndim == 0):
                dtype = None if name == "where" else widest
                given[name] = torch.as_tensor(value, dtype=dtype, device=device)
        values = request.by_slot(given)
        if _are_ready(values):
            return values

    _, named = identify.gather(function, request.slots(), values)
    for name, value in named.items():
        if isinstance(value, np.ndarray):
            whole = value.dtype.kind in "iub"
            copy = torch.from_numpy(value.astype(value.dtype.name if whole else float, order="C"))
            named[name] = copy.to(device, copy.dtype if whole else widest)
    check_dense(function, named)
    checked(request, named)
    return request.by_slot({n: t if t.dtype in DTYPES else t.float() for n, t in named.items()})


def check_dense(function: Function, named: Mapping[str, Tensor]) -> None:
    """Refuse tensors that are sparse, nested, or on several devices."""
    for name, tensor in named.items():
        if not _is_dense(tensor):
            got = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
            raise TypeError(complaint(function, name, "be a dense tensor", got))
    memory.check_devices(function, {name: tensor.device for name, tensor in named.items()})


def _holds_tensor(nest: Sequence[Any], depth: int = 64) -> bool:
    """Whether nested lists hold a tensor. Deeper ones, or circular ones, are refused anyway."""
    for item in nest if depth else ():
        if type(item) is not float and (
            _holds_tensor(item, depth - 1)
            if isinstance(item, (list, tuple))
            else isinstance(item, Tensor)
        ):
            return True
    return False


def _are_ready(values: Arrays) -> bool:
    device = values[0].device
    for value in values:
        if value is not None and not (
            isinstance(value, Tensor)
            and value.dtype in DTYPES
            and _is_dense(value)
            and value.device == device
        ):
            return False
    return True


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def check_no_derivative(
    function: Function, written: Mapping[str, Tensor], tensors: Tensors
) -> None:
    """Refuse to write to a tensor while a derivative is taken, unless it is a running statistic."""
    wanted = any(_has_derivative(tensor) for tensor in tensors if tensor is not None)
    for name, tensor in written.items():
        if wanted and (name not in RUNNING or _has_derivative(tensor)):
            need = "be None while an argument requires grad or has a tangent, as in PyTorch"
            got = "a tensor (write to it under torch.no_grad(), or detach the arguments)"
            raise ValueError(complaint(function, name, need, got))


def _has_derivative(tensor: Tensor) -> bool:
    """Whether a derivative is being taken through the tensor, at any level of torch.func."""
    if torch.compiler.is_dynamo_compiling() or not routes.transforming():
        return tensor.requires_grad and torch.is_grad_enabled()
    levels = [level for level in routes.levels(tensor) if not _internals.is_batched(level)]
    return routes.any_tangent(levels) or routes.wants_gradient(levels)


def check_writable(function: Function, name: str, tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        memory.refuse_read_only(function, name, "an inference tensor outside inference mode")


def mark_written(
    function: Function, slots: dict[str, int], written: tuple[str, ...], tensors: Arrays
) -> None:
    """Tell autograd that these tensors change, as an in-place operation would."""
    for name in written:
        check_writable(function, name, tensors[slots[name]])
    increment_version([tensors[slots[name]] for name in written])


def check_memory(function: Function, written: Mapping[str, Tensor]) -> None:
    footprints = {}
    for name, tensor in written.items():
        check_writable(function, name, tensor)
        if _internals.is_fake(tensor) or tensor.is_meta or not library.has_storage(tensor):
            continue
        library.check_storage(function, name, tensor)
        strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
        layout = tuple(tensor.shape), strides, tensor.itemsize
        memory.check_elements_apart(function, name, *layout)
        if tensor.numel() and tensor.data_ptr():
            footprints[name] = overlap.footprint(tensor.data_ptr(), *layout)
    for (name, a), (other, b) in combinations(footprints.items(), 2):
        if overlap.overlap(a, b):
            memory.refuse_overlap(function, name, other)
