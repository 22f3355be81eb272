"""Runs a `cupy.ElementwiseKernel`, from CuPy's own text of it or from its parts."""

import ctypes
import math
import re
import struct
from types import SimpleNamespace

import numpy as np

from . import build

# What CuPy's text needs of carray.cuh, in the layouts in which CuPy passes these structs.
HEADER = """
template <class T, int ndim, auto...> struct CArray {
    char* data;
    ptrdiff_t size, shape[ndim], strides[ndim];
    T& operator[](const ptrdiff_t* index) const {
        char* item = data;
        for (int axis = 0; axis < ndim; ++axis) item += index[axis] * strides[axis];
        return *reinterpret_cast<T*>(item);
    }
};
template <int ndim, auto...> struct CIndexer {
    ptrdiff_t count, shape[ndim], index[ndim];
    ptrdiff_t size() const { return count; }
    const ptrdiff_t* get() const { return index; }
    void set(ptrdiff_t i) {
        for (int axis = ndim; axis--; i /= shape[axis]) index[axis] = i % shape[axis];
    }
};
#define CUPY_FOR(i, n) \\
    for (ptrdiff_t i = ptrdiff_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (n); \\
         i += ptrdiff_t(blockDim.x) * gridDim.x)
"""
BLOCK = 128


def from_text(code, name, parameters):
    """The kernel and its arguments, from what CuPy compiled and the pointers that it launched."""
    code = HEADER + re.sub(r"#\s*include\s*[<\"]cupy/.*", "", code)
    described = build.load(code, name)
    arguments = []
    for i, parameter in enumerate(described.parameters[: described.parameter_count]):
        dtype = f"{chr(parameter.type.kind)}{parameter.type.bytes}"
        arguments += [*np.frombuffer(ctypes.string_at(parameters[i], parameter.type.bytes), dtype)]
    return SimpleNamespace(code=code, name=name), arguments


def from_parts(kernel, values):
    """The kernel, grid, block and arguments of a call whose arrays all have one shape."""
    shape = values[-1].shape
    ndim, size = len(shape), math.prod(shape)
    declared, named, arguments = [], [], []
    for parameter, value in zip(kernel.in_params + kernel.out_params, values, strict=True):
        name, c_type = parameter.name, parameter.ctype
        if isinstance(value, int | float):
            declared.append(f"const {c_type} {name}")
            arguments.append(np.dtype(parameter.dtype).type(value))
            continue
        assert (value.shape, value.dtype) == (shape, parameter.dtype)
        declared.append(f"CArray<{c_type}, {ndim}> all_{name}")
        named.append(f"{'const' * parameter.is_const} {c_type}& {name} = all_{name}[_ind.get()];")
        arguments.append(_words(value.data.ptr, size, *shape, *value.strides))
    code = f"""{HEADER}{kernel.preamble}
        extern "C" __global__ void {kernel.name}({", ".join(declared)}, CIndexer<{ndim}> _ind) {{
            CUPY_FOR(i, _ind.size()) {{ _ind.set(i); {" ".join(named)} {kernel.operation} }}
        }}"""
    arguments.append(_words(size, *shape, *[0] * ndim))
    return SimpleNamespace(code=code, name=kernel.name), (-(-size // BLOCK),), (BLOCK,), arguments


def _words(*words):
    return np.void(struct.pack(f"{len(words)}q", *words))
