"""A built-in call as a graph gives what its own kernels give."""

import numpy as np
import pytest

import xnorm
from xnorm import _libraries, post
from xnorm._api import binding
from xnorm._core import call_graph, graph_plan
from xnorm._libraries import numpy as library

rng = np.random.default_rng(0)
X, DY, R = rng.standard_normal((3, 4, 6, 5))
W, B, C = *rng.standard_normal((2, 5)), rng.standard_normal(6)
MASK = (rng.random(X.shape) < 0.7) & (np.arange(6) > 0)[:, None]
HIDDEN = np.where(MASK, X, np.nan)
WEIGHTS = np.array([0.0, 1.0, 2.5, 0.5, 3.0])
STEPS = {"pre": [post.multiply(W), "tanh"], "post": [post.dropout(0.3, 7), post.add(R), "silu"]}
GIVEN = {"mean": C, "var": C * C}
FIXED = {"fixed_mean": C, "fixed_var": C * C}
OPERANDS = {"return_operand_grads": True}

CALLS = {
    "layer_norm": lambda: xnorm.layer_norm(X, W, B, weight_offset=1, return_stats=True, **STEPS),
    "masked": lambda: xnorm.rms_norm(HIDDEN, W, where=MASK, return_stats=True),
    "groups": lambda: xnorm.group_norm(X, 2, C, C, return_stats=True),
    "given": lambda: xnorm.batch_norm(X, C, **GIVEN, return_stats=True),
    "add": lambda: xnorm.add_rms_norm(X.astype("f"), R, W, pre="relu", dtype="d"),
    "l2": lambda: xnorm.l2_normalize(X, axis=(0, 2), return_norm=True),
    "one element": lambda: xnorm.layer_norm(X[..., :1], None, B[:1], return_stats=True),
    "elementwise": lambda: xnorm.elementwise(X, STEPS["post"]),
    "moments": lambda: xnorm.moments(HIDDEN, skip_nan=True, correction=2, weights=WEIGHTS),
    "summarize": lambda: xnorm.summarize(X, axis=1),
    "l2_norm": lambda: xnorm.l2_norm(HIDDEN, where=MASK),
    "scores": lambda: xnorm.standardize(HIDDEN, skip_nan=True, correction=2),
    "weighted": lambda: xnorm.standardize(X, where=MASK, weights=WEIGHTS, correction=1),
    "using": lambda: xnorm.standardize(X, using=SUMMARY, correction=2),
    "backward": lambda: xnorm.layer_norm_backward(
        DY, HIDDEN, W, B, where=MASK, dresidual=R, **STEPS, **OPERANDS
    ),
    "groups backward": lambda: xnorm.group_norm_backward(DY, X, 3, C, C),
    "given backward": lambda: xnorm.batch_norm_backward(DY, X, C, C, **FIXED, post="gelu"),
    "l2 backward": lambda: xnorm.l2_normalize_backward(DY, X, eps=2.0),
}
SUMMARY = xnorm.Summary(MASK.sum(-1) * 1.0, X.mean(-1), X.var(-1))


@pytest.mark.thorough
@pytest.mark.parametrize("name", CALLS)
def test_a_graph_gives_what_the_kernels_give(name, monkeypatch):
    seen, dispatch = [], binding.dispatch
    monkeypatch.setattr(binding, "dispatch", lambda *call: seen.append(call) or dispatch(*call))
    CALLS[name]()
    ((function, options, arrays, scalars),) = seen
    request = binding.Request(function, **dict(options))
    plan, _ = _libraries.planned("numpy", request, given := request.by_name(arrays))
    call = _libraries.checked(request, given)
    assert call_graph.obstacle(call) is None
    graph = call_graph.function_of(call)
    slots = (*[given[name] for name in graph.inputs], *[None] * len(graph.outputs))
    found = graph_plan.find(library, graph, library.describe(slots))
    results = found.outputs(slots, scalars + graph.schedule.counts)
    for got, want in zip(results, plan.outputs(arrays, scalars), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-13, strict=True)
