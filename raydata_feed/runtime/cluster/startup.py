"""How a gateway, or the owner of the ranks' cluster, starts a Ray cluster or attaches to one."""

import logging
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import ray

from raydata_feed.errors import ResourceError
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster.watchdog import HTTP2_PREFACE
from raydata_feed.shipping.environment import is_of_a_rank

EMBEDDED_LABEL = "raydata-feed/embedded"
_ATTACH_SECONDS = 10.0
_HTTP2_SETTINGS = 4
"""A gRPC server begins with a frame of this type, which its fourth byte gives."""


def started_here() -> str:
    """Return the address of a `ray start` here, which `ray submit` does not name to its script.

    The file that notes it outlives a cluster that was killed, and another server, such as Redis,
    may have that port by now. So the address counts only while a raylet here belongs to it.
    """
    if not (address := ray_internals.address_of_ray_start()):
        return ""
    ports = {each.rpartition(":")[2] for each in ray_internals.addresses_of_local_raylets()}
    return address if address.rpartition(":")[2] in ports else ""


def attach(address: str) -> None:
    """Attach this process to a running cluster, or raise a `ResourceError`."""
    try:
        if address == "auto":  # Ray would trust the file of a cluster that is gone.
            if not (running := ray_internals.addresses_of_local_raylets()):
                raise ConnectionError("no node of a cluster runs on this machine")
            address = started_here() or running[0]
        _wait_for_grpc(address)
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise ResourceError(
            f"cannot attach to the Ray cluster at {address}: {error}. "
            "RAY_ADDRESS=local gives this program one of its own"
        ) from error


def _wait_for_grpc(address: str) -> None:
    """Raise unless a gRPC server answers there soon. Ray itself would retry for many minutes."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + _ATTACH_SECONDS
    while port.isdecimal() and "://" not in host:
        try:
            connection = socket.create_connection((host.strip("[]"), int(port)), _ATTACH_SECONDS)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
            continue
        with connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            try:
                connection.sendall(HTTP2_PREFACE)
                greeting = connection.recv(4)
            except OSError:
                greeting = b""
        if greeting[3:] != bytes([_HTTP2_SETTINGS]):
            raise ConnectionError("the server on that port does not answer as a Ray head does")
        return


def start_embedded(remove_at_end: Callable[[str], None], **options: Any) -> None:
    """Start an embedded cluster. `remove_at_end` gets a pattern of the folders that it leaves."""
    for name in filter(is_of_a_rank, list(os.environ)):
        del os.environ[name]
    join_embedded("local", labels={EMBEDDED_LABEL: "true"}, **options)
    if pattern := ray_internals.spill_folders():
        remove_at_end(pattern)


def join_embedded(address: str, **options: Any) -> None:
    """Attach this process to an embedded cluster, or start one if the address is "local"."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", **ray_internals.EMBEDDED_ENVIRONMENT}
    ray_internals.prepare_embedded()
    ray.init(address, include_dashboard=False, logging_level=logging.ERROR, **options)
