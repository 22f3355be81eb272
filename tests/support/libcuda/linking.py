"""Leads CuPy's calls of CUDA to the stand-in library.

Up to 14.2, CuPy opens the driver as libcuda.so.1, and gets the stand-in, which is already loaded
under that name. But it holds its own copy of the runtime, whose functions must be overwritten with
jumps. From 14.3, it takes the addresses of both from ``cuda.bindings``.
"""

import ctypes
import importlib
import mmap
import platform
import struct
import subprocess

JUMPS = {
    "x86_64": bytes.fromhex("ff2500000000"),  # jmp *0(%rip)
    "aarch64": struct.pack("2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}
"""To the address that follows."""


def redirect_cupy(library):
    """Call this before CuPy is imported."""
    for name in ("cydriver", "cyruntime"):
        try:
            module = importlib.import_module(f"cuda.bindings.{name}")
        except ModuleNotFoundError:
            break
        replace_capsules(module.__pyx_capi__, library)
    overwrite_functions(importlib.import_module("cupy_backends.cuda.api.runtime"), library)


def address_of(library, name):
    function = getattr(library, name, None) if name.startswith("cu") else None
    return function and ctypes.cast(function, ctypes.c_void_p).value


def replace_capsules(capsules, library):
    for name, capsule in capsules.items():
        if address := address_of(library, name):
            ctypes.pythonapi.PyCapsule_SetPointer(
                ctypes.py_object(capsule), ctypes.c_void_p(address)
            )


def overwrite_functions(module, library):
    listing = subprocess.check_output(["nm", "--defined-only", module.__file__], text=True)
    offsets = {line.split()[-1]: int(line.split()[0], 16) for line in listing.splitlines()}
    if "cudaGetDevice" not in offsets:
        return
    entry = ctypes.CDLL(module.__file__).PyInit_runtime
    base = ctypes.cast(entry, ctypes.c_void_p).value - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if address := address_of(library, name):
            write_code(base + offset, JUMPS[platform.machine()] + struct.pack("Q", address))


def write_code(address, code):
    start = address - address % mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(address + len(code) - start)
    mprotect = ctypes.CDLL(None).mprotect
    assert not mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memmove(address, code, len(code))
    assert not mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)
