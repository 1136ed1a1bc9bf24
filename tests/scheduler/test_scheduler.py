"""The whole scheduler as a plain object, on a pool whose jobs end when and how the test says."""

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.worker.tasks import Assemble, LoadChunks, LoadShard, Probe, Transform
from tests.promises import epochs, numbers, write_parquet
from tests.scheduler.fakes import Bench

ROWS = 300


def is_kept(row):
    return row["n"] % 7


def counting(shard):
    for n in range(shard * 100, shard * 100 + 100):
        yield {"n": n}


def as_tokens(row):
    return {"ids": [row["n"]] * (1 + int(row["n"]) % 5)}


@pytest.fixture
def parquet(tmp_path):
    return rf.read_parquet(write_parquet(tmp_path / "a.parquet", {"n": np.arange(ROWS)}, 5))


def generated():
    return rf.from_generator(counting, shards=range(3))


FEEDS = {
    "arrays": lambda _: numbers(ROWS).shuffle().filter(is_kept).batch(11),
    "cached": lambda _: numbers(ROWS).shuffle().map(dict).cache().batch(11),
    "windows": lambda parquet: parquet.shuffle(window_bytes=800).filter(is_kept).batch(11),
    "streams": lambda _: generated().filter(is_kept).batch(11),
    "shuffled streams": lambda _: generated().shuffle().batch(11),
    "buckets": lambda _: numbers(ROWS).map(as_tokens).batch(budget=40, weight="ids", bucket=True),
    "packed": lambda _: generated().map(as_tokens).pack("ids", 16).batch(4),
    "mixed": lambda parquet: rf.mix([parquet, generated()], [1, 2], 200).shuffle().batch(11),
}


def ids_by_epoch(feed, count):
    records = epochs(feed, count)
    return [[[r["id"] for r in rows] for at, *_, rows in records if at == e] for e in range(count)]


@pytest.mark.filterwarnings("ignore:the shuffle's window")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FEEDS)
def test_no_order_of_finishing_and_no_death_changes_a_batch(name, seed, parquet):
    feed, rng = FEEDS[name](parquet), np.random.default_rng(seed)
    bench = Bench(feed, readers=1 + 2 * seed, rng=rng, kills=0.3)
    cursor = bench.open()
    cursor.last_epoch = 1
    assert [bench.ids(cursor), bench.ids(cursor)] == ids_by_epoch(feed, 2)
    assert bench.scheduler.report(1, 0).counts["reader_deaths"]


@pytest.mark.filterwarnings("ignore:the shuffle's window")
@pytest.mark.parametrize("name", FEEDS)
def test_ranks_at_any_pace_get_the_shares_of_each_global_batch(name, parquet):
    feed, rng = FEEDS[name](parquet), np.random.default_rng(0)
    bench = Bench(feed, rng=rng, ranks=3, budget=2**14)
    ranks = [bench.steps(bench.open(rank=rank, world_size=3)) for rank in range(3)]
    (expected,), got = ids_by_epoch(feed, 1), [[], [], []]
    for rank in rng.permutation(np.repeat([0, 1, 2], len(expected))):
        got[rank].append(next(ranks[rank]))
    for whole, *shares in zip(expected, *got, strict=True):
        assert [row for ids, _ in shares for row in ids] == whole
        assert len({position for _, position in shares}) == 1


@pytest.mark.parametrize("seed", range(5))
def test_block_sizes_never_change_a_batch(seed, monkeypatch):
    feed = numbers(500).shuffle().filter(is_kept)
    feed = feed.map_batches(lambda b: {"n": b["n"] - b["n"].min()}, rows=9).batch(11)
    expected, rng = epochs(feed, 2), np.random.default_rng(seed)
    monkeypatch.setattr(
        "raydata_feed.scheduler.block_sizer.BlockSizer.record",
        lambda sizer, rows, summary: setattr(sizer, "rows", int(rng.integers(1, 120))),
    )
    assert epochs(feed, 2) == expected


def test_ranks_that_keep_up_run_user_code_once_for_each_row():
    seen = []
    feed = numbers(ROWS).filter(lambda row: not seen.append(row["n"])).batch(12)
    bench = Bench(feed, ranks=4)
    ranks = [bench.steps(bench.open(rank=rank, world_size=4)) for rank in range(4)]
    assert len(list(zip(*ranks, strict=True))) == ROWS // 12
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:the shuffle's window")
@pytest.mark.parametrize("is_slow", [False, True])
def test_a_served_block_takes_several_windows_unless_they_load_slowly(
    is_slow, parquet, monkeypatch
):
    monkeypatch.setattr("raydata_feed.scheduler.planners.batch._LOAD_SECONDS", 0 if is_slow else 99)
    monkeypatch.setattr("raydata_feed.scheduler.block_sizer._BLOCK_SECONDS", 1e9)
    feed = parquet.shuffle(window_bytes=200).batch(4)
    bench = Bench(feed, ranks=2)
    ranks = [bench.steps(bench.open(rank=rank, world_size=2)) for rank in range(2)]
    got = [first + second for (first, _), (second, _) in zip(*ranks, strict=True)]
    assert [got] == ids_by_epoch(feed, 1)
    widest = max(len(task.gather.runs) for task in bench.pool.started if isinstance(task, Assemble))
    assert widest <= 2 if is_slow else widest > 4


@pytest.mark.parametrize(
    ("ranks", "budget", "loads"), [(1, 2**30, 4), (2, 2**24, 4), (2, 2**30, 2)]
)
def test_a_service_loads_windows_side_by_side_if_its_budget_allows(ranks, budget, loads, tmp_path):
    rf.from_arrays({"x": np.zeros((24, 2**19), "uint8")}).write_recordio(
        tmp_path, num_workers=0, rows_per_shard=1
    )
    feed = rf.read_recordio(tmp_path).shuffle(window_bytes=2**22 + 2**12).batch(4)
    bench = Bench(feed, readers=4, ranks=ranks, budget=budget)
    cursor = bench.open()
    bench.scheduler.dispatch()
    first_windows = [job.priority[1] for job in bench.pool.running]
    assert first_windows == [number // loads for number in range(4)]
    assert [bench.ids(cursor)] == ids_by_epoch(feed, 1)


def test_a_rank_that_comes_late_finds_the_chunks_decoded(parquet):
    bench = Bench(parquet.batch(10), ranks=2)
    bench.ids(bench.open(rank=0, world_size=2))
    loads = bench.count(LoadChunks)
    assert len(bench.ids(bench.open(rank=1, world_size=2))) == ROWS // 10
    assert bench.count(LoadChunks) == loads


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_stays_within_the_budget_however_slow_a_consumer_is(ranks):
    budget, feed = 2**18, rf.from_arrays({"x": np.zeros((20_000, 128))}).filter(bool).batch(4)
    bench = Bench(feed, budget=budget, ranks=ranks)
    cursors = [bench.open(rank=rank, world_size=ranks) for rank in range(ranks)]
    for _ in range(60):
        bench.next(cursors[0])
        bench.settle()
        # Each rank has its own queues, and as much again is kept for the one that lags.
        assert 0 < bench.scheduler.nbytes <= budget * (1 if ranks == 1 else 3)


def test_no_work_starts_on_an_epoch_that_the_consumer_has_not_allowed():
    bench = Bench(generated().batch(1000))
    cursor = bench.open()
    bench.ids(cursor)
    bench.settle()
    assert {task.epoch for task in bench.pool.started if isinstance(task, LoadShard)} == {0}
    cursor.last_epoch = 1
    assert bench.scheduler.poll(cursor) is None
    bench.settle()
    assert {task.epoch for task in bench.pool.started if isinstance(task, LoadShard)} == {0, 1}


def test_a_resume_makes_no_earlier_row_again():
    seen = []
    feed = numbers(ROWS).filter(lambda row: not seen.append(row["n"])).batch(10)
    bench = Bench(feed)
    position = list(bench.steps(bench.open()))[19][1]
    seen.clear()
    bench = Bench(feed)
    assert bench.ids(bench.open(position))[0] == list(range(200, 210))
    assert min(seen) == 200


def test_steps_before_the_first_are_counted_and_not_made():
    bench = Bench(numbers(ROWS).batch(7))
    assert bench.next(bench.open(first_step=10**9)) == EpochEnd(0, 43)
    assert not bench.count(Assemble)


def test_the_probe_runs_once_for_all_consumers_and_before_all_else():
    bench = Bench(numbers(ROWS).map(dict).batch(10))
    first, second = bench.open(), bench.open()
    assert bench.ids(first) == bench.ids(second)
    assert isinstance(bench.pool.started[0], Probe) and bench.count(Probe) == 1


def test_an_error_comes_after_all_earlier_blocks_and_only_to_its_consumer():
    def checked(row):
        return 1 / (int(row["n"]) - 250)

    bench = Bench(numbers(ROWS).filter(checked).batch(1), readers=4, rng=np.random.default_rng(0))
    got = []
    with pytest.raises(ZeroDivisionError):
        for ids, _ in bench.steps(bench.open()):
            got += ids
    assert got == list(range(len(got))) and 0 < len(got) <= 250
    assert len(bench.ids(bench.open(Position(0, 251, 0, 251)))) == 49


def test_a_closed_cursor_leaves_no_job_and_a_closed_scheduler_closes_its_pool():
    bench = Bench(numbers(10**6).filter(bool).batch(10), readers=1)
    cursor = bench.open()
    bench.next(cursor)
    cursor.closed, started = True, len(bench.pool.started)
    bench.settle()
    assert len(bench.pool.started) == started and bench.scheduler.nbytes == 0
    bench.scheduler.close()
    assert bench.pool.is_closed


def test_only_forgotten_results_are_made_again():
    bench = Bench(numbers(40).map(dict).cache().batch(40))
    bench.ids(bench.open())
    for is_lost, misses in ((False, 2), (True, 4)):
        bench.scheduler.forget(lambda job, is_lost=is_lost: is_lost)
        assert bench.ids(bench.open()) == [list(range(40))]
        assert bench.scheduler.report(1, 0).counts["uncached_blocks"] == misses


def test_it_says_what_the_earliest_job_is_doing_and_with_which_function():
    bench = Bench(numbers(ROWS).filter(is_kept).batch(10), readers=1)
    assert bench.scheduler.activity() == "starting"
    bench.open()
    bench.scheduler.dispatch()
    assert bench.count(Transform) == 1
    assert bench.scheduler.activity().startswith("working on rows 0 to 15, ")
    assert bench.scheduler.activity().endswith(" with filter(is_kept)")
