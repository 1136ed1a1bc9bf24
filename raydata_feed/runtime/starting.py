"""The host that a use of a feed runs on. Importing this does not import Ray."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.consulting import Consulted
from raydata_feed.engine.hosts import Host, InlineHost, ThreadHost
from raydata_feed.engine.jobs import Pools
from raydata_feed.runtime.staffing import Crew
from raydata_feed.shipping import Shipment

Lease = Callable[[Consulted, bool], tuple[Any, Callable[[], None]]]
"""As `Consulted.lease`."""


def host_starter(program: Program, crew: Crew, budget: int) -> Callable[[], Host]:
    """What cannot be pickled fails here. Ray is imported and started only by the result."""
    if crew.size == 0:
        return lambda: InlineHost(program, budget)
    pools = partial(start_pools, program, shipped(program), crew, own_lease)
    return lambda: ThreadHost(program, pools, budget)


def shipped(program: Program) -> Shipment:
    return Shipment.of(program, f"the feed of {program.recipe.source}")


def own_lease(service: Consulted, warm: bool) -> tuple[Any, Callable[[], None]]:
    return service.lease(warm)


def leases(program: Program, lease: Lease, holds: ExitStack) -> dict[str, tuple[Any, Any]]:
    """A link to each of its services, and what gives that up, which `holds` will call too."""
    leased = {}
    for step in program.consult_steps:
        for service in step.services:
            if service.key not in leased:
                leased[service.key] = lease(service, not step.remembers)
                holds.callback(leased[service.key][1])
    return leased


def start_pools(
    program: Program, shipment: Any, crew: Crew, lease: Lease, wake: Callable[[], None]
) -> Pools:
    from raydata_feed.runtime.link import DeskPool
    from raydata_feed.runtime.pool import ActorPool

    with ExitStack() as on_failure:
        leased = leases(program, lease, on_failure)
        pool = ActorPool(shipment, {key: link for key, (link, _) in leased.items()}, crew, wake)
        on_failure.pop_all()
    return pool, {key: DeskPool(link, wake, release) for key, (link, release) in leased.items()}
