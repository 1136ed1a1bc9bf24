"""A teacher's desk: the actor that keeps its replicas, and gives calls to whichever is free.

Every student asks here, from any job. Blocks pass it by, as references.
"""

import asyncio
import itertools
import math
import os
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError

from raydata_feed.errors import FeedTimeoutError, ResourceError, TeacherError
from raydata_feed.primitives.waiting import Stopwatch
from raydata_feed.runtime.cluster import placement
from raydata_feed.runtime.cluster.calls import said
from raydata_feed.runtime.cluster.protocol import Actor
from raydata_feed.runtime.cluster.resources import LOAD_TIMEOUT, TIMEOUT, ReplicaConfig
from raydata_feed.runtime.replicas.handle import StoredResponse
from raydata_feed.runtime.replicas.replica import Replica
from raydata_feed.runtime.replicas.request_queue import Assignment, QueuedRequest, RequestQueue
from raydata_feed.runtime.session import connect
from raydata_feed.scheduler.job_queue import MOST_DEATHS
from raydata_feed.scheduler.retry import BlockLostError
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.worker import Summary

_ReplicaActor: Any = ray.remote(Replica)
_THREADS = "OMP_NUM_THREADS"


@dataclass(eq=False)
class _ReplicaSlot:
    """The place of one replica, and of those that follow it if it dies."""

    number: int = field(default_factory=itertools.count().__next__)
    loaded: asyncio.Future[CarriedError | None] = field(default_factory=asyncio.Future)
    since_heartbeat: Stopwatch = field(default_factory=Stopwatch)


class ReplicaRouter:
    """No replica starts until there is a question, or `prepare` is called."""

    def __init__(self, replica_config: ReplicaConfig, shipment: list[Any]) -> None:
        self._staffing, self._name, (self._shipment,) = (
            replica_config,
            replica_config.name,
            shipment,
        )
        self._wanted, self._warning, self._session = replica_config.replicas, "", connect()
        self._timeout = replica_config.timeout or TIMEOUT
        self._heartbeat_seconds = min(self._timeout / 10, 5.0)
        self._posts: dict[int, _ReplicaSlot] = {}
        self._orders = RequestQueue()
        self._news, self._hiring = asyncio.Event(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @ray.method(num_returns=2)
    async def ask(
        self, student: str, requests: list[Any], key: str, calls: int
    ) -> tuple[StoredResponse | None, Summary | CarriedError]:
        """Queue a request, and await its response."""
        order = QueuedRequest(student, requests[0], key, calls)
        self._orders.add(order)
        self._news.set()
        if not self._posts and not self._hiring.locked() and (error := await self._hire()):
            self._orders.end(error)
        error = await order.ended
        self._orders.remove(order)
        if error:
            return None, error
        reply = StoredResponse([order.answers[first] for first in sorted(order.answers)])
        summary = Summary(seconds=order.seconds, replicas=self._wanted, warning=self._warning)
        summary.spent.counts["replica_deaths"] = order.deaths
        return reply, summary

    async def prepare(self) -> CarriedError | None:
        """Returns when every replica has loaded the model, or one has failed to."""
        if error := await self._hire():
            if not self._posts:
                self._orders.end(error)
            return error
        errors = await asyncio.gather(*(post.loaded for post in self._posts.values()))
        return next(filter(None, errors), None)

    async def resize(self, replicas: int) -> CarriedError | None:
        """A spare replica leaves once it has answered the calls that it holds."""
        before, self._wanted, self._warning = self._wanted, replicas, ""
        self._news.set()
        if (self._posts or self._hiring.locked()) and (error := await self.prepare()):
            self._wanted, self._warning = before, ""
            self._news.set()
            return error
        return None

    async def replicas(self) -> int:
        return self._wanted

    async def withdraw(self, student: str) -> None:
        self._orders.end(CarriedError.of(TeacherError("the student has left"), ""), student)

    async def heartbeat(self, post: int) -> None:
        if post in self._posts:
            self._posts[post].since_heartbeat = Stopwatch()

    async def _hire(self) -> CarriedError | None:
        async with self._hiring:
            while (missing := self._wanted - len(self._posts)) > 0:
                advice = "Ask for fewer, or add them to the cluster"
                needs = missing, f"replica(s) of {self._name}", self._staffing.needs, advice
                try:
                    await asyncio.to_thread(placement.require, self._session, *needs)
                except ResourceError as error:
                    return CarriedError.of(error, "")
                for post in [_ReplicaSlot() for _ in range(missing)]:
                    self._posts[post.number] = post
                    self._tasks.add(task := asyncio.create_task(self._keep(post)))
                    task.add_done_callback(self._tasks.discard)
        return None

    async def _keep(self, post: _ReplicaSlot) -> None:
        error, failed_starts = None, 0
        while post.number in self._posts and error is None:
            watched, is_loaded = None, False
            try:
                actor = self._start(post)
                watched = Actor(actor, self._session).watch(kills=True)
                if (error := await self._load(actor)) is None:
                    is_loaded, failed_starts = True, 0
                    _settle(post.loaded, None)
                    await self._work(post, actor)
            except RayError as death:
                if not is_loaded and (failed_starts := failed_starts + 1) >= MOST_DEATHS:
                    text = f"{self._name} died {failed_starts} times as it loaded: {said(death)}"
                    error = CarriedError.of(TeacherError(text), "")
            except Exception as failure:
                error = CarriedError.of(failure, "")
            if watched is not None:
                watched.kill()
        _settle(post.loaded, error)
        if error:
            del self._posts[post.number]
            if self._posts:
                self._warning = f"{self._name} goes on with a replica less: {error.line}"
            else:
                self._warning = ""
                self._orders.end(error)

    def _start(self, post: _ReplicaSlot) -> Any:
        # Ray would give a replica that holds no CPU one thread.
        cores = min(os.cpu_count() or 1, int(ray.cluster_resources().get("CPU", 1)))
        threads = math.ceil(self._staffing.needs.held.get("CPU", 0)) or max(
            cores // self._wanted, 1
        )
        return _ReplicaActor.options(
            **placement.options(self._staffing.needs),
            runtime_env={"env_vars": {_THREADS: str(threads)}},
        ).remote(ray.get_runtime_context().current_actor, post.number, self._heartbeat_seconds)

    async def _load(self, actor: Any) -> CarriedError | None:
        seconds = self._staffing.load_timeout or LOAD_TIMEOUT
        ping = _future(actor.ping.remote())
        deadline = placement.StartDeadline(self._session, self._staffing.needs)
        while not await _ends(ping, 1):
            if await asyncio.to_thread(deadline.is_spent) and not ping.done():
                raise ResourceError(deadline.complaint(1, f"replica(s) of {self._name}"))
        ping.result()
        loading = _future(actor.load.remote(self._shipment))
        stopwatch = Stopwatch()
        while not await _ends(loading, min(seconds, 1)):
            if stopwatch.seconds() >= seconds:
                raise FeedTimeoutError(self._staffing.loads_too_late(seconds))
        return loading.result()  # type: ignore[no-any-return]

    async def _work(self, post: _ReplicaSlot, actor: Any) -> None:
        """Until the replica is spare or hangs. Raises if it dies."""
        while len(self._posts) <= self._wanted:
            if (piece := self._orders.deal(len(self._posts))) is None:
                self._news.clear()
                await self._news.wait()
                continue
            is_alive = not piece.deaths
            try:
                if not is_alive:  # Those that died with the last must not count against the piece.
                    is_alive = await actor.ping.remote() is None
                if not await self._answer(post, actor, piece):
                    return
            except RayError as death:
                piece.deaths += is_alive
                piece.order.deaths += 1
                self._put_back(piece, death)
                raise
        del self._posts[post.number]

    async def _answer(self, post: _ReplicaSlot, actor: Any, piece: Assignment) -> bool:
        order, seconds = piece.order, self._timeout
        block, outcome = actor.answer.remote(order.requests, order.key, piece.first, piece.stop)
        ending, post.since_heartbeat = _future(outcome), Stopwatch()
        while (left := self._heartbeat_seconds + seconds - post.since_heartbeat.seconds()) > 0:
            if await _ends(ending, min(left, 1)):
                break
        else:
            late = FeedTimeoutError(self._staffing.too_late(seconds))
            order.end(CarriedError.of(late, ""))
            return False
        try:
            result = ending.result()
        except (RayTaskError, ObjectLostError) as error:
            is_lost = isinstance(getattr(error, "cause", error), ObjectLostError)
            kind = BlockLostError if is_lost else TeacherError
            result = CarriedError.of(kind(f"{self._name} could not get its rows: {error}"), "")
        if isinstance(result, CarriedError):
            order.end(result)
        else:
            self._orders.record(piece, block, result)
        return True

    def _put_back(self, piece: Assignment, death: RayError) -> None:
        if piece.deaths < MOST_DEATHS:
            self._orders.put_back(piece)
            self._news.set()
            return
        text = (
            f"{self._name} died {piece.deaths} times in a row on the same rows; they may crash "
            f"the model or exhaust its memory, which a lower batch_size or budget would help. "
            f"Ray said: {said(death)}"
        )
        piece.order.end(CarriedError.of(TeacherError(text), ""))


def _future(reference: Any) -> asyncio.Future[Any]:
    future: asyncio.Future[Any] = asyncio.wrap_future(reference.future())
    # One that is given up on ends in an error that nobody reads, which asyncio would log.
    future.add_done_callback(asyncio.Future.exception)
    return future


async def _ends(future: asyncio.Future[Any], seconds: float) -> bool:
    await asyncio.wait([future], timeout=seconds)
    return future.done()


def _settle(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)
