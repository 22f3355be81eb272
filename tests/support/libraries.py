"""PyTorch, Dask and JAX behind the interface of `backends`, and every way in as one parameter."""

import numpy as np
import pytest

from tests.support import backends


class Tensors(backends.Backend):
    """Arrays cross over as their bytes."""

    def __init__(self, device, subclass=False):
        self.torch, self.device = pytest.importorskip("torch"), device
        self.kind = type("Tagged", (self.torch.Tensor,), {}) if subclass else self.torch.Tensor

    def from_numpy(self, array, writable=False):
        bits = self.torch.from_numpy(array.view(f"i{array.itemsize}").copy("K"))
        return bits.view(self.dtype(array.dtype.name)).to(self.device).as_subclass(self.kind)

    def to_numpy(self, tensor):
        bits = tensor.cpu().view(self.dtype(f"int{8 * tensor.itemsize}")).numpy()
        name = str(tensor.dtype).removeprefix("torch.")
        return bits.view("uint8" if name == "float4_e2m1fn_x2" else name)

    def dtype(self, name):
        return getattr(self.torch, name)


class Chunked(backends.Backend):
    """Arrays of as many dimensions as `chunks` become Dask arrays, and the others stay plain."""

    def __init__(self, chunks):
        self.da, self.chunks = pytest.importorskip("dask.array"), chunks

    def from_numpy(self, array, writable=False):
        if array.ndim != len(self.chunks):
            return array
        pairs = zip(self.chunks, array.shape, strict=True)
        chunks = [c if isinstance(c, int) or sum(c) == size else 2 for c, size in pairs]
        return self.da.from_array(array, tuple(chunks))

    def to_numpy(self, array):
        assert type(array) is self.da.Array
        values = np.asarray(array.compute())
        assert (values.shape, values.dtype) == (array.shape, array.dtype)
        return values


class Jax(backends.Backend):
    def __init__(self):
        self.jax = pytest.importorskip("jax")

    def from_numpy(self, array, writable=False):
        return self.jax.numpy.asarray(array)

    def to_numpy(self, array):
        assert isinstance(array, self.jax.Array)
        return np.asarray(array)


WAYS = (*backends.BY_NAME, "tensors", "dask_whole", "dask_split")
every_way = pytest.mark.parametrize("way", WAYS)
every_way_and_jax = pytest.mark.parametrize("way", [*WAYS, "jax"])


def backend_for(way, ndim):
    """For an x of so many dimensions. Split chunks cut each axis that is longer than 3."""
    if way.startswith("dask"):
        return Chunked((3 if way == "dask_split" else -1,) * ndim)
    if way == "jax":
        return Jax()
    return Tensors("cpu") if way == "tensors" else backends.get(way)
