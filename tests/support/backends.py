"""The backends under test, behind one interface that speaks NumPy."""

import functools
import importlib.util

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import pytest

import xnorm
from tests.support import reference_post

FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
OUTPUTS = ("out", "residual_out")
BUFFERS = ("stats_out", "grads_out", "running")


def on(*names):
    """Run a test on these backends only."""
    return pytest.mark.parametrize("backend", names, indirect=True)


on_kernels = on("host", "cuda")


def has_gpu():
    if importlib.util.find_spec("cupy") is None:
        return False
    from tests.support import emulator

    return emulator.has_gpu()


def mapped(convert, result):
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(mapped(convert, part) for part in result)
    return None if result is None else convert(result)


class Backend:
    name: str
    floats = FLOATS

    def from_numpy(self, array, writable=False):
        """The backend's array with these values and strides. It may share their memory."""
        view = np.asarray(array).view()
        view.flags.writeable &= writable
        return view

    def to_numpy(self, array):
        """The values and strides of an array, which must be of the backend's library."""
        assert type(array) is np.ndarray
        return array

    def results(self, result):
        """What a public function returned, with NumPy arrays in place of the backend's."""
        return mapped(self.to_numpy, result)

    def call(self, function, *args, **options):
        """Call the public function of this name with NumPy arrays, and get NumPy arrays back.

        `pre`, `post` and `steps` are lists of `(name, *arguments)`. An array that is passed twice
        stays one, so `out=x` works in place, and all the caller's buffers receive what was written.
        """
        buffers = {n: options[n] for n in BUFFERS if isinstance(options.get(n), tuple)}
        outputs = [options.get(name) for name in (*OUTPUTS, "scale_out")]
        outputs += [a for each in buffers.values() for a in each]
        outputs = [out for out in outputs if isinstance(out, np.ndarray)]
        moved = {}

        def there(value):
            if isinstance(value, xnorm.Stats | xnorm.Summary):
                return value._make(map(there, value))
            if not isinstance(value, np.ndarray):
                return value
            if id(value) not in moved:
                moved[id(value)] = self.from_numpy(value, any(value is out for out in outputs))
            return moved[id(value)]

        def back(value):
            given = [out for out in outputs if moved[id(out)] is value]
            return given[0] if given else self.to_numpy(value)

        converted = {name: there(value) for name, value in options.items()}
        converted |= {name: tuple(map(there, each)) for name, each in buffers.items()}
        for side in ("pre", "post", "steps"):
            if isinstance(options.get(side), list):
                converted[side] = reference_post.build(options[side], there)
        for name in ("dtype", "scale_dtype"):
            if isinstance(options.get(name), str):
                converted[name] = self.dtype(options[name])
        try:
            result = getattr(xnorm, function)(*map(there, args), **converted)
        finally:
            for out in outputs:
                if out.flags.writeable:
                    out[...] = self.to_numpy(moved[id(out)])
        return mapped(back, result)

    def dtype(self, name):
        return np.dtype(name)


class Host(Backend):
    name = "host"


class Cuda(Backend):
    """A GPU if there is one, else the emulator."""

    name = "cuda"

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        from tests.support import emulator

        self.emulator = emulator
        self.emulated = not emulator.has_gpu()
        if self.emulated and not emulator.installed():
            emulator.install()

    def from_numpy(self, array, writable=False):
        return self.emulator.to_device(array)

    def to_numpy(self, array):
        assert type(array) is self.cupy.ndarray
        return self.emulator.to_host(array)


class Generic(Backend):
    name = "generic"
    floats = ("float32", "float64")

    def __init__(self):
        self.xp = pytest.importorskip("array_api_strict")

    def from_numpy(self, array, writable=False):
        return self.xp.asarray(super().from_numpy(array, writable))

    def to_numpy(self, array):
        assert array.__array_namespace__() is self.xp
        return np.asarray(array)

    def dtype(self, name):
        return getattr(self.xp, name)


BY_NAME = {kind.name: kind for kind in (Host, Cuda, Generic)}


@functools.cache
def get(name):
    return BY_NAME[name]()
