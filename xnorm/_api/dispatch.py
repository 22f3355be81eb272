"""The one way from a public function to whatever computes it."""

import math
from typing import Any

from numpy import ndarray

from xnorm import _libraries
from xnorm._api import arguments, lazy
from xnorm._api.arguments import Post
from xnorm._core import checks, dtypes, process
from xnorm._core.call import Scalars
from xnorm._core.functions import Function, Options
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import find
from xnorm._libraries import BY_TYPE
from xnorm._math.steps import MAX_STEPS


def dispatch(
    function: Function,
    arrays: Arrays,
    axis: Any,
    num_groups: Any,
    dtype: Any,
    by_products: Any,
    eps: Any,
    weight_offset: Any,
    post: Post,
    pre: Post = None,
    where: Any = None,
    stats_out: Any = None,
    dynamic_scale: Any = False,
    rare: dict[str, Any] | None = None,
) -> Any:
    """Run a public function. `arrays` follows `function.standing_slots`.

    A small call is mostly this function's time, so the usual arguments skip the general checks.
    `rare` has any further keywords of `arguments.with_rare`, unless all are defaults.
    """
    if type(axis) is not int:
        axis = arguments.axis_option(function, axis)
    if function.slices == "groups" and type(num_groups) is not int:
        num_groups = arguments.integer(function, "num_groups", num_groups)
    if dtype is not None:
        # torch.compile cannot follow NumPy's refusal of a PyTorch dtype.
        of_torch = type(dtype).__module__ == "torch"
        dtype = str(dtype).removeprefix("torch.") if of_torch else dtypes.name_of(dtype)
    if type(eps) is not float or not 0.0 <= eps < math.inf:
        eps = arguments.finite(function, "eps", eps, least=0)
    if type(weight_offset) is not float or not -math.inf < weight_offset < math.inf:
        weight_offset = arguments.finite(function, "weight_offset", weight_offset)
    options: tuple[Any, ...] = (axis, num_groups, dtype, bool(by_products))
    scalars: Scalars = (eps, weight_offset)

    if where is not None or stats_out is not None or dynamic_scale is not False:
        rare = {
            "where": where,
            "stats_out": stats_out,
            "dynamic_scale": dynamic_scale,
            **(rare or {}),
        }
    if rare or post is not None or pre is not None:
        operands: list[Any] = []
        numbers = [*scalars]
        before = arguments.chain(function, "pre", pre, operands, numbers, MAX_STEPS)
        after = arguments.chain(function, "post", post, operands, numbers, MAX_STEPS - len(before))
        options += (after, before)
        if rare:
            options = arguments.with_rare(function, Options(*options), operands, numbers, **rare)
        arrays, scalars = (*arrays, *operands), tuple(numbers)

    x = arrays[0]
    kind = type(x)
    # torch.compile would watch `BY_TYPE` and `sys.modules` for changes, so a tensor leaves first,
    # and is known by its attributes. An object that lacks one says so much sooner than a class.
    if kind is not ndarray and hasattr(x, "requires_grad") and hasattr(kind, "untyped_storage"):
        return lazy.tensors.run(function, options, arrays, scalars)
    library = BY_TYPE.get(kind)
    if library and (plan := find(library, function, options, library.describe(arrays))):
        return plan.result(plan.run(arrays, scalars))
    return _run_foreign(function, options, arrays, scalars)


def _run_foreign(function: Function, key: tuple[Any, ...], values: Arrays, scalars: Scalars) -> Any:
    """Run a call whose arrays are not known to be ones that the kernels take as they are."""
    identify, options = process.imported("xnorm._libraries.identify"), Options(*key)
    library, given = identify.gather(function, function.slots(options), values)
    if _libraries.has_kernels(library):
        plan, arrays = _libraries.planned(library, function, key, given)
        # A buffer of a subclass, such as a memmap, is returned as it was given.
        return plan.result(values + plan.run(arrays, scalars)[len(values) :])
    adapter = process.imported("xnorm._dask" if library == "dask" else "xnorm._generic")
    call = checks.check(function, options, _libraries.specs_of(given))
    return function.result(options, adapter.run(call, given, scalars))
