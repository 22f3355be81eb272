"""A call with `by` must give each group what the reference gives it alone. `by` cuts axis 0."""

import numpy as np

import xnorm
from tests.support import defined
from tests.support.bounds import TOLERANCE, assert_within, judge


def members(labels):
    return [labels == label for label in np.unique(labels[labels == labels])]


def check_layer_norm(backend, x, labels, axis=0, backward=True):
    options = {"axis": axis, "eps": 1e-5}
    by = xnorm.Groups(labels, 0)
    y, stats = backend.call("layer_norm", x, by=by, return_stats=True, **options)
    assert np.isnan(y[labels != labels]).all()
    for i, own in enumerate(members(labels)):
        found = y[own], stats._make(field[i : i + 1] for field in stats)
        judge(found, "layer_norm", x[own], return_stats=True, **options)
    if backward:
        dy = np.random.default_rng(1).standard_normal(x.shape).astype(x.dtype)
        found = backend.call("layer_norm_backward", dy, x, by=by, **options)
        assert not found.dx[labels != labels].any()
        for own in members(labels):
            judge(
                found._replace(dx=found.dx[own]), "layer_norm_backward", dy[own], x[own], **options
            )


def check_defined(backend, name, x, labels):
    by, each, tolerance = xnorm.Groups(labels), members(labels), TOLERANCE[x.dtype.name]
    y = backend.call(name, x, axis=0, by=by)
    dy = np.random.default_rng(1).standard_normal(y.shape).astype(x.dtype)
    dx = backend.call(f"{name}_backward", dy, x, axis=0, by=by)
    assert not dx[labels != labels].any()
    for i, own in enumerate(each):
        place = (i, ...) if name == "logsumexp" else own
        wanted, size = defined.exact(name, x[own], axis=0)
        assert_within("y", y[place], wanted, tolerance * size, x.dtype.name)
        wanted, size = defined.exact(name, x[own], dy[place], axis=0)
        slack = tolerance * size + np.finfo(x.dtype).tiny
        assert_within("dx", dx[own], wanted, slack, x.dtype.name)


def check_empty_groups(backend, rng):
    for offsets in [0, 0, 3, 3, 3, 6, 7, 7], [0, 0, 0], [0]:
        x, by = rng.standard_normal((offsets[-1], 2)), xnorm.Groups.from_offsets(offsets)
        found = backend.call("logsumexp", x, axis=0, by=by)
        wanted = [np.logaddexp.reduce(part) for part in np.split(x, offsets)[1:-1]]
        np.testing.assert_allclose(found, np.reshape(wanted, (-1, 2)), rtol=1e-13, strict=True)
        mean, _ = backend.call("moments", x, axis=0, by=by)
        assert (np.isnan(mean).all(1) == (np.diff(offsets) == 0)).all()
        assert backend.call("softmax", x, axis=0, by=by).shape == x.shape
