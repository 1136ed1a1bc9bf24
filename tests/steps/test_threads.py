"""With no readers, user code shares the global generators with the program's other threads."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.promises import epochs, numbers

DRAWS = {"random": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(1).item()}


@contextmanager
def other_thread(act):
    """Yield a function that returns once the thread has acted, each time more often than before."""
    asked, done, calls = threading.Semaphore(0), threading.Semaphore(0), [0]

    def serve():
        while asked.acquire() and calls[0] >= 0:
            calls[0] += 1
            for _ in range(calls[0] % 7 + 1):
                act()
            done.release()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield lambda: (asked.release(), done.acquire())
    finally:
        calls[0] = -1
        asked.release()
        thread.join()


def runs(pause, draw):
    def value():
        pause()
        return draw()

    def generate():
        return ({"x": value()} for _ in range(40))

    def collated():
        return list(numbers(40).batch(8).loader(0, collate=lambda batch: value()))

    def taught():
        teacher = rf.Teacher(lambda: lambda b: {"x": b["n"] + value()}, "n", version=1)
        return epochs(numbers(40).distill(teacher).batch(8))

    return {
        "distill": taught,
        "map": lambda: epochs(numbers(40).map(lambda row: {"x": value()}).batch(8)),
        "filter": lambda: epochs(numbers(40).filter(lambda row: value() < 0.5).batch(8)),
        "map_batches": lambda: epochs(
            numbers(40).map_batches(lambda batch: {"x": batch["n"] + value()}).batch(8)
        ),
        "from_generator": lambda: epochs(rf.from_generator(generate).batch(8)),
        "collate": collated,
    }


@pytest.mark.parametrize("kind", runs(None, None))
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_another_threads_draws_are_an_error_where_they_change_rows(kind, draw):
    expected = runs(lambda: None, draw)[kind]()
    with other_thread(lambda: sum(range(100))) as pause:
        assert runs(pause, draw)[kind]() == expected
    with other_thread(draw) as pause:
        assert runs(pause, lambda: 0.25)[kind]() == runs(lambda: None, lambda: 0.25)[kind]()
        with pytest.raises(rf.ReaderError, match=r"another thread drew.*Set num_workers"):
            runs(pause, draw)[kind]()


def test_another_threads_draws_are_not_taken_for_those_of_cached_code():
    with other_thread(random.random) as pause:
        feed = numbers(20).map(lambda row: pause() and row).cache().batch(8)
        assert epochs(feed) == epochs(numbers(20).batch(8))


def test_a_thread_that_draws_equally_often_in_each_call_is_not_taken_for_the_code_either():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()

        def passed(value):
            return thread.submit(random.random).result() < 2 and value

        feeds = (
            numbers(20).map(passed).cache(),
            numbers(20).map_batches(passed).cache(),
            numbers(40).filter(passed).take(20),
            rf.from_generator(lambda: (passed({"n": n}) for n in range(20))).cache(),
        )
        for feed in feeds:
            assert epochs(feed.batch(8)) == epochs(numbers(20).batch(8))


def test_loaders_on_several_threads_take_turns():
    def slow(row):
        time.sleep(0.0005)
        return {"x": random.random()}

    feeds = [numbers(100).shuffle(seed).map(slow).batch(10) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(epochs, feeds)) == list(map(epochs, feeds))


def test_user_code_may_wait_for_a_loader_on_another_thread(monkeypatch):
    monkeypatch.setattr("raydata_feed.usercode.threads._LONGEST_WAIT_SECONDS", 0.1)

    def generate():
        with ThreadPoolExecutor(1) as thread:
            yield from thread.submit(epochs, numbers(5).map(dict).batch(5)).result()[0][3]

    assert len(epochs(rf.from_generator(generate).select("n").batch(1))) == 5
