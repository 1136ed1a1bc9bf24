"""What the benchmarks share: a fresh process for each measurement, and its peak memory."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def in_fresh_process(script: str, *arguments: object, watch_memory: bool = False) -> dict:
    """Run `script --child ARGUMENTS`, which prints a line of JSON last.

    Watching memory takes CPU time, so a run either watches or is timed.
    """
    command = [sys.executable, script, "--child", *map(str, arguments)]
    peak = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        child = psutil.Popen(command, stdout=out, stderr=err, cwd=Path(script).parent)
        while watch_memory and child.poll() is None:
            peak = max(peak, tree_memory(child))
        if child.wait():
            err.seek(0)
            raise subprocess.CalledProcessError(child.returncode, command, stderr=err.read())
        out.seek(0)
        result = json.loads(next(line for line in out if line.startswith("{")))
    return {**result, "peak_bytes": peak}


def tree_memory(process: psutil.Process) -> int:
    """The proportional set size of a process and its descendants: shared pages count once."""
    total = 0
    try:
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_full_info().pss
    except psutil.Error:
        pass
    return total
