"""Running the lines of an `ArrayTrace` by their labels alone, with no reshape and no broadcast."""

import numpy as np
from array_api_compat import array_namespace

from xnorm._graph import shapes
from xnorm._graph.array_tracing import ArrayTrace

_ELEMENTWISE = {
    "rsqrt": lambda v: v**-0.5,
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "silu": lambda v, beta: v / (1 + np.exp(-beta * v)),
    "relu": lambda v, slope: np.where(v > 0, v, slope * v),
    "fma": lambda a, b, c: a * b + c,
}


def traced(f, dialect, *arrays):
    """Return the trace of f, and its results as a tuple."""
    trace = ArrayTrace(dialect)
    found = f(*[trace.argument(f"array{i}", a.shape, a.dtype) for i, a in enumerate(arrays)])
    return trace, found if type(found) is tuple else (found,)


def evaluated(trace, results, arrays):
    """Each value is a float64 array that has one axis for each label of the whole trace."""
    described = trace.described()
    space = sorted({label for one in described.values() for label in one.labels})

    def placed(array, word):
        labels = described[word].labels
        array = np.asarray(array, float).reshape([label.size for label in labels])
        array = array.transpose(np.argsort([label.number for label in labels]).tolist())
        return array.reshape([label.size if label in labels else 1 for label in space])

    given = {f"array{i}": array for i, array in enumerate(arrays)} | trace.outside | trace.numbers
    values = {word: placed(array, word) for word, array in given.items()}
    for i, (operation, literals, words) in enumerate(map(shapes.parsed, trace.lines)):
        a, *rest = [values[word] if word in values else float(word) for word in words]
        name = f"t{i}"
        if operation == "slice":
            y = placed(np.asarray(given[words[0]])[shapes.index_of(literals)], name)
        elif operation in shapes.REDUCTIONS:
            dropped = {*described[words[0]].labels} - {*described[name].labels}
            options = {"axis": tuple(map(space.index, dropped)), "keepdims": True}
            options |= {"ddof": rest[0].item()} if rest else {}
            y = getattr(np, operation, np.linalg.vector_norm)(a, **options)
        elif (operation, literals) == ("astype", ("bool",)):
            y = a != 0
        elif operation in (*shapes.VIEWS, "astype", "like"):
            y = a
        else:
            y = (_ELEMENTWISE.get(operation) or getattr(np, operation))(a, *rest)
        sizes = [label.size if label in described[name].labels else 1 for label in space]
        values[name] = np.broadcast_to(np.asarray(y, float), sizes)
    for result in results:
        own = [space.index(label) for label in described[result.name].labels]
        order = [*own, *(i for i in range(len(space)) if i not in own)]
        yield values[result.name].transpose(order).reshape(result.shape)


def assert_traced_alike(f, dialect, *arrays):
    """The lines give f's shapes, dtypes and values."""
    trace, results = traced(f, dialect, *arrays)
    wanted = found if type(found := f(*arrays)) is tuple else (found,)
    assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in wanted]
    for ours, theirs in zip(evaluated(trace, results, arrays), wanted, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-4, atol=1e-5)


def _softmax(x):
    xp = array_namespace(x)
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def _l1(x):
    xp = array_namespace(x)
    return x / xp.sum(xp.abs(x), axis=-1, keepdims=True)


def _min_max(x):
    xp = array_namespace(x)
    low = xp.min(x, axis=0)
    return (x - low) / (xp.max(x, axis=0) - low)


def _log_counts(x):
    xp = array_namespace(x)
    return xp.log1p(x * 1e4 / xp.sum(x, axis=-1, keepdims=True))


def _bias_norm(x, bias, log_scale):
    xp = array_namespace(x)
    return x * xp.exp(log_scale) / xp.sqrt(xp.mean((x - bias) ** 2, axis=-1, keepdims=True))


def _rms(xp, v):
    return v / xp.sqrt(xp.mean(v * v, axis=-1, keepdims=True) + 1e-6)


def _poly_norm(x, w):
    xp = array_namespace(x)
    return w[0] * _rms(xp, x**3) + w[1] * _rms(xp, x**2) + w[2] * _rms(xp, x)


def _sandwich(x, stream, first, second):
    xp = array_namespace(x)
    total = stream + _rms(xp, x) * first
    return _rms(xp, total) * second, total


def _guidance(x, text):
    xp = array_namespace(x)
    own, wanted = (xp.std(v, axis=(1, 2, 3), keepdims=True) for v in (x, text))
    return 0.7 * x * wanted / own + 0.3 * x


def _evo_norm(x, w, v):
    xp = array_namespace(x)
    groups = xp.reshape(x, (x.shape[0], 8, -1))
    y = groups / xp.sqrt(xp.var(groups, axis=-1, keepdims=True) + 1e-5)
    return w[:, None, None] * xp.reshape(y, x.shape) / (1 + xp.exp(-v[:, None, None] * x))


def _response_norm(x, w, b):
    xp = array_namespace(x)
    length = xp.linalg.vector_norm(x, axis=(1, 2), keepdims=True)
    return x + w * x * length / (xp.mean(length, axis=-1, keepdims=True) + 1e-6) + b


WHOLE_NORMS = {
    "softmax": (_softmax, (3, 5)),
    "L1": (_l1, (3, 5)),
    "min-max": (_min_max, (3, 5)),
    "log counts": (_log_counts, (3, 5)),
    "BiasNorm": (_bias_norm, (3, 5), (5,), ()),
    "PolyNorm": (_poly_norm, (3, 5), (3,)),
    "sandwich": (_sandwich, (5, 5), (5, 5), (5,), (5,)),
    "guidance": (_guidance, (2, 4, 3, 3), (2, 4, 3, 3)),
    "EvoNorm-S0": (_evo_norm, (2, 16, 3, 3), (16,), (16,)),
    "GRN": (_response_norm, (2, 3, 3, 6), (6,), (6,)),
}
"""Functions in the array API, each with the shapes of its arguments."""
