"""PyTorch's tensors, which run on the host or on CUDA, with PyTorch's allocator and stream."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from xnorm._core import dtypes, overlap, process
from xnorm._core.call import Shape, complaint
from xnorm._core.functions import Function
from xnorm._core.geometry import MOST_ALIGNMENT
from xnorm._core.interfaces import Arrays, Backend, Device, Layout, Stream
from xnorm._core.plan import MOST_PLANS
from xnorm._libraries import has_kernels
from xnorm.torch import _internals
from xnorm.torch._tensors import huge_pages

ORDINARY = frozenset({Tensor, torch.nn.Parameter})

DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): dtypes.numpy_dtype(name)
    for name in dtypes.READABLE
    if hasattr(torch, name)
}
"""The dtypes that the kernels read, each with NumPy's."""
_OWN_DTYPES = {dtypes.name_of(theirs): own for own, theirs in DTYPES.items()}

DEVICES = ("cpu",) * has_kernels("numpy") + ("cuda",) * (torch.version.hip is None)
"""The types of device that have kernels here."""

num_threads = torch.get_num_threads
"""The thread count that the host kernels follow, unless xnorm's own was set."""


_NO_MEMORY = -1


class Description:
    """The tensors of a call, as the key of its plan. Equal ones are one object, to hash quickly."""

    __slots__ = ("needs", "tensors")

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tensors
        """Each slot's shape, strides, dtype, device, misalignment, and `requires_grad`."""
        needs = tuple([one and one[-1] for one in tensors])
        self.needs: tuple[bool | None, ...] = needs if True in needs else ()
        """Whether each slot's tensor requires grad, if any does."""


_description = functools.lru_cache(maxsize=MOST_PLANS)(Description)
_UNREADABLE = Description()


def describe(values: Arrays) -> Description:
    tensors: list[Any] = []
    try:
        for t in values:
            if t is None:
                tensors.append(None)
            elif type(t) in ORDINARY and not t.is_neg():
                address = t.data_ptr()
                place = address % MOST_ALIGNMENT if address else _NO_MEMORY
                tensors.append((t.shape, t.stride(), t.dtype, t.device, place, t.requires_grad))
            else:
                return _UNREADABLE
    except RuntimeError:  # A sparse, nested or batched tensor lacks an address, shape or strides.
        return _UNREADABLE
    return _description(*tensors)


def layouts_of(description: Description) -> list[Layout | None] | None:
    layouts: list[Any] = [one and _layout(*one[:-1]) for one in description.tensors]
    return None if False in layouts or not layouts else layouts


@functools.lru_cache(maxsize=256)  # A new batch comes with the old parameters.
def _layout(
    shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, place: int
) -> Layout | Literal[False]:
    lacks_memory = place == _NO_MEMORY and 0 not in shape
    if dtype not in DTYPES or device.type not in DEVICES or lacks_memory:
        return False
    itemsize, alignment = dtype.itemsize, math.gcd(MOST_ALIGNMENT, place)
    strides = tuple([stride * itemsize for stride in strides])
    return Layout(tuple(shape), strides, DTYPES[dtype], device.index, alignment)


def backend(device: Device) -> Backend:
    try:
        return cast(Backend, process.imported("xnorm._host" if device is None else "xnorm._cuda"))
    except ModuleNotFoundError as error:
        if error.name != "cupy":
            raise
        message = "xnorm needs CuPy for CUDA tensors: install xnorm[cuda12] or xnorm[cuda13]"
        raise ModuleNotFoundError(message, name=error.name) from error


def dtype_named(name: str) -> torch.dtype:
    if name not in _OWN_DTYPES:
        raise TypeError(
            f"PyTorch {torch.__version__} has no dtype {name}. For two float4 to a byte, pass a "
            f"uint8 tensor as out, or from PyTorch 2.8 on, dtype=torch.{dtypes.PAIRS}."
        )
    return _OWN_DTYPES[name]


@functools.cache
def _own_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Return PyTorch's dtype. It is cached, since NumPy takes microseconds to name one."""
    return dtype_named(dtypes.name_of(dtype))


def allocator(layout: Layout) -> Callable[[], Tensor]:
    shape, strides, dtype, device, *_ = layout
    itemsize = dtype.itemsize
    arguments = shape, tuple([stride // itemsize for stride in strides]), _own_dtype(dtype)
    if device is not None:
        return _allocator_on(device, *arguments)
    allocate = functools.partial(_internals.empty_on_cpu, *arguments)
    if not huge_pages.would_help(math.prod(shape) * itemsize):
        return allocate

    def allocate_large() -> Any:
        tensor = allocate()
        huge_pages.advise(tensor.data_ptr(), tensor.nbytes)
        return tensor

    return allocate_large


def _allocator_on(
    device: int, shape: Shape, strides: Shape, dtype: torch.dtype
) -> Callable[[], Tensor]:
    current_device, empty = _internals.current_device, _internals.empty_on_cuda

    def allocate() -> Any:
        if current_device() == device:
            return empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))

    return allocate


def addresser(
    function: Function, slots: Mapping[str, int], layouts: Mapping[str, Layout]
) -> Callable[[Arrays], Sequence[int]]:
    """Return what gives the tensors' addresses. It refuses one that FSDP has freed or shrunk."""
    reaches = [
        (slots[name], name, dtype.itemsize, overlap.extent(shape, strides, dtype.itemsize)[1])
        for name, (shape, strides, dtype, *_) in layouts.items()
        if 0 not in shape
    ]

    def addresses(tensors: Arrays) -> list[int]:
        for slot, name, itemsize, reach in reaches:
            tensor = tensors[slot]
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + reach:
                check_storage(function, name, tensor)
        return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]

    return addresses


def has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return False
    return True


def check_storage(function: Function, name: str, tensor: Tensor) -> None:
    last = overlap.extent(tensor.shape, tensor.stride(), 1)[1] + tensor.storage_offset()
    if tensor.numel() and (size := tensor.untyped_storage().nbytes()) < last * tensor.itemsize:
        got = f"a storage of {size} bytes (was it freed?)"
        raise RuntimeError(complaint(function, name, "have memory for its elements", got))


def streamer(device: Device) -> Callable[[], Stream] | None:
    return None if device is None else functools.partial(_internals.current_stream, device)


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def fill(tensor: Tensor, value: float) -> None:
    tensor.detach().fill_(value)
