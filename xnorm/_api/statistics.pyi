# Written by `python -m tools.stubs`.
# ruff: noqa: E501, F401, I001, RUF100
# fmt: off
from typing import Literal
from typing import overload as typed  # Under this name, Jedi shows the last one, whole.
from typing import Any
from xnorm._api.arguments import Axis
from xnorm._api.arguments import Post
from xnorm._core.call import Array
from xnorm._core.summary import Summary
from xnorm._api.arrays import _A

@typed
def moments(x: _A, *, axis: Axis | None=-1, by: Any=None, correction: float=0, where: Array | None=None, weights: Array | None=None, skip_nan: bool=False, pre: Post=None, keepdims: bool=False, dtype: Any=None) -> tuple[_A, _A]: ...
@typed
def moments(x: Array, *, axis: Axis | None=-1, by: Any=None, correction: float=0, where: Array | None=None, weights: Array | None=None, skip_nan: bool=False, pre: Post=None, keepdims: bool=False, dtype: Any=None) -> Any: ...
@typed
def summarize(x: _A, *, axis: Axis | None=-1, by: Any=None, where: Array | None=None, weights: Array | None=None, skip_nan: bool=False, pre: Post=None) -> Summary[_A]: ...
@typed
def summarize(x: Array, *, axis: Axis | None=-1, by: Any=None, where: Array | None=None, weights: Array | None=None, skip_nan: bool=False, pre: Post=None) -> Any: ...
@typed
def l2_norm(x: _A, *, axis: Axis | None=-1, by: Any=None, where: Array | None=None, keepdims: bool=False) -> _A: ...
@typed
def l2_norm(x: Array, *, axis: Axis | None=-1, by: Any=None, where: Array | None=None, keepdims: bool=False) -> Any: ...
@typed
def standardize(x: _A, *, axis: Axis | None=-1, by: Any=None, correction: float=0, where: Array | None=None, weights: Array | None=None, skip_nan: bool=False, using: Summary[Array] | None=None, pre: Post=None, post: Post=None, dtype: Any=None, out: Array | None=None) -> _A: ...
@typed
def standardize(x: Array, *, axis: Axis | None=-1, by: Any=None, correction: float=0, where: Array | None=None, weights: Array | None=None, skip_nan: bool=False, using: Summary[Array] | None=None, pre: Post=None, post: Post=None, dtype: Any=None, out: Array | None=None) -> Any: ...
