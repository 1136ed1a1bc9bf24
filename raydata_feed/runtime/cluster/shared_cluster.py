"""One embedded cluster for the ranks on a machine. Its owner is a process that is no rank.

The ranks meet at an abstract socket. Whoever binds it starts the owner, which tells each caller
the cluster's address, and ends once all of them have hung up, as they do when they exit or die.
"""

import hashlib
import os
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from raydata_feed.errors import ResourceError
from raydata_feed.runtime.cluster import supervisor
from raydata_feed.runtime.cluster.calls import Cluster
from raydata_feed.runtime.cluster.watchdog import answers

_START_SECONDS = 180.0
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_FAILED = "failed: "

_connections: list[socket.socket] = []
"""These stay open until this process ends, and so keep the cluster running."""


def is_one_of_several() -> bool:
    """Return whether a launcher such as torchrun has started this process beside others."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1")
    return sys.platform == "linux" and "MASTER_PORT" in os.environ and ranks != "1"


def shared_address() -> str:
    """Return the address of the ranks' cluster, which is started if no rank has done so."""
    job = [os.getuid(), sys.executable, *map(os.environ.get, _JOB)]
    name = "\0raydata_feed " + hashlib.sha256(repr(job).encode()).hexdigest()[:32]
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
            _start_owner(listener)
        if answer := _ask(name):
            if answer.startswith(_FAILED):
                raise ResourceError(f"the ranks' Ray cluster {answer}")
            return answer
        time.sleep(0.2)  # The owner was not listening yet, or was just ending.
    raise ResourceError(f"the ranks' Ray cluster did not start in {_START_SECONDS:.0f} s")


def _start_owner(listener: socket.socket) -> None:
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"]
    supervisor.launch(__name__, [listener.fileno()], ranks, is_detached=True).communicate()


def _ask(name: str) -> str:
    """Return the owner's answer, or an empty string if none came."""
    connection = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        connection.settimeout(_START_SECONDS)
        connection.connect(name)
        if not _is_ours(connection):
            raise ResourceError("another user's process holds the socket at which the ranks meet")
        with connection.makefile(encoding="utf-8") as lines:
            if answer := lines.readline().strip():
                _connections.append(connection)
                return answer
    connection.close()
    return ""


def _is_ours(connection: socket.socket) -> bool:
    """Return whether the process at the other end belongs to this user."""
    _, user, _ = struct.unpack(
        "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return bool(user == os.getuid())


def main(files: list[int], remove_at_end: Callable[[str], None], ranks: str) -> None:
    """Run the owner: start the cluster, and hand out its address until all ranks have gone."""
    listener, ports = socket.socket(fileno=files[0]), []
    try:
        cluster = _start_cluster(int(ranks), remove_at_end)
        answer, ports = cluster.address, [cluster.head, cluster.raylet]
    except Exception as error:
        answer = _FAILED + " ".join(repr(error).split())
    with listener, selectors.DefaultSelector() as waiting:
        waiting.register(listener, selectors.EVENT_READ)
        # The rank that started it has called by now, unless it has died.
        while events := waiting.select(None if len(waiting.get_map()) > 1 else 0):
            for key, _ in events:
                if key.fileobj is not listener:
                    waiting.unregister(key.fileobj)
                elif not all(map(answers, filter(None, ports))):
                    return  # The caller then starts a new owner.
                elif _is_ours(caller := listener.accept()[0]):
                    waiting.register(caller, selectors.EVENT_READ)
                    with suppress(OSError):
                        caller.sendall(f"{answer}\n".encode())


def _start_cluster(ranks: int, remove_at_end: Callable[[str], None]) -> Cluster:
    """Start the cluster. Rank r uses GPU r, so if there are more GPUs, Ray gets only those."""
    from raydata_feed.runtime import ray_internals
    from raydata_feed.runtime.cluster import driver, startup

    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    if spare := ray_internals.visible_gpus()[ranks:]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(spare)
    startup.start_embedded(remove_at_end, num_gpus=len(spare) or None, log_to_driver=False)
    return driver.cluster()
