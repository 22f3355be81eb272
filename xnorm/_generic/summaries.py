"""The merge of two summaries, on whole arrays."""

from collections.abc import Sequence
from typing import Any

from xnorm._core.call import Array
from xnorm._core.summary import Summary
from xnorm._generic.math import ArrayMath
from xnorm._math.formulas import Moments, Norm
from xnorm._math.measuring import Measuring


def merged(m: ArrayMath, fields: Sequence[Array]) -> Summary[Any]:
    """The merged summary, from the three fields of one and those of the other."""
    if any(field.shape != fields[0].shape for field in fields):
        got = " and ".join(map(str, sorted({tuple(field.shape) for field in fields})))
        raise ValueError(f"Summary.merge: all fields must have one shape, got {got}")
    half, zero, how = m.value(0.5), m.value(0.0), Measuring(Norm.STANDARD, True, weighted=True)

    def moments(share: Array, mean: Array, var: Array) -> Moments:
        """A share stands for the count, as var * count could leave the dtype's range.

        The values are halved, so that the gap between two means cannot overflow.
        """
        return Moments(share, half, mean * 0.5, zero, var * share * 0.25)

    count_a, mean_a, var_a, count_b, mean_b, var_b = [m.value(field) for field in fields]
    count = count_a + count_b
    # Of two empty ones, the formula's 0 / 0 would reach a gradient.
    count_a, whole = (m.where(count == 0.0, 1.0, v) for v in (count_a, count))
    a, b = moments(count_a / whole, mean_a, var_a), moments(count_b / whole, mean_b, var_b)
    both = how.merge(m, a, b)
    return Summary(count, how.mean(m, both), how.variance(m, both, None))
