"""What a session tells of its cluster, and how a call can fail. None of it needs Ray."""

from dataclasses import dataclass

from raydata_feed.errors import ReaderError


@dataclass(frozen=True)
class Cluster:
    """The cluster of a session, as this process sees it."""

    address: str
    node_id: str
    """This process runs on the node with this id."""
    is_embedded: bool
    raylet: tuple[str, int] | None = None
    """This is that node's host and port. A Ray worker has none, since it ends with its node."""
    store_bytes: int = 0

    @property
    def head(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        return host.strip("[]"), int(port)


@dataclass(frozen=True)
class Node:
    """One node of the cluster, with its free and its total resources."""

    id: str
    is_alive: bool
    labels: dict[str, str]
    free: dict[str, float]
    total: dict[str, float]


class CallError(ReaderError):
    """Ray could not run a call, or could not deliver its result."""


class ActorDiedError(CallError):
    """The actor has died, was killed or has stopped answering."""


class ObjectLostError(CallError):
    """A result, or an argument of the call, was lost with its node."""


class OwnerDiedError(ObjectLostError):
    """The process that asked for a result has died, which loses the result too."""


class ClusterLostError(CallError):
    """The cluster has failed, or the program has shut Ray down."""


def brief(error: BaseException) -> str:
    """Return the start of one of Ray's long messages, on one line."""
    return " ".join(str(error).split())[:600]
