"""The host planner's choices that no result shows."""

from statistics import mode

import numpy as np
import pytest

import xnorm
from xnorm._core import plan
from xnorm._host.kernel.variant import CachePolicy
from xnorm._host.planning import caching, tables

PLAIN, LATE, PREFETCHING, BYPASSING = CachePolicy
WAYS = (PREFETCHING, PLAIN, BYPASSING)


def choices(trial, *seconds, drift=1.0):
    """What some hundreds of calls do, if each way takes this time."""
    made = []
    for number in range(5 * caching.REST):
        made.append(trial.policy())
        trial.record(made[-1], seconds[WAYS.index(made[-1])] * drift**number)
    return made


@pytest.mark.parametrize(
    ("plain", "bypassing", "winner"),
    [(1.2, 0.7, BYPASSING), (0.8, 0.9, PLAIN), (0.99, 0.99, PREFETCHING), (2, 7, PREFETCHING)],
)
def test_a_call_settles_on_the_way_that_was_clearly_quickest(plain, bypassing, winner):
    made = choices(caching.Trial(WAYS), 1, plain, bypassing)
    assert made[0] == PREFETCHING
    assert made[6 * caching.RUN :].count(winner) > 0.9 * len(made[6 * caching.RUN :])


def test_a_machine_that_speeds_up_does_not_favour_the_last_way():
    assert mode(choices(caching.Trial(WAYS), 1, 1.1, 1.1, drift=0.98)) == PREFETCHING


def test_the_choice_follows_a_change():
    trial = caching.Trial(WAYS)
    last = [mode(choices(trial, 1, 1, seconds)[-100:]) for seconds in (0.5, 2, 0.5)]
    assert last == [BYPASSING, PREFETCHING, BYPASSING]


def test_every_way_gives_the_same_bits(monkeypatch):
    seen, record = set(), caching.Trial.record
    monkeypatch.setattr(caching.Trial, "record", lambda *a: seen.add(a[1]) or record(*a))
    plan.forget_all()
    x = np.random.default_rng(0).standard_normal((2100, 1003), np.float32)
    assert len({xnorm.layer_norm(x).tobytes() for _ in range(6 * caching.RUN)}) == 1
    assert seen == set(CachePolicy)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("width", [32, 1280])
@pytest.mark.parametrize("offset", [0, 1, 5])
def test_a_weight_that_is_copied_gives_the_bits_of_one_that_is_not(
    monkeypatch, rng, dtype, width, offset
):
    copied, realigned = set(), caching.realigned

    def watched(*arguments):
        copied.update(name for name, *_ in realigned(*arguments))
        return realigned(*arguments)

    monkeypatch.setattr(caching, "realigned", watched)
    plan.forget_all()
    x, dy = rng.standard_normal((2, caching.REREAD, width)).astype(dtype)
    weight, bias = rng.standard_normal((2, width + offset)).astype(dtype)[:, offset:]
    out = np.empty(x.size + offset, dtype)[offset:].reshape(x.shape)
    few = xnorm.layer_norm(x[:9], weight, bias), xnorm.layer_norm_backward(dy[:9], x[:9], weight).dx
    assert not copied
    assert xnorm.layer_norm(x, weight, bias, out=out)[:9].tobytes() == few[0].tobytes()
    assert xnorm.layer_norm_backward(dy, x, weight).dx[:9].tobytes() == few[1].tobytes()
    assert copied == {"weight", "bias"}


def test_a_new_batch_size_makes_no_table(monkeypatch):
    def call(rows):
        x = np.ones((rows, 40), np.float32)
        return xnorm.layer_norm_backward(x, x, x[0], x[0]).dbias[0]

    plan.forget_all()
    call(3)
    monkeypatch.delattr(tables.Tables, "packed")
    assert [call(rows) for rows in (2, 70, 5000)] == [2, 70, 5000]
