"""Which rank a loader is, and of which job."""

import logging
import os
import secrets
import socket
import sys
from typing import Any

from raydata_feed.arguments import whole_number
from raydata_feed.errors import ArgumentError

_log = logging.getLogger("raydata_feed")


def find_rank(
    rank: int | None, world_size: int | None, group: Any, served: str = ""
) -> tuple[int, int]:
    """What is not given comes from an initialised `torch.distributed`, or else is 0 and 1.

    `served` names the service whose world size it is.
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


def require_group_of_launcher() -> None:
    """Or each of a launcher's ranks would take itself for the only one, and get all rows."""
    if not _distributed() and (ranks := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise ArgumentError(
            f"WORLD_SIZE is {ranks}, but torch.distributed is not initialised; make a shared "
            "loader after init_process_group, or pass rank= and world_size="
        )


def job_name() -> str:
    """Equal on the job's ranks, with no wait for any, and not that of an earlier job."""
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


def _distributed() -> Any:
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
