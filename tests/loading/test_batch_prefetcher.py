"""Batches that are cut while the trainer is in its step."""

import threading
import time
from itertools import chain, count, islice

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.loading.batch_prefetcher import BatchPrefetcher
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.scheduler.hosts import ThreadHost
from tests.processes import wait_until
from tests.promises import epochs, numbers, record

SEQUENCES = [list(range(1, 2 + row % 7)) for row in range(600)]


@pytest.fixture
def prefetcher():
    prefetcher = BatchPrefetcher()
    yield prefetcher
    prefetcher.close()


def train():
    time.sleep(0.002)


def in_blocks(prefetcher, steps):
    """Every third block is not at hand."""
    calls = count()

    def awaited():
        assert threading.current_thread() is threading.main_thread()
        return block()

    def block():
        return chain([first], islice(steps, 9)) if (first := next(steps, None)) else None

    return prefetcher.steps(awaited, lambda: block() if next(calls) % 3 else None)


def test_steps_and_an_error_come_in_order_whichever_thread_cuts_them(prefetcher):
    threads, got = set(), []

    def steps():
        for number in range(100):
            threads.add(threading.current_thread().name)
            yield LoadedStep(number, None, None, 0)
        raise KeyError("the last")

    with pytest.raises(KeyError, match="the last"):
        for number, *_ in in_blocks(prefetcher, steps()):
            got.append(number)
            if number % 3:
                train()
    assert got == list(range(100))
    assert threads == {"MainThread", "raydata_feed prefetcher"}


def test_a_slow_trainer_does_not_loosen_prefetch_steps(tmp_path):
    def collate(batch):
        (tmp_path / str(batch.step)).touch()
        return batch.step

    with numbers(40).batch(1).loader(1, collate=collate, prefetch_steps=3) as loader:
        for step in loader:
            time.sleep(0.03)
            assert len(list(tmp_path.iterdir())) <= step + 1 + 3


def test_a_wait_for_the_other_threads_fetch_counts_as_transfer(monkeypatch):
    fetch, fetching = ThreadHost.fetch, threading.Event()

    def slowly(*arguments):
        if threading.current_thread().name == "raydata_feed prefetcher":
            fetching.set()
            time.sleep(0.5)
        return fetch(*arguments)

    monkeypatch.setattr(ThreadHost, "fetch", slowly)
    with numbers(10_000).batch(1).loader(1, prefetch_bytes=2000) as loader:
        batches = iter(loader)
        while not fetching.wait(0.01):
            next(batches)
        list(islice(batches, 20))
        seconds = loader.stats(show=False)["trainer_seconds"]
    assert seconds["transfer"] > seconds["cutting batches"]


@pytest.mark.parametrize("readers", [None, 1])
def test_a_slow_trainer_gets_the_same_batches_and_state_and_leaves_no_thread(readers):
    feed, got = rf.from_arrays({"x": SEQUENCES, "n": np.arange(600)}).shuffle().batch(8), []
    before = set(threading.enumerate())
    with feed.loader(readers) as loader:
        for _ in range(2):
            for batch in loader:
                got.append(record(batch))
                train()
                if len(got) == 40:
                    state = loader.state_dict()
                if len(got) == 45:
                    loader.load_state_dict(state)
        (thread,) = (t for t in set(threading.enumerate()) - before if "prefetcher" in t.name)
    expected = epochs(feed, 2)
    assert got == expected[:45] + expected[40:]
    assert not thread.is_alive()


def test_a_prefetcher_that_is_late_takes_nothing_of_the_next_epoch(monkeypatch):
    late, steps = [], BatchPrefetcher.steps
    monkeypatch.setattr(BatchPrefetcher, "steps", lambda *a: late.append(a[2]) or steps(*a))
    feed = numbers(20).shuffle().batch(5)
    with feed.loader(1) as loader:
        got = list(map(record, loader))
        (cursor,) = loader._epoch_reader.host()._cursors.values()
        wait_until(lambda: any(job.done for job in cursor.chain[-1].jobs()))
        assert late[0]() is None
        assert got + list(map(record, loader)) == epochs(feed, 2)


@pytest.mark.parametrize(
    ("feed", "options", "prefetches_next_epoch"),
    [
        (numbers(9).shuffle(), {}, True),
        (rf.mix([numbers(9).shuffle(), numbers(9)], [1, 1]), {}, True),
        (numbers(9), {}, False),
        (numbers(9).shuffle(), {"collate": len}, False),
        (numbers(9).map(dict).shuffle(), {}, False),
        (numbers(9).filter(bool).shuffle(), {}, False),
        (rf.from_items([{"n": 1}]).shuffle(), {}, False),
        (rf.from_generator(lambda: iter([{"n": 1}])).shuffle(), {}, False),
    ],
)
def test_a_second_epoch_is_begun_unasked_only_if_shuffled_and_free_of_users_code(
    feed, options, prefetches_next_epoch
):
    with feed.batch(3).loader(0, **options) as loader:
        list(loader)
        (cursor,) = loader._epoch_reader.host()._cursors.values()
        assert cursor.last_epoch == prefetches_next_epoch
