"""The description of a call's tensors, by which it finds its plan.

Reading a tensor's attributes from Python would take a third of a small call. So a description is
kept with the guards that `torch.compile` uses, which tell in C++ whether it still holds.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnorm._core.blueprint import picker
from xnorm._core.geometry import MOST_ALIGNMENT
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import MOST_PLANS

ORDINARY = frozenset({Tensor, torch.nn.Parameter})

NO_MEMORY = -1

_MOST_PER_SHAPE = 8


class Description:
    """Equal ones are one object, which is quick to look up."""

    __slots__ = ("needs", "tensors")

    def __init__(self, tensors: tuple[Any, ...] | None) -> None:
        self.tensors = tensors
        """Of each slot: shape, strides, dtype, device, misalignment, and `requires_grad`."""
        needs = tuple([one and one[-1] for one in tensors or ()])
        self.needs: tuple[bool | None, ...] = needs if True in needs else ()
        """Whether each slot's tensor requires grad, if any does."""


_description = functools.lru_cache(maxsize=MOST_PLANS)(Description)
_UNREADABLE = Description(None)


class _Guarded(NamedTuple):
    description: Description
    pick_absent: Callable[[Arrays], Arrays]
    pick_present: Callable[[Arrays], Arrays]
    check: Callable[..., bool]
    """Of their types, dispatch keys, dtypes, devices, shapes, strides and `requires_grad`."""


_recent: dict[tuple[torch.Size, int], tuple[_Guarded, ...]] = {}
"""By the first tensor's shape and the number of slots. Only for tensors that are fully aligned."""

_all_none = frozenset({None}).issuperset


def describe(values: Arrays) -> Description:
    if type(values[0]) not in ORDINARY:
        return _UNREADABLE
    try:
        key = values[0].shape, len(values)
        for description, pick_absent, pick_present, check in _recent.get(key, ()):
            if _all_none(pick_absent(values)) and check(*(tensors := pick_present(values))):
                for tensor in tensors:
                    address = tensor.data_ptr()
                    if address % MOST_ALIGNMENT or not address:
                        return _read(values)
                return description
        description = _read(values)
    except (RuntimeError, TypeError):
        # A sparse, nested or batched tensor lacks an address, shape or strides; a list, a hash.
        return _UNREADABLE
    if description.tensors and not any(one[4] for one in description.tensors if one):
        if len(_recent) >= MOST_PLANS:
            _recent.clear()
        _recent[key] = *_recent.get(key, ())[1 - _MOST_PER_SHAPE :], _guarded(description, values)
    return description


def _read(values: Arrays) -> Description:
    tensors: list[Any] = []
    for t in values:
        if t is None:
            tensors.append(None)
        elif type(t) in ORDINARY and not t.is_neg():
            address = t.data_ptr()
            place = address % MOST_ALIGNMENT if address else NO_MEMORY
            tensors.append((t.shape, t.stride(), t.dtype, t.device, place, t.requires_grad))
        else:
            return _UNREADABLE
    return _description(tuple(tensors))


def _guarded(description: Description, values: Arrays) -> _Guarded:
    pick_absent, pick_present = _pickers(tuple([value is None for value in values]))
    return _Guarded(description, pick_absent, pick_present, _check_of(*pick_present(values)))


@functools.cache
def _pickers(is_absent: tuple[bool, ...]) -> list[Callable[[Arrays], Arrays]]:
    slots = range(len(is_absent))
    return [picker(tuple([i for i in slots if is_absent[i] is kind])) for kind in (True, False)]


def _check_of(*tensors: Tensor) -> Callable[..., bool]:
    """It keeps no tensor alive."""
    if len({*map(id, tensors)}) < len(tensors):  # A guard would refuse one tensor in two slots.
        checks = [_check_of(tensor) for tensor in tensors]
        return lambda *others: all(map(operator.call, checks, others))
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard.check  # type: ignore[no-any-return]
