"""Whether the cluster has room for some actors. Ray itself would let them wait for ever."""

import time
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.errors import ResourceError
from raydata_feed.primitives.memory import Memory
from raydata_feed.primitives.waiting import Stopwatch
from raydata_feed.runtime.cluster.calls import Node
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.cluster.resources import Resources

MAX_CONCURRENCY = 100_000
"""A router or a service takes this many calls at once, so that no heartbeat waits behind them."""
_WAIT_SECONDS = 4.0
_RETURN_SECONDS = 20.0
"""The resources of stopped actors take seconds to come back, and longer on a busy machine."""
_SCALING_SECONDS = 30.0
"""An autoscaler looks at the demand every 5 seconds."""
_START_SECONDS = 120.0
_CHECK_SECONDS = 2.0
_ROUNDING = 1e-6


def options(resources: Resources) -> dict[str, Any]:
    """Return Ray's options for actors that hold those resources, and spread over the nodes."""
    others = resources.held
    return {
        "num_cpus": others.pop("CPU", 0),
        "num_gpus": others.pop("GPU", 0),
        "memory": others.pop("memory", None),
        "resources": others,
        "label_selector": resources.labels,
        "scheduling_strategy": "SPREAD",
        "enable_task_events": False,
    }


def on_callers_node(session: Session) -> dict[str, Any]:
    """Return options that pin an actor to this node, so that it outlives any other node.

    They use a label, since a soft affinity can miss its node.
    """
    return options(Resources(labels={"ray.io/node-id": session.cluster.node_id}))


def matching_nodes(session: Session, resources: Resources) -> list[Node]:
    return [
        node for node in session.ask("nodes") if node.is_alive and resources.admits(node.labels)
    ]


def dead_nodes(session: Session) -> set[str]:
    return {node.id for node in session.ask("nodes") if not node.is_alive}


def node_memory(session: Session, resources: Resources) -> Memory | None:
    """Return the memory of the largest node that can run such an actor, or None if none can yet.

    Ray spills what its object store cannot hold to files, and the rest of the memory caches those.
    """
    sizes = [
        node.total.get("memory", 0) + node.total.get("object_store_memory", 0)
        for node in matching_nodes(session, resources)
        if room(resources, node.total)
    ]
    return Memory(int(max(sizes)), "the largest node for the readers") if any(sizes) else None


def room(resources: Resources, free: dict[str, float]) -> int:
    """Return how many such actors fit into `free`, or a huge number if they hold nothing."""
    counts = (int(free.get(name, 0) / count + _ROUNDING) for name, count in resources.held.items())
    return min(counts, default=2**31)


def shortfall(session: Session, count: int, actors: str, resources: Resources) -> str | None:
    """Say what the cluster lacks for that many actors, or return None if they fit now."""
    if not (nodes := matching_nodes(session, resources)):
        return f"{count} {actors} need a node{resources.where}, but the cluster has none"
    among = f" on nodes{resources.where}" if resources.labels else ""
    for name, each in resources.held.items():
        free = sum(node.free.get(name, 0) for node in nodes)
        totals = [node.total.get(name, 0) for node in nodes]
        if free < count * each - _ROUNDING:
            return (
                f"{count} {actors} need {count * each:g} {name}{among}, but the cluster has "
                f"{free:g} of its {sum(totals):g} free: {count * each - free:g} {name} short"
            )
        if max(totals) < each:
            return (
                f"each of the {actors} needs {each:g} {name}, but no node{resources.where} has "
                f"over {max(totals):g}: {each - max(totals):g} {name} short"
            )
    if (fit := sum(room(resources, node.free) for node in nodes)) < count:
        return (
            f"each of {count} {actors} needs {resources}, but only {fit} fit: {count - fit} short"
        )
    return None


def require(
    session: Session, count: int, actors: str, resources: Resources, advice: str
) -> str | None:
    """Wait briefly for room for that many actors, or raise a `ResourceError`.

    Under an autoscaler, return the shortfall at once instead. `actors` names them in the message.
    """
    stopwatch = Stopwatch()
    while (resources.held or resources.labels) and (
        short := shortfall(session, count, actors, resources)
    ):
        if _pending_nodes(session) is not None:
            return short
        could_fit = (
            sum(room(resources, node.total) for node in matching_nodes(session, resources)) >= count
        )
        if stopwatch.seconds() > (_RETURN_SECONDS if could_fit else _WAIT_SECONDS):
            raise ResourceError(f"{short}. {advice}")
        time.sleep(0.1)
    return None


@dataclass
class StartDeadline:
    """How long a new actor may wait for a node. No time counts while an autoscaler adds nodes."""

    session: Session
    resources: Resources
    _stopwatch: Stopwatch = field(default_factory=Stopwatch)
    _since: float = 0.0
    _checked: float = 0.0

    def has_passed(self) -> bool:
        if (now := self._stopwatch.seconds()) < self._checked + _CHECK_SECONDS:
            return False
        self._checked = now
        if _pending_nodes(self.session):
            self._since = now
        if now < self._since + _SCALING_SECONDS:
            return False
        nodes = matching_nodes(self.session, self.resources)
        could_fit = any(room(self.resources, node.total) for node in nodes)
        return not could_fit or now > self._since + _START_SECONDS

    def explain(self, count: int, actors: str) -> str:
        """Say why that many actors have not started by the deadline."""
        why = (
            shortfall(self.session, count, actors, self.resources) or f"each needs {self.resources}"
        )
        waited = self._stopwatch.seconds() - self._since
        return f"{actors} did not start, and no node was being added, for {waited:.0f} s; {why}"


def _pending_nodes(session: Session) -> int | None:
    """Return how many nodes the autoscaler is adding, or None if there is no autoscaler."""
    return None if session.cluster.is_embedded else session.ask("pending_nodes")
