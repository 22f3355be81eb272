# Written by `python -m tools.stubs`.
# ruff: noqa: E501, F401, I001, RUF100
# fmt: off
from typing import Literal
from typing import overload as typed  # Under this name, Jedi shows the last one, whole.
from typing import Any
from xnorm._api.arguments import Post
from xnorm._core.call import Array
from xnorm._api.arrays import _A

@typed
def elementwise(x: _A, steps: Post, *, dtype: Any=None, dynamic_scale: Literal[False]=False, scale_dtype: Any=None, scale_layout: str | None=None, out: Array | None=None, scale_out: Array | None=None) -> _A: ...
@typed
def elementwise(x: Array, steps: Post, *, dtype: Any=None, dynamic_scale: bool | int=False, scale_dtype: Any=None, scale_layout: str | None=None, out: Array | None=None, scale_out: Array | None=None) -> Any: ...
@typed
def elementwise_backward(dy: Array, x: _A, steps: Post, *, return_operand_grads: Literal[False]=False, dtype: Any=None, out: Array | None=None) -> _A: ...
@typed
def elementwise_backward(dy: Array, x: _A, steps: Post, *, return_operand_grads: Literal[True], dtype: Any=None, out: Array | None=None) -> tuple[_A, tuple[_A | None, ...]]: ...
@typed
def elementwise_backward(dy: Array, x: Array, steps: Post, *, return_operand_grads: Literal[False]=False, dtype: Any=None, out: Array | None=None) -> Any: ...
@typed
def elementwise_backward(dy: Array, x: Array, steps: Post, *, return_operand_grads: bool=False, dtype: Any=None, out: Array | None=None) -> Any: ...
