"""Functions for `xnorm.fuse` that any library can also run as they are, with their shapes."""

from array_api_compat import array_namespace


def bias_norm(x, bias, log_scale):
    xp = array_namespace(x)
    return x * xp.exp(log_scale) / xp.sqrt(xp.mean((x - bias) ** 2, axis=-1, keepdims=True))


def response_norm(x, weight):
    """It reduces over one axis, and then the result over another."""
    xp = array_namespace(x)
    lengths = xp.linalg.vector_norm(x, axis=1, keepdims=True)
    return x + weight * x * lengths / (xp.mean(lengths, axis=2, keepdims=True) + 1e-6)


def regrouped(x, weight):
    """It splits an axis, and joins the parts in another order."""
    xp = array_namespace(x)
    groups = xp.reshape(x * weight, (*x.shape[:2], 2, 3))
    spread = xp.std(groups, axis=(1, 3), keepdims=True)
    scores = (groups - xp.max(groups, axis=(1, 3), keepdims=True)) / spread
    return xp.reshape(xp.permute_dims(scores, (0, 1, 3, 2)), x.shape)


def entropy(x):
    """Each reduction waits for the one before, and the result is one number."""
    xp = array_namespace(x)
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    shares = powers / xp.sum(powers, axis=-1, keepdims=True)
    return -xp.sum(shares * xp.log(shares))


SHAPE = (4, 5, 6)
SHAPES = {
    bias_norm: [SHAPE, (6,), ()],
    response_norm: [SHAPE, (6,)],
    regrouped: [SHAPE, (6,)],
    entropy: [SHAPE],
}
