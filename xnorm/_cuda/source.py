"""The text that NVRTC compiles: printed definitions, and the files of kernels/.

CuPy's disk cache does not see into included files, so they are joined into one string.
"""

import functools
from collections.abc import Collection
from importlib import resources

from xnorm._core.dtypes import PAIRS
from xnorm._cuda import functions
from xnorm._cuda.variant import Variant
from xnorm._graph.recipe import Recipe
from xnorm._math.formats import E8M0, FLOAT4

_SMALL_FLOATS = {
    FLOAT4: "Float4",
    PAIRS: "Float4Pair",
    E8M0: "PowerOfTwo",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
}
C_TYPES = {
    **_SMALL_FLOATS,
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "bool": "bool",
}
_NARROW_HEADERS = {
    "__nv_fp8_e4m3": "cuda_fp8.h",
    "__nv_fp8_e5m2": "cuda_fp8.h",
    "__half": "cuda_fp16.h",
    "__nv_bfloat16": "cuda_bf16.h",
}

_RESIDENT = ("measure", "pairs", "resident")
_NEEDS = {
    "resident_forward": (*_RESIDENT, "scales"),
    "resident_backward": (*_RESIDENT, "gradient", "pack_gradients", "differentiate"),
    "persistent_backward": (*_RESIDENT, "gradient", "pack_gradients", "differentiate"),
    "split_measure": ("measure", "sweep", "pieces"),
    "split_project": ("measure", "pairs", "sweep", "pieces", "slices"),
    "split_apply": ("pairs", "gradient", "pack_gradients", "scales", "sweep", "slices"),
    "given_statistics": (),
    "merge_slices": ("slices",),
    "merge_gradients": ("gradient",),
}
"""The headers of each kernel, beyond those that all have."""


@functools.cache
def read(file: str) -> str:
    return (resources.files(__package__) / "kernels" / file).read_text(encoding="utf-8")


def whole_cluster(blocks: int, threads: int) -> str:
    macros = f"#define CLUSTER {blocks}\n#define MAX_THREADS {threads}\n#define MIN_BLOCKS 1\n"
    return macros + read("whole_cluster.cu")


def basics(c_types: Collection[str], macros: str) -> str:
    """What a kernel with these items begins with."""
    narrow = sorted({_NARROW_HEADERS[name] for name in c_types if name in _NARROW_HEADERS})
    small = [read("small_floats.cuh")] if {*_SMALL_FLOATS.values()} & {*c_types} else []
    return "\n".join((*(f"#include <{h}>" for h in narrow), macros, read("basics.cuh"), *small))


def kernel(
    file: str,
    recipe: Recipe,
    variant: Variant,
    c_types: Collection[str],
    layouts: str,
    adding: str,
    shared: Collection[str],
) -> str:
    """The source of a RawKernel. `functions.printed` explains `adding` and `shared`."""
    macros = variant.printed(recipe)
    names = ("pack", "operands", "reduce", *_NEEDS[file], *["padding"] * variant.pads)
    headers = (read(f"{name}.cuh") for name in names)
    places = read("tile.cuh"), read("rows.cuh") if recipe.by_rows else ""
    body = "\n".join((*places, layouts, *headers, read(f"{file}.cu")))
    mathematics = functions.printed(recipe, macros + body, adding, frozenset(shared))
    return "\n".join((basics(c_types, macros), mathematics, body))
