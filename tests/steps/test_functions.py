import os

import numpy as np
import pytest

import raydata_feed as rf
from tests.processes import CallCounter
from tests.promises import check_promises, epochs, numbers, read, write_parquet


def square(row):
    return {**row, "square": row["n"] ** 2}


def is_odd(row):
    return row["n"] % 2


def centre(batch):
    """Its result shows which rows were in the group."""
    return {**batch, "offset": batch["n"] - batch["n"].mean()}


def fussy(row):
    if row["n"] % 5 == 0:
        raise ValueError("no fives")
    return row


@pytest.mark.parametrize(
    ("steps", "rows"),
    [
        (lambda feed: feed.map(square).select(["square"]), 100),
        (lambda feed: feed.filter(is_odd).map(square), 50),
        (lambda feed: feed.map(square).filter(is_odd).map(dict), 50),
        (lambda feed: feed.map_batches(centre, rows=12), 100),
        (lambda feed: feed.filter(is_odd).map_batches(centre, 12).map(square), 50),
        (lambda feed: feed.map_batches(centre, 8).filter(is_odd).map_batches(centre, 6), 50),
        (lambda feed: feed.map(fussy, on_error="skip"), 80),
    ],
)
def test_steps_keep_the_promises(steps, rows, tmp_path):
    check_promises(steps(numbers(100)).shuffle().batch(14), readers=(), rows=rows)
    path = write_parquet(tmp_path / "a", {"n": np.arange(100)}, 3)
    check_promises(steps(rf.read_parquet(path)).shuffle(window_bytes=250).batch(14), rows=rows)


def test_values():
    feed = numbers(7).filter(is_odd).map(square).map_batches(centre)
    assert read(feed) == {"n": [1, 3, 5], "square": [1, 9, 25], "offset": [-2, 0, 2]}
    assert (feed.num_rows, numbers(7).map(square).map_batches(centre).num_rows) == (None, 7)


def test_groups_have_the_size_asked_for_whatever_the_batches():
    feed = numbers(1000).map_batches(lambda b: {"size": [b.num_rows] * b.num_rows}, rows=300)
    sizes = [row["size"] for *_, rows in epochs(feed.batch(7)) for row in rows]
    assert sizes == [300] * 900 + [100] * 100


@pytest.mark.parametrize("readers", [0, 2])
def test_user_code_runs_once_and_only_on_a_ranks_own_rows(tmp_path, readers):
    grouped, mapped = CallCounter(tmp_path / "grouped"), CallCounter(tmp_path / "mapped")
    feed = numbers(1000).map_batches(lambda b: [grouped.add(n) for n in b["n"]] and b, rows=25)
    feed = feed.map(lambda row: mapped.add(row["n"]) or row).batch(100)
    epochs(feed, 1, readers, rank=2, world_size=4)
    ours = [n for n in range(1000) if n % 100 // 25 == 2]
    for counter in (grouped, mapped):  # The probe sees the first 32 rows.
        assert sorted(n for n in counter.values() if n >= 32) == ours


def test_samples_between_functions_need_fit_no_schema():
    class Picture:
        def __init__(self, n):
            self.pixels = np.full((n + 1, n + 2), n)

    feed = numbers(40).map(lambda row: {"picture": Picture(row["n"])})
    feed = feed.filter(lambda row: row["picture"].pixels.size > 2)
    feed = feed.map(lambda row: {"corner": row["picture"].pixels[:2, :2]})
    assert feed.schema == {"corner": rf.dense("int64", (2, 2))}
    check_promises(feed.batch(16), rows=39)


@pytest.mark.parametrize("readers", [0, 1])
def test_a_function_may_write_into_its_input(readers):
    def bump(row):
        row["x"] += 1
        return row

    x = np.zeros((5, 2))
    for feed in (
        rf.from_arrays({"x": x}).map(bump),
        rf.from_arrays({"x": x}).cache().map_batches(bump),
        rf.from_items([{"x": row} for row in x]).map(bump),
    ):
        assert [row["x"] for *_, rows in epochs(feed.batch(5), 2, readers) for row in rows] == [
            [1, 1]
        ] * 10
    assert not x.any()


def test_a_class_is_built_once_in_each_reader(tmp_path):
    built = CallCounter(tmp_path / "built")

    class Model:
        def __init__(self):
            built.add(os.getpid())
            self.weight = np.random.rand()

        def __call__(self, row):
            return {"y": self.weight}

    batches = epochs(numbers(5000).map(Model).batch(10), 2, num_workers=2)
    assert len({row["y"] for *_, rows in batches for row in rows}) == 1
    pids = built.values()
    assert len(set(pids)) == len(pids) <= 2
    assert os.getpid() not in pids


def test_skipped_rows_are_counted_and_the_first_is_logged(caplog):
    with numbers(100).map(fussy, on_error="skip").batch(9).loader(1) as loader:
        for epoch in (1, 2):
            assert sum(batch.num_rows for batch in loader) == 80
            assert loader.stats()["skipped_rows"] == 20 * epoch
    assert caplog.text.count("map(fussy) raised ValueError('no fives') on row 0") == 1


def test_a_declared_schema_casts_the_result():
    feed = numbers(3).map(lambda row: {"x": [0.1], "n": row["n"]}, schema={"x": rf.dense("f4", 1)})
    assert feed.schema == {"x": rf.dense("float32", (1,)), "n": rf.dense("int64")}
    assert feed.batch(3).batch_at(0)["x"].dtype == np.float32


def test_the_probe_looks_past_rows_that_a_filter_drops():
    assert read(numbers(20_000).filter(lambda row: row["n"] == 19_999).map(square))["n"] == [19_999]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda feed: feed.map(lambda row: None), "returned None.*row 0"),
        (lambda feed: feed.map_batches(lambda b: {"n": b["n"][1:]}), "returned .* rows.*filter"),
        (lambda feed: feed.map_batches(lambda b: b["n"]), "dict of columns"),
        (lambda feed: feed.map(lambda row: {"x": np.ones(1 + (row["n"] > 70))}), "'x'.*row 71"),
        (lambda feed: feed.map(square).select("cube"), "'cube'"),
        (lambda feed: feed.select("m"), "'m'"),
        (lambda feed: feed.map("square"), "function"),
        (lambda feed: feed.map(square, on_error="ignore"), "on_error"),
        (lambda feed: feed.batch(0), "batch size"),
        (lambda feed: feed.batch(2.5), "batch size"),
        (lambda feed: feed.batch(2).map(square), "comes last.*collate"),
        (lambda feed: feed.shuffle().shuffle(1), "shuffled already"),
        (lambda feed: feed.loader(0), r"feed.batch\(size\)"),
    ],
)
def test_a_mistake_is_named(steps, message):
    with pytest.raises(rf.FeedError, match=message):
        epochs(steps(numbers(100)).batch(8))


@pytest.mark.parametrize("readers", [0, 1])
def test_a_function_may_return_the_same_buffer_each_time(readers):
    sample, collated = {"n": np.zeros(1)}, np.zeros(2)

    def refill(row):
        sample["n"][0] = row["n"]
        return sample

    def collate(batch):
        collated[:] = batch["n"][:, 0]
        return (collated,)

    with numbers(40).map(refill).batch(2).loader(readers, collate=collate) as loader:
        assert np.concatenate([made for (made,) in list(loader)]).tolist() == list(range(40))


def test_images_and_tuples_in_a_data_set_are_not_changed():
    class Picture:
        def __init__(self, pixels):
            self.pixels = pixels

        __array_interface__ = property(lambda self: self.pixels.__array_interface__)

        def copy(self):
            return Picture(self.pixels.copy())

    def brighten(row):
        row["picture"].pixels += 1
        row["pair"][1][:] += 1
        return {"sum": row["picture"].pixels + row["pair"][1]}

    feed = rf.from_items([{"picture": Picture(np.zeros(1)), "pair": (0, np.zeros(1))}]).map(
        brighten
    )
    assert [rows[0]["sum"] for *_, rows in epochs(feed.batch(1), 2)] == [[2], [2]]
