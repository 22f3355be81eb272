"""What `survey_norms` returns."""

from collections import Counter
from typing import Literal, NamedTuple

from torch import nn


class Record(NamedTuple):
    """One module that looks like a norm.

    Attributes
    ----------
    path : str
        The module's name in `named_modules`.
    kind : type
        The module's class, before any conversion.
    action : "converted", "convertible" or "skipped"
    reason : str
        What the module computes, or why it is skipped.
    """

    path: str
    kind: type[nn.Module]
    action: Literal["converted", "convertible", "skipped"]
    reason: str


class Survey(tuple[Record, ...]):
    """A model's norms, in the order of `named_modules`. It prints as a table, grouped by class."""

    def __repr__(self) -> str:
        if not self:
            return "No module looks like a norm."
        counts = Counter(record[1:] for record in self)
        firsts = {record[1:]: record.path for record in reversed(self)}
        kinds = list(dict.fromkeys(record.kind for record in self))
        rows = [("class", "count", "first", "action", "reason")]
        for group in sorted(counts, key=lambda group: kinds.index(group[0])):
            kind, action, reason = group
            rows.append((kind.__name__, str(counts[group]), firsts[group], action, reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


Record.__module__ = Survey.__module__ = "xnorm.torch"
