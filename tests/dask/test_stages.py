"""The stages on every backend. Dask cuts the slices into pieces, and merges what they give."""

import numpy as np
import pytest

from tests.support.bounds import check
from tests.support.defined import check_defined
from tests.support.libraries import Chunked
from tests.support.masks import check_masked, padding
from tests.support.samples import OPERATIONS, Case, each, normal
from tests.support.statistics import check_statistics
from tests.support.training import assert_finite_differences
from xnorm import _libraries

pytest.importorskip("dask")
tasks = pytest.importorskip("xnorm._distributed.dask.tasks")

pytestmark = pytest.mark.thorough

ROWS = Case("layer_norm", (6, 48))


@pytest.fixture
def pieces(backend, monkeypatch):
    """Makes a `Chunked` whose stages run on the backend."""
    kernel, graph_kernel, stages = tasks.norm_kernel, tasks.graph_kernel, set()

    def on_backend(request, arrays, scalars):
        stages.add(request.stage)
        if backend.name != "cuda":
            return kernel(request, arrays, scalars)
        # The emulator has none of CuPy's own kernels, so the merge stays on the host.
        moved = {name: backend.from_numpy(np.asarray(a)) for name, a in arrays.items()}
        return {name: backend.to_numpy(a) for name, a in kernel(request, moved, scalars).items()}

    def graph_on_backend(like, piece_kernel, arrays, *rest):
        stages.add("measure" if "piece0_0" in piece_kernel.outputs else "apply")
        if backend.name != "cuda":
            return graph_kernel(like, piece_kernel, arrays, *rest)
        moved = {name: backend.from_numpy(np.asarray(a)) for name, a in arrays.items()}
        return [backend.to_numpy(a) for a in graph_kernel(like, piece_kernel, moved, *rest)]

    monkeypatch.setattr(tasks, "norm_kernel", on_backend)
    monkeypatch.setattr(tasks, "graph_kernel", graph_on_backend)
    if backend.name == "generic":
        monkeypatch.setattr(_libraries, "has_kernels", lambda _: False)
    yield Chunked
    assert "measure" in stages
    assert None not in stages


@each(OPERATIONS, "rms_columns", "l2_rows", "groups_last")
def test_geometries(pieces, case, rng):
    chunks = (-1, *(size // 2 for size in case.shape[1:]))
    case.check(pieces(chunks), rng, normal(rng, case.shape, mean=3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extremes_and_pieces_that_differ(pieces, dtype, rng):
    x, limits = normal(rng, ROWS.shape, dtype), np.finfo(dtype)
    x[0, :16] *= limits.max / 8
    x[1, :16] = 0
    x[2, 16:] += 1e4
    x[3] += 0.1 / limits.eps
    x[4] *= limits.tiny * 1e6
    x[5] = 1234.567
    ROWS.check(pieces((6, 16)), rng, x, eps=0.0)


def test_pieces_that_a_kernel_cuts_again(pieces, rng):
    case = Case("layer_norm", (2, 80_000))
    case.check(pieces((2, 40_000)), rng, normal(rng, case.shape, mean=100))


def test_masks_that_empty_a_piece(pieces, rng):
    where = padding(ROWS, rng)
    where[1, :32] = where[2] = False
    check_masked(pieces((6, 16)), ROWS, rng, where, normal(rng, ROWS.shape, mean=100))


def test_saved_rstd_stands_for_eps(pieces, rng):
    chunked, (x, dy) = pieces((6, 16)), normal(rng, (2, *ROWS.shape), mean=1000)
    _, stats = check(chunked, "layer_norm", x, eps=0.5, return_stats=True)
    expected = chunked.call("layer_norm_backward", dy, x, eps=0.5).dx
    found = chunked.call("layer_norm_backward", dy, x, stats=stats).dx
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


def test_a_residual_is_added_as_it_is_measured(pieces, rng):
    x, residual = normal(rng, (2, *ROWS.shape))
    check(pieces((6, 16)), "add_rms_norm", x, residual, x[0], return_stats=True)


def test_statistics(pieces, rng):
    x = normal(rng, ROWS.shape, mean=1000)
    x[0], x[1, 1:], x[2, :32] = np.nan, np.nan, np.nan
    check_statistics(pieces((6, 16)), x, correction=1, skip_nan=True)


def test_steps_and_their_operands(pieces, rng):
    z, scale = normal(rng, ROWS.shape, "float64"), normal(rng, (6, 1), "float64")
    assert_finite_differences(pieces((6, 16)), ROWS, rng, [("gate", z)], [("multiply", scale)])


def test_a_graph_in_rounds(pieces, rng):
    check_defined(pieces((6, 16)), "softmax", normal(rng, ROWS.shape, mean=1000, std=5))
