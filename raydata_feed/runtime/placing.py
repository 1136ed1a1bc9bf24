"""Whether the cluster has room for some actors. Ray itself would let them wait for ever."""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from raydata_feed.errors import ResourceError
from raydata_feed.runtime.staffing import Needs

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


def options(needs: Needs) -> dict[str, Any]:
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


def beside_caller() -> dict[str, Any]:
    """For an actor that must outlive any other node. A soft affinity can miss its node."""
    return options(Needs(labels={"ray.io/node-id": ray.get_runtime_context().get_node_id()}))


@dataclass(frozen=True)
class Node:
    free: dict[str, float]
    total: dict[str, float]


def nodes_for(needs: Needs) -> list[Node]:
    free, nodes = available_resources_per_node(), ray.nodes()  # type: ignore[no-untyped-call]
    return [
        Node(free.get(node["NodeID"], node["Resources"]), node["Resources"])
        for node in nodes
        if node["Alive"] and needs.admits(node["Labels"])
    ]


def dead_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if not node["Alive"]}  # type: ignore[no-untyped-call]


def room(needs: Needs, free: dict[str, float]) -> int:
    """For how many actors, if they hold anything."""
    counts = (int(free.get(name, 0) / count + _ROUNDING) for name, count in needs.held.items())
    return min(counts, default=2**31)


def shortfall(count: int, actors: str, needs: Needs) -> str | None:
    if not (nodes := nodes_for(needs)):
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


def require(count: int, actors: str, needs: Needs, advice: str) -> str | None:
    """Raises if they do not fit. Under an autoscaler, it returns the shortfall instead."""
    began = time.monotonic()
    while (needs.held or needs.labels) and (short := shortfall(count, actors, needs)):
        if _nodes_to_come() is not None:
            return short
        could_fit = sum(room(needs, node.total) for node in nodes_for(needs)) >= count
        if time.monotonic() > began + (_RETURN_SECONDS if could_fit else _WAIT_SECONDS):
            raise ResourceError(f"{short}. {advice}")
        time.sleep(0.1)
    return None


@dataclass
class Patience:
    """With an actor that has been asked for. No time counts while an autoscaler adds nodes."""

    needs: Needs
    _since: float = field(default_factory=time.monotonic)
    _checked: float = field(default_factory=time.monotonic)

    def is_spent(self) -> bool:
        if (now := time.monotonic()) < self._checked + _CHECK_SECONDS:
            return False
        self._checked = now
        if _nodes_to_come():
            self._since = now
        if now < self._since + _SCALING_SECONDS:
            return False
        could_fit = any(room(self.needs, node.total) for node in nodes_for(self.needs))
        return not could_fit or now > self._since + _START_SECONDS

    def complaint(self, count: int, actors: str) -> str:
        why = shortfall(count, actors, self.needs) or f"each needs {self.needs}"
        waited = time.monotonic() - self._since
        return f"{actors} did not start, and no node was being added, for {waited:.0f} s; {why}"


def _nodes_to_come() -> int | None:
    """None without an autoscaler. Ray then still has a monitor, with a type for each node."""
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in status.active_nodes + status.idle_nodes]
        coming = len(status.pending_nodes) + len(status.pending_launches)
    else:
        report = json.loads(_internal_kv_get("__autoscaling_status") or "{}")
        report = report.get("autoscaler_report", {})
        types = list(report.get("active_nodes", ()))
        coming = len(report.get("pending_nodes", ())) + len(report.get("pending_launches", ()))
    is_real = any(name and not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)
    return coming if is_real else None
