"""The merge of two summaries, in their own array library."""

from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm import _plugins
from xnorm._api.groups import summaries as summaries_by_groups
from xnorm._api.groups import uncompiled
from xnorm._api.labels import datasets
from xnorm._api.labels.containers import Container, container
from xnorm._api.labels.matching import Match
from xnorm._core import dtypes
from xnorm._core.functions import SUMMARIZE
from xnorm._core.summary import GroupedSummary, Summary, grouped
from xnorm._generic import summaries
from xnorm._generic.math import ArrayMath
from xnorm._libraries import identify


def with_groups(fields: Summary[Any], labels: Any, along: Any) -> Any:
    return uncompiled(summaries_by_groups.with_groups, fields, labels, along)


def merged(a: Summary[Any], b: Summary[Any]) -> Summary[Any]:
    if not isinstance(b, Summary):
        raise TypeError(f"Summary.merge: other must be a Summary, got {type(b).__name__}")
    given = [*a, *b]
    if isinstance(a, GroupedSummary) or isinstance(b, GroupedSummary):
        return uncompiled(_by_label, a, b)  # type: ignore[no-any-return]
    if all(hasattr(type(field), "untyped_storage") for field in given):
        return _plugins.tensor_summaries.merged(given)  # type: ignore[no-any-return]
    if any(map(datasets.is_dataset, given)):
        return _by_variable(a, b)
    if not (labelled := [v for v in given if identify.has_labels(v)]):
        return _merged(given)
    like = container(SUMMARIZE, "the first summary", labelled[0])
    both = _merged([_in_order_of(like, v) if identify.has_labels(v) else v for v in given])
    return Summary(*map(like.like, both))


def _by_label(a: Summary[Any], b: Summary[Any]) -> Summary[Any]:
    if any(map(datasets.is_dataset, (*a, *b))):
        return _by_variable(a, b)
    fields, labels, along = summaries_by_groups.on_same_groups(a, b)
    return grouped(merged(Summary(*fields[:3]), Summary(*fields[3:])), labels, along)


def _by_variable(a: Summary[Any], b: Summary[Any]) -> Summary[Any]:
    given = [*a, *b]
    held = [list(v.data_vars) if datasets.is_dataset(v) else type(v).__name__ for v in given]
    for other in held:
        if type(other) is str or type(held[0]) is str or set(other) != set(held[0]):
            need = "be Datasets with the same variables"
            raise ValueError(f"Summary.merge: all fields must {need}, got {held[0]} and {other}")
    found = {}
    for key in held[0]:
        with datasets.naming(key):
            found[key] = merged(*[type(one)(*[v[key] for v in one]) for one in (a, b)])
    parts = [{key: one[i] for key, one in found.items()} for i in range(3)]
    like = next(iter(found.values()), a)
    return type(like)(*[type(a.count)(part, attrs=a.count.attrs) for part in parts])


def _in_order_of(like: Container, field: Any) -> Any:
    own, every = container(SUMMARIZE, "a merged summary", field), range(len(like.shape))
    match = Match(own, like, every)
    match.require_same_labels()
    return match.aligned(own.array(), every)


def _as_array(field: Any) -> Any:
    is_plain = identify.library_of(SUMMARIZE, "a summary", field) == identify.PLAIN
    return identify.from_plain(SUMMARIZE, "a summary", field) if is_plain else field


@np.errstate(all="ignore")
def _merged(given: list[Any]) -> Summary[Any]:
    fields = [_as_array(v) for v in given]
    if lazy := [v for v in fields if compat.is_dask_array(v)]:
        fields = [compat.array_namespace(*lazy).asarray(v) for v in fields]
    dtype = dtypes.widest_arithmetic(dtypes.name_of(v.dtype) for v in fields)
    m = ArrayMath(compat.array_namespace(*fields), dtype, compat.device(fields[0]))
    return summaries.merged(m, fields)
