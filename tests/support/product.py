"""Each function and option, and what the float64 reference says of its results and derivatives.

A row is a function of a namespace, `xnorm` or the reference, and of the `INPUTS` that its
parameters name. The ways to run one are in `ways_torch.py`, `ways_jax.py` and `ranks.py`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
from array_api_compat import array_namespace

import xnorm
from tests.support import defined, reference

SHAPE = (2, 4, 6)
_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.standard_normal(shape, np.float32).astype(float)


_MASK = np.array([[1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1], [0] * 6, [0, 1, 1, 1, 0, 0]], bool)

VARIABLES = {
    **{name: _normal(*SHAPE) for name in ("x", "r", "z", "dy")},
    **{name: _normal(6) for name in ("w", "b")},
    **{name: _normal(4) for name in ("cw", "cb", "mean")},
    "var": 1 + abs(_normal(4)),
    "scale": _normal(2, 1, 6),
    "holed": np.where(_MASK, _normal(*SHAPE), np.nan),
    "alpha": np.array([0.75]),
    "divisor": np.where(_MASK, 1 + abs(_normal(*SHAPE)), 0),
    **{name: _normal(4, 3) for name in ("cos", "sin")},
}
"""The inputs that derivatives are taken by."""

INPUTS = VARIABLES | {
    "mask": _MASK,
    "out": np.zeros(SHAPE),
    "running_mean": _normal(4),
    "running_var": 1 + abs(_normal(4)),
    "momentum": np.array([0.5]),
}


@dataclass(frozen=True, eq=False)
class Row:
    function: Callable
    constants: tuple = ()
    """The places of the results that the loss leaves out."""
    errors: dict = field(default_factory=dict)
    """What the error must say, by the name of a way or of its kind. The first that fits holds."""
    fullgraph: bool = True
    """Whether torch.compile makes one graph of it."""

    @functools.cached_property
    def names(self):
        return list(inspect.signature(self.function).parameters)[1:]

    @functools.cached_property
    def variables(self):
        return [name for name in self.names if name in VARIABLES]

    def bound(self, namespace=xnorm):
        """The row as a function from its inputs to a flat tuple."""
        function = self.function
        return lambda *inputs: _flat(function(namespace, *inputs))

    def loss(self, results, sin):
        """Its gradient by a result depends on that result, so second derivatives see every path."""
        terms = [sin(y).sum() / (1 + i) for i, y in enumerate(results) if i not in self.constants]
        return sum(terms[1:], terms[0])


def _flat(result):
    if isinstance(result, tuple):
        return tuple([one for part in result if part is not None for one in _flat(part)])
    return (result,)


def _in_place(n, x, w):
    h = x * 2
    n.rms_norm(h, w, out=h)
    return h


def _into_out(n, x, r, out):
    return n.add_layer_norm(x, r, out=out)[1], out * 1


def _running(n, x, cw, running_mean, running_var, momentum):
    n.batch_norm(x * x, running=(running_mean, running_var), momentum=0.25)
    y = n.batch_norm(x, cw, running=(running_mean, running_var), momentum=momentum)
    return y, running_mean * 1, running_var * 1


def _scaled(n, x, r, w):
    return n.add_rms_norm(x, r, w, dtype="int8", dynamic_scale=True, return_stats=True)


def _by_hand(n, dy, x, w, b):
    _, stats = n.layer_norm(x, w, b, eps=0.1, return_stats=True)
    return n.layer_norm_backward(dy, x, w, b, eps=0.1, stats=stats)


def _skipping(n, holed, mask):
    z = n.standardize(holed, skip_nan=True, correction=1)
    return n.rms_norm(z, where=mask)


def _summarized(n, x, holed):
    seen = n.summarize(holed, axis=(0, 1), skip_nan=True)
    return seen, n.standardize(x, axis=(0, 1), using=seen, correction=1)


def _with_steps(n, holed, w, alpha):
    """The last step gives the gaps a value, which so has a gradient from them."""
    options = {"axis": (1, 2), "correction": 1, "skip_nan": True, "pre": n.post.multiply(w)}
    filled = n.post.function(_filled, alpha)
    return n.moments(holed, **options), n.standardize(holed, **options, post=filled)


def _filled(v, fill):
    xp = v.__array_namespace__()
    return xp.where(xp.isnan(v), fill, v)


def _weighted(n, x, var):
    options = {"axis": 1, "weights": var, "correction": 1}
    return n.moments(x, **options), n.standardize(x, **options)


def _in_blocks(n, x, r):
    """The only block is a short one."""
    options = {"dtype": "int8", "dynamic_scale": 16, "scale_dtype": "float8_e8m0fnu"}
    y, total, scales = n.add_rms_norm(x, r, **options)
    return y, total, scales.astype("float32") if hasattr(scales, "astype") else scales.float()


def _dynamic_tanh(n, alpha, w, b):
    return [n.post.multiply(alpha), n.post.tanh(), n.post.multiply(w), n.post.add(b)]


def _elementwise_by_hand(n, dy, x, alpha, w, b):
    steps = _dynamic_tanh(n, alpha, w, b)
    return n.elementwise_backward(dy, x, steps, return_operand_grads=True)


def _elementwise_in_place(n, x, w):
    h = x * 2
    n.elementwise(h, [n.post.multiply(w)], out=h)
    return h


def _guarded(v, divisor, mask):
    """The branch that is not taken divides by zero."""
    xp = v.__array_namespace__()
    return xp.where(mask, xp.sin(v / divisor) ** 2, 0.5 * v)


def _response(n, x, w, alpha, mask):
    """Reductions over two sets of axes, with a built-in function among them."""
    xp = array_namespace(x)
    size = xp.linalg.vector_norm(x, axis=1, keepdims=True)
    y = x * w * size / (xp.mean(size, axis=-1, keepdims=True) + 0.5)
    return xp.where(mask, n.rms_norm(y) * xp.exp(alpha), 0.0), xp.max(y, axis=1) / xp.std(x, axis=1)


def _fused(n, x, w, alpha, mask):
    return n.fuse(functools.partial(_response, n))(x, w, alpha, mask)


_IMMUTABLE = {"jax": "cannot be written in place"}
_WRITES = {
    **_IMMUTABLE,
    # What was traced without seeing a derivative has a copy in place of `out`.
    "decomposed": "derivative for aten::copy is not implemented",
    "recorded": None,
    "compiled dual": None,
    "no derivative": None,
    "": "out must be None while an argument requires grad",
}
_OVERWRITTEN = dict.fromkeys(["make_fx", "export"], "modified by an inplace operation")
NAN = object()
"""In place of an error, where forward mode cannot know that a tangent will be used."""
_UNDEFINED = {"no derivative": None, "forward mode": NAN, "": "with dynamic_scale"}

ROWS = {
    "layer_norm": Row(lambda n, x, w, b: n.layer_norm(x, w, b, return_stats=True)),
    "rms_norm": Row(lambda n, x, cw: n.rms_norm(x, cw, axis=1, weight_offset=1.0)),
    "group_norm": Row(lambda n, x, cw, cb: n.group_norm(x, 2, cw, cb, post="silu")),
    "instance_norm": Row(lambda n, x, cb: n.instance_norm(x, bias=cb)),
    "l2_normalize": Row(lambda n, x: n.l2_normalize(x, return_norm=True)),
    "add_layer_norm": Row(lambda n, x, r, w, b: n.add_layer_norm(x, r, w, b)),
    "statistics": Row(
        lambda n, holed, mask: (
            n.moments(holed, axis=(1, 2), correction=1, skip_nan=True),
            n.l2_norm(holed, axis=None, where=mask),
        )
    ),
    "skip_nan": Row(_skipping),
    "summary": Row(_summarized, (0,)),
    "weights": Row(_weighted),
    "given statistics": Row(lambda n, x, cw, mean, var: n.batch_norm(x, cw, mean=mean, var=var)),
    "running": Row(
        _running,
        (1, 2),
        _IMMUTABLE | {"func.grad": "mutate a captured", "func.jvp": "mutate a captured"},
    ),
    "steps": Row(
        lambda n, x, z, scale, b: n.rms_norm(
            x, pre=n.post.gate(z), post=[n.post.modulate(scale, b), n.post.tanh()]
        )
    ),
    "mask": Row(
        lambda n, holed, w, divisor, mask: n.layer_norm(
            holed, w, where=mask, post=n.post.divide(divisor)
        )
    ),
    "function": Row(
        lambda n, x, w, divisor, mask: n.layer_norm(
            x, w, post=n.post.function(_guarded, divisor, mask)
        )
    ),
    "callable": Row(
        lambda n, x, scale, b: n.rms_norm(x, pre=lambda v: scale * v - b / (2 + v * v))
    ),
    "out": Row(_into_out, errors=_WRITES),
    "in place": Row(_in_place, errors=_OVERWRITTEN | _WRITES),
    "beside scales": Row(_scaled, (0, 4)),
    "through scales": Row(_scaled, (0,), _UNDEFINED),
    "gated residual": Row(
        lambda n, x, r, scale, w, b: n.add_layer_norm(
            x, r, pre=n.post.multiply(scale), post=n.post.modulate(w, b)
        )
    ),
    "dropout": Row(
        lambda n, x, r, w: n.add_rms_norm(
            x, r, w, pre=n.post.dropout(0.25, 2**64 - 3), post=n.post.dropout(0.5, 7)
        )
    ),
    "rotate": Row(
        lambda n, x, w, cos, sin, b: n.rms_norm(x, w, post=[n.post.rotate(cos, sin), n.post.add(b)])
    ),
    "block format": Row(_in_blocks, (0, 2)),
    "backward": Row(_by_hand),
    "elementwise": Row(
        lambda n, x, z, alpha, w, b: n.elementwise(
            x, [*_dynamic_tanh(n, alpha, w, b), n.post.gate(z)]
        )
    ),
    "elementwise in place": Row(_elementwise_in_place, errors=_OVERWRITTEN | _WRITES),
    "elementwise scales": Row(
        lambda n, x, z: n.elementwise(x, [n.post.gate(z)], dtype="int8", dynamic_scale=True),
        (0,),
        _UNDEFINED,
    ),
    "elementwise_backward": Row(_elementwise_by_hand),
    "softmax": Row(
        lambda n, holed, w, z, mask: (
            n.softmax(holed, where=mask, pre=n.post.multiply(w), post=n.post.dropout(0.25, 7)),
            n.logsumexp(z, axis=1),
        )
    ),
    "defined": Row(
        lambda n, x, r, z: (n.log_softmax(x), n.l1_normalize(r, axis=1), n.minmax_scale(z))
    ),
    "data with steps": Row(_with_steps),
    "fused": Row(_fused, fullgraph=False),
}


class _Steps:
    def function(self, f, *operands):
        return np.errstate(all="ignore")(lambda v: f(v, *operands))

    def __getattr__(self, name):
        return lambda *arguments: (name, *arguments)


def _through(step, v):
    return step(v) if callable(step) else reference.apply_steps([step], v)[0] if step else v


class Reference:
    """What the rows use of xnorm's interface, by `reference.Forward` and `Backward`."""

    post = _Steps()

    def fuse(self, function):
        return function

    def __getattr__(self, name):
        def function(x, *arguments, **options):
            if name in defined.REFERENCES:
                return self._defined(name, x, **options)
            names = ["residual"] * name.startswith("add_") + ["num_groups"] * ("group" in name)
            named = dict(zip([*names, "weight", "bias"], arguments, strict=False))
            return self._forward(name.removeprefix("add_"), x, **named, **options)

        return function

    def _defined(self, name, x, pre=None, post=None, **options):
        return _through(post, defined.exact(name, _through(pre, x), **options)[0].astype(float))

    def _forward(
        self, name, x, residual=None, pre=None, post=None, out=None, running=None, **options
    ):
        own = ("return_stats", "return_norm", "momentum", "dtype", "dynamic_scale", "scale_dtype")
        stats, norm, momentum, _, scaled, e8m0 = (options.pop(one, None) for one in own)
        x = _through(pre, x)
        total = None if residual is None else (x := x + residual)
        if callable(post):
            return post(reference.Forward(name, x, **options).y)
        f = reference.Forward(name, x, post=[post] if type(post) is tuple else post, **options)
        y, scales = f.y, abs(f.y).max(-1, keepdims=True) / 127 if scaled else None
        scales = 2 ** np.ceil(np.log2(scales)) if e8m0 else scales
        if out is not None:
            out[...] = y
        if running:
            count = x.size / x.shape[1]
            for old, new in zip(running, (f.mean, f.var * count / (count - 1)), strict=True):
                old += momentum * (f.as_stats(new).astype(float) - old)
        found = (f.mean if f.centered else None, f.var, f.rstd) if stats else ()
        found = (f.norm,) if norm else found
        found = tuple(None if one is None else f.as_stats(one) for one in found)
        parts = [np.rint(y / scales) if scaled else y, total, found or None, scales]
        parts = tuple(part for part in parts if part is not None)
        return parts if len(parts) > 1 else y

    def layer_norm_backward(self, dy, x, weight, bias, *, eps, stats):
        forward = reference.Forward("layer_norm", x, weight=weight, bias=bias, eps=eps)
        b = reference.Backward(forward, dy)
        return b.dx, b.dweight.ravel(), b.dbias.ravel()

    def elementwise(self, x, steps, *, out=None, dtype=None, dynamic_scale=False):
        y = reference.Elementwise(x, steps).y
        if out is not None:
            out[...] = y
        scales = abs(y).max(-1, keepdims=True) / 127
        return (np.rint(y / scales), scales) if dynamic_scale else y

    def elementwise_backward(self, dy, x, steps, *, return_operand_grads):
        """Of Dynamic Tanh alone."""
        (_, alpha), _, (_, w), _ = steps
        t = np.tanh(alpha * x)
        g = dy * w * (1 - t * t)
        return g * alpha, ((g * x).sum()[None], (dy * t).sum((0, 1)), dy.sum((0, 1)))

    def summarize(self, x, *, axis, skip_nan=False, weights=None):
        """Weights lie along axis 1."""
        w = ~np.isnan(x) * (1.0 if weights is None else weights[:, None])
        x, count = np.nan_to_num(x), w.sum(axis, keepdims=True)
        share = w * reference.reciprocal(count)
        mean = (share * x).sum(axis, keepdims=True)
        return count.squeeze(axis), mean.squeeze(axis), (share * (x - mean) ** 2).sum(axis)

    def moments(self, x, *, axis, correction, using=None, pre=None, **options):
        count, mean, var = using or self.summarize(_through(pre, x), axis=axis, **options)
        return mean, var * count / np.maximum(count - correction, 1)

    def standardize(self, x, *, axis=-1, pre=None, post=None, **options):
        x = _through(pre, x)
        mean, var = (np.expand_dims(a, axis) for a in self.moments(x, axis=axis, **options))
        return _through(post, (x - mean) * reference.reciprocal(np.sqrt(var)))

    def l2_norm(self, x, *, axis, where):
        return np.sqrt(np.sum(x * x, axis, where=where))


def direction(name):
    """What a tangent, and the vector of a Hessian's product, hold for this variable."""
    return np.cos(np.arange(VARIABLES[name].size)).reshape(VARIABLES[name].shape)


def _results(row, moved):
    return row.bound(Reference())(*(INPUTS[name] + moved.get(name, False) for name in row.names))


def _slope(function, step):
    """At 0, by a central difference of the fourth order."""
    near, far = (function(k * step) - function(-k * step) for k in (1, 2))
    return (8 * near - far) / (12 * step)


def _gradient(row, name, distance):
    """Of the loss, this far along every variable's direction."""
    base = {one: distance * direction(one) for one in row.variables}

    def by(unit):
        def loss(step):
            return row.loss(_results(row, base | {name: base[name] + step * unit}), np.sin)

        return (loss(1e-5) - loss(-1e-5)) / 2e-5

    units = np.eye(base[name].size).reshape(-1, *base[name].shape)
    return np.reshape([by(unit) for unit in units], base[name].shape)


@functools.cache
def expected(row, kind):
    """The results, the loss's gradients, its tangent, or its Hessian's product with `direction`."""
    if kind == "results":
        return _results(row, {})
    if kind == "gradients":
        return [_gradient(row, name, 0.0) for name in row.variables]
    if kind == "tangent":
        pairs = zip(row.variables, expected(row, "gradients"), strict=True)
        return [sum((gradient * direction(name)).sum() for name, gradient in pairs)]
    assert kind == "second"
    return [_slope(functools.partial(_gradient, row, name), 2e-3) for name in row.variables]


def check(row, way):
    """One cell. A way gives NumPy arrays by the kinds of `expected`, and has `names`."""
    words = next((text for key, text in row.errors.items() if key in (*way.names, "")), None)
    if words is NAN:
        assert np.isnan(way(row)["tangent"]).all()
        return
    if words:
        with pytest.raises(Exception, match=words):
            way(row)
        return
    found = way(row)
    assert "results" in found
    for kind, arrays in found.items():
        for actual, wanted in zip(arrays, expected(row, kind), strict=True):
            assert actual.shape == wanted.shape, kind
            # Differences are good to about 1e-6, and float32 to 1e-5 of the largest term.
            slack = (5e-5 if actual.dtype == np.float32 else 5e-6) * (1 + abs(wanted).max())
            np.testing.assert_allclose(
                actual, wanted.astype(float), rtol=0, atol=slack, equal_nan=False, err_msg=kind
            )


def way(table, name, *kinds):
    """Enter a way in a table, with the names by which a row's `errors` can speak of it."""

    def enter(run):
        run.names = (name, *kinds)
        table[name] = run
        return run

    return enter
