"""The CUDA backend: kernels that CuPy compiles, launched on addresses."""

from xnorm._cuda import elementwise
from xnorm._cuda.strategies import prepare

__all__ = ["FOR_CUPY_ARRAYS", "prepare"]

FOR_CUPY_ARRAYS = elementwise
"""The same backend, but with a `cupy.ElementwiseKernel` wherever each element stands alone."""
