"""The one way from a public function to whatever computes it."""

from typing import Any

from numpy import ndarray

from xnorm import _libraries, _plugins
from xnorm._core import process
from xnorm._core.call import Scalars
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import find
from xnorm._core.request import Options, Request, known_request
from xnorm._graph.tracing import StandIn
from xnorm._libraries import BY_TYPE

_OF_SPARSE = ("l1_normalize", "l2_normalize", "l2_norm")


def dispatch(function: Function, options: Options, arrays: Arrays, scalars: Scalars) -> Any:
    """Compute a public function. The arrays and numbers are in the order that `Request` gives."""
    x = arrays[0]
    kind = type(x)
    # torch.compile would watch `BY_TYPE` and `sys.modules` for changes, so a tensor leaves first,
    # and is known by its attributes. An object that lacks one says so much sooner than a class.
    if kind is not ndarray and hasattr(x, "requires_grad") and hasattr(kind, "untyped_storage"):
        return _plugins.tensors.run(function, options, arrays, scalars)
    if kind is StandIn:
        return x.trace.call(function, options, arrays, scalars)
    request, library = known_request(function, options), BY_TYPE.get(kind)
    if library and (plan := find(library, request, library.describe(arrays))):
        return plan.result(plan.run(arrays, scalars))
    if process.imported("xnorm._libraries.identify").has_labels(x):
        labels = process.imported("xnorm._api.labels.calls")
        return labels.run(dispatch, function, options, arrays, scalars)
    if function.name in _OF_SPARSE and process.imported("xnorm._libraries.annotated").is_of_scipy(
        kind
    ):
        return _plugins.grouped.on_sparse(function, options, arrays, scalars)
    return _identify_and_run(request, arrays, scalars)


def _identify_and_run(request: Request, values: Arrays, scalars: Scalars) -> Any:
    """Compute a call whose arrays must first be identified, and perhaps converted."""
    identify = process.imported("xnorm._libraries.identify")
    library, given = identify.gather(request.function, request.slots(), values)
    if _libraries.has_kernels(library):
        plan, arrays = _libraries.planned(library, request, given)
        # A buffer of a subclass, such as a memmap, is returned as it was given.
        return plan.result(values + plan.run(arrays, scalars)[len(values) :])
    adapter = process.imported("xnorm._distributed.dask" if library == "dask" else "xnorm._generic")
    call = _libraries.checked(request, given)
    return request.result(adapter.run(call, given, scalars))
