"""How much memory this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_OWN_GROUPS, _GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
"""These are set by torchrun and Accelerate, and by Open MPI."""


class Memory(NamedTuple):
    nbytes: int
    owner: str
    """This says who has that much, as the subject of a sentence."""


def local_ranks() -> int:
    """Return how many ranks the launcher has started on this machine, or 1 without one."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return next((int(count) for count in counts if count.isdecimal()), 1) or 1


def machine_memory(loaders: int = 1) -> Memory | None:
    """Return the machine's memory or its cgroup's limit, or None if the system does not tell.

    Where `loaders` ranks each hold the same data, it returns the share of one of this machine's.
    """
    limits = [Memory(nbytes, "this container (cgroup)") for nbytes in _cgroup_limits()]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(
            Memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine")
        )
    if (least := min((limit for limit in limits if limit.nbytes > 0), default=None)) is None:
        return None
    ranks = min(loaders, local_ranks())
    if ranks < 2:
        return least
    return Memory(least.nbytes // ranks, f"each of the {ranks} ranks on {least.owner}")


def process_memory(loaders: int = 1) -> Memory | None:
    """Return what `machine_memory` does, or this process's own limit if that is lower."""
    limits = [machine_memory(loaders)]
    if sys.platform != "win32":
        import resource

        for kind, option in (resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d"):
            if (nbytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(Memory(nbytes, f"this process (ulimit {option})"))
    return min(filter(None, limits), default=None)


def _cgroup_limits() -> Iterator[int]:
    """Yield the limit of this process's cgroup and of each above it, in version 1 or 2.

    A container may see its own group as the root, whatever path the process is said to have.
    """
    try:
        groups = [line.split(":", 2) for line in _OWN_GROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # The file is absent, or says "max".
                yield int((_GROUPS_ROOT / controllers / folder / name).read_text())
