"""Platforms other than this one, as far as it can stand in for them."""

from unittest import mock

import numpy as np
import pytest

import xnorm
from tests.support import backends, cpus
from tests.support.processes import run
from tests.support.samples import GEOMETRIES, each, normal
from xnorm import _generic, _libraries
from xnorm._host.llvm import compiler
from xnorm._host.llvm.code import Code

pytestmark = pytest.mark.thorough

HOST = backends.get("host")
POWER = "import platform; platform.machine = lambda: 'ppc64le'"


@pytest.mark.parametrize(
    ("platform", "library", "convert"),
    [
        ("sys.maxsize = 2**31 - 1", "numpy", "numpy.asarray"),
        (POWER, "numpy", "numpy.ndarray.tolist"),
        (POWER, "dask.array", "dask.array.from_array"),
        pytest.param(POWER, "torch", "torch.from_numpy", marks=pytest.mark.thorough),
    ],
)
def test_a_platform_without_kernels_needs_no_llvm(platform, library, convert):
    pytest.importorskip(library)
    script = f"""
        import sys, numpy, {library}
        sys.modules["llvmlite"] = None
        {platform}
        import xnorm
        y = xnorm.layer_norm({convert}(numpy.array([1.0, 3.0])), [2, 3], eps=0)
        print(numpy.asarray(y))
    """
    assert run(script) == "[-2.  3.]\n"


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(_libraries, "has_kernels", lambda name: False)
    with (
        mock.patch.dict(_libraries.BY_TYPE, clear=True),
        mock.patch.object(_generic, "run", wraps=_generic.run) as generic,
    ):
        yield
    assert generic.called


@each(GEOMETRIES)
def test_numpy_without_kernels(no_kernels, case, dtype, rng):
    case.check(HOST, rng, normal(rng, case.shape, dtype, mean=3))


def test_long_columns_without_kernels(no_kernels):
    x = np.full((200_000, 2), 0.1, np.float32)
    np.testing.assert_allclose(xnorm.rms_norm(x, axis=0, eps=0), 1, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_in_place_without_kernels(no_kernels):
    x = np.matrix([[1, 3], [8, 4]], ">f4")
    assert xnorm.layer_norm(x, eps=0, out=x) is x
    assert x.tolist() == [[-1, 1], [1, -1]]


def test_bad_outputs_without_kernels(no_kernels):
    x, room = np.ones(4), np.zeros(5)
    with pytest.raises(ValueError, match="out must not overlap"):
        xnorm.add_rms_norm(x, x, out=room[1:], residual_out=room[:4])
    with pytest.raises(ValueError, match="out must not overlap itself"):
        xnorm.rms_norm(x, out=np.lib.stride_tricks.as_strided(room, (4,), (0,)))
    room.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        xnorm.rms_norm(x, out=room[1:])
    assert not room.any()


def test_cupy_for_rocm_takes_the_generic_path(monkeypatch):
    cuda = backends.get("cuda")
    x = cuda.from_numpy(np.ones(4))
    monkeypatch.setattr(cuda.cupy.cuda.runtime, "is_hip", True)
    monkeypatch.setattr(_libraries, "has_kernels", _libraries.has_kernels.__wrapped__)
    with (
        mock.patch.dict(_libraries.BY_TYPE, clear=True),
        mock.patch.object(_generic, "run", return_value={"out": mock.sentinel.y}),
    ):
        assert xnorm.rms_norm(x) is mock.sentinel.y


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_a_large_frame_on_windows_probes_the_stack(architecture):
    """Windows grows a stack one page at a time, and a frame that skips a page crashes."""
    target = compiler.Target(f"{architecture}-pc-windows-msvc", "generic", "")
    code = Code("large", target, "ptr")
    source = code.returning(code.call_address("i64", *code.parameters, code.stack("[5896 x i8]")))
    assert "__chkstk" in cpus.assembly(source, target)
