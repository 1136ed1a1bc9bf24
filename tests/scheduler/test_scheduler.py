"""What the scheduler may choose freely, and how a feed is compiled for it."""

from dataclasses import replace

import numpy as np
import pytest

from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.worker import Summary
from tests.promises import epochs, numbers


@pytest.mark.parametrize("seed", range(5))
def test_block_sizes_never_change_a_batch(seed, monkeypatch):
    feed = numbers(500).shuffle().filter(lambda row: row["n"] % 7)
    feed = feed.map_batches(lambda b: {"n": b["n"] - b["n"].min()}, rows=9).batch(11)
    expected, rng = epochs(feed, 2), np.random.default_rng(seed)
    monkeypatch.setattr(
        "raydata_feed.scheduler.block_sizer.BlockSizer.record",
        lambda pace, rows, summary: setattr(pace, "rows", int(rng.integers(1, 120))),
    )
    assert epochs(feed, 2) == expected


def test_a_step_after_the_last_filter_is_fused_with_the_batches():
    recipe = numbers(9).map(dict).filter(bool).map(dict).map(dict).batch(2)._recipe
    program = compile_recipe(recipe)
    assert [len(op.steps) for op in (*program.phases[0].operations, *program.assemble)] == [2, 2]
    assert compile_recipe(replace(recipe, steps=recipe.steps[2:])).phases == ()


def test_the_short_last_block_of_an_epoch_does_not_shrink_the_next():
    pace = BlockSizer(100_000, 10**6, 2**25)
    pace.record(10, Summary(10, 80, seconds=0.005))
    assert pace.rows == 100_000
    pace.record(10, Summary(10, 80, seconds=1))
    assert pace.rows < 10
