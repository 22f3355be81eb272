"""scikit-learn's `StandardScaler`, on xnorm's kernels."""

from typing import Any, Self

import array_api_compat as compat
import numpy as np
from sklearn import get_config, preprocessing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

# isort: split
# After sklearn, so that an import without the extra names the package to install.
from scipy.sparse import issparse  # type: ignore[import-untyped]

from xnorm import post
from xnorm._api.elementwise import elementwise
from xnorm._api.statistics import standardize, summarize
from xnorm._core import dtypes, process
from xnorm._core.call import Array
from xnorm._core.functions import STANDARDIZE
from xnorm._core.summary import Summary
from xnorm._libraries import identify, tables

__all__ = ["StandardScaler"]

_FLOATS = (np.float64, np.float32, np.float16)
"""What scikit-learn keeps. It converts anything else to the first."""


class StandardScaler(preprocessing.StandardScaler):  # type: ignore[misc]
    """Centre each column and divide it by its standard deviation, as scikit-learn's does.

    It has the same arguments, methods and attributes. A fit reads X once, and a transform with
    `copy=False` needs no memory of X's size. A CuPy, PyTorch or Dask array gives one of its own
    kind, and sparse input goes to scikit-learn's code.

    Examples
    --------
    >>> from xnorm.sklearn import StandardScaler
    >>> scaler = StandardScaler().fit([[1, 10], [3, 30]])
    >>> scaler.transform([[4, 20]])
    array([[2., 0.]])
    """

    _has_callbacks = False

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Find the statistics of X's columns. NaNs do not count, and y is ignored."""
        if self._leaves_fit_to_base(X, params):
            super().fit(X, y, sample_weight, **params)
            return self
        self._forget()
        return self.partial_fit(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        """Add a batch of rows to the statistics."""
        if self._leaves_fit_to_base(X, params):
            super().partial_fit(X, y, sample_weight, **params)
        else:
            reset = not hasattr(self, "n_samples_seen_")
            self._learn(self._validated(X, reset=reset), sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """`fit` and then `transform`."""
        # One conversion and one check of X serve both, unless a subclass may have changed them.
        if type(self) is not StandardScaler or self._leaves_fit_to_base(X, params):
            return super().fit_transform(X, y, **params)
        self._forget()
        array = self._validated(X, reset=True, copy=self.copy)
        self._learn(array, params.get("sample_weight"))
        return self._scaled(array, _destination(X, array, self.copy))

    def transform(self, X: Any, copy: bool | None = None) -> Any:
        """Return ``(X - mean_) / scale_``. Without `copy`, it overwrites X if X can hold it."""
        if _is_sparse(X):
            return super().transform(X, copy)
        check_is_fitted(self)
        copy = self.copy if copy is None else copy
        array = _without_infinity(self._validated(X, reset=False, copy=copy))
        return self._scaled(array, _destination(X, array, copy))

    def inverse_transform(self, X: Any, copy: bool | None = None) -> Any:
        """Return ``X * scale_ + mean_``."""
        if _is_sparse(X):
            return super().inverse_transform(X, copy)
        check_is_fitted(self)
        copy = self.copy if copy is None else copy
        array = _as_table(_admitted(X), copy)
        # As in scikit-learn, the columns' names are not checked.
        self._check_width(array)
        steps = [post.multiply(_beside(array, self.scale_))] if self.with_std else []
        steps += [post.add(_beside(array, self.mean_))] if self.with_mean else []
        array = _without_infinity(array)
        return elementwise(array, steps, **_destination(X, array, copy))

    @available_if(lambda _: hasattr(preprocessing.StandardScaler, "set_callbacks"))  # type: ignore[untyped-decorator]
    def set_callbacks(self, *callbacks: Any) -> Self:
        """Set the callbacks. Only scikit-learn's own code can call them, so that then fits."""
        super().set_callbacks(*callbacks)
        self._has_callbacks = bool(callbacks)
        return self

    def __sklearn_clone__(self) -> Any:
        clone = super().__sklearn_clone__()
        if self._has_callbacks:
            clone._has_callbacks = True
        return clone

    def _leaves_fit_to_base(self, X: Any, params: dict[str, Any]) -> bool:
        """Whether a fit has what only scikit-learn's code takes, or refuses in its own words."""
        if _is_sparse(X):
            return True
        flags = self.copy, self.with_mean, self.with_std
        is_usual = all(isinstance(flag, bool | np.bool) for flag in flags)
        if is_usual and not self._has_callbacks and params.keys() <= {"sample_weight"}:
            return False
        if not isinstance(_as_table(_admitted(X), copy=True), np.ndarray):
            need = "flags that are bools, and no callbacks or metadata but sample_weight"
            raise TypeError(f"To fit a {tables.type_name(X)}, StandardScaler must have {need}.")
        return True

    def _forget(self) -> None:
        for name in ("n_samples_seen_", "mean_", "var_", "scale_"):
            if hasattr(self, name):
                delattr(self, name)

    def _validated(self, X: Any, *, reset: bool, copy: bool = True) -> Array:
        # A table's columns are checked by name before their values are.
        given = _admitted(X)
        validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
        array = _as_table(given, copy)
        if reset:
            self.n_features_in_ = array.shape[1]
        self._check_width(array)
        return array

    def _check_width(self, X: Array) -> None:
        if X.shape[1] != (width := getattr(self, "n_features_in_", X.shape[1])):
            expected = f"{type(self).__name__} is expecting {width} features as input"
            raise ValueError(f"X has {X.shape[1]} features, but {expected}.")

    def _learn(self, X: Array, sample_weight: Any) -> None:
        seen, counts_rows = _summary(X, sample_weight), sample_weight is None
        if hasattr(self, "n_samples_seen_"):
            counts_rows &= _on_host(self.n_samples_seen_).dtype.kind == "i"
            seen = self._seen().merge(seen)
        if self.with_std and np.isinf(seen.var).any():
            _refuse_infinity(X)
        count = seen.count.astype(np.int64) if counts_rows else seen.count
        mean, var = (np.where(count > 0, field, np.nan) for field in (seen.mean, seen.var))
        found = {
            "n_samples_seen_": count[0] if count.min() == count.max() else count,
            "mean_": mean if self.with_mean or self.with_std else None,
            "var_": var if self.with_std else None,
            "scale_": _scale(count, mean, var) if self.with_std else None,
        }
        follows_x = get_config()["array_api_dispatch"]
        for name, value in found.items():
            setattr(self, name, _beside(X, value) if follows_x and value is not None else value)

    def _seen(self) -> Summary[Array]:
        """The summary so far, from the attributes alone, which scikit-learn's code may have set."""
        count = np.full(self.n_features_in_, _on_host(self.n_samples_seen_), np.float64)
        fields = (0.0 if field is None else _on_host(field) for field in (self.mean_, self.var_))
        return Summary(count, *(np.where(count > 0, field, 0.0) for field in fields))

    def _scaled(self, X: Array, destination: dict[str, Any]) -> Array:
        ones = np.ones(X.shape[1])
        mean = _on_host(self.mean_) if self.with_mean else 0 * ones
        var = np.square(_on_host(self.scale_), dtype=np.float64) if self.with_std else ones
        using = Summary(*(_beside(X, field) for field in (ones, mean, var)))
        return standardize(X, axis=0, using=using, **destination)


def _is_sparse(X: Any) -> bool:
    """Whether scikit-learn takes X for a sparse matrix, as it does a table of sparse columns."""
    if tables.is_of("pandas", X) and hasattr(type(X), "columns"):
        return all(hasattr(kind, "fill_value") for kind in tables.dtypes_of_pandas(X))
    return bool(issparse(X))


def _admitted(values: Any, name: str = "X") -> Any:
    """An array of any library, or else what NumPy can read with no loss of a mask or of units."""
    values = identify.unwrapped(values)
    is_plain = identify.library_of(STANDARDIZE, name, values) == identify.PLAIN
    return identify.for_numpy(STANDARDIZE, name, values) if is_plain else values


def _as_table(X: Any, copy: bool) -> Array:
    """What `_admitted` gave, as an array of rows and columns whose values are not yet checked."""
    if identify.library_of(STANDARDIZE, "X", X) in ("numpy", identify.PLAIN):
        is_clean = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf"
        if is_clean and X.dtype.name in dtypes.READABLE and (copy or X.flags.writeable):
            return X
        options = {"ensure_all_finite": False, "force_writeable": not copy}
        return check_array(X, dtype=_FLOATS, input_name="X", estimator="StandardScaler", **options)
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"Expected a 2D array with rows and columns, got shape {tuple(X.shape)}.")
    return X


def _destination(given: Any, X: Array, copy: bool) -> dict[str, Any]:
    """The `out` or `dtype` of a transform. X is `given`, validated."""
    name = dtypes.name_of(X.dtype)
    if name not in dtypes.FLOATS:
        return {"dtype": _widest_float(X)}
    if isinstance(X, np.ndarray):
        return {"out": X} if not copy or tables.is_gathered(X, given) else {}
    in_place = compat.is_cupy_array(X) or (compat.is_torch_array(X) and not X.requires_grad)
    return {"out": X} if in_place and not copy else {}


def _summary(X: Array, sample_weight: Any) -> Summary[Array]:
    """The summary of each column, on the host."""
    X = X.detach() if compat.is_torch_array(X) else X
    weights = None if sample_weight is None else _weights(X, sample_weight)
    if weights is not None and (compat.is_dask_array(X) or not _on_host(weights).all()):
        X = _without_infinity(X)  # A weight of 0 would hide one.
    found = summarize(X, axis=0, weights=weights, skip_nan=True)
    if compat.is_dask_array(X):
        found = Summary(*process.imported("dask").compute(*found))
    found = Summary(*(_on_host(field).astype(np.float64, copy=False) for field in found))
    if not np.isfinite(found.mean).all():
        _refuse_infinity(X)
    return found


def _weights(X: Array, sample_weight: Any) -> Array:
    """The rows' weights, which go by position. Beside a Dask array, lazy ones stay lazy."""
    sample_weight = _admitted(sample_weight, "sample_weight")
    lazy = compat.is_dask_array(X) and compat.is_dask_array(sample_weight)
    weights = sample_weight if lazy else _on_host(sample_weight)
    if weights.ndim == 0:
        weights = np.full(X.shape[0], weights)
    if weights.shape != (X.shape[0],):
        raise ValueError(f"sample_weight has shape {weights.shape}, expected {(X.shape[0],)}.")
    if lazy:
        return weights.map_blocks(_frequencies, meta=weights._meta.astype(np.float64))
    if not (weights := _frequencies(weights)).any():
        raise ValueError("sample_weight must have a weight that is not zero.")
    return _beside(X, weights)


def _frequencies(weights: Array) -> Array:
    weights = weights.astype(np.float64, copy=False)
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("sample_weight must hold finite numbers, of which none is negative.")
    return weights


def _scale(count: Array, mean: Array, var: Array) -> Array:
    """1 where the variance is within the rounding error of a constant column's."""
    error = count * np.finfo(np.float64).eps
    with np.errstate(over="ignore"):
        return np.where(var <= error * var + (error * mean) ** 2, 1.0, np.sqrt(var))


def _without_infinity(X: Array) -> Array:
    """X, once it is checked. A Dask array is checked as its chunks are computed."""
    if get_config()["assume_finite"] or dtypes.name_of(X.dtype) in dtypes.INTEGERS:
        return X
    if compat.is_dask_array(X):
        return X.map_blocks(_without_infinity, meta=X._meta)
    found = summarize(X.detach() if compat.is_torch_array(X) else X, axis=0, skip_nan=True)
    if not np.isfinite(_on_host(found.mean)).all():
        _refuse_infinity(X)
    return X


def _refuse_infinity(X: Array) -> None:
    """The mean of finite values is finite, so the statistics tell without a pass of their own."""
    if not get_config()["assume_finite"]:
        raise ValueError(f"Input X contains infinity or a value too large for {X.dtype!r}.")


def _on_host(values: Any) -> Array:
    if compat.is_torch_array(values):
        values = values.detach().cpu()
    elif compat.is_cupy_array(values):
        values = values.get()
    elif hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        values = np.from_dlpack(values)
    return np.asarray(values)


def _beside(X: Array, values: Any) -> Array:
    """The values, in X's library and on its device. Dask takes NumPy's arrays as they are."""
    values = _on_host(values)
    if isinstance(X, np.ndarray) or compat.is_dask_array(X):
        return values[()]
    dtype = _widest_float(X) if values.dtype.kind == "f" else None
    return compat.array_namespace(X).asarray(values.copy(), dtype=dtype, device=compat.device(X))


def _widest_float(X: Array) -> Any:
    if compat.is_dask_array(X):
        return np.float64
    info = compat.array_namespace(X).__array_namespace_info__()
    floats = info.dtypes(device=compat.device(X), kind="real floating")
    return floats.get("float64", floats["float32"])
