"""With a timeout, a model in the calling process runs on a thread, which may be left behind."""

import multiprocessing
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.usercode.seeding import states_kept
from tests.processes import wait_until


@pytest.fixture
def press_ctrl_c():
    """Another signal stands in for SIGINT, which a job in the background ignores."""
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, handler)


@pytest.fixture
def free():
    """A model hangs until this event is set."""
    yield (event := threading.Event())
    event.set()


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("phase", ["timeout", "load_timeout"])
def test_a_deadline_holds_in_this_process_too(phase, free):
    def load():
        free.wait(0 if phase == "timeout" else 60)
        return lambda batch: free.wait(60) and {"y": batch["n"]}

    teacher = rf.Teacher(load, "n", version=1, **{phase: 0.2})
    random.seed(1)
    with pytest.raises(TimeoutError, match=f"teacher load .* within {phase}=0.2 s"):
        teacher({"n": [1]})
    first = random.random()
    free.set()
    assert teacher({"n": [1]})["y"] == [1]
    twin = random.Random(1)
    assert [first, random.random()] == [twin.random(), twin.random()]


@pytest.mark.parametrize(("timeout", "error"), [(0.2, TimeoutError), (60, KeyboardInterrupt)])
def test_a_call_that_is_left_running_seeds_no_generator(timeout, error, free, press_ctrl_c):
    calls = []

    def score(batch):
        calls.append(batch)
        if error is KeyboardInterrupt and len(calls) == 1:
            press_ctrl_c()
        return free.wait(60) and {"y": batch["n"]}

    before = set(threading.enumerate())
    teacher = rf.Teacher(lambda: score, "n", version=1, batch_size=1, timeout=timeout)
    with pytest.raises(error):
        teacher({"n": [1, 2, 3]})
    threads = [each for each in set(threading.enumerate()) - before if "teacher" in each.name]
    with states_kept():
        expected = draws()
    teacher.close()
    free.set()
    wait_until(lambda: not any(each.is_alive() for each in threads))
    assert draws() == expected and len(calls) <= 1


def test_a_model_whose_load_was_interrupted_is_not_used(free, press_ctrl_c):
    def load():
        if not free.is_set():
            press_ctrl_c()
            free.wait(60)
        weights = np.array([draws()])
        return lambda batch: {"y": weights}

    teacher, twin = (rf.Teacher(load, "n", version=1, timeout=60) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        teacher({"n": [1]})
    free.set()
    assert teacher({"n": [1]})["y"].tolist() == twin({"n": [1]})["y"].tolist()


def test_draws_of_an_abandoned_call_do_not_silently_change_a_later_result():
    turn = threading.Barrier(2, timeout=60)

    def score(batch):
        if batch["n"][0] < 0:
            with suppress(threading.BrokenBarrierError):
                for count in range(1, 100):
                    turn.wait(), np.random.rand(count), turn.wait()
        else:
            turn.wait(), turn.wait()
        return {"y": np.random.rand(1)}

    teacher = rf.Teacher(lambda: score, "n", version=1, timeout=1)
    with pytest.raises(TimeoutError):
        teacher({"n": [-1]})
    try:
        with pytest.raises(rf.ReaderError, match="another thread drew"):
            teacher({"n": [1]})
    finally:
        turn.abort()


def test_a_thread_that_waited_behind_a_hung_call_gets_its_answer(free):
    hanging = threading.Event()

    def score(batch):
        if batch["n"][0] < 0:
            hanging.set()
            free.wait(60)
        return {"y": batch["n"]}

    teacher = rf.Teacher(lambda: score, "n", version=1, timeout=1)
    with ThreadPoolExecutor(1) as pool:
        hung = pool.submit(teacher, {"n": [-1]})
        assert hanging.wait(60) and teacher({"n": [1]})["y"] == [1]
        assert isinstance(hung.exception(), TimeoutError)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gives_the_model_a_thread_of_its_own():
    teacher = rf.Teacher(lambda: lambda batch: {"y": batch["n"]}, "n", version=1, timeout=20)
    teacher({"n": [1]})
    child = multiprocessing.get_context("fork").Process(target=teacher, args=[{"n": [1]}])
    child.start()
    child.join(60)
    assert child.exitcode == 0
