"""The calls of Ray's API that a session makes, in its own process or in its gateway."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ray
from ray import exceptions

from raydata_feed.errors import FeedError
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster.calls import (
    ActorDiedError,
    CallError,
    Cluster,
    Node,
    ObjectLostError,
    OwnerDiedError,
)
from raydata_feed.runtime.cluster.metrics import Metrics
from raydata_feed.runtime.cluster.startup import EMBEDDED_LABEL

actor_address = ray_internals.actor_address
_metrics: dict[tuple[str, ...], Metrics] = {}


def identity() -> tuple[str, str] | None:
    """Return this process's node and job, or None if it is attached to no cluster."""
    # After `ray.shutdown()`, perhaps on another thread, `ray.get_runtime_context` starts a cluster.
    with suppress(AssertionError, AttributeError):
        if ray.is_initialized():
            context = ray.runtime_context.get_runtime_context()
            return context.get_node_id(), context.get_job_id()
    return None


def cluster() -> Cluster:
    context = ray.get_runtime_context()
    is_embedded = EMBEDDED_LABEL in context.get_node_labels()
    if not ray_internals.is_driver():
        return Cluster(context.gcs_address, context.get_node_id(), is_embedded)
    node = own_node()
    raylet = ray_internals.raylet_address(node)
    store_bytes = int(node["Resources"].get("object_store_memory", 0))
    return Cluster(context.gcs_address, node["NodeID"], is_embedded, raylet, store_bytes)


def own_node() -> Any:
    own = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == own)  # type: ignore[no-untyped-call]


def nodes() -> list[Node]:
    free = ray_internals.free_resources_by_node()
    return [
        Node(id, node["Alive"], node["Labels"], free.get(id, node["Resources"]), node["Resources"])
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        for id in [node["NodeID"]]
    ]


def pending_nodes() -> int | None:
    """Return how many nodes the autoscaler is adding, or None if there is no autoscaler."""
    return ray_internals.pending_nodes(ray.get_runtime_context().gcs_address)


def start_actor(kind: str, options: dict[str, Any], *arguments: Any) -> Any:
    """Start an actor of the class that `kind` names, such as "readers.reader.Reader"."""
    return _actor_class(kind).options(**options).remote(*arguments)


@cache
def _actor_class(kind: str) -> Any:
    module, name = kind.rsplit(".", 1)
    return ray.remote(getattr(importlib.import_module(f"raydata_feed.runtime.{module}"), name))


def find_actor(name: str, namespace: str) -> Any:
    return ray.get_actor(name, namespace)


def actor_names(namespace: str) -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in actors if actor["namespace"] == namespace)


def call(handle: Any, method: str, returns: int, *arguments: Any) -> list[Any]:
    references = getattr(handle, method).remote(*arguments)
    return references if returns > 1 else [references]


def kill(handle: Any) -> None:
    ray.kill(handle)


def put(value: Any) -> Any:
    return ray.put(value)


def get(reference: Any, seconds: float) -> list[Any]:
    """Return a list with the value, or an empty one if the value has not come in that time."""
    try:
        with translating():
            return [ray.get(reference, timeout=seconds)]
    except TimeoutError:
        return []


def publish(tags: dict[str, str], figures: dict[str, Any] | None) -> None:
    """Set a loader's gauges. None for `figures` means that it has closed."""
    if figures is None:
        _metrics.pop(tuple(tags.values()), None)
    else:
        _metrics.setdefault(tuple(tags.values()), Metrics(tags)).publish(figures)


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except exceptions.GetTimeoutError:
        raise
    except exceptions.RayError as error:
        raise translated(error) from None


def translated(error: BaseException) -> BaseException:
    """Return an error that needs no Ray to be unpickled or caught."""
    if isinstance(error, FeedError):
        return error
    if isinstance(error, exceptions.RayTaskError):
        is_lost = isinstance(error.cause, exceptions.ObjectLostError)
        return ObjectLostError(str(error.cause)) if is_lost else CallError(str(error))
    kinds: dict[type[BaseException], type[Exception]] = {
        exceptions.OwnerDiedError: OwnerDiedError,
        exceptions.ObjectLostError: ObjectLostError,
        ValueError: ValueError,
        exceptions.RayError: ActorDiedError,
    }
    kind = next((own for theirs, own in kinds.items() if isinstance(error, theirs)), CallError)
    return kind(str(error))
