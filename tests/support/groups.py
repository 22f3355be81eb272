"""Calls with `by`, seen one group at a time, so that the usual checks can judge them."""

import numpy as np

import xnorm
from tests.support.backends import mapped


def uneven_labels(rng, length, count=5, missing=False):
    """Return unsorted float labels for groups of very unequal size."""
    labels = np.minimum(rng.geometric(0.5, length), count) * 10.0 - 25
    return np.where(rng.random(length) < 0.2, np.nan, labels) if missing else labels


class InGroup:
    """A backend for one group's elements. It computes them amid all of x, by a call with `by`.

    The other groups' dy is 0, so the parameters' gradients are this group's alone.
    """

    def __init__(self, backend, x, labels, cut, place):
        self.backend, self.whole, self.cut, self.place = backend, x, cut, place
        self.groups = xnorm.Groups(labels, axis=cut)
        self.index = (*[slice(None)] * cut, np.flatnonzero(labels == self.groups.labels[place]))
        self.x = x[self.index]

    def call(self, function, *args, **options):
        axes = np.atleast_1d(options["axis"]) % self.x.ndim
        keeps = options.get("keepdims", "return_stats" in options or "return_norm" in options)
        at = self.cut if keeps else self.cut - np.sum(axes < self.cut)
        own = (*[slice(None)] * at, slice(self.place, self.place + 1) if keeps else self.place, ...)
        is_backward = function.endswith("_backward")
        if function == "logsumexp_backward":
            first = args[0] if keeps else np.expand_dims(args[0], at)
            dy = np.zeros_like(first).repeat(len(self.groups.labels), at)
            dy[own] = args[0]
            args = dy, self.whole
        elif is_backward:
            args = self._amid(args[0], 0), self.whole, *args[2:]
        else:
            args = self.whole, *args[1:]
        options |= {n: self._amid(options[n], 1) for n in ("where", "dresidual") if n in options}
        found = self.backend.call(function, *args, by=self.groups, **options)
        if function in ("moments", "l2_norm", "logsumexp"):
            return mapped(lambda statistic: statistic[own], found)
        if isinstance(found, xnorm.Gradients):
            return found._replace(dx=found.dx[self.index])
        if isinstance(found, tuple):
            return found[0][self.index], mapped(lambda statistic: statistic[own], found[1])
        return found[self.index]

    def _amid(self, part, others):
        whole = np.full_like(self.whole, others, part.dtype)
        whole[self.index] = part
        return whole


def each_group(backend, x, labels, cut, most=None):
    count = len(xnorm.Groups(labels).labels)
    return [InGroup(backend, x, labels, cut, place) for place in range(count)[:most]]
