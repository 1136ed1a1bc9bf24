"""Processes that take turns: each starts once, and is suspended while the others work.

So no loader prefetches off the clock, and none takes CPU time from another.
"""

import subprocess
import threading
from contextlib import suppress

import psutil
from measuring import answer_of, family, start_child

LONGEST_TURN = 90
"""After so many seconds a process is taken to hang, and is killed."""


class TurnTaker:
    """The child answers each line of its standard input, and ends when that is closed."""

    def __init__(self, script: str, *arguments: object) -> None:
        self._child = start_child(script, *arguments)

    def turn(self) -> dict:
        self._tell_all(psutil.Process.resume)
        watchdog = threading.Timer(LONGEST_TURN, self._tell_all, [psutil.Process.kill])
        watchdog.start()
        try:
            print(file=self._child.stdin, flush=True)
            return answer_of(self._child)
        finally:
            watchdog.cancel()
            self._tell_all(psutil.Process.suspend)

    def close(self) -> None:
        members = family(self._child.pid) if self._child.poll() is None else []
        self._tell_all(psutil.Process.resume)
        with suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=10)
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()

    def _tell_all(self, signal) -> None:
        for member in family(self._child.pid) if self._child.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                signal(member)
