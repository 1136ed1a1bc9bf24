"""A student's side of a teacher's router, and how another job finds that router by name."""

import queue
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.columns.block import Block
from raydata_feed.errors import ArgumentError, TeacherError
from raydata_feed.primitives.waiting import Promise
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.actor import Actor
from raydata_feed.runtime.cluster.calls import (
    ActorDiedError,
    CallError,
    ClusterLostError,
    ObjectLostError,
    brief,
)
from raydata_feed.runtime.cluster.placement import MAX_CONCURRENCY, on_callers_node
from raydata_feed.runtime.cluster.resources import ReplicaConfig
from raydata_feed.runtime.session import connect, current, session_of
from raydata_feed.scheduler.jobs import Job, Outcome
from raydata_feed.scheduler.retry import BlockLostError, retrying_lost_blocks
from raydata_feed.shipping import Shipment
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.remote_step import PendingResponse, Request, RequestSet
from raydata_feed.worker.worker import RemoteCall, Summary

_NAMESPACE = "raydata_feed.teachers"
_INLINE_BYTES = 2**16
"""A smaller request travels with its call, which is quicker than the object store."""


@dataclass(frozen=True)
class StoredResponse:
    """A `PendingResponse` whose blocks lie in the object store."""

    blocks: list[Any]

    def __call__(self, check: Callable[[], None] | None = None) -> list[Block]:
        try:
            fetching = [
                (session_of(block), session_of(block).fetch(block)) for block in self.blocks
            ]
            return [session.wait(promise, check=check) for session, promise in fetching]
        except ObjectLostError as error:
            raise BlockLostError(f"a teacher's answer was lost with its node: {error}") from None


@dataclass(eq=False)
class RouterHandle:
    """The client of a `ReplicaRouter`. It can be sent to other processes of the cluster."""

    router: Actor
    name: str
    _has_died: bool = False

    @classmethod
    def start(cls, replica_config: ReplicaConfig, shipment: Shipment) -> "RouterHandle":
        session = connect()
        options = {"max_concurrency": MAX_CONCURRENCY, **on_callers_node(session)}
        stored = session.put(shipment.up_to_date(session.cluster.is_embedded), is_kept=True)
        router = Actor.start(
            session, "replicas.router_actor.RouterActor", options, replica_config, [stored]
        )
        router.kept = stored
        return cls(router, replica_config.name)

    @property
    def is_alive(self) -> bool:
        """Whether new loaders and calls can use this router."""
        is_gone = self._has_died or self.router.silence or not self.router.session.is_alive
        return not is_gone and self.router.session is current()

    def ask(self, request: Request, student: str = "", key: str = "") -> PendingResponse:
        """Send the request, and return a function that waits for its response.

        The requests of one `student` are taken in order, and `withdraw` knows each by its `key`.
        """

        def send() -> Any:
            requests: Any = RequestSet({key: request})
            if request.rows.nbytes > _INLINE_BYTES:
                requests = self.router.session.put(requests)
            calls = len(request.calls) - 1
            return self.router.call("ask", student, [requests], key, calls, returns=2)

        def attempt() -> Iterator[list[Block]]:
            response = self.router.answer(sent[0])
            self._result(sent[1])
            yield self.router.wait(response)(self.router.check)

        def resend(losses: int) -> None:
            sent[:] = send()

        @self._translating_errors()
        def wait() -> list[Block]:
            try:
                return next(retrying_lost_blocks(attempt, resend))
            except KeyboardInterrupt:
                self.withdraw(student, key)
                raise

        student = student or secrets.token_hex(8)
        with self._translating_errors():
            sent: list[Any] = send()
        return wait

    def prepare(self, wait: bool) -> None:
        """Start the replicas. With `wait`, return only when they have loaded the model."""
        if wait:
            self._ask("prepare")
        else:
            self.router.tell("prepare")

    def resize(self, replicas: int) -> None:
        self._ask("resize", replicas)

    def replicas(self) -> int:
        return self._ask("replicas")  # type: ignore[no-any-return]

    def withdraw(self, student: str, key: str | None = None) -> None:
        self.router.tell("withdraw", student, key)

    def stop(self) -> None:
        """Kill the router. Its replicas end with it, since it owns them."""
        self.router.kill()

    def publish(self, name: str, info: Any) -> Callable[[], None]:
        """Make `find(name)` give this handle and `info` to any job, until the result is called."""
        session = self.router.session
        options = {"name": name, "namespace": _NAMESPACE, **on_callers_node(session)}
        try:
            endpoint = Actor.start(session, "replicas.handle.NamedEndpoint", options, self, info)
        except ValueError:
            raise ArgumentError(f"a teacher is served as {name!r} already") from None
        withdraw = session.advertise()

        def remove() -> None:
            withdraw()
            endpoint.kill()

        return remove

    @classmethod
    def find(cls, name: str, seconds: float) -> tuple["RouterHandle", Any]:
        """Wait up to `seconds` for a served teacher, and return what `publish` was given."""
        _, (handle, info) = Actor.find(
            connect(), "teacher", name, _NAMESPACE, seconds, TeacherError
        )
        handle.router.watch()
        return handle, info

    def unreachable_error(self, error: BaseException) -> TeacherError:
        """Return the error to raise for a failed call of the router, and note if that has died."""
        if isinstance(error, ClusterLostError):
            return TeacherError(f"{self.name} cannot be reached, since {error}")
        self._has_died |= isinstance(error, ActorDiedError)
        if silence := self.router.silence:
            return TeacherError(
                f"the process that routes the calls of {self.name} {silence}; make its loaders "
                "anew, and resume them from their state_dict()"
            )
        text = f"{self.name} was closed, or its job has ended; make its loaders anew"
        is_closed = ray_internals.was_killed(error)
        return TeacherError(text if is_closed else f"{text}. Ray said: {brief(error)}")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn a failure to reach the router into a `TeacherError`."""
        try:
            yield
        except CallError as error:
            raise self.unreachable_error(error) from None

    def _ask(self, method: str, *arguments: Any) -> Any:
        with self._translating_errors():
            return self._result(self.router.call(method, *arguments))

    def _result(self, reference: Any) -> Any:
        result = self.router.wait(self.router.answer(reference))
        if isinstance(result, CarriedError):
            raise result.rebuild()
        return result


class NamedEndpoint:
    """An actor that holds a served teacher's name, and hands out its `RouterHandle`.

    The router cannot hold the name itself. Ray names an actor only as it starts, but a teacher may
    be served later, or under two names.
    """

    def __init__(self, handle: RouterHandle, info: Any) -> None:
        self._handle, self._info = handle, info

    def info(self) -> tuple[RouterHandle, Any]:
        return self._handle, self._info


@dataclass(eq=False)
class RouterPool:
    """A `Pool` that sends a scheduler's remote calls to one teacher's router."""

    router_handle: RouterHandle
    wake: Callable[[], None]
    release: Callable[[], None]
    depth: int = 4
    _student: str = field(default_factory=lambda: secrets.token_hex(8))
    _running: int = 0
    _answers: queue.SimpleQueue[tuple[Job, Promise]] = field(default_factory=queue.SimpleQueue)

    def __post_init__(self) -> None:
        self.router_handle.router.watch()

    def idle(self) -> list[int]:
        return list(range(self.depth - self._running))

    def submit(self, worker: int, job: Job) -> None:
        def on_answer(answer: Promise) -> None:
            self._answers.put((job, answer))
            self.wake()

        call, router = job.task, self.router_handle.router
        assert isinstance(call, RemoteCall)
        job.handle, summary = router.call(
            "ask", self._student, [job.inputs[0].handle], call.backend, call.calls, returns=2
        )
        self._running += 1
        router.answer(summary).when_done(on_answer)

    def finished(self) -> list[tuple[Job, Outcome]]:
        self.router_handle.router.session.check()
        if (
            self.router_handle.router.silence
        ):  # Readers may be waiting for it too, and do not watch it.
            raise self.router_handle.unreachable_error(ActorDiedError())
        finished: list[tuple[Job, Outcome]] = []
        while not self._answers.empty():
            job, answer = self._answers.get()
            self._running -= 1
            if answer.error is not None:
                finished.append((job, self.router_handle.unreachable_error(answer.error)))
            elif isinstance(result := answer.result(), Summary):
                self.depth = 2 * result.replicas + 2
                finished.append((job, result))
            else:
                finished.append((job, result.rebuild()))
        return finished

    def close(self) -> None:
        if self._running:
            self.router_handle.withdraw(self._student)
        self.release()
