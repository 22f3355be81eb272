"""The text that NVRTC compiles: printed definitions, and the files of kernels/.

CuPy's disk cache does not see into included files, so they are joined into one string.
"""

import functools
import re
from collections.abc import Collection
from importlib import resources

from xnorm._core.dtypes import PAIRS
from xnorm._cuda import functions
from xnorm._cuda.symbols import FLOAT_TYPES
from xnorm._cuda.variant import Variant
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
    **FLOAT_TYPES,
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

_LAST_PASS = ("pairs", "rounds", "gradient", "outputs")
_NEEDS = {
    "resident": (*_LAST_PASS, "held", "scales"),
    "persistent": (*_LAST_PASS, "held"),
    "split_round": ("pairs", "rounds", "sweep", "slices", "pieces"),
    "split_apply": (*_LAST_PASS, "scales", "sweep", "slices"),
    "merge_slices": ("pairs", "rounds", "slices"),
    "merge_gradients": ("gradient",),
    **{
        f"group_{kind}": (*_LAST_PASS, "slices", "groups")
        for kind in ("whole", "round", "merge", "apply")
    },
}
"""The headers of each kernel, beyond those that all have."""


@functools.cache
def read(file: str) -> str:
    return (resources.files(__package__) / "kernels" / file).read_text(encoding="utf-8")


def whole_cluster(blocks: int, threads: int) -> str:
    macros = f"#define CLUSTER {blocks}\n#define MAX_THREADS {threads}\n#define MIN_BLOCKS 1\n"
    return macros + read("whole_cluster.cu")


def basics(c_types: Collection[str], macros: str, mathematics: str) -> str:
    """What a kernel with these items begins with, up to its printed mathematics."""
    c_types = {*c_types, *re.findall(r"rounded_to<(\w+)>", mathematics)}
    narrow = sorted({_NARROW_HEADERS[name] for name in c_types if name in _NARROW_HEADERS})
    small = [read("small_floats.cuh")] if {*_SMALL_FLOATS.values()} & {*c_types} else []
    includes = (f"#include <{header}>" for header in narrow)
    return "\n".join((*includes, macros, read("basics.cuh"), *small, mathematics))


def kernel(
    file: str,
    printing: functions.Printing,
    variant: Variant,
    c_types: Collection[str],
    layouts: str,
) -> str:
    """The source of a RawKernel."""
    macros = variant.printed()
    names = ("pack", "operands", "reduce", *_NEEDS[file], *["padding"] * variant.pads)
    headers = (read(f"{name}.cuh") for name in names)
    places = read("tile.cuh"), read("rows.cuh") if printing.recipe.by_rows else ""
    body = "\n".join((*places, layouts, *headers, read(f"{file}.cu")))
    return "\n".join((basics(c_types, macros, functions.printed(printing, body)), body))
