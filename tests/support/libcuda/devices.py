"""The stand-in's hooks: what its devices know of kernels, and their launch on the emulator."""

import ctypes
import itertools
import math
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import partial

from cupy.cuda import compiler

from tests.support.emulator import (
    EmulatorError,
    build,
    driver,
    elementwise,
    launch,
    machine,
    memory,
)

SUCCESS, INVALID_VALUE, INVALID_HANDLE, LAUNCH_FAILED, INVALID_CLUSTER_SIZE = 0, 1, 400, 719, 912

count = 2
"""Of devices. A test may set it to 0, or to -1 for a driver that is too old."""

modules, functions, allocations = {}, {}, []
capturing, graphs = {}, {}
"""The launches that each stream is capturing, and those of each graph."""
handles = itertools.count(1)
compiling = threading.local()


@dataclass
class Function:
    """Every load of a module makes new ones, with their own opt-in to shared memory."""

    code: str
    name: str
    device: int
    parameter_bytes: int
    allowed: int | None = None

    @property
    def is_xnorms(self):
        return "#define MAX_THREADS" in self.code

    @property
    def static_shared(self):
        return launch.static_shared(build.load(self.code, self.name)) if self.is_xnorms else 0


def sections(cubin):
    """The address and size of each section of the ELF file at this address, by name."""
    table, entry_bytes, entries, names = struct.unpack("40xQ10x3H", ctypes.string_at(cubin, 64))
    headers = [
        struct.unpack("I20x2Q", ctypes.string_at(cubin + table + i * entry_bytes, 40))
        for i in range(entries)
    ]
    return {
        ctypes.string_at(cubin + headers[names][1] + name).decode(): (cubin + offset, size)
        for name, offset, size in headers
    }


def parameter_bytes(info):
    """From a kernel's section of attributes. Those of form 4 are followed by `value` bytes."""
    while info:
        form, attribute, value = struct.unpack_from("BBH", info)
        if attribute == 0x19:  # EIATTR_CBANK_PARAM_SIZE
            return value
        info = info[4 + value * (form == 4) :]
    return 0


def on_property(name):
    major, minor = machine.compute_capability
    return (vars(machine) | {"devices": count, "major": major, "minor": minor})[name.decode()]


def on_allocate(device, size):
    with driver.entered(device):
        allocations.append(allocation := memory.Allocation(size))
    return allocation.address


def on_load(device, cubin):
    sizes = {
        name.removeprefix(".nv.info."): parameter_bytes(ctypes.string_at(*place))
        for name, place in sections(cubin).items()
        if name.startswith(".nv.info.")
    }
    modules[handle := next(handles)] = compiling.source, device, sizes
    return handle


def on_function(module, name):
    (source, device, sizes), name = modules[module], name.decode()
    if name not in sizes:
        return None
    functions[handle := next(handles)] = Function(source, name, device, sizes[name])
    return handle


def on_static_shared(handle):
    return functions[handle].static_shared


def on_allow_shared(handle, size):
    if size + functions[handle].static_shared > machine.shared_bytes:
        return INVALID_VALUE
    functions[handle].allowed = size
    return SUCCESS


def on_occupancy(device, handle, threads, shared_bytes, cluster, result):
    function = functions[handle]
    if function.device != device:
        return INVALID_HANDLE
    if not machine.allows_cluster(cluster):
        return INVALID_CLUSTER_SIZE
    fits = shared_bytes <= (function.allowed or launch.MAX_STATIC_SHARED)
    result[0] = fits and machine.occupancy(function.code, (threads,), shared_bytes, cluster)
    return SUCCESS


def on_launch(device, handle, sizes, stream, parameters):
    function, grid, block, shared_bytes = functions[handle], sizes[:3], sizes[3:6], sizes[6]
    if function.device != device or not math.prod(grid + block):
        raise EmulatorError(f"cannot launch {grid} by {block} of device {function.device}'s kernel")
    if shared_bytes > (function.allowed or launch.MAX_STATIC_SHARED - function.static_shared):
        raise EmulatorError(f"{shared_bytes} bytes of dynamic shared memory were not asked for")
    stream = stream or 0
    # The driver copies the parameters before it returns.
    if function.is_xnorms:
        parameter = ctypes.string_at(parameters[0], function.parameter_bytes)
        work = partial(driver.launch, function, grid, block, parameter, stream, shared_bytes)
    elif function.name.startswith("xnorm_elementwise"):
        kernel, arguments = elementwise.from_text(function.code, function.name, parameters)
        work = partial(driver.run, kernel, grid, block, arguments, stream)
    else:
        work = partial(driver.record, function, grid, block, stream, shared_bytes)
    work = driver.entered(device)(work)
    if stream in capturing:
        capturing[stream].append(work)
    else:
        work()
    return SUCCESS


def on_begin_capture(stream):
    capturing[stream] = []


def on_end_capture(stream):
    graphs[handle := next(handles)] = capturing.pop(stream)
    return handle


def on_is_capturing(stream):
    return stream in capturing


def on_replay(graph):
    for work in graphs[graph]:
        work()
    return SUCCESS


class Hooks(ctypes.Structure):
    """As in libcuda.cpp."""

    _fields_ = (
        ("property", CFUNCTYPE(c_int, c_char_p)),
        ("allocate", CFUNCTYPE(c_void_p, c_int, c_size_t)),
        ("load", CFUNCTYPE(c_void_p, c_int, c_void_p)),
        ("function", CFUNCTYPE(c_void_p, c_void_p, c_char_p)),
        ("static_shared", CFUNCTYPE(c_int, c_void_p)),
        ("allow_shared", CFUNCTYPE(c_int, c_void_p, c_int)),
        ("occupancy", CFUNCTYPE(c_int, c_int, c_void_p, c_int, c_int, c_int, POINTER(c_int))),
        ("launch", CFUNCTYPE(c_int, c_int, c_void_p, POINTER(c_uint), c_void_p, POINTER(c_void_p))),
        ("begin_capture", CFUNCTYPE(None, c_void_p)),
        ("end_capture", CFUNCTYPE(c_void_p, c_void_p)),
        ("is_capturing", CFUNCTYPE(c_int, c_void_p)),
        ("replay", CFUNCTYPE(c_int, c_void_p)),
    )


def connect(library, idle):
    global hooks  # it keeps the callbacks alive
    hooks, error_text = Hooks.in_dll(library, "hooks"), c_char_p.in_dll(library, "error_text")

    def call(name, *arguments):
        return globals()[f"on_{name}"](*arguments)  # looked up late, for tests to patch

    def reporting(name, *arguments):
        """An exception cannot pass through C, so it becomes the text of the driver's error."""
        try:
            return call(name, *arguments)
        except Exception as error:
            error_text.value = repr(error).encode()
            return LAUNCH_FAILED

    for name, kind in Hooks._fields_:
        if not (idle and name == "launch"):
            setattr(
                hooks,
                name,
                kind(partial(reporting if name in ("launch", "replay") else call, name)),
            )

    # A driver is given only machine code, but the emulator needs the source.
    compile_and_load = compiler._compile_with_cache_cuda

    def noting_source(source, *arguments, **options):
        compiling.source = source
        return compile_and_load(source, *arguments, **options)

    compiler._compile_with_cache_cuda = noting_source
