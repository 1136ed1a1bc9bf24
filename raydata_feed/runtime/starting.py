"""The host that a use of a feed runs on. Importing this does not import Ray."""

from collections.abc import Callable

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.hosts import Host, InlineHost, ThreadHost
from raydata_feed.shipping import Shipment
from raydata_feed.steps.protocol import READERS


def host_starter(
    program: Program, readers: int | None, reader_cpus: float | None, budget: int
) -> Callable[[], Host]:
    """What cannot be pickled fails here. Ray is imported and started only by the result."""
    if readers == 0:
        return lambda: InlineHost(program, budget)
    shipment = Shipment.of(program, f"the feed of {program.recipe.source}")

    def start() -> Host:
        from raydata_feed.runtime.pool import ActorPool

        def pools(wake: Callable[[], None]) -> dict[str, ActorPool]:
            return {READERS: ActorPool(shipment, readers, reader_cpus, wake)}

        return ThreadHost(program, pools, budget)

    return start
