"""The rows of a CSR matrix and the columns of a CSC one, against scikit-learn."""

import pickle

import numpy as np
import pytest

import xnorm

sparse = pytest.importorskip("scipy.sparse")
normalize = pytest.importorskip("sklearn.preprocessing").normalize
FUNCTIONS = {"l1": xnorm.l1_normalize, "l2": xnorm.l2_normalize}


@pytest.fixture
def dense(rng):
    found = rng.normal(size=(30, 20)) * (rng.uniform(size=(30, 20)) < 0.3)
    found[[0, 7, -1]] = found[:, [0, -1]] = 0
    return found


def state(x):
    return pickle.dumps((x.data, x.indices, x.indptr))


@pytest.mark.parametrize("norm", FUNCTIONS)
@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix", "csc_array", "csc_matrix"])
def test_a_result_is_of_the_same_kind_and_shares_nothing(dense, norm, kind):
    x, axis = getattr(sparse, kind)(dense), int(kind.startswith("csr"))
    if kind.endswith("matrix"):
        x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    y = FUNCTIONS[norm](x, axis=axis)
    assert (type(y), y.indices.dtype) == (type(x), x.indices.dtype)
    y.check_format()
    np.testing.assert_allclose(y.toarray(), normalize(dense, norm, axis=axis), 1e-14)
    for name in ("data", "indices", "indptr"):
        assert not np.shares_memory(getattr(x, name), getattr(y, name))


def test_norms(dense):
    for x, axis in [(sparse.csr_array(dense), 1), (sparse.csc_matrix(dense), 0)]:
        expected = np.linalg.norm(dense, axis=axis, keepdims=True)
        for found in (
            xnorm.l2_norm(x, axis=axis, keepdims=True),
            xnorm.l2_normalize(x, axis=axis, return_norm=True)[1],
            np.expand_dims(xnorm.l2_norm(x, axis=axis), axis),
        ):
            np.testing.assert_allclose(found, expected, 1e-14, strict=True)
    assert xnorm.l2_norm(sparse.csr_array(np.array([3.0, 0, 4]))) == 5


def test_duplicates_disorder_zeros_and_spare_room():
    x = sparse.csr_array(([4.0, 5, -2, 0, 1, -1], [2, 0, 0, 1, 1, 1], [0, 3, 4, 6]), (3, 3))
    x.data, x.indices = np.append(x.data, np.nan), np.append(x.indices, np.int32(0))
    before = state(x)
    y = xnorm.l2_normalize(x, eps=0)
    np.testing.assert_allclose(y.toarray(), [[0.6, 0, 0.8], [0, 0, 0], [0, 0, 0]])
    assert xnorm.l2_norm(x).tolist() == [5, 0, 0]
    assert state(x) == before
    x = sparse.csr_array([[1.0, 3]])
    x.data = np.append(x.data, 9)
    assert xnorm.l1_normalize(x).data.tolist() == [0.25, 0.75]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["bool", "int8", "int64", "float32"])
def test_dtypes_are_those_of_a_dense_call(dense, kind):
    dense = (dense * 30).astype(kind)
    for dtype in (None, "float32"):
        y, expected = (xnorm.l1_normalize(x, dtype=dtype) for x in (sparse.csr_array(dense), dense))
        np.testing.assert_allclose(y.toarray(), expected, 1e-6, strict=True)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_nothing_stored(shape):
    x = sparse.csr_array(shape)
    assert (xnorm.l1_normalize(x).shape, xnorm.l2_norm(x).tolist()) == (shape, [0] * shape[0])


@pytest.mark.parametrize(
    "indptr", [[0, 3, 2], [1, 2, 4], [0, 2, 5], [0, -1, 4], [0, 4], [0, 2, 4, 4]]
)
def test_a_damaged_indptr(indptr):
    x = sparse.csr_array(np.ones((2, 2)))
    x.indptr = np.int32(indptr)
    with pytest.raises(ValueError, match=r"^l1_normalize: x.indptr must"):
        xnorm.l1_normalize(x)


def test_refusals(dense):
    x = sparse.csr_array(dense)
    for call, message in [
        (lambda: xnorm.l2_normalize(x, axis=0), r"be CSC for its columns \(pass x.tocsc\(\)\)"),
        (lambda: xnorm.l2_norm(x.tocsc()), r"be CSR for its rows \(pass x.tocsr\(\)\)"),
        (lambda: xnorm.l1_normalize(x.tocoo()), r"pass x.tocsr\(\)"),
        (lambda: xnorm.l1_normalize(x.todok()), r"pass x.tocsr\(\)"),
        (lambda: xnorm.l1_normalize(x, post=np.exp), "post must be left out for a sparse x"),
        (lambda: xnorm.l2_normalize(x, dynamic_scale=True), "dynamic_scale must be left out"),
        (lambda: xnorm.l2_norm(x, where=dense > 0), "where must be left out"),
        (lambda: xnorm.l2_normalize(x, out=x), "out must be left out"),
        (lambda: xnorm.l2_normalize(x, dtype="float16"), "dtype must be float32 or float64"),
        (lambda: xnorm.l2_normalize(x * 1j), "x must hold real numbers"),
        (lambda: xnorm.l2_normalize(x, by=[0] * 20), "toarray"),
        (lambda: xnorm.standardize(x), "toarray"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="axis must be that of the rows or the columns"):
        xnorm.l2_norm(x, axis=None)
