"""Has the stand-in driver of `tests.support.libcuda` hand its launches to the interpreter."""

import ctypes

import cupy
from cupy.cuda.compiler import _NVRTCProgram
from cupy_backends.cuda.libs import nvrtc

from tests.support.emulator import machine
from tests.support.libcuda import devices

from . import DEVICES, launch


def install(architecture):
    """For good. Returns the PTX of what is launched, by source. CuPy's disk cache must be off."""
    compile, compiled, launched = _NVRTCProgram.compile, {}, {}

    def noting_ptx(program, *arguments):
        result = compile(program, *arguments)
        compiled[program.src] = nvrtc.getPTX(program.ptr).decode()
        return result

    def on_launch(device, handle, sizes, stream, parameters):
        function = devices.functions[handle]
        text = launched[function.code] = compiled[function.code]
        formal = launch.parsed(text, function.name).parameters
        arguments = [ctypes.string_at(parameters[i], each.size) for i, each in enumerate(formal)]
        launch.run(text, function.name, tuple(sizes[:3]), tuple(sizes[3:6]), arguments, sizes[6])
        return devices.SUCCESS

    vars(machine).update(DEVICES[architecture]._asdict())
    _NVRTCProgram.compile, devices.on_launch = noting_ptx, on_launch
    cupy.cuda.set_allocator(None)  # in a pool, an array's end would not be its buffer's
    return launched
