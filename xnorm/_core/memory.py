"""Checks of where a call's arrays lie. Each way in says what it can see of them."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NoReturn

from xnorm._core import overlap
from xnorm._core.call import Array, Shape, complaint, label
from xnorm._core.functions import Function
from xnorm._core.interfaces import Layout


def check_devices(function: Function, devices: Mapping[str, object]) -> None:
    first = "x" if "x" in devices else next(iter(devices), "")
    for name, device in devices.items():
        if device != devices[first]:
            need = f"be on {first}'s device {devices[first]}"
            raise ValueError(complaint(function, name, need, device))


def refuse_read_only(function: Function, name: str, got: str = "a read-only array") -> NoReturn:
    raise ValueError(complaint(function, name, "be writable", got))


def refuse_overlap(
    function: Function, name: str, other: str, got: str = "shared memory"
) -> NoReturn:
    raise ValueError(complaint(function, name, f"not overlap {label(function, other)}", got))


def check_elements_apart(
    function: Function, name: str, shape: Shape, strides: Shape, itemsize: int
) -> None:
    if overlap.overlaps_itself(shape, strides, itemsize):
        got = f"shape {shape} with strides {strides}"
        raise ValueError(complaint(function, name, "not overlap itself", got))


def check_distinct(function: Function, written: Mapping[str, Array]) -> None:
    """All that can be known of overlap where addresses are not."""
    for (name, a), (other, b) in itertools.combinations(list(written.items()), 2):
        if a is b:
            refuse_overlap(function, name, other, "the same array")


def check_layouts(
    function: Function, layouts: Mapping[str, Layout], written: Iterable[str]
) -> None:
    """Refuse arrays on several devices, and buffers that a kernel cannot write."""
    devices = {name: "cpu" if one.device is None else one.device for name, one in layouts.items()}
    check_devices(function, devices)
    for name in written:
        shape, strides, dtype, _, _, writable = layouts[name]
        if not writable:
            refuse_read_only(function, name)
        check_elements_apart(function, name, shape, strides, dtype.itemsize)
