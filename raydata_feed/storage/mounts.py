"""What this process can tell about the file systems that it sees. Only Linux tells their kind."""

import contextlib
import functools
import os
import socket
from pathlib import Path

_SHARED = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "fuse.")
_UNSTABLE_INODES = ("fuse", "cifs", "smb", "9p", "virtiofs", "vfat", "exfat", "vboxsf")


@functools.cache
def this_node() -> tuple[str, ...]:
    """Return a value that is equal only in processes for which a path means the same file."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return socket.gethostname(), boot, os.readlink("/proc/self/ns/mnt")
    return (socket.gethostname(),)


@functools.cache
def mount_kind(device: int) -> str:
    """Return the kind of file system on a device, such as "nfs4", or "" if it is not known."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].partition(" ")[0]
    return ""


def is_shared(kind: str) -> bool:
    """Tell whether several nodes see the same files, with the same times, on this kind of mount."""
    return kind == "fuse" or kind.startswith(_SHARED)


def keeps_inodes(kind: str) -> bool:
    """Tell whether a file keeps its inode number for life on this kind of mount."""
    return not kind.startswith(_UNSTABLE_INODES)
