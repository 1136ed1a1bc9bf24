"""All that this package needs of Ray beyond its public API. Importing it imports no Ray."""

import glob
import json
import os
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def prepare_embedded() -> None:
    """Set this process up to start or join an embedded cluster. It cannot be undone."""
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable for this when it was imported.
    # Workers run this interpreter, so `uv run` must not upload the folder and build another.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    node.Node.start_api_server = _no_api_server  # type: ignore[assignment,method-assign]
    # The autoscaler's process costs a second, and has nothing to scale.
    node.Node.start_monitor = lambda self: None  # type: ignore[method-assign]


def no_usage_report() -> AbstractContextManager[Any]:
    """Return a context in which a head with no dashboard starts no process for one.

    All that this process would do is ask cloud metadata addresses where it runs, for a usage report
    that is off. Ray has no setting for that.
    """
    return mock.patch("ray._private.node.Node.start_api_server", _no_api_server)


def _no_api_server(node: object, **options: object) -> None:
    vars(node)["_webui_url"] = None


def address_of_ray_start() -> str:
    """Return what the latest `ray start` here has noted, even if its cluster is gone."""
    from ray._private.utils import read_ray_address

    return read_ray_address() or ""


def addresses_of_local_raylets() -> list[str]:
    """Return the address of each cluster that has a running node on this machine."""
    from ray._private.services import find_gcs_addresses

    return list(find_gcs_addresses())  # type: ignore[no-untyped-call]


def visible_gpus() -> list[str]:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    if (visible := Nvidia.get_current_process_visible_accelerator_ids()) is not None:
        return visible
    return list(map(str, range(Nvidia.get_current_node_num_accelerators())))


def is_driver() -> bool:
    from ray._private import worker

    return bool(worker.global_worker.mode == worker.SCRIPT_MODE)


def shutdown_lock() -> Any:
    """Return the lock that `ray.shutdown` holds."""
    from ray._private import worker

    return worker._connect_or_shutdown_lock


def spill_folders() -> str:
    """Return a glob pattern for the folders to which this node's object store spills."""
    from ray._private.worker import global_worker

    node: Any = global_worker.node
    return os.path.join(glob.escape(node.get_session_dir_path()), "ray_spilled_objects*")


def flush_worker_output() -> None:
    """Print the workers' lines that Ray holds back as repeats. Ray cannot be used afterwards."""
    from ray._private.worker import disconnect

    disconnect()  # type: ignore[no-untyped-call]


def free_resources_by_node() -> dict[str, dict[str, float]]:
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()  # type: ignore[no-any-return,no-untyped-call]


def actor_address(handle: Any) -> tuple[str, int] | None:
    """Return the host and port of the actor's process, or None while it has none."""
    from ray._private.state import actors

    address = actors(handle._actor_id.hex()).get("Address", {})
    return (address["IPAddress"], address["Port"]) if address.get("Port") else None


def autoscaler_status() -> tuple[list[str], int]:
    """Return the types of the nodes that are up, and how many nodes are being added."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in status.active_nodes + status.idle_nodes]
        return types, len(status.pending_nodes) + len(status.pending_launches)
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}")
    report = report.get("autoscaler_report", {})
    coming = len(report.get("pending_nodes", ())) + len(report.get("pending_launches", ()))
    return list(report.get("active_nodes", ())), coming
