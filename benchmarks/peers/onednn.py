"""oneDNN, through a shim that g++ builds. conda-forge's onednn package is a fit prefix."""

import ctypes
import subprocess
import tempfile
import weakref
from functools import partial
from pathlib import Path

import numpy as np

from ..cases import GROUPS
from ..contenders import Contender

DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3}  # dnnl_data_type_t
BUFFERS = ("x", "residual", "dy", "weight", "bias", "y", "total", "dx", "dweight", "dbias")


class Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("type", "ndim")),
        *((name, ctypes.c_int64 * 4) for name in ("dims", "strides")),
        *((name, ctypes.c_int64) for name in ("groups", "centred", "silu", "fuse_silu")),
        ("eps", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in (*BUFFERS, "mean", "var")),
    )


def build_shim(prefix):
    if not (prefix / "include/oneapi/dnnl/dnnl.hpp").exists():
        raise SystemExit(f"oneDNN: {prefix} has no include/oneapi/dnnl/dnnl.hpp")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/shim.so"
        # PyTorch holds another oneDNN, whose inline functions must not be mixed up with these.
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fopenmp", "-fvisibility=hidden"]
        paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["g++", *flags, *paths, source, "-ldnnl", "-o", library], check=True)
        shim = ctypes.CDLL(library)
    shim.prepare.restype = ctypes.c_void_p
    shim.run.restype = shim.release.restype = None
    shim.library_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    return shim


class OneDnn:
    name = "oneDNN"

    def __init__(self, device, prefix):
        self.device = device
        self.shim = build_shim(prefix.resolve())
        self.version = ".".join(map(str, self.shim.library_version().contents))

    def contenders(self, case, inputs):
        if case.function == "l2_normalize":
            return []
        # As a post-op, SiLU can send the whole primitive to a slow reference implementation.
        ways = [self._contender(case, inputs, fuse) for fuse in {False, case.silu}]
        return [way for way in ways if way]

    def _contender(self, case, inputs, fuse_silu):
        # Its fast kernels take parameters and statistics in float32.
        buffers = inputs | {name: inputs[name].astype(np.float32) for name in case.parameters}
        for name in {"y", *case.results}:
            like = buffers[name[1:]] if name in ("dweight", "dbias") else inputs["x"]
            buffers[name] = self.device.empty_like(like)
        x = case.as_nchw(inputs["x"]) if case.grouped else np.moveaxis(inputs["x"], 1, -1)
        if case.backward:
            slices = len(x) * GROUPS if case.grouped else x.size // x.shape[-1]
            buffers["mean"], buffers["var"] = np.zeros((2, slices), np.float32)
        request = Request(
            type=DATA_TYPES[case.dtype],
            ndim=x.ndim,
            dims=x.shape,
            strides=tuple(stride // x.itemsize for stride in x.strides),
            groups=GROUPS * case.grouped,
            centred=case.centred,
            silu=case.silu,
            fuse_silu=fuse_silu,
            eps=case.eps,
            **{name: array.ctypes.data for name, array in buffers.items()},
        )
        job = ctypes.c_void_p(self.shim.prepare(ctypes.byref(request), self.device.threads))
        if not job:
            return None
        run = partial(self.shim.run, job)
        weakref.finalize(run, self.shim.release, job)
        return Contender(self.name, run, lambda _: [buffers[n] for n in case.results], True)
