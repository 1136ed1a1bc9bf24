"""The reader actor: a shell around a `Worker`."""

import ctypes
import platform
from typing import Any

import ray

from raydata_feed.columns.block import Block
from raydata_feed.errors import FeedTimeoutError, ResourceError, TeacherError
from raydata_feed.runtime.cluster.supervisor import unblock_job_signals
from raydata_feed.runtime.gateway.serialized import Serialized
from raydata_feed.runtime.readers.sizing import private_bytes
from raydata_feed.shipping import Shipment, apply_changes
from raydata_feed.shipping.settings import Settings
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.context import WorkerCache
from raydata_feed.worker.worker import Task, Worker

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Reader:
    """It returns exceptions, since Ray loses some classes and takes `SystemExit` for a death."""

    _worker: Worker

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._changes: Settings | None = None
        keep_freed_memory()
        unblock_job_signals()

    def load(self, shipment: Shipment, routers: dict[str, Any]) -> CarriedError | None:
        try:
            self._worker = Worker(shipment.unpack(), is_remote=True, cache=WorkerCache(routers))
        except BaseException as error:
            return CarriedError.of(error)
        return None

    def update(self, changes: Settings) -> None:
        """Store changes of the settings. The next task applies them, and reports any error."""
        self._changes = changes

    def ping(self) -> tuple[str, str]:
        """Return the id and the address of this actor's node."""
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return ray.get_runtime_context().get_node_id(), address

    @ray.method(num_returns=2)
    def run(
        self, assignment: tuple[Task, tuple[int, ...], list[int], list[int]], *new: Block
    ) -> tuple[Serialized | None, Serialized | CarriedError]:
        """Run a task on the part of the program that `path` leads to.

        `inputs` numbers the task's blocks. This actor has those in `kept`, and the rest are `new`.
        Each task of a shuffled window needs all its blocks, and each argument costs half a
        millisecond, so a block is passed once.
        """
        task, path, inputs, kept = assignment
        blocks = {number: self._blocks[number] for number in kept}
        missing = [number for number in dict.fromkeys(inputs) if number not in blocks]
        self._blocks = blocks | dict(zip(missing, new, strict=True))
        try:
            if self._changes is not None:
                apply_changes(self._changes)
                self._changes = None
            block, summary = self._worker.run(task, [self._blocks[n] for n in inputs], path)
            summary.reader_bytes = private_bytes()
            # Returned, not put: the block must outlive this actor.
            return Serialized.of(block), Serialized.of(summary)
        except (ResourceError, TeacherError, FeedTimeoutError) as error:
            return None, CarriedError.of(error, "")  # A traceback of this actor would mislead.
        except BaseException as error:
            return None, CarriedError.of(error)


def keep_freed_memory() -> None:
    """Keep glibc from returning freed blocks to the kernel, which would zero them for reuse."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_MMAP_THRESHOLD, 192 * 2**20)  # Before version 2.35, it refuses this much.
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
