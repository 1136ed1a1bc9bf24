"""The service's actor: a shell that gives a `FeedService` Ray actors as its readers."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from raydata_feed.recipe.fingerprint import Fingerprint
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.gateway.serialized import PlainlyPickled
from raydata_feed.runtime.launch import start_pools
from raydata_feed.runtime.sharing.feed_service import FeedService, RunningFeed
from raydata_feed.runtime.sharing.service_config import ServiceConfig, ServiceInfo
from raydata_feed.scheduler.hosts import SharedHost
from raydata_feed.scheduler.length import StepCounter
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.worker.remote_step import RemoteBackend


class ServiceActor(FeedService):
    def __init__(self, lease_seconds: float, is_detached: bool) -> None:
        async def start_feed(config: ServiceConfig) -> RunningFeed:
            return await asyncio.to_thread(_start_feed, is_detached, teachers, config)

        teachers: dict[str, RemoteBackend] = {}
        super().__init__(lease_seconds, is_detached, start_feed, _kill_own_actor)
        # Ray would also warn of calls on other threads, which do not hold up the event loop.
        os.environ[ray_internals.BLOCKING_GET_WARNING] = "0"

    async def next(self, key: str, client: str, consumer: int, last_epoch: int) -> tuple[Any, Any]:
        item, report = await super().next(key, client, consumer, last_epoch)
        if isinstance(item, ReadyBlock):  # Ray's slow pickler then sees only the reference.
            batches: Any = PlainlyPickled(item.batches)
            points: Any = PlainlyPickled(item.resume_points)
            item = replace(item, batches=batches, resume_points=points)
        return item, PlainlyPickled(report)


def _start_feed(
    is_detached: bool, teachers: dict[str, RemoteBackend], config: ServiceConfig
) -> RunningFeed:
    """Start a feed's readers. `teachers` holds the teachers that the service runs, by name."""

    def acquire(teacher: RemoteBackend, warm: bool) -> tuple[Any, Callable[[], None]]:
        if isinstance(given := config.teachers[teacher.key], str):
            return teachers.setdefault(given, teacher).acquire(warm)
        return given, lambda: None

    shipment = config.shipment
    if is_detached:  # The rank's copy would be lost with the rank.
        shipment = ray.put(ray.get(shipment))
    program = ray.get(shipment).unpack()
    ranks = config.world_size
    pools = partial(start_pools, program, shipment, config.pool_config, acquire, ranks=ranks)
    host = SharedHost(program, pools, config.budget, ranks)
    try:  # This reads a sample of the data, so it runs while the readers start.
        info = ServiceInfo(config.world_size, Fingerprint.of(program.recipe))
        return RunningFeed(host, info, StepCounter(program.recipe))
    except BaseException:
        host.close()
        raise


def _kill_own_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
