"""Which rank a loader is."""

import logging
import sys
from typing import Any

from raydata_feed.arguments import whole_number
from raydata_feed.errors import ArgumentError

_log = logging.getLogger("raydata_feed")


def find_rank(rank: int | None, world_size: int | None, group: Any) -> tuple[int, int]:
    """What is not given comes from an initialised `torch.distributed`, or else is 0 and 1."""
    distributed: Any = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    if group is not None and not is_up:
        raise ArgumentError("group= was given, but torch.distributed is not initialised")
    if is_up and (rank is None or world_size is None) and world_size != 1:
        theirs = distributed.get_world_size(group)
        if theirs < 0:
            raise ArgumentError("this process is not a member of group=")
        if world_size not in (None, theirs):
            raise ArgumentError(
                f"world_size={world_size} is not torch.distributed's {theirs}, so pass rank= too"
            )
        rank, world_size = distributed.get_rank(group) if rank is None else rank, theirs
        _log.info("This loader is rank %s of %s, from torch.distributed.", rank, world_size)
    world_size = whole_number("world_size", 1 if world_size is None else world_size, 1)
    rank = whole_number("rank", 0 if rank is None else rank)
    if rank >= world_size:
        raise ArgumentError(
            f"rank={rank} is outside world_size={world_size}, whose ranks are 0 to {world_size - 1}"
        )
    return rank, world_size
