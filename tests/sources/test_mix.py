import itertools
import json
import random

import numpy as np
import pytest

import raydata_feed as rf
from tests.promises import check_promises, epochs, ids_of, numbers, read, record
from tests.samples import sources_of_tokens, tokens


def between(start, stop):
    return rf.from_arrays({"n": np.arange(start, stop)})


def noisy(row, rng):
    return {**row, "noise": rng.random(), "global": random.random()}


def column(records, name="n", epoch=0):
    return [row[name] for at, *_, rows in records if at == epoch for row in rows]


def test_the_proportions_hold_in_every_stretch():
    feed = rf.mix([between(0, 900), between(1000, 1100), between(2000, 2007)], [6, 3, 1], 3000)
    assert feed.num_rows == 3000 and len(feed.batch(20).loader(0)) == 150
    sources = np.array(read(feed)["n"]) // 1000
    for source, share in enumerate([12, 6, 2]):
        counts = np.convolve(sources == source, np.ones(20, int), "valid")
        assert share - 1 <= counts.min() and counts.max() <= share + 1


def test_by_default_an_epoch_has_the_feeds_rows_and_ids_run_through_them():
    feed = rf.mix([between(0, 4), between(10, 12)], [2, 1])
    batch = feed.batch(9).batch_at(0)
    assert batch["n"].tolist() == [0, 10, 1, 2, 11, 3]
    assert batch.row_ids.tolist() == [0, 4, 1, 2, 5, 3]


@pytest.mark.parametrize("small", ["arrays", "shuffled", "generator", "cached"])
@pytest.mark.parametrize("before", [True, False])
def test_a_small_feed_repeats_in_a_fresh_order_with_fresh_draws(small, before):
    feed = {
        "arrays": numbers(12),
        "shuffled": numbers(12).shuffle(),
        "generator": rf.from_generator(lambda: ({"n": n} for n in range(12))),
        "cached": numbers(12).map(dict).cache(),
    }[small]
    feeds = [between(100, 300), feed]
    if before:
        mixed = rf.mix([each.random_map(noisy) for each in feeds], [1, 1], 120)
    else:
        mixed = rf.mix(feeds, [1, 1], 120).random_map(noisy)
    records = epochs(mixed.batch(16), 2)
    for epoch in range(2):
        passes = np.reshape([n for n in column(records, epoch=epoch) if n < 100], (5, 12)).tolist()
        assert all(sorted(order) == list(range(12)) for order in passes)
        assert len(set(map(tuple, passes))) == 5
    for name in ("noise", "global"):
        assert len({*column(records, name), *column(records, name, 1)}) == 240


@pytest.fixture
def feeds(tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.scheduler.planners.mix._BOOKMARK_PLACES", 16)
    monkeypatch.setattr("raydata_feed.scheduler.planners.mix._PLANNED_AT_ONCE", 50)
    return sources_of_tokens(tmp_path, 50)


def test_a_mix_of_all_kinds_of_source_keeps_the_promises(feeds):
    few = tokens([1, 2, 3, 4]).filter(lambda row: row["n"] != 2).map_batches(dict, 2)
    parts = [each.random_map(noisy) for each in (*feeds.values(), few)]
    check_promises(rf.mix(parts, [1, 2, 3, 7, 2], 130).batch(13), rows=130, repeats=True)


@pytest.mark.parametrize(
    "shape", ["steps", "budget", "pack after", "pack before", "nested", "named"]
)
def test_mix_composes_with_the_other_steps(feeds, shape):
    parts = [feeds["shards"], feeds["generator"]]
    mixed = rf.mix(parts, [1, 2], 90)
    feed = {
        "steps": mixed.random_map(noisy)
        .map_batches(lambda b: {**b, "n": b["n"][::-1]}, 7)
        .batch(9),
        "budget": mixed.batch(budget=60, weight="ids", bucket=True),
        "pack after": mixed.shuffle(window_bytes=2**14).pack("ids", 8).batch(8),
        "pack before": rf.mix([each.pack("ids", 16) for each in parts], [2, 1], 60).batch(7),
        "nested": rf.mix([rf.mix(parts, [1, 1], 21), feeds["arrays"]], [2, 1], 90).batch(9),
        "named": rf.mix(dict(zip("ba", parts, strict=True)), {"a": 1, "b": 2}, 93)
        .shuffle(window_bytes=2**14)
        .batch(9, drop_last=True),
    }[shape]
    assert len(check_promises(feed, (2,) * (shape == "pack before"), repeats=True)) > 16


def test_a_rank_runs_the_feeds_functions_on_its_own_rows():
    calls = []
    counted = numbers(400).map(lambda row: calls.append(1) or row)
    epochs(rf.mix([counted, between(0, 400)], [1, 1]).batch(16), rank=1, world_size=4)
    assert len(calls) == 100 + 32  # And on those of the probe.


def test_state_is_small_and_a_late_resume_reads_little():
    calls = []
    part = numbers(50_000).shuffle().filter(lambda row: calls.append(1) or row["n"] % 2)
    feed = rf.mix([part.subset(range(n, 50_000, 20)) for n in range(1, 20, 2)], [1] * 10, 20_000)
    loader = feed.batch(100).loader(0)
    steps = [(json.dumps(loader.state_dict()), batch["n"].tolist()) for batch in loader]
    assert max(len(state) for state, _ in steps) < 500 + 150 * 10
    calls.clear()
    loader = feed.batch(100).loader(0)
    loader.load_state_dict(json.loads(steps[180][0]))
    assert next(iter(loader))["n"].tolist() == steps[181][1]
    assert len(calls) < 12_000


def test_state_of_another_mix_names_what_differs():
    one, other = numbers(5), numbers(6)
    state = rf.mix([one, other], [1, 1], 8).batch(2).loader(0).state_dict()
    for feeds, weights, message in (
        ([one, other.shuffle()], [1, 1], r"another feed: feed 1 \(digests"),
        (
            [one, other],
            [3, 1],
            r"mix is rows=8 shares=\[6, 2\] here but was rows=8 shares=\[4, 4\]",
        ),
    ):
        with pytest.raises(rf.StateError, match=message):
            rf.mix(feeds, weights, 8).batch(2).loader(0).load_state_dict(state)
    loader = rf.mix([one, other], [1, 1], 8).batch(2).loader(0)
    for bookmark in ([], [0], [0, [1]], [0, [0, -1, 0]], [9, [0, 0, 0]], "x"):
        with pytest.raises(rf.StateError, match="bookmark"):
            loader.load_state_dict({**state, "bookmark": bookmark})


def test_schemas_that_disagree_are_named():
    other = rf.from_arrays({"n": [0.5], "extra": ["a"]})
    message = r"""feed 0, from_arrays.* and feed 1.*'n' is rf.dense\("int64"\) in the first and rf.dense\("float64"\) in the second; 'extra' is missing"""  # noqa: E501
    with pytest.raises(rf.SchemaError, match=message):
        rf.mix([numbers(3), other], [1, 1])
    with pytest.raises(rf.SchemaError, match=message):
        epochs(rf.mix([numbers(3), other.map(dict)], [1, 1]).batch(2))
    swapped = [rf.from_arrays({"a": [1], "b": ["x"]}), rf.from_arrays({"b": ["y"], "a": [2]})]
    assert read(rf.mix(swapped, [1, 1])) == {"a": [1, 2], "b": ["x", "y"]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: rf.mix([f, f], [1]), "for each of the 2 feeds"),
        (lambda f: rf.mix([f, f], [0, 0]), "not all 0"),
        (lambda f: rf.mix([f, f], [1, -1]), "from 0 up"),
        (lambda f: rf.mix([f, f], [1, float("nan")]), "from 0 up"),
        (lambda f: rf.mix([], []), "one or more feeds"),
        (lambda f: rf.mix([f.batch(2)], [1]), "put mix before it"),
        (lambda f: rf.mix([f, f.filter(bool)], [1, 1]), r"needs rows=.*filter\(bool\)"),
        (lambda f: rf.mix([f, f.take(0)], [1, 1]), "feed 1, .* has no row"),
        (lambda f: read(rf.mix([f, f.filter(lambda row: 0)], [1, 1], 4)), "feed 1, .* has no row"),
        (lambda f: rf.mix([f], [1]).take(2), "rows="),
        (lambda f: rf.mix([f], [1]).subset([2]), "on a feed of the mix"),
        (lambda f: rf.mix([f.shuffle()], [1]).shuffle(), "shuffled already"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(make, message):
    with pytest.raises(rf.ArgumentError, match=message):
        make(numbers(5))


def test_errors_name_the_feed_and_its_row():
    feed = rf.mix([numbers(5), between(10, 15)], [1, 1]).map(
        lambda row: {"n": 1 // int(row["n"] - 13)}
    )
    with pytest.raises(ZeroDivisionError, match="row 3 of feed 1 of the mix"):
        epochs(feed.batch(2))


def test_the_parts_of_a_split_share_no_row_and_a_mix_can_be_written(tmp_path):
    train, test = rf.mix([numbers(80), between(100, 110)], [1, 1], 200).split([0.8, 0.2])
    assert (train.num_rows, test.num_rows) == (160, 40)
    assert not set(read(train)["n"]) & set(read(test)["n"])
    train.select("n").write_recordio(tmp_path, num_workers=0, rows_per_shard=30)
    assert read(rf.read_recordio(tmp_path)) == read(train)


def test_a_mix_within_a_mix_has_a_fresh_order_and_fresh_draws_in_each_epoch():
    inner = rf.mix([numbers(50).filter(bool).shuffle().random_map(noisy)], [1], rows=50)
    records = epochs(rf.mix([inner.filter(bool)], [1], rows=6).batch(6), 3)
    for name in ("n", "noise"):
        assert len({tuple(column(records, name, epoch)) for epoch in range(3)}) == 3


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_row_that_two_feeds_share_lands_in_one_part_of_a_split(is_counted):
    whole = (
        numbers(100) if is_counted else rf.from_generator(lambda: ({"n": n} for n in range(100)))
    )
    feeds = [whole, whole.subset(range(0, 100, 3)), whole.take(30), whole.split([0.5, 0.5])[0]]
    train, test = rf.mix(feeds, [1] * 4, rows=2000).split([0.8, 0.2])
    parts = [set(read(part)["n"]) for part in (*train.split([0.5, 0.5]), test)]
    assert sorted(n for part in parts for n in part) == list(range(100))
    assert min(map(len, parts)) > 10


def test_feeds_of_one_length_are_not_shuffled_in_lockstep():
    ids = ids_of(rf.mix([numbers(50), numbers(50)], [1, 1]).shuffle().batch(10).loader(0))
    first, second = ([n % 50 for n in ids if n // 50 == feed] for feed in range(2))
    assert sorted(first) == sorted(second) and first != second


def test_a_share_that_rounds_to_nothing_is_a_warning():
    with pytest.warns(rf.FeedWarning, match=r"feed 1, .* is never read"):
        rf.mix([numbers(500), numbers(5)], [0.996, 0.004], rows=100)


def test_names_key_the_seeds_draws_and_state_of_the_feeds():
    web, code = between(0, 60).random_map(noisy), between(100, 140).filter(len).random_map(noisy)
    extra = between(200, 230).random_map(noisy)
    weights = {"web": 2, "code": 1}
    feed = rf.mix({"web": web, "code": code}, weights, 45).shuffle(3).batch(5)
    reordered = rf.mix({"code": code, "web": web}, weights, 45).shuffle(3).batch(5)
    run, loader = epochs(feed, 2), feed.loader(0)
    list(itertools.islice(loader.cycle(), 11))
    state = json.loads(json.dumps(loader.state_dict(), sort_keys=True))
    assert {"feed web", "feed code"} < state["feed"].keys()
    assert list(state["bookmark"]["feeds"]) == ["code"]
    resumed = reordered.loader(0)
    resumed.load_state_dict(state)
    assert list(map(record, resumed)) == run[11:]

    def stream_of_web(records):
        rows = (row for *_, rows in records for row in rows)
        return [(row["n"], row["noise"], row["global"]) for row in rows if row["n"] < 100]

    wider = rf.mix({"an extra": extra, "web": web}, {"an extra": 1, "web": 1}, 120).shuffle(3)
    assert stream_of_web(epochs(wider.batch(5))) == stream_of_web(run)


@pytest.mark.parametrize(
    ("feeds", "weights", "message"),
    [
        ({"a": 5, "b": 5}, [1, 1], r"a dict with the feeds' names, \['a', 'b'\]"),
        ({"a": 5, "b": 5}, {"a": 1, "c": 1}, "a dict with the feeds' names"),
        ({"a": 5}, {"a": -1}, "a dict with a number from 0 up"),
        ({1: 5}, {1: 1}, "names of a mix's feeds must be text"),
        ({"a": 5, "b": 0}, {"a": 1, "b": 1}, "feed 'b', .* has no row"),
    ],
)
def test_a_mix_by_names_that_cannot_work_is_refused(feeds, weights, message):
    with pytest.raises(rf.ArgumentError, match=message):
        rf.mix({name: numbers(9).take(rows) for name, rows in feeds.items()}, weights)
