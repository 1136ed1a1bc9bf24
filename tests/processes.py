"""For tests that run a script of their own, or watch processes."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest


def missing(reason):
    """Skip on a user's machine. In CI every test must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def importing_tests():
    """An environment in which a script can import the modules in `tests`."""
    paths = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def write_script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stderr
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.05)


class CallCounter:
    """Counts calls across processes."""

    def __init__(self, path):
        self._path = path
        self.clear()

    def add(self, value):
        with open(self._path, "a") as file:
            file.write(f"{value}\n")

    def values(self):
        return [int(line) for line in self._path.read_text().split()]

    def clear(self):
        self._path.write_text("")
