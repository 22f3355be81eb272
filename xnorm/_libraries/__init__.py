"""The array libraries whose memory the kernels run on. Each is an `interfaces.Library`."""

import functools
import platform
import sys
from collections.abc import Mapping
from typing import Any

from xnorm._core import checks, dtypes, plan, process
from xnorm._core.call import Array, Call, Spec
from xnorm._core.interfaces import Arrays, Library
from xnorm._core.request import Request

_HOST_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")
_MODULES = {"numpy": "xnorm._libraries.numpy", "cupy": "xnorm._libraries.cupy"}

BY_TYPE: dict[type, Library] = {}
"""The library of each type of array that a call has met."""


@functools.cache
def has_kernels(library_name: str) -> bool:
    """Whether the kernels can run on NumPy's or on CuPy's arrays on this machine.

    The host's code is for two architectures, and reads the structs of a 64-bit CPython.
    """
    if library_name == "numpy":
        known_structs = sys.implementation.name == "cpython" and sys.maxsize > 2**32
        return known_structs and platform.machine().lower() in _HOST_MACHINES
    return library_name == "cupy" and not sys.modules["cupy"].cuda.runtime.is_hip


@functools.cache
def module(library_name: str) -> Any:
    """Return the `Library` of one that has kernels."""
    return process.imported(_MODULES[library_name])


def checked(request: Request, arrays: Mapping[str, Array]) -> Call:
    """Check a request against arrays of any library, and return the call."""
    specs = {name: Spec(tuple(a.shape), dtypes.name_of(a.dtype)) for name, a in arrays.items()}
    return checks.check(request, specs)


def planned(
    library_name: str, request: Request, given: Mapping[str, Array]
) -> tuple[plan.Plan, Arrays]:
    """Return the plan for any of a library's arrays, and the plain arrays that it runs on."""
    if any(dtypes.name_of(array.dtype) not in dtypes.READABLE for array in given.values()):
        checked(request, given)
    library = module(library_name)
    adopted = {name: library.adopt(array, given["x"]) for name, array in given.items()}
    BY_TYPE[type(adopted["x"])] = library
    arrays = request.by_slot(adopted)
    found = plan.find(library, request, library.describe(arrays))
    assert found is not None
    return found, arrays
