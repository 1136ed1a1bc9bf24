"""What Ctrl-C and a fork do to a loader."""

import itertools
import random
import sys
import time

import pytest

import raydata_feed as rf
from raydata_feed.loading import loader as loader_module
from tests.processes import run_python
from tests.promises import epochs, numbers, record

pytestmark = [pytest.mark.slow, pytest.mark.new_readers]


@pytest.mark.parametrize("at", range(6))
def test_state_saved_after_ctrl_c_in_the_loader_skips_no_batch(at, monkeypatch):
    def clock():
        if next(calls) == at:
            raise KeyboardInterrupt
        return time.perf_counter()

    calls, got = itertools.count(), []
    monkeypatch.setattr(loader_module, "perf_counter", clock)
    with numbers(40).batch(4).loader(0) as loader, pytest.raises(KeyboardInterrupt):
        got.extend(batch.step for batch in loader)
    assert loader.step == len(got)


class Interrupter:
    """Raises as Ctrl-C would, at the nth point where Python looks for signals on this thread."""

    def __init__(self, at):
        self.at, self.points = at, 0

    def __enter__(self):
        sys.setprofile(self.on_event)
        return self

    def __exit__(self, *error):
        sys.setprofile(None)

    def on_event(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code is not self.__exit__.__code__:
            self.points += 1
            if self.points == self.at:
                raise KeyboardInterrupt


def shard(number):
    return ({"n": 10 * number + n} for n in range(10))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["readers", "threads", "served", "cached", "generator"])
def test_ctrl_c_at_any_point_arrives_as_itself_and_the_loader_goes_on(kind, request):
    feed = rf.from_generator(shard, range(3)) if kind == "generator" else numbers(30)
    feed = feed if kind == "threads" else feed.filter(lambda row: row["n"] % 7)
    feed = (feed.cache() if kind == "cached" else feed).batch(8)
    expected, rng, points, interrupts = epochs(feed), random.Random(0), 0, 0
    if kind == "served":
        request.addfinalizer(feed.serve("interrupted", 1, 1).close)
    readers = None if kind == "threads" else int(kind == "readers")
    loader = rf.connect("interrupted") if kind == "served" else feed.loader(readers)
    turns = 50 if kind in ("readers", "served") else 150
    for turn in range(turns):
        if kind in ("cached", "generator"):  # Only a new loader does its first epoch's work.
            loader = feed.loader(0)
        loader.set_epoch(0)
        got = []
        try:
            with Interrupter(rng.randint(1, points) if turn > 1 else None) as interrupter:
                for batch in loader:
                    got.append(batch)
            points = points if turn > 1 else interrupter.points
        except KeyboardInterrupt:
            interrupts += 1
            if loader.epoch == 0:
                loader.load_state_dict(loader.state_dict())
                got = got[: loader.step] + [None] * (loader.step - len(got)) + list(loader)
        assert len(got) == len(expected)
        assert all(b is None or record(b) == right for b, right in zip(got, expected, strict=True))
    loader.close()
    assert interrupts > turns // 4


FORKING = """
import os
import numpy as np
import raydata_feed as rf

feed = rf.from_arrays({"n": np.arange(40)}).batch(4)
with feed.loader(1) as loader:
    list(loader)
    if not (child := os.fork()):
        for other in (loader, feed.loader(1), feed.loader(0)):
            try:
                print(len(list(other)), flush=True)
            except rf.ResourceError as error:
                print(error, flush=True)
        raise SystemExit
    os.waitpid(child, 0)
    print(len(list(loader)))
"""


def test_a_fork_gets_readers_of_its_own_and_does_its_parent_no_harm(same_cluster):
    inherited, *counts = run_python("-c", FORKING, env=same_cluster).stdout.splitlines()[-4:]
    assert "is a fork" in inherited and "spawn" in inherited
    assert counts == ["10", "10", "10"]
