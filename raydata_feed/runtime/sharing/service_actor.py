"""The service actor: the schedulers of feeds whose readers several ranks share.

`serve` makes one for its feed, which dies with the program. The ranks of a job make one for all
their shared loaders, which belongs to none of them, and ends itself when they have gone.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.recipe.fingerprint import Fingerprint
from raydata_feed.runtime.launch import start_pools
from raydata_feed.runtime.sharing.service_config import ServiceConfig, ServiceInfo
from raydata_feed.scheduler.hosts import SharedHost
from raydata_feed.scheduler.length import StepCounter
from raydata_feed.scheduler.retry import LeaseExpiredError
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.remote_step import RemoteBackend

_CLAIM_SECONDS = 60.0
_STOPPED = CarriedError.of(LeaseExpiredError("the shared readers have stopped"), "")


@dataclass
class _Member:
    """A loader of some rank."""

    heard: float = field(default_factory=time.monotonic)
    consumer: int = -1


@dataclass
class _Feed:
    host: Any = None
    info: Any = None
    counter: Any = None
    loaded: asyncio.Event = field(default_factory=asyncio.Event)
    claimed: float = -math.inf
    """When a rank was told to send it; infinite once that has arrived."""
    members: dict[str, _Member] = field(default_factory=dict)
    awaited: int = 0
    """The ranks that have not come yet."""
    heard: float = field(default_factory=time.monotonic)


class ServiceActor:
    """Errors are returned, as a reader's are. A loader that is silent for a lease has died."""

    def __init__(self, lease_seconds: float, is_detached: bool) -> None:
        self._lease, self._is_detached = lease_seconds, is_detached
        self._feeds: dict[str, _Feed] = {}
        self._teachers: dict[str, RemoteBackend] = {}
        self._sweeping = asyncio.ensure_future(self._sweep())
        # Ray would warn of calls on other threads too, which do not hold up this one.
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"

    async def claim(self, key: str) -> bool:
        """Whether the caller is to `load` that feed. Otherwise it has been, by now."""
        while not (feed := self._feed(key)).loaded.is_set():
            if time.monotonic() > feed.claimed + _CLAIM_SECONDS:
                feed.claimed = time.monotonic()
                return True
            await asyncio.sleep(0.05)
        return False

    async def load(self, key: str, service_config: ServiceConfig) -> ServiceInfo | CarriedError:
        if (feed := self._feed(key)).claimed < math.inf:
            feed.claimed = math.inf
            try:
                await asyncio.to_thread(self._load, feed, service_config)
            except BaseException as error:
                feed.claimed = -math.inf
                return CarriedError.of(error, "")
            feed.loaded.set()
        return await self.info(key)

    async def info(self, key: str = "") -> ServiceInfo:
        await (feed := self._feed(key)).loaded.wait()
        return feed.info  # type: ignore[no-any-return]

    async def open(
        self,
        key: str,
        member: str,
        start: Position,
        share: Share,
        stop: int | None,
        collate: CollateFunction | None,
    ) -> int | CarriedError:
        if (feed := self._feeds.get(key)) is None or feed.host is None:
            return _STOPPED
        feed.awaited -= member not in feed.members
        entry = feed.members.setdefault(member, _Member())
        feed.host.leave(entry.consumer)
        consumer: int = feed.host.open(start, share, 0, stop, collate=collate)
        entry.consumer = consumer
        return consumer

    async def next(
        self, key: str, member: str, consumer: int, last_epoch: int
    ) -> tuple[Any, StatsReport | None]:
        """None for a consumer that has left, or was taken for dead."""
        if (feed := self._feed_of(key, member, consumer)) is None:
            return None, None
        item = await asyncio.wrap_future(feed.host.ask(consumer, last_epoch))
        if isinstance(item, BaseException):
            item = CarriedError.of(item, "")
        return item, feed.host.report()

    async def heartbeat(self, key: str, member: str) -> None:
        if feed := self._feeds.get(key):
            feed.heard = time.monotonic()
            if member in feed.members:
                feed.members[member].heard = feed.heard

    async def leave(self, key: str, member: str, consumer: int) -> None:
        if feed := self._feed_of(key, member, consumer):
            feed.host.leave(consumer)

    async def quit(self, key: str, member: str) -> None:
        if (feed := self._feeds.get(key)) and (entry := feed.members.pop(member, None)):
            feed.host.leave(entry.consumer)
            # A rank that has not come yet will want the readers, and what lingers for it.
            if self._is_detached and not feed.members and feed.awaited <= 0:
                await self._close(key)

    async def call(self, key: str, method: str, *arguments: Any) -> Any:
        """A method of the host that may take long, or `steps`."""
        if (feed := self._feeds.get(key)) is None or feed.host is None:
            return _STOPPED
        try:
            target = feed.counter if method == "steps" else feed.host
            return await asyncio.to_thread(getattr(target, method), *arguments)
        except BaseException as error:
            return CarriedError.of(error, "")

    def _feed(self, key: str) -> _Feed:
        feed = self._feeds.setdefault(key, _Feed())
        feed.heard = time.monotonic()
        return feed

    def _feed_of(self, key: str, member: str, consumer: int) -> _Feed | None:
        """A number from before the feed was started again may be another rank's by now."""
        feed = self._feeds.get(key)
        entry = feed.members.get(member) if feed else None
        return feed if entry and entry.consumer == consumer else None

    def _load(self, feed: _Feed, service_config: ServiceConfig) -> None:
        shipment = service_config.shipment
        if self._is_detached:  # The rank's copy would be lost with the rank.
            shipment = ray.put(ray.get(shipment))
        program = ray.get(shipment).unpack()
        pools = partial(
            start_pools,
            program,
            shipment,
            service_config.pool_config,
            partial(self._acquire, service_config),
        )
        feed.host = SharedHost(program, pools, service_config.budget, service_config.world_size)
        feed.info = ServiceInfo(service_config.world_size, Fingerprint.of(program.recipe))
        feed.awaited = service_config.joining or service_config.world_size
        feed.counter, feed.heard = StepCounter(program.recipe), time.monotonic()

    def _acquire(
        self, service_config: ServiceConfig, teacher: RemoteBackend, warm: bool
    ) -> tuple[Any, Callable[[], None]]:
        if isinstance(given := service_config.teachers[teacher.key], str):
            return self._teachers.setdefault(given, teacher).acquire(warm)
        return given, lambda: None

    async def _close(self, key: str) -> None:
        if (feed := self._feeds.pop(key, None)) and feed.host:
            await asyncio.to_thread(feed.host.close)

    async def _sweep(self) -> None:
        """It counts its turns as well as the time, since beats wait while this process is busy."""
        while True:
            began = time.monotonic()
            for _ in range(20):
                await asyncio.sleep(self._lease / 20)
            for key, feed in list(self._feeds.items()):
                for name in [name for name, member in feed.members.items() if member.heard < began]:
                    feed.host.leave(feed.members.pop(name).consumer)
                is_loading = feed.claimed == math.inf and not feed.loaded.is_set()
                if self._is_detached and feed.heard < began and not is_loading:
                    await self._close(key)
            if self._is_detached and not self._feeds:
                ray.kill(ray.get_runtime_context().current_actor)
