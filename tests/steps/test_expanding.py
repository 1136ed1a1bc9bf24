"""A step may turn one row into many, and all that follows it keeps the promises."""

import random

import pytest

import raydata_feed as rf
from tests.promises import check_promises, epochs, numbers, read
from tests.steps.expanding import expanded


def copies(row):
    return [{"n": row["n"], "copy": copy} for copy in range(int(row["n"]) % 5)]


def pairs(rows):
    return [(n, copy) for n in range(rows) for copy in range(n % 5)]


def test_rows_come_in_order_with_their_parents_id_and_resume_between_siblings():
    feed = expanded(numbers(20), copies)
    assert feed.num_rows is None and feed.schema == {
        "n": rf.dense("int64"),
        "copy": rf.dense("int64"),
    }
    rows = [
        row for e, *_, rows in check_promises(feed.batch(3), repeats=True) if not e for row in rows
    ]
    assert [(row["id"], row["copy"]) for row in rows] == pairs(20)


def test_siblings_draw_apart_and_repeatably():
    feed = expanded(numbers(20).shuffle(), copies).filter(lambda row: row["copy"] != 1)
    feed = feed.random_map(lambda row, rng: {"own": rng.random(), "global": random.random()})
    rows = [row for *_, rows in check_promises(feed.batch(3), (), repeats=True) for row in rows]
    assert len({row["own"] for row in rows}) == len({row["global"] for row in rows}) == len(rows)


def twice(row):
    return [{**row, "half": half} for half in range(2)]


def as_tokens(row):
    return {"ids": [row["n"]] * (1 + int(row["copy"]))}


FOLLOWERS = {
    "another": lambda feed: expanded(feed, twice).batch(5),
    "groups": lambda feed: feed.map_batches(lambda b: {"n": b["n"].cumsum()}, rows=4).batch(3),
    "a budget": lambda feed: feed.map(as_tokens).batch(budget=7, weight="ids"),
    "buckets": lambda feed: feed.map(as_tokens).batch(3, weight="ids", bucket=True),
    "pack": lambda feed: feed.map(as_tokens).pack("ids", 6).batch(2),
    "mix": lambda feed: rf.mix([feed, feed.map(dict)], [2, 1], 25).batch(4),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_what_follows_keeps_the_promises(name):
    assert check_promises(FOLLOWERS[name](expanded(numbers(14), copies)), (), repeats=True)


def test_a_mix_goes_on_between_siblings_in_its_next_epoch():
    feed = rf.mix([expanded(numbers(20), copies)], [1], 8).batch(3)
    assert [(r["n"], r["copy"]) for *_, rows in epochs(feed, 5) for r in rows] == pairs(20)


def test_shards_may_end_between_siblings(tmp_path):
    expanded(numbers(20), copies).write_recordio(tmp_path, rows_per_shard=7, num_workers=0)
    stored = read(rf.read_recordio(tmp_path))
    assert list(zip(stored["n"], stored["copy"], strict=True)) == pairs(20)


def test_a_shuffle_that_spills_by_row_id_is_refused(tmp_path):
    feed = expanded(rf.from_generator(lambda: [{"n": 3}]).shuffle(full=True), copies)
    with pytest.raises(rf.ArgumentError, match="write the rows first"):
        feed.write_recordio(tmp_path, num_workers=0)


def test_steps_that_go_by_source_rows_must_come_first():
    feed = expanded(numbers(20), copies)
    for refused in (feed.cache, lambda: feed.take(3)):
        with pytest.raises(rf.ArgumentError, match=r"put it before expand\(copies\)"):
            refused()
