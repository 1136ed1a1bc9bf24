import tracemalloc

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.writing import job, spilling
from tests.files import contents, names_in
from tests.promises import numbers, read, write_parquet

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_shards")]


def stored(feed, folder, **options):
    feed.write_recordio(folder, num_workers=0, **options)
    with rf.read_recordio(folder).batch(2**20).loader(0) as loader:
        return next(iter(loader))


def chi_square(table):
    """In standard deviations from what a uniform order gives."""
    expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
    freedom = (table.shape[0] - 1) * (table.shape[1] - 1)
    return (((table - expected) ** 2 / expected).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.parametrize(("window", "levels"), [(20_000, 1), (2000, 2)])
def test_the_order_is_uniform_for_data_of_many_windows(window, levels, tmp_path, monkeypatch):
    rows, seen, into_partitions = 40_000, set(), spilling.into_partitions
    monkeypatch.setattr("raydata_feed.writing.planner.SHARD_BYTES", 200_000)

    def spy(level, *arguments, **options):
        seen.add(level)
        return into_partitions(level, *arguments, **options)

    for module in (job, spilling):
        monkeypatch.setattr(module, "into_partitions", spy)
    source = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(rows)}, 1000))
    order = stored(source.shuffle(5, window_bytes=window, full=True), tmp_path / "out")["n"]
    assert seen == set(range(levels))
    assert (np.sort(order) == np.arange(rows)).all()
    stretch = order * 40 // rows
    by_place = np.histogram2d(stretch, np.arange(rows) * 40 // rows, 40)[0]
    by_neighbour = np.histogram2d(stretch[:-1], stretch[1:], 40)[0]
    assert abs(chi_square(by_place)) < 4 and abs(chi_square(by_neighbour)) < 4
    assert abs((np.diff(order) > 0).mean() - 0.5) < 0.01
    assert all(name.startswith(("part-", "manifest")) for name in names_in(tmp_path / "out"))


def test_each_order_of_a_few_rows_is_as_likely(tmp_path):
    stream = rf.from_generator(lambda: ({"n": n} for n in range(3)))
    orders = [
        tuple(stored(stream.shuffle(seed, window_bytes=1, full=True), tmp_path / str(seed))["n"])
        for seed in range(180)
    ]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and ((counts - 30) ** 2 / 30).sum() < 20


class Unstorable:
    def __init__(self, n):
        self.n = n


def test_steps_see_the_shuffled_rows_and_workers_change_nothing(tmp_path):
    feed = (
        rf.from_generator(
            lambda s: ({"x": Unstorable(s * 1000 + n)} for n in range(1000)), range(3)
        )
        .shuffle(1, window_bytes=9000, full=True)
        .map(lambda row: {"n": row["x"].n, "text": "x" * np.random.randint(9)})
        .filter(lambda row: row["n"] % 10)
        .map_batches(
            lambda batch: {**batch, "mean": np.full(batch.num_rows, batch["n"].mean())}, 50
        )
    )
    written = [feed.write_recordio(tmp_path / str(n), num_workers=n) for n in (0, 2)]
    assert contents(written[0]) == contents(written[1])
    rows = read(rf.read_recordio(tmp_path / "2"))
    assert sorted(rows["n"]) == [n for n in range(3000) if n % 10]
    assert np.std(rows["mean"]) < 300


def test_where_a_loader_can_give_the_order_the_shards_have_it(tmp_path):
    small = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(500)}, 50))
    for name, source in {"arrays": numbers(500), "one window": small}.items():
        feed = source.shuffle(2, full=True)
        assert stored(feed, tmp_path / name)["n"].tolist() == read(feed)["n"]


def test_memory_does_not_follow_the_size_of_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.writing.planner.SHARD_BYTES", 2**22)

    def peak(shards):
        def rows(shard):
            return ({"x": np.full((4, 2**14), shard, "u1")} for _ in range(64))

        feed = rf.from_generator(rows, range(shards), batched=True)
        feed = feed.shuffle(window_bytes=2**22, full=True)
        tracemalloc.start()
        try:
            assert (
                feed.write_recordio(tmp_path / str(shards), num_workers=0).num_rows == 256 * shards
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # Its imports would count as memory.
    assert peak(40) < 1.3 * peak(4) < 40 * 2**22 / 3
