"""The host planner's choices that no result shows."""

import numpy as np
import pytest

import xnorm
from xnorm._core import plan
from xnorm._host.kernel.variant import CachePolicy
from xnorm._host.planning import caching, tables

PLAIN, LATE, PREFETCHING, BYPASSING = CachePolicy
WAYS = (PREFETCHING, PLAIN, BYPASSING)


def choices(trial, *seconds):
    """What a round of calls does, if each way takes this time."""
    made = []
    for _ in range(caching.ROUND):
        made.append(trial.policy())
        trial.record(made[-1], seconds[WAYS.index(made[-1])])
    return made


@pytest.mark.parametrize(
    ("plain", "bypassing", "winner"),
    [(1.2, 0.7, BYPASSING), (0.8, 0.9, PLAIN), (0.99, 0.99, PREFETCHING), (2, 7, PREFETCHING)],
)
def test_a_call_settles_on_the_way_that_was_clearly_quickest(plain, bypassing, winner):
    made = choices(caching.Trial(WAYS), 1, plain, bypassing)
    assert made[0] == PREFETCHING
    assert set(made[4 * caching.RUN :]) == {winner}


def test_the_choice_follows_a_change():
    trial = caching.Trial(WAYS)
    last = [choices(trial, 1, 1, seconds)[-1] for seconds in (0.5, 2, 0.5)]
    assert last == [BYPASSING, PREFETCHING, BYPASSING]


def test_every_way_gives_the_same_bits(monkeypatch):
    seen, record = set(), caching.Trial.record
    monkeypatch.setattr(caching.Trial, "record", lambda *a: seen.add(a[1]) or record(*a))
    plan.forget_all()
    x = np.random.default_rng(0).standard_normal((2100, 1003), np.float32)
    assert len({xnorm.layer_norm(x).tobytes() for _ in range(5 * caching.RUN)}) == 1
    assert seen == set(CachePolicy)


def test_a_new_batch_size_makes_no_table(monkeypatch):
    def call(rows):
        x = np.ones((rows, 40), np.float32)
        return xnorm.layer_norm_backward(x, x, x[0], x[0]).dbias[0]

    plan.forget_all()
    call(3)
    monkeypatch.delattr(tables.Tables, "packed")
    assert [call(rows) for rows in (2, 70, 5000)] == [2, 70, 5000]
