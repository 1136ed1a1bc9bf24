"""One embedded cluster for the ranks on a machine, kept by a process that is none of theirs.

The ranks meet at an abstract socket. Whoever binds it starts the keeper, which tells each caller
the cluster's address, and ends once all of them have hung up, as they do when they exit or die.
"""

import hashlib
import os
import selectors
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

from raydata_feed.errors import ResourceError

_START_SECONDS = 180.0
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FAILED = "failed: "

_lines: list[socket.socket] = []


def is_one_of_several() -> bool:
    """Whether a launcher such as torchrun has started this process beside others."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1")
    return sys.platform == "linux" and "MASTER_PORT" in os.environ and ranks != "1"


def shared_address() -> str:
    job = [os.getuid(), sys.executable, *map(os.environ.get, _JOB)]
    name = "\0raydata_feed " + hashlib.sha256(repr(job).encode()).hexdigest()[:32]
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
            _start_keeper(listener)
        if answer := _ask(name):
            if answer.startswith(_FAILED):
                raise ResourceError(f"the ranks' Ray cluster {answer}")
            return answer
        time.sleep(0.2)  # The keeper was not listening yet, or was just ending.
    raise ResourceError(f"the ranks' Ray cluster did not start in {_START_SECONDS:.0f} s")


def _start_keeper(listener: socket.socket) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
    environment["PYTHONPATH"] = os.pathsep.join(
        entry for entry in sys.path if isinstance(entry, str)
    )
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"]
    # It forks, so that no rank is its parent, and a signal to a rank's group does not reach it.
    subprocess.run(
        [sys.executable, "-m", __name__, str(listener.fileno()), ranks],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,
        check=True,
    )


def _ask(name: str) -> str:
    line = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        line.settimeout(_START_SECONDS)
        line.connect(name)
        if not _is_ours(line):
            raise ResourceError("another user's process holds the socket at which the ranks meet")
        with line.makefile(encoding="utf-8") as lines:
            if answer := lines.readline().strip():
                _lines.append(line)
                return answer
    line.close()
    return ""


def _is_ours(line: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


def _keep(listener: socket.socket, ranks: int) -> None:
    try:
        answer = _start_cluster(ranks)
    except Exception as error:
        answer = _FAILED + " ".join(repr(error).split())
    with listener, selectors.DefaultSelector() as waiting:
        waiting.register(listener, selectors.EVENT_READ)
        # The rank that started it has called by now, unless it has died.
        while events := waiting.select(None if len(waiting.get_map()) > 1 else 0):
            for key, _ in events:
                if key.fileobj is not listener:
                    waiting.unregister(key.fileobj)
                elif _is_ours(line := listener.accept()[0]):
                    waiting.register(line, selectors.EVENT_READ)
                    with suppress(OSError):
                        line.sendall(f"{answer}\n".encode())


def _start_cluster(ranks: int) -> str:
    """Rank r uses GPU r. If there are more, Ray gets only those, for teachers."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    from raydata_feed.runtime.session import init_on_loopback

    visible = Nvidia.get_current_process_visible_accelerator_ids()
    gpus = (
        list(map(str, range(Nvidia.get_current_node_num_accelerators())))
        if visible is None
        else visible
    )
    if spare := gpus[ranks:]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(spare)
    return init_on_loopback(num_gpus=len(spare) or None, log_to_driver=False)


if __name__ == "__main__" and not os.fork():
    os.dup2(1, 2)  # Or whoever reads the rank's standard error would wait for this process too.
    _keep(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
