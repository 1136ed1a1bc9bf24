"""Whether the cluster has room for some actors. Ray itself would let them wait for ever."""

import time
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.errors import ResourceError
from raydata_feed.primitives.waiting import Stopwatch
from raydata_feed.runtime.cluster.calls import Node
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.cluster.resources import Resources

MOST_WAITING = 100_000
"""Calls of a desk or a service that may be under way. A beat must never queue behind them."""
_WAIT_SECONDS = 4.0
_RETURN_SECONDS = 20.0
"""What stopped actors held takes seconds to come back, and more on a busy machine."""
_SCALING_SECONDS = 30.0
"""An autoscaler looks at the demand every 5 seconds."""
_START_SECONDS = 120.0
_CHECK_SECONDS = 2.0
_ROUNDING = 1e-6


def options(needs: Resources) -> dict[str, Any]:
    """For actors that take the nodes in turn."""
    others = needs.held
    return {
        "num_cpus": others.pop("CPU", 0),
        "num_gpus": others.pop("GPU", 0),
        "memory": others.pop("memory", None),
        "resources": others,
        "label_selector": needs.labels,
        "scheduling_strategy": "SPREAD",
        "enable_task_events": False,
    }


def beside_caller(session: Session) -> dict[str, Any]:
    """For an actor that must outlive any other node. A soft affinity can miss its node."""
    return options(Resources(labels={"ray.io/node-id": session.cluster.node_id}))


def nodes_for(session: Session, needs: Resources) -> list[Node]:
    return [node for node in session.ask("nodes") if node.is_alive and needs.admits(node.labels)]


def dead_nodes(session: Session) -> set[str]:
    return {node.id for node in session.ask("nodes") if not node.is_alive}


def room(needs: Resources, free: dict[str, float]) -> int:
    """For how many actors, if they hold anything."""
    counts = (int(free.get(name, 0) / count + _ROUNDING) for name, count in needs.held.items())
    return min(counts, default=2**31)


def shortfall(session: Session, count: int, actors: str, needs: Resources) -> str | None:
    if not (nodes := nodes_for(session, needs)):
        return f"{count} {actors} need a node{needs.where}, but the cluster has none"
    among = f" on nodes{needs.where}" if needs.labels else ""
    for name, each in needs.held.items():
        free = sum(node.free.get(name, 0) for node in nodes)
        totals = [node.total.get(name, 0) for node in nodes]
        if free < count * each - _ROUNDING:
            return (
                f"{count} {actors} need {count * each:g} {name}{among}, but the cluster has "
                f"{free:g} of its {sum(totals):g} free: {count * each - free:g} {name} short"
            )
        if max(totals) < each:
            return (
                f"each of the {actors} needs {each:g} {name}, but no node{needs.where} has over "
                f"{max(totals):g}: {each - max(totals):g} {name} short"
            )
    if (fit := sum(room(needs, node.free) for node in nodes)) < count:
        return f"each of {count} {actors} needs {needs}, but only {fit} fit: {count - fit} short"
    return None


def require(session: Session, count: int, actors: str, needs: Resources, advice: str) -> str | None:
    """Raises if they do not fit. Under an autoscaler, it returns the shortfall instead."""
    stopwatch = Stopwatch()
    while (needs.held or needs.labels) and (short := shortfall(session, count, actors, needs)):
        if _pending_nodes(session) is not None:
            return short
        could_fit = sum(room(needs, node.total) for node in nodes_for(session, needs)) >= count
        if stopwatch.seconds() > (_RETURN_SECONDS if could_fit else _WAIT_SECONDS):
            raise ResourceError(f"{short}. {advice}")
        time.sleep(0.1)
    return None


@dataclass
class StartDeadline:
    """With an actor that has been asked for. No time counts while an autoscaler adds nodes."""

    session: Session
    needs: Resources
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
        nodes = nodes_for(self.session, self.needs)
        could_fit = any(room(self.needs, node.total) for node in nodes)
        return not could_fit or now > self._since + _START_SECONDS

    def explain(self, count: int, actors: str) -> str:
        why = shortfall(self.session, count, actors, self.needs) or f"each needs {self.needs}"
        waited = self._stopwatch.seconds() - self._since
        return f"{actors} did not start, and no node was being added, for {waited:.0f} s; {why}"


def _pending_nodes(session: Session) -> int | None:
    """Return None without an autoscaler."""
    return None if session.cluster.is_embedded else session.ask("pending_nodes")
