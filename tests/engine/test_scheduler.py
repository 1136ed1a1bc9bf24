"""The scheduler as later users drive it: with two consumers."""

from dataclasses import replace

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.engine.compiler import compile_recipe
from raydata_feed.engine.hosts import InlineHost
from raydata_feed.loading.reading import Reading
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.runtime.starting import host_starter
from raydata_feed.sources.parquet import Parquet
from tests.promises import epochs, numbers, record, write_parquet


def consumer(host, share=None, start=None):
    steps = Reading(lambda: host, share or Share(), timeout=60).epoch(start or Position(), False)
    return (record(batch) for batch, _, _ in steps)


def test_two_consumers_in_step_share_decoding_and_filtering(tmp_path, monkeypatch):
    chunks, original, tested = [], Parquet.read, []
    monkeypatch.setattr(Parquet, "read", lambda self, n: chunks.append(n) or original(self, n))
    feed = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(2000)}, 20))
    feed = feed.filter(lambda row: tested.append(row["n"]) or row["n"] % 3)
    feed = feed.shuffle(window_bytes=4000).batch(50)
    expected = [epochs(feed, rank=rank, world_size=2) for rank in range(2)]
    chunks.clear(), tested.clear()
    host = InlineHost(compile_recipe(feed._recipe))
    steps = list(zip(consumer(host, Share(0, 2)), consumer(host, Share(1, 2)), strict=True))
    assert steps == list(zip(*expected, strict=True))
    assert sorted(chunks) == list(range(100))
    assert len(tested) <= 1.2 * 2000


def test_no_consumer_waits_for_another(tmp_path):
    """Pitfall 14, on one pool: one runs ahead alone, one starts late, one rejoins in mid-epoch."""
    feed = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(2000)}, 20))
    feed = feed.filter(lambda row: row["n"] % 3).shuffle(window_bytes=4000).batch(50)
    expected = [epochs(feed, rank=rank, world_size=2) for rank in range(2)]
    host = host_starter(compile_recipe(feed._recipe), 2, 0, 2**28)()
    try:
        idle = Reading(lambda: host, Share(1, 2), timeout=60).epoch(Position(), False)
        position = [next(idle)[2] for _ in range(10)][-1]
        assert list(consumer(host, Share(0, 2))) == expected[0]
        idle.close()
        assert list(consumer(host, Share(1, 2), position)) == expected[1][10:]
        assert list(consumer(host, Share(1, 2))) == expected[1]
    finally:
        host.close()


@pytest.mark.parametrize("seed", range(5))
def test_block_sizes_never_change_a_batch(seed, monkeypatch):
    feed = numbers(500).shuffle().filter(lambda row: row["n"] % 7)
    feed = feed.map_batches(lambda b: {"n": b["n"] - b["n"].min()}, rows=9).batch(11)
    expected, rng = epochs(feed, 2), np.random.default_rng(seed)
    monkeypatch.setattr(
        "raydata_feed.engine.flow.Pace.record",
        lambda pace, rows, summary: setattr(pace, "rows", int(rng.integers(1, 120))),
    )
    assert epochs(feed, 2) == expected


def test_a_step_after_the_last_filter_is_fused_with_the_batches():
    recipe = numbers(9).map(dict).filter(bool).map(dict).map(dict).batch(2)._recipe
    program = compile_recipe(recipe)
    assert [len(op.steps) for op in (*program.stages[0].operations, *program.assemble)] == [2, 2]
    assert compile_recipe(replace(recipe, steps=recipe.steps[2:])).stages == ()
