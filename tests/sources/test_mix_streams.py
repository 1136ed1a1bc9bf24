"""Each feed of a mix is one endless stream, and a shuffle draws the feeds' turns."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

import raydata_feed as rf
from tests.promises import epochs, numbers, record
from tests.samples import random_mix

FILLER = rf.from_arrays({"n": [-1, -2, -3]})


def shard(number):
    return ({"n": number * 25 + n} for n in range(25))


def values(records):
    return [row["n"] for *_, rows in records for row in rows]


@pytest.fixture(autouse=True)
def many_bookmarks(monkeypatch):
    monkeypatch.setattr("raydata_feed.scheduler.planners.mix._BOOKMARK_PLACES", 16)


@pytest.mark.parametrize("share", [33, 130])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", ["arrays", "generator", "filter", "csv", "mix"])
def test_no_row_is_drawn_twice_before_all_have_been_drawn_once(kind, shuffled, share, tmp_path):
    (tmp_path / "a.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(100)))
    halves = [numbers(50), rf.from_generator(shard, [2, 3])]
    feed = {
        "arrays": numbers(100),
        "generator": rf.from_generator(shard, range(4)),
        "filter": numbers(300).filter(lambda row: row["n"] < 100),
        "csv": rf.read_csv(tmp_path),
        "mix": rf.mix(halves, [1, 1], 14),
    }[kind]
    mixed = rf.mix([feed, FILLER], [share, 7], share + 7)
    drawn = values(epochs((mixed.shuffle() if shuffled else mixed).batch(8), 10))
    drawn = [n for n in drawn if n >= 0]
    assert len(drawn) == 10 * share
    for start in range(0, len(drawn) - 99, 100):
        assert sorted(drawn[start : start + 100]) == list(range(100))


def test_a_mix_of_packed_feeds_gives_every_token_once():
    def packed(first):
        cuts = np.random.default_rng(first).integers(1, 12, 200).cumsum()
        return rf.from_arrays({"ids": np.split(first + np.arange(cuts[-1]), cuts[:-1])})

    feeds = [packed(first).shuffle().pack("ids", 16, pad=-1) for first in (0, 10_000)]
    loader = rf.mix(feeds, [1, 1], 20).batch(5).loader(0)
    tokens = np.concatenate([batch["ids"].ravel() for _ in range(6) for batch in loader])
    assert (tokens >= 0).sum() == len(set(tokens) - {-1}) > 1800


def test_a_generator_is_opened_once_for_all_the_epochs_that_one_pass_serves():
    opened = []

    def rows():
        opened.append(1)
        return ({"n": n} for n in range(5000))

    feed = rf.mix([rf.from_generator(rows, names=["n"], schema={"n": "int64"})], [1], 100)
    assert values(epochs(feed.batch(50), 20)) == list(range(2000))
    assert len(opened) == 1


def test_state_at_an_epochs_end_resumes_without_reading_earlier_epochs():
    calls = []
    feed = rf.mix([numbers(10**6).filter(lambda row: calls.append(1) or True)], [1], 5000).batch(
        500
    )
    loader = feed.loader(0)
    for _ in range(8):
        list(loader)
    state, resumed = loader.state_dict(), feed.loader(0)
    calls.clear()
    resumed.load_state_dict(state)
    assert next(iter(resumed))["n"][0] == 40_000
    assert len(calls) < 20_000


def test_a_long_replay_says_why_it_takes_time(caplog):
    stream = rf.from_generator(lambda: ({"n": np.arange(10**5)} for _ in range(9)), batched=True)
    loader = rf.mix([stream], [1], 300_000).batch(10).loader(0)
    next(iter(loader))
    assert not caplog.text
    next(iter(loader))
    assert "Reading 300,000 rows" in caplog.text and "set_epoch(0)" in caplog.text


def test_epochs_of_one_whole_pass_keep_the_order_of_a_feed_with_no_shuffle():
    feed = rf.mix([numbers(6), FILLER], [2, 1]).batch(9)
    assert [values([epoch]) for epoch in epochs(feed, 3)] == [[0, -1, 1, 2, -2, 3, 4, -3, 5]] * 3


@pytest.mark.parametrize("seed", range(12))
def test_any_way_into_an_epoch_of_a_random_mix_gives_the_rows_of_an_unbroken_run(seed):
    feed, chance = random_mix(seed), random.Random(seed)
    loader, run, states = feed.loader(0), [], []
    for _ in range(3):
        for batch in loader:
            run.append(record(batch))
            states.append((len(run), loader.state_dict()))
        states.append((len(run), loader.state_dict()))
    of_epoch = [[step for step in run if step[0] == epoch] for epoch in range(3)]
    for done, state in chance.sample(states, 3):
        loader = feed.loader(0)
        loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
        assert [record(batch) for _ in range(loader.epoch, 3) for batch in loader] == run[done:]
    loader = feed.loader(0)
    for epoch in (2, 1):
        loader.set_epoch(epoch)
        assert list(map(record, loader)) == of_epoch[epoch]
    loader = feed.loader(0)
    assert [record(next(iter(loader))) for _ in range(2)] == [steps[0] for steps in of_epoch[:2]]
    loader.set_epoch(loader.epoch + 1)
    state, loader = loader.state_dict(), feed.loader(0)
    loader.load_state_dict(state)
    assert list(map(record, loader)) == of_epoch[2]
    assert record(feed.batch_at(run[-1][1], epoch=2)) == run[-1]


@pytest.mark.parametrize("shuffles_each", [False, True])
def test_a_shuffle_draws_the_turns_from_the_seed_and_the_epoch(shuffles_each):
    classes = [rf.from_arrays({"n": [label] * 8}) for label in range(16)]
    first_batches = []
    for seed in range(10):
        feeds = [each.shuffle(seed) for each in classes] if shuffles_each else classes
        mixed = rf.mix(feeds, [1] * 16)
        run = epochs((mixed if shuffles_each else mixed.shuffle(seed)).batch(8), 3)
        first_batches += [frozenset(values([step])) for step in run if step[1] == 0]
        for labels in np.reshape(values(run), (-1, 16)):
            assert sorted(labels) == list(range(16))
    assert len(set(first_batches)) == 30
    counts = Counter(itertools.chain(*first_batches))
    assert len(counts) == 16 and max(counts.values()) < 25


def test_drawn_turns_keep_the_proportions_in_every_stretch():
    feeds = [rf.from_arrays({"n": [label] * 5}) for label in range(3)]
    labels = np.array(values(epochs(rf.mix(feeds, [70, 29, 1], 3000).shuffle().batch(100))))
    for label, share in enumerate([70, 29, 1]):
        counts = np.convolve(labels == label, np.ones(100, int), "valid")
        assert share - 2 <= counts.min() and counts.max() <= share + 2
