"""The parent of a process that uses Ray. When that ends, this kills all that it has started.

It is run as a script, and imports neither Ray nor this package, so it is small and cannot fail
with them. It leads a process group of its own, and it and its descendants block the signals with
which a scheduler warns a job, so batches keep coming while the trainer finishes its checkpoint.
"""

import ctypes
import glob
import importlib
import importlib.util
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

_JOB_SIGNALS = ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_PR_SET_CHILD_SUBREAPER = 36


def launch(
    module: str, files: Sequence[int], *arguments: str, is_detached: bool = False
) -> subprocess.Popen[bytes]:
    """Run `main(files, remove_at_end, *arguments)` of a module of this package under a supervisor.

    It ends when the result's `stdin` is closed, as it is when this process dies. One that
    `is_detached` is no child of this process, and ends only when its `main` returns.
    """
    import_path = [entry for entry in sys.path if isinstance(entry, str)]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    config = json.dumps([module, files, arguments, is_detached, import_path, script])
    # Whoever reads this process's output must not have to wait for a detached one.
    output = subprocess.DEVNULL if is_detached else None
    return subprocess.Popen(
        [sys.executable, "-P", "-u", __file__, config],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=files,
        process_group=0,
    )


def unblock_job_signals() -> None:
    """Let the processes that user code starts here get those signals. This one still survives."""
    if threading.current_thread() is not threading.main_thread():
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    if not blocked.issuperset(_job_signals()):  # Somebody else has started this cluster.
        return

    def handle_with(handler: Callable[..., None] | signal.Handlers) -> None:
        for number in _job_signals():
            signal.signal(number, handler)
            signal.siginterrupt(number, False)

    handle_with(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _job_signals())


def _job_signals() -> list[signal.Signals]:
    return [signal.Signals[name] for name in _JOB_SIGNALS]


def _supervise(config: str) -> NoReturn:
    module, files, arguments, is_detached, import_path, script = json.loads(config)
    signal.pthread_sigmask(signal.SIG_BLOCK, _job_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if is_detached and os.fork():
        os._exit(0)
    if sys.platform == "linux":  # Orphans, such as the agents of a dead raylet, become children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    from_child, to_supervisor = os.pipe()
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.path[:] = import_path
        if script:  # Ray names a job after its script, and lets workers import what lies beside it.
            sys.argv[0] = sys.modules["__main__"].__file__ = script
        _run(module, files, to_supervisor, arguments)
    for file in (*files, to_supervisor):
        os.close(file)
    leftovers, watched = b"", [from_child] if is_detached else [from_child, 0]
    while True:
        ready, _, _ = select.select(watched, [], [], 10)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG)[0]) not in (0, child):
                pass
            child = 0 if ended else child
        if from_child in ready and (received := os.read(from_child, 2**16)):
            leftovers += received
        elif ready or not child:
            break
    _kill_descendants(child)
    for pattern in leftovers.split(b"\0")[:-1]:
        for folder in glob.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)
    if sys.platform != "linux":  # Orphans cannot be adopted there, but the raylet is in this group.
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _run(module: str, files: list[int], to_supervisor: int, arguments: list[str]) -> NoReturn:
    def remove_at_end(pattern: str) -> None:
        os.write(to_supervisor, os.fsencode(pattern) + b"\0")

    try:
        for file in files:
            os.set_inheritable(file, False)
        # The package's `__init__` imports NumPy, pyarrow and all else, which would delay the start.
        spec = importlib.util.find_spec("raydata_feed")
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        importlib.import_module(module).main(files, remove_at_end, *arguments)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _kill_descendants(child: int) -> None:
    children = [child] if child else _children()
    while children:
        for pid in children:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
        children = _children()


def _children() -> list[int]:
    children = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with suppress(OSError, IndexError), open(path, "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.split("/")[2]))
    return children


if __name__ == "__main__":
    _supervise(sys.argv[1])
