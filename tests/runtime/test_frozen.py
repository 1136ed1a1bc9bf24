"""Processes that stop answering, and those that only seem to."""

import ctypes
import os
import socket
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest

import raydata_feed as rf
from raydata_feed.primitives.waiting import Stopwatch
from raydata_feed.runtime.cluster import watchdog
from raydata_feed.runtime.session import connect
from tests.processes import CallCounter, is_running, wait_until
from tests.promises import epochs, numbers, record

ROUND_SECONDS = 0.25
LIMIT_SECONDS = 15 * ROUND_SECONDS
"""By then a process that is silent has been given up."""


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    connect()
    monkeypatch.setattr(watchdog, "ROUND_SECONDS", ROUND_SECONDS)


@pytest.fixture
def freeze():
    frozen = []
    yield lambda pid: frozen.append(psutil.Process(pid)) or frozen[-1].suspend()
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def inside(actor, function):
    return actor.wait(actor.ask("__ray_call__", lambda self: function()))


def test_a_frozen_reader_is_replaced_and_one_that_holds_the_gil_is_not(tmp_path, freeze):
    pids, holds = CallCounter(tmp_path / "pids"), CallCounter(tmp_path / "holds")

    def work(row):
        pids.add(os.getpid())
        if row["n"] == 300:
            holds.add(1)
            ctypes.PyDLL(None).sleep(int(1.5 * LIMIT_SECONDS))
        return row

    got = []
    with numbers(400).map(work).batch(10).loader(1, prefetch_steps=2) as loader:
        for batch in loader:
            got.append(record(batch))
            if batch.step == 3:
                freeze(pids.values()[0])
        assert loader.stats(show=False)["reader_deaths"] <= 1
    assert got == epochs(numbers(400).batch(10))
    assert len(set(pids.values())) == 2 and len(holds.values()) == 1
    wait_until(lambda: not is_running(pids.values()[0]))


def test_a_frozen_replica_is_replaced_and_a_frozen_router_is_reported(tmp_path, freeze):
    loads = CallCounter(tmp_path / "loads")

    def load():
        loads.add(os.getpid())
        return lambda batch: {"m": batch["n"]}

    with rf.Teacher(load, "n", version=1).start() as teacher:
        router = teacher._backend.handle().router
        inside(router, partial(setattr, watchdog, "ROUND_SECONDS", ROUND_SECONDS))
        freeze(loads.values()[0])
        assert teacher({"n": [5]})["m"].tolist() == [5] and len(loads.values()) == 2

        with numbers(100_000).distill(teacher).batch(10).loader(1, prefetch_bytes=1) as loader:
            next(steps := iter(loader))
            freeze(pid := inside(router, os.getpid))
            with pytest.raises(rf.TeacherError, match=r"calls of teacher load .* has not answered"):
                list(steps)
        assert teacher({"n": [6]})["m"].tolist() == [6]
    wait_until(lambda: not any(map(is_running, [pid, *loads.values()])))


def test_shared_loaders_go_on_after_their_service_froze_or_took_them_for_dead(
    tmp_path, monkeypatch, freeze
):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", str(tmp_path))
    monkeypatch.setattr("raydata_feed.runtime.sharing.connection.LEASE_SECONDS", 3.0)
    feed, loaders = numbers(600).shuffle().batch(20), []
    for rank in range(2):
        monkeypatch.setattr("raydata_feed.loading.config._shared_loaders", {})
        loaders.append(feed.loader(1, rank=rank, world_size=2, shared=True, prefetch_bytes=1))
    steps = zip(*(map(record, loader) for loader in loaders), strict=True)
    got = list(islice(steps, 5))
    host = loaders[0]._epoch_reader.host()
    freeze(inside(host._actor, os.getpid))
    got += islice(steps, 5)

    pid = inside(host._actor, os.getpid)
    with monkeypatch.context() as suspended:  # The service hears no more of the ranks.
        suspended.setattr(type(host._actor), "tell", lambda *arguments: None)
        wait_until(lambda: not is_running(pid))
    got += steps
    for rank, loader in enumerate(loaders):
        loader.close()
        assert [step[rank] for step in got] == epochs(feed, rank=rank, world_size=2)


def test_silence_is_counted_in_rounds_and_a_closed_port_may_be_final():
    def rounds_until_lost(address, **limits):
        losses = []
        watch = watchdog.Watch(partial(watchdog.PortCheck, address), losses.append, **limits)
        for rounds in range(1, 40):
            watch.check()
            time.sleep(0.01)
            if losses:
                return rounds, losses[0]

    with socket.create_server(("127.0.0.1", 0)) as frozen:
        address = frozen.getsockname()
        assert rounds_until_lost(address) == (13, "has not answered for 2 s")
    assert rounds_until_lost(address)[0] == 13
    assert rounds_until_lost(address, may_return=False)[1] == "has died"


def test_time_in_suspension_does_not_count_against_a_timeout(monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(
        "raydata_feed.primitives.waiting.time", SimpleNamespace(monotonic=lambda: now[0])
    )
    stopwatch = Stopwatch()
    for gap in (1, 3600, 1):
        now[0] += gap
        seconds = stopwatch.seconds()
    assert seconds == pytest.approx(5)
