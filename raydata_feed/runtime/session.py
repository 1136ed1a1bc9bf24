"""Which cluster a process uses, and through which session. Importing this does not import Ray."""

import os
import threading
from typing import Any

from raydata_feed.errors import ResourceError
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster import shared_cluster
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.gateway.channel import Handle
from raydata_feed.runtime.gateway.client import GatewaySession


class _Sessions:
    """The sessions of one process. A forked child starts with none."""

    def __init__(self, is_fork_of_ray: bool = False) -> None:
        self.is_fork_of_ray = is_fork_of_ray
        self.lock = threading.RLock()
        self.gateway: GatewaySession | None = None
        self.direct: Any = None


_own = _Sessions()


def connect() -> Session:
    """Return the session for new work. If there is none that lives, start one."""
    if _own.is_fork_of_ray:
        raise ResourceError(
            "this process is a fork of one that called ray.init, so Ray cannot work in it; start "
            'it with multiprocessing\'s "spawn" method, or use num_workers=0'
        )
    if ray_internals.is_client():
        raise _client_refused('this program has called ray.init("ray://...")')
    with _own.lock:
        if (session := current()) is None:
            session = _own.gateway = _start_gateway()
        return session


def current() -> Session | None:
    """Return the session that `connect` would return, or None if it would have to start one."""
    gateway = _own.gateway if _own.gateway and _own.gateway.is_alive else None
    if _own.is_fork_of_ray or not ray_internals.is_attached():
        return gateway
    from raydata_feed.runtime.cluster import driver

    # The program may have attached to the gateway's cluster later, whose teachers it still uses.
    is_same = gateway and gateway.cluster.node_id in (driver.identity() or ())
    return gateway if is_same else _direct()


def session_of(reference: Any) -> Session:
    """Return the session in which a reference or an actor's handle is valid."""
    return reference.session if isinstance(reference, Handle) else _direct()


def _direct() -> Session:
    from raydata_feed.runtime.cluster import direct, driver

    with _own.lock:
        if _own.direct is None or _own.direct.identity != driver.identity():
            _own.direct = direct.DirectSession()
        return _own.direct  # type: ignore[no-any-return]


def _start_gateway() -> GatewaySession:
    if os.environ.get("RAY_ADDRESS", "").strip().lower().startswith("ray://"):
        raise _client_refused("RAY_ADDRESS is a ray:// address")
    session = GatewaySession()
    try:
        address = os.environ.get("RAY_ADDRESS") or session.start_up("started_here")
        if address not in ("", "local"):
            session.join("attach", address)
        elif shared_cluster.is_one_of_several():
            session.join("join_embedded", shared_cluster.shared_address())
        else:
            session.join("start_embedded")
    except BaseException:
        session.close()
        raise
    return session


def _client_refused(cause: str) -> ResourceError:
    return ResourceError(
        f"{cause}, but raydata_feed does not work through Ray Client: it reads blocks from the "
        "object store of its own node. Run the program on a node of the cluster, as `ray job "
        "submit` does, with the head's host:port as the address; or use num_workers=0"
    )


def _after_fork() -> None:
    global _own
    inherited, _own = _own, _Sessions(ray_internals.is_attached())
    if inherited.gateway:
        inherited.gateway.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
