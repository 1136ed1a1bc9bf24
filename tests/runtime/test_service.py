"""One pool of readers for several ranks. Here the ranks are loaders of one process."""

import json
import os
import signal
import time
from collections import Counter
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.runtime.sharing.connection import Connection
from tests.processes import LoaderStats, is_running, wait_until
from tests.promises import epochs, numbers, record, write_parquet
from tests.teachers.echo import Spy, assert_aligned, sentences

ROWS = 6000


class Metered(LocalFileSystem):
    """Counts the bytes that are read, in any process."""

    cachable = False

    def __init__(self, tally):
        super().__init__()
        self.tally = tally

    def _open(self, *arguments, **options):
        file = super()._open(*arguments, **options)
        read = file.read
        file.read = lambda *size: (data := read(*size), self.tally.add(len(data)))[0]
        return file


def wide_file(folder, width=200):
    rng = np.random.default_rng(0)
    columns = {"n": np.arange(ROWS), "x": [rng.bytes(width) for _ in range(ROWS)]}
    return write_parquet(folder / "a.parquet", columns, 50)


def in_step(loaders, count=1):
    """Each rank's records."""
    steps = [step for _ in range(count) for step in zip(*loaders, strict=True)]
    return [list(map(record, rank)) for rank in zip(*steps, strict=True)]


def alone(feed, world_size, count=1):
    return [epochs(feed, count, rank=rank, world_size=world_size) for rank in range(world_size)]


@pytest.fixture
def served():
    """Serves a feed, and connects all its ranks."""
    with ExitStack() as stack:

        def serve(feed, world_size, num_workers=2, **options):
            service = stack.enter_context(feed.serve("feed", world_size, num_workers, **options))
            return service, [stack.enter_context(rf.connect("feed", r)) for r in range(world_size)]

        yield serve


def test_ranks_share_reading_and_user_code_and_fetch_only_their_rows(tmp_path, served, monkeypatch):
    read, tested, mapped = (LoaderStats(tmp_path / name) for name in ("read", "tested", "mapped"))
    # Wide enough that the footer, which each process reads, is a small part.
    path, fetched, fetch = wide_file(tmp_path, 2000), [], Connection.fetch
    feed = rf.read_parquet(path, filesystem=fs.PyFileSystem(fs.FSSpecHandler(Metered(read))))
    feed = feed.shuffle(window_bytes=3_000_000)
    feed = feed.filter(lambda row: tested.add(row["n"]) or row["n"] % 3)
    feed = feed.map(lambda row: mapped.add(row["n"]) or row).batch(48)
    expected = alone(feed, 4)
    for tally in (read, tested, mapped):
        tally.clear()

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


def test_no_rank_is_waited_for_and_memory_stays_bounded(tmp_path, served):
    """Pitfall 14: one runs ahead alone, one starts late, and one leaves and rejoins."""
    feed = rf.read_parquet(wide_file(tmp_path)).filter(lambda row: row["n"] % 3)
    feed = feed.shuffle(window_bytes=100_000).batch(60)
    expected, held = alone(feed, 3), []
    service, (ahead, late, leaving) = served(feed, 3, prefetch_bytes=100_000)
    assert list(map(record, islice(leaving, 10))) == expected[2][:10]
    state = leaving.state_dict()
    leaving.close()
    for batch, wanted in zip(ahead, expected[0], strict=True):
        assert record(batch) == wanted
        held.append(service.stats(show=False)["bytes_ahead"])
    assert 0 < max(held) < 100_000 * 2 + 2 * 110_000
    with rf.connect("feed", 2) as back:
        back.load_state_dict(state)
        assert list(map(record, back)) == expected[2][10:]
    assert list(map(record, late)) == expected[1]


def generated(shard):
    return ({"n": shard * 100 + n, "ids": [shard] * (n % 9)} for n in range(50))


def test_budgets_packing_mixing_and_generators_give_what_private_loaders_give(served):
    parts = [rf.from_generator(generated, [1, 2, 3]).shuffle(), sentences(200).shuffle()]
    feed = rf.mix(parts, [1, 3], rows=400).select(["ids"]).pack("ids", 32)
    feed = feed.batch(budget=200, weight=lambda row: int((row["segment_ids"] > 0).sum()))
    _, loaders = served(feed, 3)
    assert in_step(loaders, 2) == alone(feed, 3, 2)


def test_state_moves_between_served_and_private_loaders_of_any_world_size(served):
    feed = numbers(500).shuffle().random_map(lambda row, rng: {"n": rng.integers(99)}).batch(20)
    whole = epochs(feed)
    with feed.loader(0, rank=1, world_size=5) as private:
        list(islice(private, 7))
    _, loaders = served(feed, 2)
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(private.state_dict())))
        assert len(loader) == 25
    for wanted, *shares in zip(whole[7:12], *loaders, strict=False):
        assert [row for share in shares for row in record(share)[3]] == wanted[3]
    assert loaders[0].state_dict() == loaders[1].state_dict()
    with feed.loader(0) as private:
        private.load_state_dict(loaders[0].state_dict())
        assert list(map(record, private)) == whole[12:]
    with pytest.raises(rf.StateError, match="batch"):
        loaders[0].load_state_dict(numbers(500).batch(3).loader(0).state_dict())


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


@pytest.mark.parametrize("is_served", [False, True])
def test_the_pool_is_resized_in_mid_epoch(tmp_path, served, is_served):
    pids = LoaderStats(tmp_path / "pids")

    def slow(row):
        time.sleep(0.002)
        return pids.add(os.getpid()) or row

    feed = numbers(100_000).shuffle().map(slow).batch(10)
    pool, (loader,) = served(feed, 1, 1) if is_served else (own := feed.loader(1), [own])
    steps, seen = iter(loader), []

    def read_until(condition):
        wait_until(lambda: seen.extend(map(record, islice(steps, 10))) or condition())

    read_until(lambda: True)
    pool.resize(3)
    read_until(lambda: len(set(pids.values())) == 3)
    pool.resize(1)
    read_until(lambda: sum(map(is_running, set(pids.values()))) == 1)
    assert pool.stats()["readers"] == 1 and pool.stats()["reader_deaths"] == 0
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


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_every_rank_learns_that_the_service_is_gone_and_resumes_on_a_new_one(
    tmp_path, fate, monkeypatch
):
    monkeypatch.setattr("raydata_feed.runtime.cluster.watchdog.ROUND_SECONDS", 0.3)
    pids = LoaderStats(tmp_path / "pids")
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
        os.kill(pid, fate)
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
    return lambda: monkeypatch.setattr("raydata_feed.loading.config._shared_feeds", Counter())


def test_ranks_share_only_the_same_feed_and_free_its_readers_when_they_close(new_rank):
    def shared(rank, factor, seed=0):
        feed = numbers(8).shuffle(seed).map(lambda row: {"n": factor, "pid": os.getpid()})
        return feed.batch(8).loader(1, rank=rank, world_size=4, shared=True)

    with pytest.raises(rf.ArgumentError, match=r"WORLD_SIZE is 4, but torch\.distributed is not"):
        list(numbers(8).batch(8).loader(1, shared=True))
    new_rank()
    shared(0, factor=0)  # Rank 0 alone makes this one.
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
