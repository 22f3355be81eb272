"""`xnorm.sklearn.StandardScaler` does what scikit-learn's does."""

import ast
import inspect
import itertools
import pickle
import re
import tracemalloc
import typing

import numpy as np
import pytest

pytest.importorskip("sklearn")

import scipy.sparse
import sklearn
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler as Theirs
from sklearn.utils import estimator_checks

import xnorm.sklearn
from tests.support import backends, libcuda
from tests.support.libraries import WAYS, backend_for
from tests.support.processes import run
from xnorm.sklearn import StandardScaler

ATTRIBUTES = ("mean_", "var_", "scale_", "n_samples_seen_", "n_features_in_")


@pytest.fixture
def x(rng):
    """Its columns are ordinary, far from 0, constant, nearly constant, and with gaps."""
    found = rng.standard_normal((40, 5)) * [3, 1, 0, 1e-9, 1] + [1, 1e4, 0.1, 1e6, -2]
    found[::3, 4] = np.nan
    return found


def assert_close(actual, expected, tolerance=1e-9):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def assert_same_fit(ours, theirs):
    for name in ATTRIBUTES:
        actual, expected = getattr(ours, name), getattr(theirs, name)
        assert (actual is None, np.shape(actual)) == (expected is None, np.shape(expected)), name
        if expected is not None:
            np.testing.assert_allclose(actual, expected, 1e-9, 1e-12, err_msg=name)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"with_mean": False}], ids=str)
def test_check_estimator(options):
    results = estimator_checks.check_estimator(StandardScaler(**options), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.thorough
@pytest.mark.parametrize(
    "check",
    [
        "dataframe_column_names_consistency",
        "transformer_get_feature_names_out_pandas",
        "set_output_transform_pandas",
        "global_output_transform_pandas",
        "param_validation",
        "inplace_ensure_writeable",
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_scikit_learns_further_checks(check):
    pytest.importorskip("pandas")
    getattr(estimator_checks, f"check_{check}")("StandardScaler", StandardScaler())


@pytest.mark.parametrize(("mean", "std"), list(itertools.product([True, False], repeat=2)))
def test_it_agrees_with_scikit_learn(x, mean, std):
    ours, theirs = (kind(with_mean=mean, with_std=std) for kind in (StandardScaler, Theirs))
    before, z = x.copy(), theirs.fit_transform(x)
    assert_close(ours.fit_transform(x), z, 1e-8)
    assert_same_fit(ours, theirs)
    assert ours.n_samples_seen_.dtype == np.int64
    assert_close(ours.transform(x + 1), theirs.transform(x + 1), 1e-8)
    assert_close(ours.inverse_transform(z), x, 1e-8)
    assert not np.shares_memory(ours.transform(x), x)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("weighted", [False, True])
def test_batches_give_the_fit_of_the_whole(x, weighted, rng):
    x[:10, 0] = np.nan
    weights = rng.integers(0, 4, len(x)) / 2 + (np.arange(len(x)) % 10 == 0)
    ours = StandardScaler()
    for rows in np.split(np.arange(len(x)), [1, 10, 30]):
        ours.partial_fit(x[rows], sample_weight=weights[rows] if weighted else None)
    assert_same_fit(ours, Theirs().fit(x, sample_weight=weights if weighted else None))
    assert_same_fit(ours.fit(x[10:, :2]), Theirs().fit(x[10:, :2]))


def test_a_column_with_no_values_is_nan():
    scaler = StandardScaler().fit([[np.nan, 1], [np.nan, 3]])
    np.testing.assert_array_equal(scaler.mean_, [np.nan, 2])
    np.testing.assert_array_equal(scaler.transform([[1, 1]]), [[np.nan, -1]])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int64", "bool", ">f8", "O"])
@pytest.mark.parametrize("copy", [True, False])
def test_dtypes(dtype, copy, rng):
    x = rng.integers(0, 3, (30, 3)).astype(dtype)
    expected = Theirs().fit_transform(x)
    actual = StandardScaler(copy=copy).fit_transform(x)
    assert actual.dtype.name == expected.dtype.name
    np.testing.assert_allclose(actual, expected, atol=8 * np.finfo(actual.dtype).eps)


@pytest.mark.parametrize("values", [[np.inf], [-np.inf], [np.inf, -np.inf], [np.nan, np.inf]])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_infinity_is_refused_and_nothing_changes(x, values, dtype):
    scaler, bad = StandardScaler(copy=False).fit(x), x.astype(dtype)
    bad[: len(values), 1] = values
    before, hidden = bad.copy(), np.arange(len(x)) > 1
    for call in (
        scaler.partial_fit,
        lambda x: scaler.partial_fit(x, sample_weight=hidden),
        scaler.transform,
        scaler.inverse_transform,
        StandardScaler(copy=False).fit_transform,
    ):
        with pytest.raises(ValueError, match="Input X contains infinity or a value too large"):
            call(bad)
    np.testing.assert_array_equal(bad, before)
    assert_same_fit(scaler, Theirs().fit(x))
    with sklearn.config_context(assume_finite=True):
        assert np.isinf(scaler.transform(bad)).any()


def test_the_largest_floats_are_no_infinity():
    x = np.float32([[3e38], [-3e38], [3e38], [-3e38]])
    np.testing.assert_allclose(StandardScaler().fit_transform(x), np.sign(x), 1e-6)


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [0, 0], [1], [[1], [1]]], ids=str)
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        StandardScaler().fit([[1], [2]], sample_weight=weights)


def refused(x, words):
    scaler = StandardScaler().fit([[1, 2], [3, 4]])
    for method in ("fit", "partial_fit", "fit_transform", "transform", "inverse_transform"):
        with pytest.raises(TypeError, match=words):
            getattr(scaler, method)(x)


def test_a_masked_array_is_refused():
    masked = np.ma.masked_less([[1, 2], [3, -4]], 0)
    for x in (masked, list(masked)):
        refused(x, "X must be a dense array with no mask")
    with pytest.raises(TypeError, match="sample_weight must be a dense array with no mask"):
        StandardScaler().fit(masked.data, sample_weight=masked[1])


def test_quantities_are_refused():
    km = pytest.importorskip("pint").Quantity(np.ones((2, 2)), "km")
    for x in (km, list(km)):
        refused(x, "X must have no units")


def test_a_dask_frame_is_refused_before_it_is_computed():
    dask, dd = pytest.importorskip("dask"), pytest.importorskip("dask.dataframe")
    x = dd.from_dict({"a": [1, 2], "b": [3, 5]}, npartitions=2)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        refused(x, "to_dask_array")


def test_a_variance_beyond_float64_is_refused():
    with pytest.raises(ValueError, match="a value too large"):
        StandardScaler().fit([[1e200], [-1e200]])


def test_fit_transform_calls_a_subclasses_methods():
    class Clipping(StandardScaler):
        def transform(self, X, copy=None):
            return super().transform(X, copy).clip(-1, 1)

    class Trimming(StandardScaler):
        def fit(self, X, y=None, sample_weight=None):
            return super().fit(X[X[:, 0] < 10])

    x = np.array([[1.0], [3], [100]])
    assert Clipping().fit_transform(x).max() == 1
    assert Trimming().fit_transform(x).tolist() == [[-1], [1], [98]]


def test_metadata_is_routed(x):
    weights = np.arange(len(x)) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        ours, theirs = (
            make_pipeline(kind().set_fit_request(sample_weight=True))
            for kind in (StandardScaler, Theirs)
        )
        expected = theirs.fit_transform(x, sample_weight=weights)
        assert_close(ours.fit_transform(x, sample_weight=weights), expected, 1e-8)
        assert_same_fit(ours.fit(x, sample_weight=weights)[0], theirs[0])
        with pytest.raises(TypeError, match="unknown"):
            StandardScaler().fit_transform(x, unknown=weights)


def test_no_private_name_of_scikit_learns_is_used():
    nodes = list(ast.walk(ast.parse(inspect.getsource(xnorm.sklearn))))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    theirs = {*dir(Theirs), *dir(sklearn.base)}
    assert not {name for name in used & theirs if re.match("_[a-z]", name)}


def test_a_sparse_frame_gives_what_scikit_learn_gives(rng):
    pd = pytest.importorskip("pandas")
    x = pd.DataFrame(rng.standard_normal((30, 4)) * (rng.random((30, 4)) < 0.4))
    x = x.astype(pd.SparseDtype(float, 0))
    ours, theirs = StandardScaler(with_mean=False), Theirs(with_mean=False)
    assert_close(ours.fit_transform(x).toarray(), theirs.fit_transform(x).toarray())
    assert_close(ours.inverse_transform(x).toarray(), theirs.inverse_transform(x).toarray())


def test_a_table_of_polars(x):
    table = pytest.importorskip("polars").DataFrame(x, list("abcde"))
    before, ours = table.clone(), StandardScaler(copy=False).set_output(transform="polars")
    z, expected = (
        ours.fit_transform(table),
        Theirs().set_output(transform="polars").fit_transform(before),
    )
    assert (z.columns, table.equals(before)) == (expected.columns, True)
    assert_close(z.to_numpy(), expected.to_numpy(), 1e-8)


@pytest.mark.parametrize("order", "CF")
def test_in_place_needs_no_memory_of_xs_size(order, rng):
    x = np.asarray(rng.standard_normal((50_000, 40), np.float32) + 5, order=order)
    original, scaler = x.copy(), StandardScaler(copy=False)

    def there_and_back():
        assert scaler.fit_transform(x) is x
        assert abs(x[:, 0].mean()) < 1e-3
        assert scaler.inverse_transform(x) is scaler.transform(x) is scaler.inverse_transform(x)

    there_and_back()
    tracemalloc.start()
    there_and_back()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert_close(x, original, 1e-5)


def test_a_read_only_array_is_copied(x):
    x.flags.writeable = False
    assert_close(StandardScaler(copy=False).fit_transform(x), Theirs().fit_transform(x), 1e-8)


def test_sparse_and_dense_batches(rng):
    x = rng.standard_normal((30, 4)) * (rng.random((30, 4)) < 0.4)
    ours, theirs = StandardScaler(with_mean=False), Theirs(with_mean=False).fit(x)
    sparse = scipy.sparse.csr_array(x)
    assert_same_fit(ours.fit(x[:10]).partial_fit(sparse[10:20]).partial_fit(x[20:]), theirs)
    assert_close(ours.fit_transform(sparse).toarray(), theirs.transform(x))
    assert_close(ours.inverse_transform(ours.transform(sparse)).toarray(), x)


def test_a_pipeline_of_tables_pickles(rng):
    pd = pytest.importorskip("pandas")
    x = pd.DataFrame({"a": rng.random(20), "b": pd.array(range(20), "Int64")}, range(100, 120))
    before, weights = x.copy(), rng.random(20)
    ours, theirs = (
        make_pipeline(kind(), Ridge())
        .set_output(transform="pandas")
        .fit(x, x.a, standardscaler__sample_weight=weights)
        for kind in (StandardScaler, Theirs)
    )
    ours = pickle.loads(pickle.dumps(ours))
    assert type(ours[0]) is StandardScaler
    assert_close(ours.predict(x), theirs.predict(x))
    pd.testing.assert_frame_equal(ours[0].transform(x), theirs[0].transform(x))
    pd.testing.assert_frame_equal(x, before)
    with pytest.raises(ValueError, match="must be in the same order"):
        ours.predict(x[["b", "a"]])


@pytest.mark.skipif(not hasattr(Theirs, "set_callbacks"), reason="needs scikit-learn 1.9")
def test_callbacks_hear_of_a_fit(x):
    from sklearn.callback import FitCallback

    # In 1.9 it is a protocol, and later a base class.
    bases = [] if typing.Protocol in FitCallback.__mro__ else [FitCallback]

    class Listener(*bases, list):
        def setup(self, estimator, context):
            self.append("setup")

        def on_fit_task_begin(self, estimator, context):
            self.append("begin")

        def on_fit_task_end(self, estimator, context):
            self.append("end")

        def teardown(self, estimator, context):
            self.append("teardown")

    StandardScaler().set_callbacks(heard := Listener()).fit_transform(x)
    assert heard == ["setup", "begin", "end", "teardown"]
    scaler = sklearn.clone(StandardScaler().set_callbacks(heard := Listener()))
    assert_same_fit(scaler.fit(x), Theirs().fit(x))
    assert heard == ["setup", "begin", "end", "teardown"]
    with pytest.raises(TypeError, match=r"To fit a array_api_strict\.Array, .* no callbacks"):
        scaler.fit(backends.get("generic").from_numpy(x))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "cuda"])
def test_an_array_stays_in_its_library(way, x, rng):
    backend, weights = backend_for(way, 2), rng.integers(0, 3, len(x))
    there, theirs = backend.from_numpy(x), Theirs().fit(x, sample_weight=weights)
    ours = StandardScaler()
    z = ours.fit_transform(there, sample_weight=backend.from_numpy(weights))
    assert type(z) is type(there)
    assert_same_fit(ours, theirs)
    assert_close(backend.to_numpy(z), theirs.transform(x), 1e-8)
    assert_close(backend.to_numpy(ours.inverse_transform(z)), x, 1e-8)
    assert_close(ours.transform(x), theirs.transform(x), 1e-8)
    with pytest.raises(ValueError, match="contains infinity"):
        backend.to_numpy(ours.transform(backend.from_numpy(x + np.inf)))


@pytest.mark.thorough
def test_cupy():
    """CuPy's own copies need a driver, for which the emulator alone does not stand in."""
    pytest.importorskip("cupy")
    script = """
        import cupy, numpy as np
        from xnorm.sklearn import StandardScaler
        x = cupy.asarray(np.float32([[1, 10], [3, 30], [9, np.nan]]))
        scaler = StandardScaler(copy=False)
        assert scaler.fit_transform(x, sample_weight=[1, 1, 0]) is x
        assert scaler.mean_.tolist() == [2, 20]
        np.testing.assert_allclose(x.get(), [[-1, -1], [1, 1], [7, np.nan]], 1e-6)
        back = scaler.inverse_transform(x, copy=True)
        np.testing.assert_allclose(back.get(), [[1, 10], [3, 30], [9, np.nan]], 1e-6)
    """
    run(script, **({} if backends.has_gpu() else libcuda.environment()))


def test_a_tensor_keeps_its_gradient(x):
    torch = pytest.importorskip("torch")
    tensor, scaler = torch.tensor(x[:, :2], requires_grad=True), StandardScaler(copy=False)
    scaler.fit_transform(tensor).sum().backward()
    assert_close(tensor.grad.numpy(), np.broadcast_to(1 / scaler.scale_, tensor.shape))


@pytest.mark.parametrize("method", ["fit", "fit_transform"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_dask_array_is_read_once_and_never_held_whole(method, weighted):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    reads, rows, count = [], 5000, 48

    def read(block_id=None):
        reads.append(block_id[0])
        return np.full((rows, 20), float(block_id[0]))

    x = da.map_blocks(read, chunks=((rows,) * count, (20,)), meta=np.empty((0, 0)))
    weights = x[:, 0] * 0 + 2 if weighted else None
    with dask.config.set(scheduler="synchronous"):
        StandardScaler().fit(x, sample_weight=weights)
        reads.clear()
        tracemalloc.start()
        getattr(scaler := StandardScaler(), method)(x, sample_weight=weights)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert sorted(reads) == list(range(count))
    assert peak < x.nbytes / 4
    assert scaler.n_samples_seen_ == rows * count * (1 + weighted)
    assert_close(scaler.var_, np.full(20, np.arange(count).var()))
