import numpy as np
import pytest

import raydata_feed as rf
from tests.processes import CallCounter
from tests.promises import check_promises, epochs, ids_of, numbers, read, write_parquet


@pytest.fixture(params=["arrays", "parquet", "csv", "generator"])
def feed(request, tmp_path):
    if request.param == "parquet":
        return rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(200)}, 7))
    if request.param == "csv":
        for part in range(4):
            lines = ["n", *map(str, range(part * 50, part * 50 + 50))]
            (tmp_path / f"{part}.csv").write_text("\n".join(lines))
        return rf.read_csv(tmp_path / "*.csv")
    if request.param == "generator":
        return rf.from_generator(
            lambda at: ({"n": n} for n in range(at, at + 50)), range(0, 200, 50)
        )
    return numbers(200)


def values(records, epoch):
    return sorted(row["n"] for at, *_, rows in records if at == epoch for row in rows)


def test_take_is_the_same_first_rows_in_every_epoch(feed):
    records = check_promises(feed.take(70).shuffle().batch(32), readers=(), rows=70)
    assert values(records, 0) == values(records, 1) == list(range(70))
    assert [len(read(feed.take(n))["n"]) for n in (1, 50, 999)] == [1, 50, 200]
    assert epochs(feed.take(0).batch(2)) == []


def test_take_counts_the_rows_that_pass_a_filter(feed):
    odd = feed.map(dict).filter(lambda row: row["n"] % 2).take(40)
    records = check_promises(odd.shuffle().batch(16), readers=(1,), rows=40)
    assert values(records, 1) == list(range(1, 80, 2))
    assert read(odd.filter(lambda row: row["n"] > 20).take(2))["n"] == [21, 23]


def test_a_resume_does_not_search_for_the_end_of_take_again():
    seen = []
    feed = numbers(9000).filter(lambda row: seen.append(1) or True).take(5000).batch(100)
    with feed.loader(0) as loader:
        states = [loader.state_dict() for _ in loader]
    seen.clear()
    with feed.loader(0) as loader:
        loader.load_state_dict(states[-2])
        assert ids_of(loader) == list(range(4900, 5000))
    assert len(seen) == 100


def test_subset_takes_the_ids_that_batches_give(feed):
    ids = np.array(ids_of(feed.batch(64).loader(0)))[[170, 3, 55, 56]]
    assert read(feed.subset(ids))["n"] == [3, 55, 56, 170]
    records = check_promises(feed.shuffle().map(dict).subset(ids).batch(3), readers=(), rows=4)
    assert values(records, 1) == [3, 55, 56, 170]


def test_split_parts_share_no_row_and_lose_none(feed):
    train, held_out = feed.shuffle().split([0.8, 0.2], seed=1)
    records = check_promises(train.batch(64), readers=())
    assert values(records, 0) == values(records, 1)
    parts = [sorted(read(part)["n"]) for part in (train, *held_out.split([0.5, 0.5], seed=1))]
    assert sorted(n for part in parts for n in part) == list(range(200))
    slack = 20 if feed.num_rows is None else 0
    assert abs(len(parts[0]) - 160) <= slack
    assert min(map(len, parts)) >= 20 - slack // 2
    assert parts[0] != read(feed.split([0.8, 0.2], seed=2)[0])["n"]


def test_a_cache_changes_no_batch_and_later_epochs_skip_the_steps(feed, tmp_path):
    calls = CallCounter(tmp_path / "calls")
    mapped = feed.map(lambda row: calls.add(row["n"]) or {"n": row["n"] * 2})
    for ordered in (mapped, mapped.shuffle(3)):
        cached = ordered.cache().random_map(lambda row, rng: {**row, "r": rng.random()}).batch(48)
        uncached = ordered.random_map(lambda row, rng: {**row, "r": rng.random()}).batch(48)
        assert check_promises(cached, readers=(), rows=200) == epochs(uncached, 2)
    with cached.loader(2) as loader:
        next(iter(loader))
        assert len(ids_of(loader)) == 200
        calls.clear()
        assert len(ids_of(loader)) == len(ids_of(loader)) == 200
    assert calls.values() == []


def test_a_cache_of_filtered_and_grouped_rows(feed):
    made = feed.filter(lambda row: np.random.rand() < 0.7)
    made = made.map_batches(lambda batch: {"n": batch["n"] * 1000 + batch["n"].min()}, rows=10)
    frozen = made.cache(freeze_draws=True)
    for cached in (frozen, frozen.map_batches(dict, 7).shuffle()):
        records = check_promises(cached.batch(48), readers=())
        assert values(records, 0) == values(records, 1)


def test_the_first_batch_does_not_wait_for_the_whole_cache():
    calls = []
    feed = numbers(50_000).map(lambda row: calls.append(1) or row).cache().shuffle().batch(10)
    with feed.loader(0) as loader:
        loader.set_epoch(5)
        next(iter(loader))
        assert len(calls) < 100
        assert ids_of(loader) == ids_of([numbers(50_000).shuffle().batch(50_000).batch_at(0, 6)])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda feed: feed.shuffle().take(3), r"take\(n\).shuffle\(\)"),
        (lambda feed: feed.random_map(max).filter(bool).take(3), "move take"),
        (lambda feed: feed.random_map(max).cache(), r"put cache\(\) before"),
        (lambda feed: feed.subset([10]), "row 10"),
        (lambda feed: feed.take(3).subset([5]), "row 5"),
        (lambda feed: feed.subset([1, 1]), "row 1 twice"),
        (lambda feed: feed.subset([True, False]), "flatnonzero"),
        (lambda feed: feed.split([0.5, 0.4]), "fractions"),
        (lambda feed: feed.take(-1), "n must"),
    ],
)
def test_what_cannot_mean_what_it_says_is_refused(steps, message):
    with pytest.raises(rf.ArgumentError, match=message):
        steps(numbers(10))


def test_the_parts_of_a_split_have_one_schema():
    parts = rf.from_items([{"y": 0.5 if n == 5 else 1} for n in range(40)]).split([0.5, 0.5])
    assert [part.schema for part in parts] == [{"y": rf.dense("float64")}] * 2
