"""Every name that this package uses from Ray beyond Ray's public API.

A Ray release may drop any of them. Each function here therefore looks its names up when it is
called, and either falls back on a safe default or raises a `ResourceError` that names what is
missing. docs/ray.md lists them for users. Importing this module does not import Ray.
"""

import glob
import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raydata_feed.errors import ResourceError

EMBEDDED_ENVIRONMENT = {
    # Despite its name, 0 makes Ray listen on loopback only, also on Linux.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray frees objects once a second, and a second's blocks can be a gigabyte of fresh pages.
    "RAY_free_objects_batch_size": "1",
}
"""The embedded cluster is started with these undocumented variables."""
BLOCKING_GET_WARNING = "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"
"""With this variable at 0, Ray does not warn of `ray.get` in an asynchronous actor."""
HEAD_RECONNECT_SECONDS = "RAY_gcs_rpc_server_reconnect_timeout_s"
"""This variable says how long Ray's processes wait for a head that has gone."""
STORE_FILE_MARK = "/plasma"
"""The path of each file behind the object store's memory contains this."""

_CONSTANTS, _NODE = "ray._private.ray_constants", "ray._private.node"
_WORKER, _STATE = "ray._private.worker", "ray._private.state"
_OWN_CLUSTER = "call ray.init() before the first loader starts"
_MISSING: Any = object()
_stand_in_lock = threading.RLock()


def prepare_embedded() -> None:
    """Set this process up to start or join an embedded cluster. This cannot be undone.

    Raises:
        ResourceError: The cluster could not be kept on loopback, or kept from asking cloud
            metadata addresses where it runs.
    """
    _require(_CONSTANTS, "ENABLE_RAY_CLUSTER", "keep its cluster on loopback", _OWN_CLUSTER)
    node_class = _node_class()
    # Ray read the variable for this constant when it was imported.
    _replace(_CONSTANTS, "ENABLE_RAY_CLUSTER", False)
    # Workers run this interpreter, so `uv run` must not upload the folder and build another.
    _replace(_CONSTANTS, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    node_class.start_api_server = _skip_api_server
    if hasattr(node_class, "start_monitor"):
        # The autoscaler's process costs a second, and has nothing to scale.
        node_class.start_monitor = lambda self: None


@contextmanager
def no_usage_report() -> Iterator[None]:
    """Within this context, a head that has no dashboard starts no process for one.

    All that this process would do is ask cloud metadata addresses where it runs, for a usage report
    that is off. Ray has no setting for that.
    """
    node_class = _node_class()
    original, node_class.start_api_server = node_class.start_api_server, _skip_api_server
    try:
        yield
    finally:
        node_class.start_api_server = original


def _node_class() -> Any:
    _require(_NODE, "Node.start_api_server", "turn off Ray's cloud probe", _OWN_CLUSTER)
    return _find(_NODE, "Node")


def _skip_api_server(node: object, *arguments: object, **options: object) -> None:
    vars(node)["_webui_url"] = None


def is_client() -> bool:
    """Return whether the program is connected through Ray Client. This sends nothing."""
    if "ray.util.client" not in sys.modules or not hasattr(sys.modules["ray"], "is_initialized"):
        return False
    return bool(_find("ray.util.client", "ray.is_connected", bool)())


def is_attached() -> bool:
    """Return whether this process is a Ray driver or worker. This does not import Ray."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    # Under Ray Client, `is_initialized` would ask the server.
    return bool(is_initialized and not is_client() and is_initialized())


def address_of_ray_start() -> str:
    """Return the address that the latest `ray start` here has noted, even if that is gone."""
    return _find("ray._private.utils", "read_ray_address", str)() or ""


def addresses_of_local_raylets() -> list[str]:
    """Return the address of each cluster that has a running node on this machine."""
    purpose, advice = "find the cluster of `ray start`", "set RAY_ADDRESS to its head's host:port"
    return list(_require("ray._private.services", "find_gcs_addresses", purpose, advice)())


def visible_gpus() -> list[str]:
    """Return the ids of the NVIDIA GPUs that this process may use."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "NoDevFiles")]
    count = "NvidiaGPUAcceleratorManager.get_current_node_num_accelerators"
    return list(map(str, range(_find("ray._private.accelerators", count, int)() or 0)))


def is_driver() -> bool:
    """Return False only if this process is known to be a Ray worker.

    A worker that is taken for a driver merely watches its node without need.
    """
    mode, of_driver = _find(_WORKER, "global_worker.mode"), _find(_WORKER, "SCRIPT_MODE")
    return mode is None or of_driver is None or bool(mode == of_driver)


def shutdown_lock() -> Any:
    """Return the lock that `ray.shutdown` holds."""
    return _find(_WORKER, "_connect_or_shutdown_lock", _stand_in_lock)


def spill_folders() -> str | None:
    """Return a glob pattern for the folders to which this node's object store spills."""
    if (session_folder := _find(_WORKER, "global_worker.node.get_session_dir_path")) is None:
        return None
    return os.path.join(glob.escape(session_folder()), "ray_spilled_objects*")


def flush_worker_output() -> None:
    """Print the workers' lines that Ray holds back as repeats. Ray cannot be used afterwards."""
    _find(_WORKER, "disconnect", lambda: None)()


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return what is free on each node, by the node's id. Nodes may be missing."""
    return dict(_find(_STATE, "available_resources_per_node", dict)())


def raylet_address(node: Mapping[str, Any]) -> tuple[str, int] | None:
    """Return the host and port of the raylet in an entry of `ray.nodes()`, if it has them."""
    host, port = node.get("NodeManagerAddress"), node.get("NodeManagerPort")
    return (host, port) if host and port else None


def store_socket(node: Mapping[str, Any]) -> str | None:
    """Return the path of the object store's socket in an entry of `ray.nodes()`, if it has one."""
    return node.get("ObjectStoreSocketName")


def actor_address(handle: Any) -> tuple[str, int] | None:
    """Return the host and port of the actor's process, or None if they are not known."""
    actors = _find(_STATE, "actors")
    # An actor's handle may answer an unknown attribute with a method of the actor.
    to_hex = getattr(getattr(handle, "_actor_id", None), "hex", None)
    if actors is None or to_hex is None:
        return None
    address = actors(to_hex()).get("Address", {})
    host, port = address.get("IPAddress"), address.get("Port")
    return (host, port) if host and port else None


def was_killed(error: BaseException) -> bool:
    """Return whether Ray's message says that the actor was stopped on purpose."""
    return "ray.kill" in str(error)


def pending_nodes(cluster_address: str) -> int | None:
    """Return how many nodes the autoscaler is adding, or None if there is no autoscaler.

    If Ray cannot tell, the result is 0. Actors then wait for room until their start deadline.
    """
    is_v2 = _find("ray.autoscaler.v2.utils", "is_autoscaler_v2")
    if is_v2 is None:
        return 0
    if not (status := _autoscaler_v2(cluster_address) if is_v2() else _autoscaler_v1()):
        return 0
    types, pending = status
    # Without an autoscaler, Ray makes up a type for each node from the node's id.
    is_real = any(name and not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)
    return pending if is_real else None


def _autoscaler_v2(cluster_address: str) -> tuple[list[str], int] | None:
    """Return the types of the nodes that are up, and how many nodes are being added."""
    if (get_status := _find("ray.autoscaler.v2.sdk", "get_cluster_status")) is None:
        return None
    status = get_status(cluster_address)
    try:
        types = [node.ray_node_type_name for node in status.active_nodes + status.idle_nodes]
        return types, len(status.pending_nodes) + len(status.pending_launches)
    except AttributeError:
        return None


def _autoscaler_v1() -> tuple[list[str], int] | None:
    """Return the same as `_autoscaler_v2`, from the report that the older autoscaler stores."""
    if (get := _find("ray.experimental.internal_kv", "_internal_kv_get")) is None:
        return None
    report = json.loads(get("__autoscaling_status") or "{}").get("autoscaler_report", {})
    pending = len(report.get("pending_nodes", ())) + len(report.get("pending_launches", ()))
    return list(report.get("active_nodes", ())), pending


def _find(module: str, path: str, default: Any = None) -> Any:
    """Return the attribute at a dotted path in a module of Ray, or `default` if there is none."""
    try:
        found: Any = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        return default
    return found


def _require(module: str, path: str, purpose: str, advice: str) -> Any:
    if (found := _find(module, path, _MISSING)) is _MISSING:
        raise ResourceError(
            f"Ray {_find('ray', '__version__')} has no {module}.{path}, which raydata_feed needs "
            f"to {purpose}; {advice}, upgrade raydata_feed, or install ray==2.61.0"
        )
    return found


def _replace(module: str, name: str, value: Any) -> None:
    if _find(module, name, _MISSING) is not _MISSING:
        setattr(sys.modules[module], name, value)
