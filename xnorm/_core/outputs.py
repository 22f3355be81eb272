"""The shape and the dtype of each output, and the checks of the caller's buffers for them."""

from collections.abc import Mapping

from xnorm._core import dtypes, roles, scales
from xnorm._core.call import Shape, Spec, complaint
from xnorm._core.functions import L2_NORMALIZE, Function
from xnorm._core.request import Request
from xnorm._core.roles import PIECE, ROLES, Span
from xnorm._core.slicing import Slicing
from xnorm._graph.expressions import has
from xnorm._math.formats import FLOAT4, Format


class Outputs:
    """`specs`, `aligned` and `bits_of` are by name, as in `Call`."""

    def __init__(
        self,
        request: Request,
        given: Mapping[str, Spec],
        slicing: Slicing,
        inputs: Mapping[str, Shape],
    ) -> None:
        """`inputs` are the inputs' aligned shapes."""
        self._request, self._given, self._slicing = request, given, slicing
        self.aligned: dict[str, Shape] = {}
        self.bits_of: dict[str, str] = {}
        self.format: Format | None = None
        function, names = request.function, request.outputs(given)
        found = (
            {"total": Spec(slicing.x_shape, _total_dtype(function, given))} if function.adds else {}
        )
        found |= self._y_and_scales() if "out" in names else {}

        usual = dtypes.arithmetic(found.get("total", given["x"]).dtype)
        self._of_statistics = _statistics_dtype(request, usual)
        is_wide = "weights" in given or self._of_statistics == "float64"
        is_wide |= any(has(steps, "wide") for steps, _ in request.pre + request.post)
        self.arithmetic = "float64" if is_wide else usual

        self.specs = {name: found.get(name) or self._gradient_or_statistic(name) for name in names}
        for name in names:
            if source := ROLES[name].gradient_of:
                self.aligned[name] = inputs[source]
            elif name not in self.aligned:
                self.aligned[name] = slicing.align(name, given.get(name, self.specs[name]).shape)
        for name in roles.outputs(given):
            if name not in names:
                need = "be None, as the call has no such result"
                raise ValueError(complaint(function, name, need, "an array"))

    def _y_and_scales(self) -> dict[str, Spec]:
        request, given, slicing = self._request, self._given, self._slicing
        element, holder = _y_dtypes(request, given)
        self.format = form = scales.format_of(request, given, element, holder)
        if form is None:
            is_reduced = request.function.span("out") is Span.SLICES
            shape = slicing.stats_shape if is_reduced else slicing.x_shape
            return {"out": self._holding("out", shape, element, holder)}
        shapes = scales.stored_shapes(form, slicing.x_shape)
        for name, shape in shapes.items():
            _check_shape(request.function, name, given.get(name), shape)
            self.aligned[name] = (1,) * (len(slicing.shape) - len(shape)) + shape
        of_scales = given["scale_out"].dtype if "scale_out" in given else form.scale
        return {
            "out": self._holding("out", shapes["out"], element, holder),
            "scale_out": self._holding("scale_out", shapes["scale_out"], form.scale, of_scales),
        }

    def _holding(self, name: str, shape: Shape, element: str, holder: str) -> Spec:
        if element != holder:
            self.bits_of[name] = element
        return Spec(shape, holder)

    def _gradient_or_statistic(self, name: str) -> Spec:
        function, role = self._request.function, ROLES[name]
        if role.gradient_of:
            shape, dtype = self._given[role.gradient_of]
            usual = Spec(shape, dtype if dtype in dtypes.FLOATS else self.arithmetic)
        else:
            dtype = self._of_statistics if name in function.statistics else self.arithmetic
            usual = Spec(self._slicing.stats_shape, "float64" if name in PIECE else dtype)
        if (buffer := self._given.get(roles.holder_of(name))) is None:
            return usual
        _check_shape(function, name, buffer, usual.shape)
        _check_dtype(function, name, buffer.dtype, dtypes.FLOATS)
        return buffer


def _y_dtypes(request: Request, given: Mapping[str, Spec]) -> tuple[str, str]:
    """That which y or dx is rounded to, and that of its array, which may hold only the bits."""
    function, asked = request.function, request.dtype
    allowed = dtypes.FLOATS if function.backward else dtypes.FLOATS + dtypes.QUANTIZED
    holder = dtypes.default_result(given["x"].dtype) if asked is None else asked
    _check_dtype(function, "dtype", holder, allowed)
    if "out" in given:
        holder = given["out"].dtype
        if asked and not dtypes.holds(holder, asked):
            raise TypeError(complaint(function, "out", f"have the requested dtype {asked}", holder))
        _check_dtype(function, "out", holder, allowed)
        rounds = asked or request.pre or request.post or request.dynamic_scale is not None
        if holder in dtypes.INTEGERS and request.strict and not rounds:
            need = "hold floats, unless dtype, steps or dynamic_scale ask for a rounded result"
            raise TypeError(complaint(function, "out", need, f"dtype {holder}"))
    element = FLOAT4 if dtypes.PAIRS in (asked, holder) else asked or holder
    is_unscaled = not request.post and request.dynamic_scale is None
    if function is L2_NORMALIZE and element in dtypes.INTEGERS and is_unscaled and request.strict:
        need = "hold floats, unless dynamic_scale or a step in post scales the unit vectors up"
        got = f"{element}, in which nearly all their elements round to 0"
        raise ValueError(complaint(function, "dtype" if asked else "out", need, got))
    keeps_elements = function.definition and function.reduces_to is None
    if keeps_elements and element in dtypes.INTEGERS and is_unscaled:
        need = "hold floats, unless a step in post scales the result up"
        raise ValueError(complaint(function, "dtype" if asked else "out", need, element))
    return element, holder


def _total_dtype(function: Function, given: Mapping[str, Spec]) -> str:
    x = given["x"]
    wider = dtypes.wider(x.dtype, given.get("residual", x).dtype)
    dtype = given["total"].dtype if "total" in given else wider
    _check_dtype(function, "total", dtype, dtypes.FLOATS)
    return dtype


def _statistics_dtype(request: Request, arithmetic: str) -> str:
    if request.function.summarizes:
        return "float64"
    if request.function.normalizes or request.dtype is None:
        return arithmetic
    _check_dtype(request.function, "dtype", request.dtype, dtypes.FLOATS)
    return request.dtype


def _check_shape(function: Function, name: str, buffer: Spec | None, shape: Shape) -> None:
    if buffer and buffer.shape != shape:
        raise ValueError(complaint(function, name, f"have shape {shape}", buffer.shape))


def _check_dtype(function: Function, name: str, dtype: str, allowed: tuple[str, ...]) -> None:
    if dtype not in allowed:
        need = ("be" if name == "dtype" else "have a dtype that is") + " one of "
        raise TypeError(complaint(function, name, need + ", ".join(allowed), dtype))
