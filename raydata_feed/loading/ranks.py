"""The discovery of a loader's rank, its world size and the training job that it belongs to."""

import logging
import os
import secrets
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any

from raydata_feed.errors import ArgumentError
from raydata_feed.primitives.arguments import whole_number

_log = logging.getLogger("raydata_feed")
_PROCESS_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
"""These are set by torchrun, Accelerate and DeepSpeed; by srun; and by two kinds of mpirun."""
_SHARDERS = {
    "IterableDatasetShard.__iter__": "Accelerate, as in a Trainer, keeps only a part of them",
    "DataLoaderDispatcher._fetch_batches": "Accelerate, as in a Trainer, reads only rank 0's",
    "StepExamplesIterable.__iter__": "split_dataset_by_node keeps only a part of them",
    "ShardingFilterIterDataPipe.__iter__": "sharding_filter keeps only a part of them",
}
"""These functions of other libraries divide among the ranks whatever they iterate over."""


class RankFinder:
    """It finds a loader's rank and world size, even if the process group is made later."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._given = rank, world_size, group
        self.known: tuple[int, int] | None = None
        """The rank and world size are kept here once nothing can change them."""
        self.check_loop: Callable[[], None] = lambda: None
        """It raises if the trainer would take the loader's steps for those of one rank."""
        if self._is_settled() or group is not None or not _launcher():
            self.find()
        else:
            whole_number("rank", rank or 0)
            whole_number("world_size", 1 if world_size is None else world_size, 1)

    def find(self) -> tuple[int, int]:
        """Return the rank and world size. Raise if a launcher's processes have no group yet."""
        if self.known:
            return self.known
        if self._is_settled():
            self.known = find_rank(*self._given)
            return self.known
        if launcher := _launcher():
            raise ArgumentError(
                f"{launcher} is {os.environ[launcher]}, but torch.distributed is not initialised, "
                "so each process would get the same rows. Call init_process_group or Accelerator() "
                "before the loop, or pass rank= and world_size=; world_size=1 gives all rows"
            )
        return find_rank(*self._given)

    def for_loop(self) -> tuple[int, int]:
        """Return what `find` does, or raise if the caller would lose rows or repeat them."""
        rank, world_size = self.find()
        self.check_loop()
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        fix = (
            "Loop over the loader itself, which has its own workers; for a Trainer, pass the feed "
            "to rf.huggingface.with_feeds(Trainer)"
        )
        if world_size > 1:
            sharder = "a DataLoader's worker is reading them" if worker else _calling_sharder()
            if sharder:
                raise ArgumentError(
                    f"the rows would be sharded twice: this loader yields those of rank {rank} "
                    f"of {world_size}, and {sharder}. {fix}"
                )
        elif worker and worker.num_workers > 1 and self._given[1] is None:
            raise ArgumentError(
                f"each of the DataLoader's {worker.num_workers} workers would yield all of this "
                f"loader's rows. {fix}. If you divide the rows yourself, pass world_size=1"
            )
        return rank, world_size

    def _is_settled(self) -> bool:
        rank, world_size, _ = self._given
        return world_size == 1 or None not in (rank, world_size) or _distributed() is not None


def find_rank(
    rank: int | None, world_size: int | None, group: Any, served: str = ""
) -> tuple[int, int]:
    """Return the rank and the world size.

    What is not given comes from an initialised `torch.distributed`, or else is 0 and 1. If the
    world size is a service's, `served` names that service for the errors.
    """
    distributed = _distributed()
    is_up, whose = distributed is not None, served and f" of the service {served!r}"
    if served and rank is None and world_size != 1 and not is_up:
        raise ArgumentError(f"pass rank=, from 0 up to but without world_size={world_size}{whose}")
    if group is not None and not is_up:
        raise ArgumentError("group= was given, but torch.distributed is not initialised")
    if is_up and (rank is None or world_size is None) and world_size != 1:
        theirs = distributed.get_world_size(group)
        if theirs < 0:
            raise ArgumentError("this process is not a member of group=")
        if world_size not in (None, theirs):
            raise ArgumentError(
                f"world_size={world_size}{whose} is not torch.distributed's {theirs}, so pass "
                "rank= too"
            )
        rank, world_size = distributed.get_rank(group) if rank is None else rank, theirs
        _log.info("This loader is rank %s of %s, from torch.distributed.", rank, world_size)
    world_size = whole_number("world_size", 1 if world_size is None else world_size, 1)
    rank = whole_number("rank", 0 if rank is None else rank)
    if rank >= world_size:
        raise ArgumentError(
            f"rank={rank} is outside world_size={world_size}{whose}, whose ranks are 0 to "
            f"{world_size - 1}"
        )
    return rank, world_size


def _calling_sharder() -> str | None:
    """Return what a caller does that divides the loader's rows among the ranks again, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname in _SHARDERS:
            return _SHARDERS[frame.f_code.co_qualname]
        if str(frame.f_globals.get("__name__")).startswith("raydata_feed.worker."):
            return "another feed reads them as if they were all"
    return None


def _launcher() -> str | None:
    """Return the variable by which a launcher says that it has started several processes."""
    if os.environ.get("WORLD_SIZE") == "1":  # It overrides the launchers around it.
        return None
    counts = ((name, os.environ.get(name, "")) for name in _PROCESS_COUNTS)
    return next((name for name, count in counts if count.isdecimal() and int(count) > 1), None)


def job_name() -> str:
    """Return a name that all ranks of this job share and no earlier job had, without a barrier."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if distributed := _distributed():
        store = distributed.distributed_c10d._get_default_store()
        return str(store.compare_set(f"raydata_feed/{attempt}", "", secrets.token_hex(16)).decode())
    if run := os.environ.get("TORCHELASTIC_RUN_ID"):
        return f"{run} {attempt} {socket.gethostname()} {os.getppid()}"
    raise ArgumentError(
        "shared=True finds the other ranks through torch.distributed or torchrun, but neither is "
        "in use; call feed.serve in one process, and rf.connect in each rank"
    )


def global_rank() -> tuple[int, int]:
    """Return this process's rank and the world size in `torch.distributed`, or else 0 and 1."""
    distributed = _distributed()
    return (distributed.get_rank(), distributed.get_world_size()) if distributed else (0, 1)


def _distributed() -> Any:
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
