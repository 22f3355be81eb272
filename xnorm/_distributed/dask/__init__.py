"""The way in for Dask arrays: a graph whose tasks call the kernels on chunks."""

import dask

if dask.__version__ < "2025.1":
    raise ImportError(f"xnorm needs Dask 2025.1 or later, got {dask.__version__}")

from xnorm._distributed.dask.norms import run

__all__ = ["run"]
