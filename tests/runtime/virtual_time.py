"""An event loop with a fake clock, which jumps to the next timer whenever nothing is ready."""

import asyncio
import functools
import selectors
from types import SimpleNamespace

import pytest


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "the test waits for something that can never happen"
        self.now += timeout
        assert self.now < 100_000, "the test has waited for more than a day"
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        (future := self.create_future()).set_result(function(*arguments))
        return future


def now():
    return asyncio.get_running_loop().time()


def skip(seconds):
    """Let that time pass with nothing running, as in a process that is suspended."""
    asyncio.get_running_loop()._clock.now += seconds


def in_virtual_time(test):
    """Run an async test on that loop. A `Stopwatch` reads the same clock."""

    @functools.wraps(test)
    def run(**arguments):
        with pytest.MonkeyPatch.context() as patch, asyncio.Runner(loop_factory=_Loop) as runner:
            clock = SimpleNamespace(monotonic=runner.get_loop().time)
            patch.setattr("raydata_feed.primitives.waiting.time", clock)
            runner.run(test(**arguments))

    return run
