"""A loader's side of a service."""

import os
import queue
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raydata_feed.errors import ArgumentError, FeedTimeoutError, ReaderError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.waiting import Promise, start_thread
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.actor import Actor
from raydata_feed.runtime.cluster import placement
from raydata_feed.runtime.cluster.calls import (
    CallError,
    ClusterLostError,
    ObjectLostError,
    OwnerDiedError,
    brief,
)
from raydata_feed.runtime.cluster.protocol import Session
from raydata_feed.runtime.session import connect
from raydata_feed.runtime.sharing.declarations import Declaration
from raydata_feed.runtime.sharing.service_config import ServiceConfig, ServiceInfo
from raydata_feed.scheduler.client import SchedulerClient, too_late
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.scheduler.retry import BlockLostError, LeaseExpiredError
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.collate import CollateFunction

LEASE_SECONDS = 30.0
"""A service takes a loader for dead once that has been silent for this long."""
_SERVED_NAMESPACE, _SHARED_NAMESPACE = "raydata_feed.feeds", "raydata_feed.jobs"
_MOST_TRIES = 3
_HEARTBEATS_PER_LEASE = 6


class Connection(SchedulerClient):
    """A `SchedulerClient` whose scheduler runs in a service.

    While the loop works through one block, it asks for the next and brings that to this node.
    """

    def __init__(self, actor: Actor, key: str, name: str) -> None:
        """`key` names the feed in that service, and `name` is what messages call the service."""
        self._actor, self._key, self._name = actor, key, name
        self._client = secrets.token_hex(8)
        self._report = StatsReport()
        self._next_block: tuple[int, Promise] | None = None
        self._block: Promise | None = None
        self._is_closed = False
        self._closing: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stop_advertising: Callable[[], None] = lambda: None
        start_thread("heartbeats", self._send_heartbeats)

    @staticmethod
    def serve(name: str, service_config: ServiceConfig) -> "Connection":
        """Start a service for the feed under that name, and connect to it as its owner."""
        session = connect()
        try:
            actor = _start(session, False, name=name, namespace=_SERVED_NAMESPACE)
        except ValueError:
            raise ArgumentError(
                f"a feed is served as {name!r} on this Ray cluster already; close that, or choose "
                "another name"
            ) from None
        connection = Connection(actor, "", f"the service {name!r}")
        try:
            actor.kept = connection._load(service_config)
            connection._stop_advertising = session.advertise()
        except BaseException:
            connection.stop()
            raise
        return connection

    @staticmethod
    def find(name: str, seconds: float) -> tuple["Connection", ServiceInfo]:
        """Wait up to `seconds` for a served feed of that name, and connect to it."""
        actor, info = Actor.find(connect(), "feed", name, _SERVED_NAMESPACE, seconds, ReaderError)
        return Connection(actor, "", f"the service {name!r}"), info

    @staticmethod
    def share(
        job: str, declarations: Sequence[Declaration], service_config: ServiceConfig
    ) -> "Connection":
        """Connect to the job's service, for the loader that the last declaration describes.

        Whichever rank comes first starts the service, and sends it the feed.

        Raises:
            ArgumentError: Another rank has contradicted one of the declarations.
        """
        connection = _SharedConnection(connect(), job, declarations, service_config)
        try:
            connection.join()
        except BaseException:
            connection.close()
            raise
        return connection

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        *,
        collate: CollateFunction | None,
    ) -> int:
        return self._ask_running("open", self._client, start, share, stop, collate)  # type: ignore[no-any-return]

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> ReadyBlock | EpochEnd:
        if self._next_block is None or self._next_block[0] != consumer:
            self._ask_for_block(consumer, last_epoch)
        assert self._next_block is not None
        try:
            item, report, self._block = self._result(self._next_block[1], timeout)
        except FeedTimeoutError:
            raise too_late(timeout, self.activity()) from None
        self._next_block, self._report = None, report or self._report
        if item is None:
            raise LeaseExpiredError(f"{self._name} keeps taking this loader for dead")
        if isinstance(item, CarriedError):
            raise item.rebuild()
        if isinstance(item, ReadyBlock):
            self._ask_for_block(consumer, last_epoch)
        return item  # type: ignore[no-any-return]

    def ready(self, consumer: int) -> None:
        """Return None, since `next` has asked for the following block already."""

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        block, self._block = self._block, None
        assert block is not None
        return self._result(block, timeout)

    def leave(self, consumer: int) -> None:
        if self._next_block is not None and self._next_block[0] == consumer:
            self._next_block = None
        if not self._is_closed:
            self._actor.tell("leave", self._key, self._client, consumer)

    def forget_results(self, losses: int) -> None:
        with suppress(LeaseExpiredError):  # A feed that has stopped has no results.
            self.call("forget_results", losses)

    def resize(self, readers: int) -> None:
        self._ask_running("call", "resize", readers)

    def report(self, fresh: bool = False) -> StatsReport:
        if fresh:
            try:
                self._report = self.call("report", True)
            except ReaderError:  # The totals can still be read once it is gone.
                self._report = replace(self._report, loaders=0, bytes_ahead=0)
        return self._report

    def activity(self) -> str:
        return self.call("activity")  # type: ignore[no-any-return]

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the result of a method of the service's host, or of `steps`."""
        return self._ask("call", method, *arguments)

    def close(self) -> None:
        if not self._is_closed:
            self._actor.tell("disconnect", self._key, self._client)
        self._is_closed, self._next_block, self._block = True, None, None
        self._closing.put(None)

    def stop(self) -> None:
        """Kill the service. Its readers end with it, since it owns them."""
        self._is_closed = True
        self.close()
        self._stop_advertising()
        self._actor.kill()

    def _load(self, service_config: ServiceConfig) -> Any:
        """Send the feed to the service, and return a reference to the stored program.

        The caller must keep that, unless the service is detached, in which case it makes a copy.
        """
        session = self._actor.session
        shipment = service_config.shipment.up_to_date(session.cluster.is_embedded)
        stored = session.put(shipment, is_kept=True)
        self._ask("load", replace(service_config, shipment=stored))
        return stored

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._result(self._send(method, *arguments))

    def _ask_running(self, method: str, *arguments: Any) -> Any:
        """Call a method that needs a running feed. A shared connection restarts it if need be."""
        return self._ask(method, *arguments)

    def _send(self, method: str, *arguments: Any) -> Promise:
        try:
            self._check()
            return self._actor.ask(method, self._key, *arguments)
        except CallError as error:
            raise self._unreachable_error(error) from None

    def _ask_for_block(self, consumer: int, last_epoch: int) -> None:
        def with_block(answer: Promise) -> tuple[Any, StatsReport | None, Promise | None]:
            item, report = answer.result()
            return item, report, fetch(item.handle) if isinstance(item, ReadyBlock) else None

        asked, fetch = Promise(), self._actor.session.fetch
        answer = self._send("next", self._client, consumer, last_epoch)
        answer.when_done(lambda answer: asked.set_by(with_block, answer))
        self._next_block = consumer, asked

    def _check(self) -> None:
        if self._is_closed:
            raise ReaderError(f"this side of {self._name} is closed")
        self._actor.check()

    def _result(self, answer: Promise, timeout: float | None = None) -> Any:
        try:
            result = self._actor.session.wait(answer, timeout, self._check)
        except CallError as error:
            if isinstance(error, ObjectLostError) and not isinstance(error, OwnerDiedError):
                raise BlockLostError(f"a block was lost with its node: {error}") from None
            raise self._unreachable_error(error) from None
        if isinstance(result, CarriedError):
            raise result.rebuild()
        return result

    def _unreachable_error(self, error: CallError) -> ReaderError:
        text = f"{self._name} was closed, or has died with its job or cluster"
        if isinstance(error, ClusterLostError):
            return ReaderError(f"{text}: {error}")
        why = "" if ray_internals.was_killed(error) else f" Ray said: {brief(error)}"
        why = f" It {self._actor.silence}." if self._actor.silence else why
        return ReaderError(f"{text}. This loader's state_dict() resumes on a new one.{why}")

    def _send_heartbeats(self) -> None:
        while not self._is_closed and self._actor.session.is_alive:
            try:
                self._closing.get(timeout=LEASE_SECONDS / _HEARTBEATS_PER_LEASE)
            except queue.Empty:
                self._actor.tell("heartbeat", self._key, self._client)


class _SharedConnection(Connection):
    """The connection of a `shared=` loader, which starts its service again if that has ended.

    Every rank can do so, since every rank has the feed. The service ends when it dies or freezes,
    and also when all its ranks were suspended for a lease.
    """

    def __init__(
        self,
        session: Session,
        job: str,
        declarations: Sequence[Declaration],
        service_config: ServiceConfig,
    ) -> None:
        self._session, self._job, self._declarations = session, job, declarations
        # Only this machine's ranks will come to an embedded cluster.
        local_ranks = os.environ.get("LOCAL_WORLD_SIZE") if session.cluster.is_embedded else None
        expected = min(int(local_ranks or 0), service_config.world_size)
        self._config = replace(service_config, expected_ranks=expected)
        key = declarations[-1].key
        super().__init__(self._find_or_start(), key, "the service of the shared loaders")

    def join(self) -> None:
        """Return once the service runs the feed, which this rank may have to send."""
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                if self._ask("claim", self._declarations):
                    self._load(self._config)
                return
            except LeaseExpiredError:
                if not tries_left:
                    raise
            self._actor = self._find_or_start()

    def _find_or_start(self) -> Actor:
        options = {"name": self._job, "namespace": _SHARED_NAMESPACE, "get_if_exists": True}
        return _start(self._session, True, lifetime="detached", **options)

    def _ask_running(self, method: str, *arguments: Any) -> Any:
        with suppress(LeaseExpiredError):
            return self._ask(method, *arguments)
        self.join()
        return self._ask(method, *arguments)

    def _unreachable_error(self, error: CallError) -> ReaderError:
        unreachable = super()._unreachable_error(error)
        return (
            unreachable
            if isinstance(error, ClusterLostError)
            else LeaseExpiredError(*unreachable.args)
        )


def _start(session: Session, is_detached: bool, **options: Any) -> Actor:
    options |= {"max_concurrency": placement.MAX_CONCURRENCY, **placement.on_callers_node(session)}
    return Actor.start(
        session, "sharing.service_actor.ServiceActor", options, LEASE_SECONDS, is_detached
    )
