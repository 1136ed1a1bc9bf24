"""Starts the host and the pools that run a feed. Importing this does not import Ray."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.scheduler.hosts import Host, InlineHost, ThreadHost
from raydata_feed.scheduler.pools import Pools
from raydata_feed.shipping import Shipment
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.remote_step import RemoteBackend

Acquire = Callable[[RemoteBackend, bool], tuple[Any, Callable[[], None]]]
"""Such a function takes a backend, and does what `RemoteBackend.acquire` does."""


def host_starter(program: Program, pool_config: PoolConfig, budget: int) -> Callable[[], Host]:
    """Return a function that starts the program's host, and Ray if that needs readers.

    The program is pickled now, so that an error in that comes when the loader is made.
    """
    if pool_config.size == 0:
        return lambda: InlineHost(program, budget)
    pools = partial(start_pools, program, shipped(program), pool_config, acquire_own)
    return lambda: ThreadHost(program, pools, budget)


def shipped(program: Program) -> Shipment:
    """Pickle the program for its readers."""
    return Shipment.of(program, f"the feed of {program.recipe.source}")


def acquire_own(backend: RemoteBackend, warm: bool) -> tuple[Any, Callable[[], None]]:
    return backend.acquire(warm)


def acquire_backends(
    program: Program, acquire: Acquire, holds: ExitStack
) -> dict[str, tuple[Any, Any]]:
    """Return, by key, each backend's `RouterHandle` and a function that releases the backend.

    Closing `holds` calls those functions too.
    """
    acquired = {}
    for step in program.remote_steps:
        for backend in step.backends:
            if backend.key not in acquired:
                acquired[backend.key] = acquire(backend, not step.caches_responses)
                holds.callback(acquired[backend.key][1])
    return acquired


def start_pools(
    program: Program,
    shipment: Any,
    pool_config: PoolConfig,
    acquire: Acquire,
    wake: Callable[[], None],
    ranks: int = 1,
) -> Pools:
    """Start readers for that many ranks, and acquire the teachers.

    The pools call `wake` when a job ends.
    """
    from raydata_feed.runtime.readers.pool import ActorPool
    from raydata_feed.runtime.replicas.handle import RouterPool

    with ExitStack() as on_failure:
        acquired = acquire_backends(program, acquire, on_failure)
        routers = {key: router for key, (router, _) in acquired.items()}
        pool = ActorPool(shipment, routers, pool_config, wake, ranks)
        on_failure.pop_all()
    return pool, {
        key: RouterPool(router, wake, release) for key, (router, release) in acquired.items()
    }
