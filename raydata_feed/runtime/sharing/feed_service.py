"""`FeedService`, which holds the schedulers of feeds whose readers several ranks share.

`Feed.serve` starts a service for one feed, and that service dies with its program. The ranks of a
job start one service for all their shared loaders. That one is detached: it belongs to no rank, and
ends itself when they have gone. This module uses no Ray; `ServiceActor` runs it as an actor.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.errors import ArgumentError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.runtime.sharing.declarations import Declaration
from raydata_feed.runtime.sharing.service_config import ServiceConfig, ServiceInfo
from raydata_feed.scheduler.hosts import SharedHost
from raydata_feed.scheduler.length import StepCounter
from raydata_feed.scheduler.retry import LeaseExpiredError
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.collate import CollateFunction

CLAIM_SECONDS = 60.0
"""If the rank that has claimed a feed has not sent it after this long, another may claim it."""
_CLAIM_POLL_SECONDS = 0.05
_SLEEPS_PER_LEASE = 20
_STOPPED = CarriedError.of(LeaseExpiredError("the shared readers have stopped"), "")


@dataclass(frozen=True)
class RunningFeed:
    """A feed whose scheduler and readers have been started."""

    host: SharedHost
    info: ServiceInfo
    counter: StepCounter


@dataclass
class _Client:
    """One loader of some rank."""

    last_heard: float
    consumer: int = -1


@dataclass
class _FeedState:
    """What the service tracks about one feed, from the first time that a rank names it."""

    last_heard: float
    running: RunningFeed | None = None
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    loaded: asyncio.Event = field(default_factory=asyncio.Event)
    claimed_at: float = -math.inf
    clients: dict[str, _Client] = field(default_factory=dict)
    missing_ranks: int = 0
    """This many of the expected ranks have not connected yet."""

    @property
    def host(self) -> SharedHost:
        assert self.running is not None
        return self.running.host


class FeedService:
    """It runs on one event loop, and takes a loader that is silent for a lease for dead.

    In its methods, `key` names a feed and `client` names a loader. They return their errors as
    `CarriedError`, so that those reach other processes intact.
    """

    def __init__(
        self,
        lease_seconds: float,
        is_detached: bool,
        start_feed: Callable[[ServiceConfig], Awaitable[RunningFeed]],
        terminate: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A detached service calls `terminate` once it has no feed left."""
        self._lease_seconds, self._is_detached = lease_seconds, is_detached
        self._start_feed, self._terminate, self._clock = start_feed, terminate, clock
        self._feeds: dict[str, _FeedState] = {}
        self._declarations: dict[str, Declaration] = {}
        self._expiry = asyncio.ensure_future(self._expire_leases())

    async def claim(
        self, key: str, declarations: Sequence[Declaration] = ()
    ) -> bool | CarriedError:
        """Return True if the caller is to `load` the feed, or False once another rank has.

        The result is an error if another rank has contradicted one of the caller's declarations.
        """
        try:
            for own in declarations:
                own.require_match(self._declarations.setdefault(own.key, own))
        except ArgumentError as error:
            return CarriedError.of(error, "")
        while (feed := self._touch(key)).running is None:
            if not feed.loading.locked() and self._clock() > feed.claimed_at + CLAIM_SECONDS:
                feed.claimed_at = self._clock()
                return True
            await asyncio.sleep(_CLAIM_POLL_SECONDS)
        return False

    async def load(self, key: str, config: ServiceConfig) -> CarriedError | None:
        """Start the feed, unless it runs already. After a failure, any rank may claim it."""
        async with (feed := self._touch(key)).loading:
            if feed.running is None:
                try:
                    feed.running = await self._start_feed(config)
                except BaseException as error:
                    feed.claimed_at = -math.inf
                    return CarriedError.of(error, "")
                feed.missing_ranks = config.expected_ranks or config.world_size
                feed.last_heard = self._clock()
                feed.loaded.set()
        return None

    async def info(self, key: str = "") -> ServiceInfo:
        """Wait until the feed runs, and describe it."""
        await (feed := self._touch(key)).loaded.wait()
        assert feed.running is not None
        return feed.running.info

    async def open(
        self,
        key: str,
        client: str,
        start: Position,
        share: Share,
        stop: int | None,
        collate: CollateFunction | None,
    ) -> int | CarriedError:
        """Return the number of a new consumer, which replaces the client's earlier one."""
        if (feed := self._feeds.get(key)) is None or feed.running is None:
            return _STOPPED
        feed.missing_ranks -= client not in feed.clients
        state = feed.clients.setdefault(client, _Client(self._clock()))
        feed.host.leave(state.consumer)
        state.consumer = feed.host.open(start, share, 0, stop, collate=collate)
        return state.consumer

    async def next(
        self, key: str, client: str, consumer: int, last_epoch: int
    ) -> tuple[Any, StatsReport | None]:
        """Return the consumer's next block, epoch end or error, and the scheduler's totals.

        The first is None if the consumer has left, or its lease has expired.
        """
        if (feed := self._feed_of(key, client, consumer)) is None:
            return None, None
        item = await asyncio.wrap_future(feed.host.ask(consumer, last_epoch))
        if isinstance(item, BaseException):
            item = CarriedError.of(item, "")
        return item, feed.host.report()

    async def heartbeat(self, key: str, client: str) -> None:
        """Renew the leases of the client and of its feed."""
        if feed := self._feeds.get(key):
            feed.last_heard = self._clock()
            if client in feed.clients:
                feed.clients[client].last_heard = feed.last_heard

    async def leave(self, key: str, client: str, consumer: int) -> None:
        """End one consumer. Its client may open another."""
        if feed := self._feed_of(key, client, consumer):
            feed.host.leave(consumer)

    async def disconnect(self, key: str, client: str) -> None:
        """Forget a loader that has closed. A detached service stops a feed with its last one."""
        if (feed := self._feeds.get(key)) and (state := feed.clients.pop(client, None)):
            feed.host.leave(state.consumer)
            # A rank that has not come yet will want the readers, and the results kept for it.
            if self._is_detached and not feed.clients and feed.missing_ranks <= 0:
                await self._close(key)

    async def call(self, key: str, method: str, *arguments: Any) -> Any:
        """Call a method of the feed's host, or `steps`, on a thread, since it may take long."""
        if (feed := self._feeds.get(key)) is None or feed.running is None:
            return _STOPPED
        try:
            target = feed.running.counter if method == "steps" else feed.host
            return await asyncio.to_thread(getattr(target, method), *arguments)
        except BaseException as error:
            return CarriedError.of(error, "")

    def _touch(self, key: str) -> _FeedState:
        """Return the feed's state, which may be new, and renew the feed's lease."""
        feed = self._feeds.setdefault(key, _FeedState(0.0))
        feed.last_heard = self._clock()
        return feed

    def _feed_of(self, key: str, client: str, consumer: int) -> _FeedState | None:
        """Return the feed if the consumer is this client's.

        A number from before the feed was started again may belong to another rank by now.
        """
        feed = self._feeds.get(key)
        state = feed.clients.get(client) if feed else None
        return feed if state and state.consumer == consumer else None

    async def _close(self, key: str) -> None:
        if (feed := self._feeds.pop(key, None)) and feed.running:
            await asyncio.to_thread(feed.host.close)

    async def _expire_leases(self) -> None:
        while True:
            began = self._clock()
            # If this process is busy or suspended, heartbeats wait unread. With many short sleeps
            # in place of one, they are read before any lease expires.
            for _ in range(_SLEEPS_PER_LEASE):
                await asyncio.sleep(self._lease_seconds / _SLEEPS_PER_LEASE)
            for key, feed in list(self._feeds.items()):
                for client in [c for c, state in feed.clients.items() if state.last_heard < began]:
                    feed.host.leave(feed.clients.pop(client).consumer)
                if self._is_detached and feed.last_heard < began and not feed.loading.locked():
                    await self._close(key)
            if self._is_detached and not self._feeds:
                self._terminate()
