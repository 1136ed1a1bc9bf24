"""The host that a use of a feed runs on. Importing this does not import Ray."""

from collections.abc import Callable
from contextlib import ExitStack

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.hosts import Host, InlineHost, ThreadHost
from raydata_feed.engine.jobs import Pools
from raydata_feed.shipping import Shipment


def host_starter(
    program: Program, readers: int | None, reader_cpus: float | None, budget: int
) -> Callable[[], Host]:
    """What cannot be pickled fails here. Ray is imported and started only by the result."""
    if readers == 0:
        return lambda: InlineHost(program, budget)
    shipment = Shipment.of(program, f"the feed of {program.recipe.source}")

    def pools(wake: Callable[[], None]) -> Pools:
        from raydata_feed.runtime.link import DeskPool
        from raydata_feed.runtime.pool import ActorPool

        services: dict[str, DeskPool] = {}
        with ExitStack() as on_failure:
            for step in program.consult_steps:
                for service in step.services:
                    if service.key not in services:
                        link, release = service.lease(warm=not step.remembers)
                        services[service.key] = DeskPool(link, wake, release)
                        on_failure.callback(release)
            links = {key: pool.link for key, pool in services.items()}
            pool = ActorPool(shipment, links, readers, reader_cpus, wake)
            on_failure.pop_all()
        return pool, services

    return lambda: ThreadHost(program, pools, budget)
