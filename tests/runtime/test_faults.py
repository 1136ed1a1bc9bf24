import errno
import gc
import os
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import raydata_feed as rf
from tests.processes import CallCounter, is_running, wait_until
from tests.promises import epochs, numbers, record, write_parquet

pytestmark = pytest.mark.slow


def with_pids(feed, pids):
    return feed.map_batches(lambda batch: pids.add(os.getpid()) or batch, rows=10)


def test_killed_readers_lose_and_repeat_no_row(tmp_path):
    pids = CallCounter(tmp_path / "pids")
    feed = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(40_000)}, 200))
    feed = with_pids(feed.shuffle(window_bytes=120_000), pids).batch(100)
    expected, got = epochs(feed), []
    pids.clear()
    with feed.loader(3, prefetch_bytes=20_000) as loader:
        for batch in loader:
            got.append(record(batch))
            if batch.step in (3, len(expected) // 2):
                for pid in filter(is_running, set(pids.values())):
                    os.kill(pid, signal.SIGKILL)
        assert loader.stats()["reader_deaths"] >= 1
    assert got == expected


def test_a_row_that_kills_its_reader_every_time_ends_in_an_error(tmp_path):
    tries = CallCounter(tmp_path / "tries")

    def crash(row):
        if row["n"] == 70:
            tries.add(1)
            os._exit(1)
        return row

    with pytest.raises(rf.ReaderError, match=r"died 4 times.*steps"):
        epochs(numbers(100).map(crash).batch(10), num_workers=2)
    assert len(tries.values()) == 4


class Picky(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


@pytest.mark.parametrize("readers", [0, 1])
@pytest.mark.usefixtures("reused_readers")
def test_an_exception_arrives_as_itself_with_its_row_and_traceback(readers):
    class Local(KeyError):
        pass

    def arrives(make, kind):
        def explode(row):
            if row["n"] == 57:
                raise make()
            return row

        with pytest.raises(kind) as caught:
            epochs(numbers(99).map(explode).batch(10), num_workers=readers)
        assert type(caught.value) is kind
        shown = "".join(traceback.format_exception(caught.value))
        assert "in explode" in shown
        assert "map(explode) on row 57" in shown or kind is SystemExit
        return caught.value

    picky = arrives(lambda: Picky(7, reason="why"), Picky)
    assert (picky.code, str(picky)) == (7, "7: why")
    missing = arrives(lambda: FileNotFoundError(errno.ENOENT, "gone", "a.jpg"), FileNotFoundError)
    assert (missing.errno, missing.filename) == (errno.ENOENT, "a.jpg")
    assert arrives(lambda: Local("key"), Local).args == ("key",)
    assert arrives(lambda: SystemExit(3), SystemExit).code == 3


@pytest.mark.parametrize("readers", [0, 1])
@pytest.mark.parametrize("step", ["map", "map_batches", "collate"])
@pytest.mark.usefixtures("reused_readers")
def test_stop_iteration_in_user_code_is_no_short_epoch(readers, step):
    def stops(value):
        return next(iter([value] * int(np.max(value["n"]) < 300)))

    feed = numbers(999) if step == "collate" else getattr(numbers(999), step)(stops)
    options = {"collate": stops} if step == "collate" else {}
    with pytest.raises(rf.ReaderError, match=r"\(stops\) raised StopIteration on"):
        epochs(feed.batch(10), 1, readers, **options)


@pytest.mark.usefixtures("reused_readers")
def test_a_loader_goes_on_after_an_error(tmp_path):
    def flaky(row):
        if row["n"] == 50 and not (tmp_path / "mended").exists():
            raise OSError("not yet")
        return row

    with numbers(99).map(flaky).cache().batch(10).loader(1) as loader:
        with pytest.raises(OSError, match="not yet"):
            list(loader)
        (tmp_path / "mended").touch()
        loader.load_state_dict(loader.state_dict())
        done = loader.step
        assert [batch.step for batch in loader] == list(range(done, 10))


@pytest.mark.usefixtures("reused_readers")
def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()

    def guarded(row):
        with lock:
            return row

    with pytest.raises(rf.FeedError, match=r"map\(guarded\) cannot be pickled"):
        numbers(4).map(guarded).batch(2).loader(1)
    with pytest.raises(rf.FeedError, match="from_items cannot be pickled"):
        rf.from_items([{"x": lock}]).batch(2).loader(1)
    with pytest.raises(rf.FeedError, match=r"result of collate\(<lambda>\) cannot be pickled"):
        list(numbers(4).batch(2).loader(1, collate=lambda batch: threading.Lock()))
    assert len(epochs(numbers(4).map(guarded).batch(2))) == 2


def test_a_function_that_hangs_meets_the_timeout():
    with pytest.raises(TimeoutError, match="timeout=1 "):
        epochs(numbers(9).map(lambda row: time.sleep(600)).batch(2), num_workers=1, timeout=1)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_closing_or_dropping_a_loader_frees_its_readers(ending, tmp_path):
    pids, threads = CallCounter(tmp_path / "pids"), set(threading.enumerate())
    loader = with_pids(numbers(10_000), pids).batch(10).loader(2)
    next(iter(loader))
    assert all(map(is_running, pids.values()))
    if ending == "close":
        loader.close()
    else:
        del loader
        gc.collect()
    wait_until(lambda: not any(map(is_running, pids.values())))
    assert not [t for t in set(threading.enumerate()) - threads if "scheduler" in t.name]


@pytest.mark.usefixtures("reused_readers")
def test_a_paused_consumer_pauses_the_readers(tmp_path):
    """The feed has 2 GB of rows, and a budget of 8 MB."""
    made, row_bytes, budget = CallCounter(tmp_path / "made"), 100_000, 8_000_000
    feed = numbers(20_000).map(lambda row: made.add(1) or {"x": np.zeros(row_bytes, "u1")})
    with feed.batch(4).loader(2, prefetch_bytes=budget) as loader:
        steps = iter(loader)
        for _ in range(100):
            next(steps)
        wait_until(lambda: loader.stats(show=False)["bytes_ahead"] > budget / 2)
        time.sleep(2)
        assert loader.stats()["bytes_ahead"] <= budget
        # Beside the budget: the rows taken, the probe's 32, and the block in the consumer's hands.
        assert (len(made.values()) - 432) * row_bytes <= 1.2 * budget


@pytest.mark.usefixtures("reused_readers")
def test_a_paused_consumer_holds_two_windows(tmp_path):
    opened = CallCounter(tmp_path / "opened")
    feed = rf.from_generator(lambda n: opened.add(n) or [{"x": np.zeros(1000)}], range(2000))
    with feed.shuffle(window_bytes=32 * 8000).batch(1).loader(2, prefetch_bytes=1) as loader:
        steps = iter(loader)
        next(steps)
        wait_until(lambda: len(opened.values()) >= 32 + 2 * 32)  # The probe opens 32.
        time.sleep(1)
        assert len(opened.values()) == 32 + 2 * 32


@pytest.mark.parametrize("source", ["arrays", "items"])
def test_a_readers_private_memory_does_not_grow_with_the_rows(source):
    def private_bytes(rows):
        if source == "items":
            feed = rf.from_items([{"n": n} for n in range(rows // 10)])
        else:
            ids = rf.Ragged(np.zeros(rows, "i4"), np.arange(rows + 1))
            feed = rf.from_arrays({"n": np.arange(rows), "ids": ids}).split([0.9, 0.1])[0]

        def measure(batch):
            memory = psutil.Process().memory_info()
            return memory.rss - getattr(memory, "shared", 0)

        with feed.shuffle().batch(50).loader(1, collate=measure) as loader:
            return max(used for used, _ in zip(loader, range(20), strict=False))

    assert private_bytes(10_000_000) < private_bytes(10_000) + 30_000_000
