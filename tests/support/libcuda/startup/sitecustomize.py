"""Python imports this as it starts, in a process with the variables of `libcuda.environment`."""

import ctypes
import os

from tests.support.libcuda import linking

library = ctypes.CDLL(os.environ["STAND_IN_LIBCUDA"])
linking.redirect_cupy(library)

from tests.support.libcuda import devices  # noqa: E402 (it imports CuPy)

devices.connect(library, idle=bool(os.environ["STAND_IN_IDLE"]))
