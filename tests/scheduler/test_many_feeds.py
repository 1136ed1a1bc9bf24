"""A mix of many feeds gives the rows that its turns say, for work in proportion to the feeds."""

import pickle
from collections import Counter

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.prefetch import PrefetchQueue
from raydata_feed.worker.tasks import Assemble, Transform
from tests.promises import check_promises, numbers
from tests.scheduler.fakes import Bench


def is_kept(row):
    return row["n"] % 4 > 0


def test_each_feed_gives_its_rows_in_its_own_order():
    sizes = [50, 5000, 20_000] * 4
    feeds = [numbers(rows).shuffle(seed) for seed, rows in enumerate(sizes)]
    loader = rf.mix(feeds, sizes).batch(500).loader(0, prefetch_steps=20)
    ids = np.concatenate([batch.row_ids for batch in loader])
    for feed, rows, first in zip(feeds, sizes, np.cumsum([0, *sizes]), strict=False):
        own = ids[(first <= ids) & (ids < first + rows)] - first
        assert np.array_equal(own, feed.batch(rows).batch_at(0).row_ids)


def test_many_feeds_of_unknown_length_keep_the_promises(monkeypatch):
    monkeypatch.setattr("raydata_feed.scheduler.planners.mix._BOOKMARK_PLACES", 16)
    for name in "planners.mix.MANY_FEEDS", "program_state.MANY_FEEDS":
        monkeypatch.setattr(f"raydata_feed.scheduler.{name}", 2)
    feeds = [numbers(8 + 9 * n).filter(is_kept) for n in range(5)]
    feeds.append(rf.mix(feeds[:2], [1, 2], 9))
    feed = rf.mix(feeds, np.arange(1, 7), 130).shuffle().batch(40)
    check_promises(feed, readers=(), rows=130, repeats=True)


def test_a_position_equals_its_copies_whatever_the_order_of_the_jobs():
    feeds = [numbers(200 + 40 * n).filter(is_kept) for n in range(10)]
    feed, runs = rf.mix(feeds, [1] * 10, 2500).shuffle().batch(100), []
    for rng in None, np.random.default_rng(0):
        bench = Bench(feed, rng=rng)
        runs.append(list(bench.steps(bench.open())))
    assert runs[0] == runs[1]
    at = runs[0][-2][1]
    assert at == pickle.loads(pickle.dumps(at)) == Position.from_json(at.to_json())
    assert at.bookmark.feeds != runs[0][0][1].bookmark.feeds


@pytest.mark.parametrize("is_even", [True, False])
def test_the_work_grows_in_proportion_to_the_feeds(is_even, monkeypatch):
    calls, fill = Counter(), PrefetchQueue.fill
    monkeypatch.setattr(PrefetchQueue, "fill", lambda self: calls.update([count]) or fill(self))
    monkeypatch.setattr("raydata_feed.scheduler.block_sizer._BLOCK_SECONDS", 1e9)
    monkeypatch.setattr("raydata_feed.scheduler.block_sizer._REMOTE_SECONDS", 1e9)
    for count in 10, 50:
        weights = [1 if is_even else 1 + n / count for n in range(count)]
        feed = rf.mix([numbers(600).filter(is_kept)] * count, weights, 250 * count)
        bench = Bench(feed.shuffle().batch(16))
        assert len(bench.ids(bench.open())) == -(-250 * count // 16)
        assert bench.count(Transform) <= 4 * count and bench.count(Assemble) < 25
    assert calls[50] < 6 * calls[10]


def test_every_feed_is_read_ahead_of_an_idle_consumer():
    inner = rf.mix([numbers(5000).filter(is_kept)] * 2, [1, 1], 5000)
    bench = Bench(rf.mix([inner, numbers(5000).filter(is_kept)], [1, 1], 5000).batch(4))
    cursor = bench.open()
    bench.next(cursor)
    bench.settle()
    started = len(bench.pool.started)
    for queue in cursor.prefetch_queues():
        if not queue.on_demand:
            queue.fill()
    bench.settle()
    assert len(bench.pool.started) == started > 3 * bench.pool.depth
