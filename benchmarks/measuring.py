"""What the benchmarks share: a fresh process for each measurement, and its peak memory."""

import json
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path

import psutil


def in_fresh_process(script: str, *arguments: object, watch_memory: bool = False) -> dict:
    """Run `script --child ARGUMENTS`, which prints a line of JSON last.

    Watching memory takes CPU time, so a run either watches or is timed.
    """
    command = [sys.executable, script, "--child", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        child = subprocess.Popen(command, stdout=out, stderr=err, cwd=Path(script).parent)
        memory = PeakMemory(child.pid)
        with memory if watch_memory else nullcontext():
            child.wait()
        if child.returncode:
            err.seek(0)
            raise subprocess.CalledProcessError(child.returncode, command, stderr=err.read())
        out.seek(0)
        result = json.loads(next(line for line in out if line.startswith("{")))
    return {**result, "peak_bytes": memory.peak}


def judged(figure: str, is_met: bool) -> str:
    return figure if is_met else f"**{figure}, missed**"


class PeakMemory:
    """Watches a process and its descendants, for as long as a `with` block lasts."""

    def __init__(self, pid: int) -> None:
        self.peak, self._process, self._ended = 0, psutil.Process(pid), threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._ended.wait(0.01):
            self.peak = max(self.peak, tree_memory(self._process))


def tree_memory(process: psutil.Process) -> int:
    """The proportional set size of a process and its descendants: shared pages count once."""
    total = 0
    try:
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_full_info().pss
    except psutil.Error:
        pass
    return total
