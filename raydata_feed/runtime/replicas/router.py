"""`ReplicaRouter`, which keeps a teacher's replicas running and gives calls to whichever is free.

All students of a teacher, from any job, send their requests to one router. It sees rows and
responses only as references. It uses no Ray itself; `RouterActor` runs it as an actor.
"""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from raydata_feed.errors import FeedTimeoutError, ResourceError, TeacherError
from raydata_feed.primitives.waiting import Stopwatch
from raydata_feed.runtime.cluster.calls import ActorDiedError, CallError, ObjectLostError, brief
from raydata_feed.runtime.cluster.resources import LOAD_TIMEOUT, TIMEOUT, ReplicaConfig
from raydata_feed.runtime.replicas.handle import StoredResponse
from raydata_feed.runtime.replicas.request_queue import Assignment, QueuedRequest, RequestQueue
from raydata_feed.scheduler.job_queue import MOST_DEATHS
from raydata_feed.scheduler.retry import BlockLostError
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.worker import Summary

_LONGEST_HEARTBEAT_SECONDS = 5.0


class ReplicaProcess(Protocol):
    """One process that runs the model. If it dies, its futures fail with `ActorDiedError`."""

    def ping(self) -> asyncio.Future[None]:
        """Return a future that is done once the process has shown that it runs."""

    async def check_start(self) -> None:
        """Raise a `ResourceError` if the process has waited too long for room on a node."""

    def load(self) -> asyncio.Future[CarriedError | None]:
        """Start to load the model, and return a future of the error that this raises, if any."""

    def answer(self, assignment: Assignment) -> tuple[Any, asyncio.Future[float | CarriedError]]:
        """Start the calls. Return a reference to their block, and a future of their duration.

        A process runs one assignment at a time, in the order in which it got them.
        """

    def kill(self) -> None: ...


class ReplicaLauncher(Protocol):
    """All that the router needs of a cluster."""

    async def require_room(self, count: int) -> None:
        """Raise a `ResourceError` if that many more replicas do not fit."""

    def start(self, number: int, replicas: int, heartbeat_seconds: float) -> ReplicaProcess:
        """Start one of `replicas` processes, which gives `number` in its heartbeats."""


class _Given(NamedTuple):
    """An assignment that a process has been sent, with what its `answer` returned."""

    assignment: Assignment
    block: Any
    outcome: asyncio.Future[float | CarriedError]


@dataclass(eq=False)
class _ReplicaState:
    """What the router tracks about one replica. It outlasts a process that is replaced."""

    number: int = field(default_factory=itertools.count().__next__)
    loaded: asyncio.Future[CarriedError | None] = field(default_factory=asyncio.Future)
    since_heartbeat: Stopwatch = field(default_factory=Stopwatch)
    process: ReplicaProcess = field(init=False)
    given: deque[_Given] = field(default_factory=deque)
    """The process runs the first of these, and has at most one more waiting."""

    def give(self, assignment: Assignment) -> None:
        self.given.append(_Given(assignment, *self.process.answer(assignment)))


class ReplicaRouter:
    """It runs on one event loop, and starts no replica before the first request or `prepare`.

    Its methods return their errors as `CarriedError`, so that they reach other processes intact.
    """

    def __init__(self, config: ReplicaConfig, launcher: ReplicaLauncher) -> None:
        self._config, self._name, self._launcher = config, config.name, launcher
        self._wanted, self._warning = config.replicas, ""
        self._timeout = config.timeout or TIMEOUT
        self._heartbeat_seconds = min(self._timeout / 10, _LONGEST_HEARTBEAT_SECONDS)
        self._replicas: dict[int, _ReplicaState] = {}
        self._queue = RequestQueue()
        self._wakeup, self._scaling_up = asyncio.Event(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def ask(
        self, student: str, requests: list[Any], key: str, calls: int
    ) -> tuple[StoredResponse | None, Summary | CarriedError]:
        """Queue a request, and await its response.

        `requests` holds one `RequestSet` or a reference to one. Ray would fetch a bare reference.
        """
        request = QueuedRequest(student, requests[0], key, calls)
        self._queue.add(request)
        self._give_ahead()
        self._wakeup.set()
        if not self._is_started and (error := await self._scale_up()):
            self._queue.fail(error)
        error = await request.ended
        self._queue.remove(request)
        if error:
            return None, error
        response = StoredResponse([request.blocks[first] for first in sorted(request.blocks)])
        summary = Summary(seconds=request.seconds, replicas=self._wanted, warning=self._warning)
        summary.spent.counts["replica_deaths"] = request.deaths
        return response, summary

    async def prepare(self) -> CarriedError | None:
        """Start the replicas, and wait until each has loaded the model or has failed to."""
        if error := await self._scale_up():
            if not self._replicas:
                self._queue.fail(error)
            return error
        errors = await asyncio.gather(*(replica.loaded for replica in self._replicas.values()))
        return next(filter(None, errors), None)

    async def resize(self, replicas: int) -> CarriedError | None:
        """Set the number of replicas. A spare one stops once it has finished its assignments."""
        before, self._wanted, self._warning = self._wanted, replicas, ""
        self._wakeup.set()
        if self._is_started and (error := await self.prepare()):
            self._wanted, self._warning = before, ""
            self._wakeup.set()
            return error
        return None

    async def replicas(self) -> int:
        return self._wanted

    async def withdraw(self, student: str, key: str | None = None) -> None:
        """Drop the requests that a student no longer waits for: all, or those with that key."""
        self._queue.fail(CarriedError.of(TeacherError("the student has left"), ""), student, key)

    async def heartbeat(self, number: int) -> None:
        """Restart the timeout of a replica that has finished one call of a long assignment."""
        if number in self._replicas:
            self._replicas[number].since_heartbeat = Stopwatch()

    @property
    def _is_started(self) -> bool:
        return bool(self._replicas) or self._scaling_up.locked()

    async def _scale_up(self) -> CarriedError | None:
        async with self._scaling_up:
            while (missing := self._wanted - len(self._replicas)) > 0:
                try:
                    await self._launcher.require_room(missing)
                except ResourceError as error:
                    return CarriedError.of(error, "")
                for replica in [_ReplicaState() for _ in range(missing)]:
                    self._replicas[replica.number] = replica
                    self._tasks.add(task := asyncio.create_task(self._supervise(replica)))
                    task.add_done_callback(self._tasks.discard)
        return None

    async def _supervise(self, replica: _ReplicaState) -> None:
        """Run one process after another, until the replica is spare or cannot load the model."""
        error, failed_starts = None, 0
        while replica.number in self._replicas and error is None:
            process, is_loaded = None, False
            try:
                process = self._launcher.start(
                    replica.number, self._wanted, self._heartbeat_seconds
                )
                if (error := await self._load(process)) is None:
                    is_loaded, failed_starts = True, 0
                    _set_once(replica.loaded, None)
                    await self._work(replica, process)
            except CallError as death:
                if not is_loaded and (failed_starts := failed_starts + 1) >= MOST_DEATHS:
                    text = f"{self._name} died {failed_starts} times as it loaded: {brief(death)}"
                    error = CarriedError.of(TeacherError(text), "")
            except Exception as failure:
                error = CarriedError.of(failure, "")
            if process is not None:
                process.kill()
        _set_once(replica.loaded, error)
        if error:
            del self._replicas[replica.number]
            if self._replicas:
                self._warning = f"{self._name} goes on with a replica less: {error.line}"
            else:
                self._warning = ""
                self._queue.fail(error)

    async def _load(self, process: ReplicaProcess) -> CarriedError | None:
        ping = process.ping()
        while not await _is_done_within(ping, 1):
            try:
                await process.check_start()
            except ResourceError:
                if not ping.done():
                    raise
        ping.result()
        seconds = self._config.load_timeout or LOAD_TIMEOUT
        loading, stopwatch = process.load(), Stopwatch()
        while not await _is_done_within(loading, min(seconds, 1)):
            if stopwatch.seconds() >= seconds:
                raise FeedTimeoutError(self._config.loads_too_late(seconds))
        return loading.result()

    async def _work(self, replica: _ReplicaState, process: ReplicaProcess) -> None:
        """Give the process assignments until it is spare or times out. Raise if it dies."""
        given, replica.process = replica.given, process
        try:
            while given or len(self._replicas) <= self._wanted:
                if not given:
                    await self._give_next(replica)
                elif not await self._finish_first(replica):
                    return
        finally:
            while given:
                self._queue.retry(given.popleft().assignment)
                self._wakeup.set()
        del self._replicas[replica.number]

    async def _give_next(self, replica: _ReplicaState) -> None:
        """Give an idle replica an assignment, or else wait until there may be one."""
        if (assignment := self._queue.assign(len(self._replicas))) is None:
            self._wakeup.clear()
            await self._wakeup.wait()
            return
        if assignment.deaths:
            # This process may have died together with the one that had the assignment before.
            # That must not count against the assignment.
            try:
                await replica.process.ping()
            except CallError as death:
                self._retry(assignment, death)
                raise
        replica.give(assignment)

    def _give_ahead(self) -> None:
        """Send a lone replica the work that follows a brief assignment, to spare it a round trip.

        Among several replicas, work waits for whichever is free first.
        """
        if len(self._replicas) == 1:
            (replica,) = self._replicas.values()
            given = replica.given
            if len(given) == 1 and (assignment := self._queue.assign_after(given[0].assignment)):
                replica.give(assignment)

    async def _finish_first(self, replica: _ReplicaState) -> bool:
        """Await the replica's running assignment, and return False if the process has timed out."""
        self._give_ahead()
        assignment = replica.given[0].assignment
        try:
            return await self._await_outcome(replica, *replica.given[0])
        except CallError as death:
            assignment.deaths += 1
            self._retry(assignment, death)
            raise
        finally:
            replica.given.popleft()

    async def _await_outcome(
        self,
        replica: _ReplicaState,
        assignment: Assignment,
        block: Any,
        outcome: asyncio.Future[float | CarriedError],
    ) -> bool:
        replica.since_heartbeat = Stopwatch()
        # A call may begin as late as one interval after the last heartbeat.
        limit = self._timeout + self._heartbeat_seconds
        while (left := limit - replica.since_heartbeat.seconds()) > 0:
            if await _is_done_within(outcome, min(left, 1)):
                break
        else:
            late = FeedTimeoutError(self._config.too_late(self._timeout))
            assignment.request.end(CarriedError.of(late, ""))
            return False
        try:
            result = outcome.result()
        except ActorDiedError:
            raise
        except Exception as error:
            kind = BlockLostError if isinstance(error, ObjectLostError) else TeacherError
            result = CarriedError.of(kind(f"{self._name} could not get its rows: {error}"), "")
        if isinstance(result, CarriedError):
            assignment.request.end(result)
        else:
            self._queue.record(assignment, block, result)
        return True

    def _retry(self, assignment: Assignment, death: CallError) -> None:
        assignment.request.deaths += 1
        if assignment.deaths < MOST_DEATHS:
            self._queue.retry(assignment)
            self._wakeup.set()
            return
        text = (
            f"{self._name} died {assignment.deaths} times in a row on the same rows; they may "
            "crash the model or exhaust its memory, which a lower batch_size or budget would "
            f"help. Ray said: {brief(death)}"
        )
        assignment.request.end(CarriedError.of(TeacherError(text), ""))


async def _is_done_within(future: asyncio.Future[Any], seconds: float) -> bool:
    await asyncio.wait([future], timeout=seconds)
    return future.done()


def _set_once(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)
