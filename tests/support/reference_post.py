"""Each step's value and derivative in float64 NumPy, sharing no code with the package.

A step is written as a tuple, `(name, *arguments)`. A last dictionary holds its keywords.
"""

import math

import numpy as np

from xnorm import post

erfc = np.vectorize(math.erfc, otypes=[float])


def times(v, gate):
    """v * gate, for a gate that falls to zero faster than v grows."""
    return np.where(gate == 0, 0.0, v * gate)


def logistic(v):
    return 1 / (1 + np.exp(-v))


def sech_squared(v):
    return 1 / np.cosh(v) ** 2


def mish(v):
    soft = np.logaddexp(0, v)
    return times(v, np.tanh(soft)), np.tanh(soft) + times(v, sech_squared(soft) * logistic(v))


def gelu(v):
    cdf = erfc(-v / math.sqrt(2)) / 2
    return times(v, cdf), cdf + times(v, np.exp(-v * v / 2) / math.sqrt(2 * math.pi))


def gelu_tanh(v):
    c = math.sqrt(2 / math.pi)
    u, du = c * (v + 0.044715 * v**3), c * (1 + 3 * 0.044715 * v**2)
    gate = (1 + np.tanh(u)) / 2
    return times(v, gate), gate + times(v * du, sech_squared(u) / 2)


def relu(v, slope=0):
    return np.where(v <= 0, times(v, slope), v), np.where(v <= 0, slope, 1)


def elu(v, alpha=1):
    return np.where(v > 0, v, alpha * np.expm1(v)), np.where(v > 0, 1, alpha * np.exp(v))


def silu(v, beta=1):
    z = beta * v
    return times(v, logistic(z)), logistic(z) + times(z, sech_squared(z / 2) / 4)


def softplus(v, beta=1):
    z = beta * v
    return np.where(z > 50, v, np.logaddexp(0, z) / beta), logistic(z)


def hardsigmoid(v, alpha=1 / 6, beta=0.5):
    u = alpha * v + beta
    return np.clip(u, 0, 1), np.where((u > 0) & (u < 1), alpha, 0)


def hardswish(v, alpha=1 / 6, beta=0.5):
    gate, slope = hardsigmoid(v, alpha, beta)
    return times(v, gate), np.where(np.isnan(v), 1, gate + times(v, slope))


def clip(v, low, high):
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    return np.clip(v, low, high), (low <= v) & (v <= high)


def power(v, exponent):
    # With a single exponent NumPy may take a square root instead, which differs at -0 and -inf.
    exponent = np.full(v.shape, exponent, float)
    # Long double keeps the power from overflowing before the exponent scales it down.
    slope = times(v.astype(np.longdouble) ** (exponent.astype(np.longdouble) - 1), exponent)
    return v**exponent, slope.astype(float)


def gate(v, operand, activation="silu"):
    opening = STEPS[activation](operand)[0]
    return v * opening, opening


def threefry(key, counter):
    """The two words of Threefry-2x32 with 20 rounds, for a 64-bit key and 64-bit counters."""
    key, counter, word = int(key), np.asarray(counter, np.uint64), 2**32
    keys = [key % word, key // word]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (counter % word + keys[0]) % word, (counter // word + keys[1]) % word
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = (a + b) % word
            b = (b << bits | b >> (32 - bits)) % word ^ a
        a, b = (a + keys[group % 3]) % word, (b + keys[(group + 1) % 3] + group) % word
    return a, b


def dropped(shape, p, seed, start=0):
    """The mask of an array whose first element has the index `start`."""
    index = np.arange(start, start + math.prod(shape), dtype=np.uint64)
    a, b = threefry(np.asarray(seed).item() % 2**64, index // 4)
    words = np.where(index % 4 < 2, a, b)
    words = np.where(index % 2, words % 2**16 * 2**16 + words // 2**16, words)
    return ((words >> 8) * 2.0**-24 < p).reshape(shape)


def dropout(v, p, seed):
    mask = dropped(v.shape, p, seed)
    return np.where(mask, 0, v / (1 - p)), np.where(mask, 0, 1 / (1 - p))


def rotate(v, cos, sin, interleaved=False, width=None):
    """Each result depends on two elements, so there is no slope."""
    width = v.shape[-1] if width is None else width
    half = width // 2
    a, b = np.s_[0:width:2, 1:width:2] if interleaved else np.s_[:half, half:width]
    at_a, at_b = ((..., part if cos.shape[-1] == width else np.s_[:]) for part in (a, b))
    y = v.copy()
    y[..., a] = v[..., a] * cos[at_a] - v[..., b] * sin[at_a]
    y[..., b] = v[..., b] * cos[at_b] + v[..., a] * sin[at_b]
    return y, np.nan


STEPS = {
    "abs": lambda v: (np.abs(v), np.nan_to_num(np.sign(v))),
    "exp": lambda v: (np.exp(v), np.exp(v)),
    "log": lambda v: (np.log(v), 1 / v),
    "sqrt": lambda v: (np.sqrt(v), 1 / (2 * np.sqrt(v))),
    "square": lambda v: (v**2, 2 * v),
    "tanh": lambda v: (np.tanh(v), sech_squared(v)),
    "sigmoid": lambda v: (logistic(v), sech_squared(v / 2) / 4),
    "mish": mish,
    "round": lambda v: (np.rint(v), 0),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "elu": elu,
    "silu": silu,
    "softplus": softplus,
    "hardsigmoid": hardsigmoid,
    "hardswish": hardswish,
    "clip": clip,
    "linear": lambda v, alpha, beta: (alpha * v + beta, alpha),
    "pow": power,
    "add": lambda v, c, scale=1: (v + scale * c, 1),
    "subtract": lambda v, c: (v - c, 1),
    "multiply": lambda v, c: (v * c, c),
    "divide": lambda v, c: (v / c, 1 / c),
    "maximum": lambda v, c: (np.maximum(v, c), 1 - (v < c) - (v == c) / 2),
    "minimum": lambda v, c: (np.minimum(v, c), 1 - (v > c) - (v == c) / 2),
    "greater": lambda v, c: (v > c, 0),
    "greater_equal": lambda v, c: (v >= c, 0),
    "less": lambda v, c: (v < c, 0),
    "less_equal": lambda v, c: (v <= c, 0),
    "equal": lambda v, c: (v == c, 0),
    "not_equal": lambda v, c: (v != c, 0),
    "where": lambda v, condition, other: (np.where(condition, v, other), condition != 0),
    "modulate": lambda v, scale, shift: (v * (1 + scale) + shift, 1 + scale),
    "gate": gate,
    "dropout": dropout,
    "rotate": rotate,
}


def parts(step):
    """A step's name, arguments and keywords."""
    name, *arguments = step
    keywords = arguments.pop() if arguments and isinstance(arguments[-1], dict) else {}
    return name, arguments, keywords


def apply(steps, v):
    """The value of a chain at v, and its derivative there."""
    v = np.asarray(v, np.float64)
    derivative = np.ones_like(v)
    with np.errstate(all="ignore"):
        for name, arguments, keywords in map(parts, steps):
            wide = [
                a if isinstance(a, str | None) else np.asarray(a, np.float64) for a in arguments
            ]
            # A float does not hold every seed.
            v, slope = STEPS[name](v, *(arguments if name == "dropout" else wide), **keywords)
            v, derivative = np.asarray(v, np.float64), derivative * slope
    return v, derivative


def build(steps, convert):
    """The same chain as steps of `xnorm.post`, with `convert` applied to its arrays."""

    def there(argument):
        return convert(argument) if isinstance(argument, np.ndarray) else argument

    return [
        getattr(post, name)(*map(there, arguments), **keywords)
        for name, arguments, keywords in map(parts, steps)
    ]
