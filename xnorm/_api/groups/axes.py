"""The axis of x that groups lie along."""

from collections.abc import Collection

from xnorm._api.groups import Groups
from xnorm._core.call import Shape, complaint
from xnorm._core.functions import Function


def cut_axis(function: Function, groups: Groups, shape: Shape, reduced: Collection[int]) -> int:
    """Return the axis of x that the groups cut, which is one of those that are reduced."""
    axis, among = groups.axis, tuple(sorted(reduced))
    if isinstance(axis, str):
        need = "lie along an axis that is an int, as x has no labels"
        raise TypeError(complaint(function, "by", need, repr(axis)))
    if axis is None and len(among) > 1:
        need = f"say which of the reduced axes {among} it lies along, as Groups(labels, axis=) does"
        raise ValueError(complaint(function, "by", need, "no axis"))
    cut = next((a for a in among if axis in (None, a, a - len(shape))), None)
    if cut is None:
        need = f"lie along an axis of x {shape} that is reduced"
        got = f"axis {axis}, and the reduced ones are {among}" if among else "no reduction of x"
        raise ValueError(complaint(function, "by", need, got))
    if (length := groups._partition.length) != shape[cut]:
        need = f"span the {shape[cut]} elements along axis {cut} of x {shape}"
        raise ValueError(complaint(function, "by", need, f"labels or offsets for {length}"))
    return cut
