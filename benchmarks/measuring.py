"""What the benchmarks share: their options, fresh processes, memory, and Markdown tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress

import psutil

# Or a benchmark would attach to any cluster that happens to run on this machine.
os.environ["RAY_ADDRESS"] = "local"

IS_SMALL = "--small" in sys.argv or "SMALL_BENCHMARKS" in os.environ
"""The workloads take their sizes from it when they are imported, also in child processes."""
README = "<!-- README -->"
"""`publish.py` writes what a benchmark prints after this line into the README."""


def parser_of(description: str, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--rounds", type=int, default=1 if IS_SMALL else rounds)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    return parser


def start_child(script: str, *arguments: object) -> subprocess.Popen:
    """Start `script --child ARGUMENTS`, which answers with lines of JSON."""
    return subprocess.Popen(
        [sys.executable, script, "--child", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | ({"SMALL_BENCHMARKS": "1"} if IS_SMALL else {}),
    )


def answer_of(child: subprocess.Popen) -> dict:
    for line in child.stdout:
        if line.startswith("{"):
            return json.loads(line)
    raise subprocess.CalledProcessError(child.wait(), child.args)


def in_fresh_process(script: str, *arguments: object, watch_memory: bool = False) -> dict:
    """Return a child's one answer. Watching memory takes CPU time, so a timed run does not."""
    with start_child(script, *arguments) as child:
        memory = PeakMemory(child.pid)
        with memory if watch_memory else nullcontext():
            answer = answer_of(child)
        child.wait()
    return {**answer, "peak_bytes": memory.peak}


def family(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if it has ended."""
    with suppress(psutil.NoSuchProcess):
        return [(process := psutil.Process(pid)), *process.children(recursive=True)]
    return []


class PeakMemory:
    """Watches a process and its descendants, for as long as a `with` block lasts.

    It adds up their proportional set sizes, so that shared pages count once.
    """

    def __init__(self, pid: int) -> None:
        self.peak, self._pid, self._ended = 0, pid, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._ended.wait(0.01):
            with suppress(psutil.Error):
                total = sum(member.memory_full_info().pss for member in family(self._pid))
                self.peak = max(self.peak, total)


def rounded(figure: float) -> str:
    """Keep three digits, which is more than a rate's noise leaves."""
    return f"{float(f'{figure:.3g}'):,.10g}"


def with_spread(figures: Sequence[float]) -> str:
    """Return the median, and the lowest and highest if there are several."""
    spread = f" ({rounded(min(figures))} to {rounded(max(figures))})"
    return rounded(statistics.median(figures)) + spread * (len(figures) > 1)


def print_table(heads: Sequence[str], rows: Iterable[Sequence], labels: int = 1) -> None:
    """The first `labels` columns are text, and the others are figures."""
    print("|", " | ".join(heads), "|\n|" + "---|" * labels + "--:|" * (len(heads) - labels))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
