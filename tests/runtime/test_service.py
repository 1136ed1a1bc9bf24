"""One pool of real readers for several ranks. Here the ranks are loaders of one process."""

import os
import signal
import time
from itertools import islice

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.runtime.sharing.connection import Connection
from tests.processes import CallCounter, is_running, wait_until
from tests.promises import numbers, record, write_parquet
from tests.runtime.ranks import alone, in_step
from tests.teachers.echo import Spy, assert_aligned

pytestmark = pytest.mark.slow

ROWS = 6000


class Metered(LocalFileSystem):
    """Counts the bytes that are read, in any process."""

    cachable = False

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def _open(self, *arguments, **options):
        file = super()._open(*arguments, **options)
        read = file.read
        file.read = lambda *size: (data := read(*size), self.counter.add(len(data)))[0]
        return file


def wide_file(folder, width):
    rng = np.random.default_rng(0)
    columns = {"n": np.arange(ROWS), "x": [rng.bytes(width) for _ in range(ROWS)]}
    return write_parquet(folder / "a.parquet", columns, 50)


def test_ranks_share_reading_and_user_code_and_fetch_only_their_rows(tmp_path, served, monkeypatch):
    read, tested, mapped = (CallCounter(tmp_path / name) for name in ("read", "tested", "mapped"))
    # Wide enough that the footer, which each process reads, is a small part.
    path, fetched, fetch = wide_file(tmp_path, 2000), [], Connection.fetch
    feed = rf.read_parquet(path, filesystem=fs.PyFileSystem(fs.FSSpecHandler(Metered(read))))
    feed = feed.shuffle(window_bytes=3_000_000)
    feed = feed.filter(lambda row: tested.add(row["n"]) or row["n"] % 3)
    feed = feed.map(lambda row: mapped.add(row["n"]) or row).batch(48)
    expected = alone(feed, 4)
    for counter in (read, tested, mapped):
        counter.clear()

    def counted(self, *arguments):
        fetched.append(len((block := fetch(self, *arguments)).ids))
        return block

    monkeypatch.setattr(Connection, "fetch", counted)
    _, loaders = served(feed, 4)
    assert in_step(loaders) == expected
    assert 0.9 < sum(read.values()) / path.stat().st_size < 1.2
    assert sum(fetched) == ROWS * 2 // 3
    # The probe sees the first rows too.
    assert ROWS <= len(tested.values()) <= ROWS + 200
    assert ROWS * 2 // 3 <= len(mapped.values()) <= ROWS * 2 // 3 + 200


def test_each_rank_has_its_own_form_and_the_teacher_scores_a_row_once(tmp_path):
    spy = Spy(tmp_path)
    feed = numbers(600).shuffle().distill(spy.teacher()).batch(30)
    with (
        feed.serve("taught", 2, 1),
        rf.connect("taught", 0, collate=lambda batch: batch["echo"][:, 0].tolist()) as first,
        rf.connect("taught", 1, micro_batch_size=4) as second,
    ):
        steps = list(zip(first, second, strict=True))
    assert_aligned([record(micro) for _, step in steps for micro in step])
    assert {len(step) for _, step in steps} == {4}
    seen = [n for own, step in steps for part in (own, *(b["n"] for b in step)) for n in part]
    assert sorted(seen) == list(range(600))
    assert len(spy.loads.values()) == 1 and len(spy.rows.values()) <= 600 + 64
    wait_until(lambda: not is_running(spy.loads.values()[0]))


def test_the_pool_is_resized_in_mid_epoch(tmp_path, served):
    pids = CallCounter(tmp_path / "pids")

    def slow(row):
        time.sleep(0.002)
        return pids.add(os.getpid()) or row

    feed = numbers(100_000).shuffle().map(slow).batch(10)
    service, (loader,) = served(feed, 1, 1)
    steps, seen = iter(loader), []

    def read_until(condition):
        wait_until(lambda: seen.extend(map(record, islice(steps, 10))) or condition())

    read_until(lambda: True)
    service.resize(3)
    read_until(lambda: len(set(pids.values())) == 3)
    loader.resize(1)
    read_until(lambda: sum(map(is_running, set(pids.values()))) == 1)
    assert service.stats()["readers"] == 1 and service.stats()["reader_deaths"] == 0
    loader.close()
    assert seen == list(
        map(record, islice(numbers(100_000).shuffle().batch(10).loader(0), len(seen)))
    )


def test_wrong_names_and_ranks_and_errors_of_user_code(served):
    def fail_late(row):
        if row["n"] == 290:
            raise KeyError("no such word")
        return row

    feed = numbers(300).map(fail_late).batch(10)
    service, loaders = served(feed, 2, 1)
    with pytest.raises(rf.ReaderError, match=r"no feed is served as 'fed'.*has 'feed'"):
        rf.connect("fed", 0, wait=0)
    with pytest.raises(rf.ArgumentError, match=r"rank=2 is outside world_size=2 of .*'feed'"):
        rf.connect("feed", 2)
    with pytest.raises(rf.ArgumentError, match="pass rank="):
        rf.connect("feed")
    with pytest.raises(rf.ArgumentError, match="served as 'feed' on this Ray cluster already"):
        feed.serve("feed", 2)
    with pytest.raises(rf.ArgumentError, match="needs a reader"):
        feed.serve("other", 2, 0)
    with pytest.raises(KeyError, match="no such word"):
        list(loaders[0])
    assert len(list(loaders[1])) == 30
    service.close()
    with pytest.raises(rf.ReaderError, match="was closed"):
        list(loaders[1])


def test_every_rank_learns_that_the_service_is_gone_and_resumes_on_a_new_one(tmp_path):
    pids = CallCounter(tmp_path / "pids")
    feed = numbers(2000).shuffle().map(lambda row: pids.add(os.getpid()) or row).batch(20)
    expected, seen, states = alone(feed, 2), [[], []], []
    pids.clear()
    with feed.serve("doomed", 2, 1, prefetch_bytes=1000) as service:
        loaders = [rf.connect("doomed", rank) for rank in range(2)]
        ranks = [map(record, loader) for loader in loaders]
        for steps, own in zip(ranks, seen, strict=True):
            own += islice(steps, 5)
        actor = service._connection._actor
        pid = actor.wait(actor.ask("__ray_call__", lambda self: os.getpid()))
        os.kill(pid, signal.SIGKILL)
        for loader, steps, own in zip(loaders, ranks, seen, strict=True):
            with pytest.raises(rf.ReaderError, match="'doomed' was closed, or has died"):
                own += steps
            states.append(loader.state_dict())
    wait_until(lambda: not any(map(is_running, {pid, *pids.values()})))
    with feed.serve("doomed", 2, 1):
        for rank, state in enumerate(states):
            with rf.connect("doomed", rank) as loader:
                loader.load_state_dict(state)
                assert seen[rank] + list(map(record, loader)) == expected[rank]


@pytest.fixture
def new_rank(monkeypatch, tmp_path):
    """Makes this process another rank of a job whose other machine never comes."""
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", str(tmp_path))
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    return lambda: monkeypatch.setattr("raydata_feed.loading.config._shared_loaders", {})


def test_ranks_share_only_the_same_feed_and_free_its_readers_when_they_close(new_rank):
    def shared(rank, factor, seed=0):
        feed = numbers(8).shuffle(seed).map(lambda row: {"n": factor, "pid": os.getpid()})
        return feed.batch(8).loader(1, rank=rank, world_size=4, shared=True)

    with pytest.raises(rf.ArgumentError, match=r"WORLD_SIZE is 4, but torch\.distributed is not"):
        list(numbers(8).batch(8).loader(1, shared=True))
    new_rank()
    shared(0, factor=0)  # Only rank 0 makes this one, whose function holds another value.
    first = shared(0, factor=7)
    (own,) = first
    new_rank()
    with pytest.raises(rf.ArgumentError, match=r"other shuffle settings: seed=0 .*, not seed=1"):
        list(shared(1, factor=7, seed=1))
    new_rank()
    with first, shared(1, factor=7) as second:
        (other,) = second
    pid = int(own["pid"][0])
    assert other["n"].tolist() == [7, 7] and other["pid"][0] == pid
    wait_until(lambda: not is_running(pid), seconds=25)
