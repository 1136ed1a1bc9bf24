"""A loader's side of a service."""

import os
import secrets
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OwnerDiedError, RayActorError, RayError

from raydata_feed.engine.collating import Collation
from raydata_feed.engine.cutting import Delivery
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.hosts import Supplier, too_late
from raydata_feed.engine.jobs import BlockLostError, LapsedError
from raydata_feed.engine.ledger import Report
from raydata_feed.errors import ArgumentError, FeedTimeoutError, ReaderError
from raydata_feed.pickling import CarriedError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.runtime import placing
from raydata_feed.runtime.offer import Card, Offer
from raydata_feed.runtime.service import Service
from raydata_feed.runtime.session import Session, connect, find_served, said

LEASE_SECONDS = 30.0
"""How long a loader and a service may be silent before the other takes them for dead."""
_SERVED, _SHARED = "raydata_feed.feeds", "raydata_feed.jobs"
_TICK_SECONDS = 0.5
_MOST_TRIES = 3
_BEATS = 6
"""In a lease."""
_STARTING_LEASES = 10

_ServiceActor: Any = ray.remote(Service)


class Connection(Supplier):
    """While the loop works through one block, the next is asked for and brought to this node."""

    def __init__(self, actor: Any, key: str, name: str, session: Session) -> None:
        """`key` is the feed's in that service, and `name` is for messages."""
        self._actor, self._key, self._name, self._session = actor, key, name, session
        self._member = secrets.token_hex(8)
        self._report = Report()
        self._asked: tuple[int, Future[tuple[Any, Report | None, Future[Any] | None]]] | None = None
        self._block: Future[Any] | None = None
        self._unanswered = 0
        """The beats that were sent since the service last answered one."""
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="raydata_feed beats", daemon=True).start()

    @classmethod
    def serve(cls, name: str, offer: Offer) -> "Connection":
        session = connect()
        try:
            actor = _start(name=name, namespace=_SERVED).remote(LEASE_SECONDS, False)
        except ValueError:
            raise ArgumentError(
                f"a feed is served as {name!r} on this Ray cluster already; close that, or choose "
                "another name"
            ) from None
        connection = cls(actor, "", f"the service {name!r}", session)
        try:
            connection._load(offer)
        except BaseException:
            connection.stop()
            raise
        return connection

    @classmethod
    def find(cls, name: str, seconds: float) -> tuple["Connection", Card]:
        session = connect()
        actor, card = find_served(
            "feed", name, _SERVED, seconds, lambda actor: actor.card.remote(""), ReaderError
        )
        return cls(actor, "", f"the service {name!r}", session), card

    @classmethod
    def share(
        cls, job: str, key: str, offer: Offer, tries: int = _MOST_TRIES
    ) -> tuple["Connection", Card]:
        """Whichever rank comes first starts the job's service, and hands it the feed."""
        session = connect()
        starter = _start(name=job, namespace=_SHARED, lifetime="detached", get_if_exists=True)
        actor = starter.remote(LEASE_SECONDS, True)
        connection = cls(actor, key, "the service of the shared loaders", session)
        try:
            if connection._result(actor.claim.remote(key).future(), is_starting=True):
                # On a machine's own cluster, only that machine's ranks will come.
                here = os.environ.get("LOCAL_WORLD_SIZE") if session.is_embedded else None
                connection._load(replace(offer, joining=min(int(here or 0), offer.world_size)))
            card = connection._result(actor.card.remote(key).future())
        except BaseException as error:
            connection.close()
            if isinstance(error.__context__, RayActorError) and tries > 1:  # It was just ending.
                return cls.share(job, key, offer, tries - 1)
            raise
        return connection, card

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        *,
        collation: Collation | None,
    ) -> int:
        opening = self._service().open.remote(
            self._key, self._member, start, share, stop, collation
        )
        return self._result(opening.future())  # type: ignore[no-any-return]

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> Delivery | EpochEnd:
        if self._asked is None or self._asked[0] != consumer:
            self._ask(consumer, last_epoch)
        assert self._asked is not None
        try:
            item, report, self._block = self._result(self._asked[1], timeout)
        except FeedTimeoutError:
            raise too_late(timeout, self.activity()) from None
        self._asked, self._report = None, report or self._report
        if item is None:
            raise LapsedError(f"{self._name} keeps taking this loader for dead")
        if isinstance(item, CarriedError):
            raise item.rebuild()
        if isinstance(item, Delivery):
            self._ask(consumer, last_epoch)
        return item  # type: ignore[no-any-return]

    def ready(self, consumer: int) -> None:
        """`next` has asked for the following block, which is fetched meanwhile."""

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        block, self._block = self._block, None
        assert block is not None
        return self._result(block, timeout)

    def leave(self, consumer: int) -> None:
        if self._asked is not None and self._asked[0] == consumer:
            self._asked = None
        if self._session.is_alive and not self._closed.is_set():
            self._actor.leave.remote(self._key, consumer)

    def forget_results(self, losses: int) -> None:
        self.call("forget_results", losses)

    def resize(self, readers: int) -> None:
        self.call("resize", readers)

    def report(self, fresh: bool = False) -> Report:
        if fresh:
            try:
                self._report = self.call("report", True)
            except ReaderError:  # The totals can still be read once it is gone.
                self._report = replace(self._report, loaders=0, bytes_ahead=0)
        return self._report

    def activity(self) -> str:
        return self.call("activity")  # type: ignore[no-any-return]

    def call(self, method: str, *arguments: Any) -> Any:
        return self._result(self._service().call.remote(self._key, method, *arguments).future())

    def close(self) -> None:
        if self._session.is_alive and not self._closed.is_set():
            self._actor.quit.remote(self._key, self._member)
        self._closed.set()
        self._asked = self._block = None

    def stop(self) -> None:
        """End the service. Its readers end with the actor that made them."""
        self._closed.set()
        if self._session.is_alive:
            ray.kill(self._actor)

    def _load(self, offer: Offer) -> Card:
        offer = replace(offer, shipment=ray.put(offer.shipment))
        return self._result(self._actor.load.remote(self._key, offer).future(), is_starting=True)  # type: ignore[no-any-return]

    def _ask(self, consumer: int, last_epoch: int) -> None:
        def on_answer(answer: Future[Any]) -> None:
            try:
                item, report = answer.result()
                block = item.handle.future() if isinstance(item, Delivery) else None
                asked.set_result((item, report, block))
            except BaseException as error:
                asked.set_exception(error)

        asked: Future[Any] = Future()
        self._service().next.remote(self._key, consumer, last_epoch).future().add_done_callback(
            on_answer
        )
        self._asked = consumer, asked

    def _service(self) -> Any:
        if self._closed.is_set():
            raise ReaderError(f"this side of {self._name} is closed")
        if not self._session.is_alive:
            raise ReaderError(f"Ray was shut down while {self._name} was in use")
        return self._actor

    def _result(
        self, answer: Future[Any], timeout: float | None = None, is_starting: bool = False
    ) -> Any:
        """A service that `is_starting` may be silent, as while it imports what the feed needs."""
        began = time.monotonic()
        while not wait([answer], min(_TICK_SECONDS, timeout or _TICK_SECONDS)).done:
            self._service()
            if self._unanswered > _BEATS * (_STARTING_LEASES if is_starting else 1):
                raise self._gone(f"it has not answered for {time.monotonic() - began:.0f} s")
            if timeout is not None and time.monotonic() > began + timeout:
                raise FeedTimeoutError(f"a block did not arrive within timeout={timeout} s")
        try:
            result = answer.result()
        except RayError as error:
            if isinstance(error, ObjectLostError) and not isinstance(error, OwnerDiedError):
                raise BlockLostError(f"a block was lost with its node: {error}") from None
            raise self._gone(
                "" if "ray.kill" in str(error) else f"Ray said: {said(error)}"
            ) from None
        if isinstance(result, CarriedError):
            raise result.rebuild()
        return result

    def _gone(self, why: str) -> ReaderError:
        return ReaderError(
            f"{self._name} was closed, or has died with its job or cluster. This loader's "
            f"state_dict() resumes on a new one. {why[:1].upper()}{why[1:]}".strip()
        )

    def _beat(self) -> None:
        def on_answer(answer: Future[Any]) -> None:
            if answer.exception() is None:
                self._unanswered = 0

        while not self._closed.wait(LEASE_SECONDS / _BEATS) and self._session.is_alive:
            self._unanswered += 1
            self._actor.beat.remote(self._key, self._member).future().add_done_callback(on_answer)


def _start(**options: Any) -> Any:
    return _ServiceActor.options(
        max_concurrency=placing.MOST_WAITING, **placing.beside_caller(), **options
    )
