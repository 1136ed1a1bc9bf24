"""What Ctrl-C and a fork do to a loader."""

import itertools
import time

import pytest

from raydata_feed.loading import loader as loader_module
from tests.processes import run_python
from tests.promises import numbers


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
        os._exit(0)
    os.waitpid(child, 0)
    print(len(list(loader)))
"""


def test_a_fork_is_refused_readers_and_does_its_parent_no_harm():
    inherited, new, *counts = run_python("-c", FORKING).stdout.splitlines()[-4:]
    assert all("is a fork" in line and "spawn" in line for line in (inherited, new))
    assert counts == ["10", "10"]
