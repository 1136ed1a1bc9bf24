"""A student's side of a teacher's desk, and finding a desk by name from another job."""

import queue
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.columns.block import Block
from raydata_feed.engine.consulting import Answer, Inquiry, Question
from raydata_feed.engine.jobs import MOST_LOSSES, BlockLostError, Job, Outcome
from raydata_feed.engine.tasks import Errand, Summary
from raydata_feed.engine.waiting import Promise
from raydata_feed.errors import ArgumentError, TeacherError
from raydata_feed.pickling import CarriedError
from raydata_feed.runtime.calls import (
    ActorDiedError,
    CallError,
    ClusterLostError,
    ObjectLostError,
    said,
)
from raydata_feed.runtime.placing import MOST_WAITING, beside_caller
from raydata_feed.runtime.protocol import Actor
from raydata_feed.runtime.session import connect, current, session_of
from raydata_feed.runtime.staffing import Staffing
from raydata_feed.shipping import Shipment

_NAMESPACE = "raydata_feed.teachers"
_INLINE_BYTES = 2**16
"""A smaller question travels with its call, which is quicker than the object store."""


@dataclass(frozen=True)
class Reply:
    """An `Answer` whose blocks lie in the object store."""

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
class Link:
    desk: Actor
    name: str
    _has_died: bool = False

    @classmethod
    def start(cls, staffing: Staffing, shipment: Shipment) -> "Link":
        session = connect()
        options = {"max_concurrency": MOST_WAITING, **beside_caller(session)}
        stored = session.put(shipment.up_to_date(session.cluster.is_embedded), is_kept=True)
        desk = session.start("desk.Desk", options, staffing, [stored])
        desk.kept = stored
        return cls(desk, staffing.name)

    @property
    def is_alive(self) -> bool:
        """Whether new loaders and calls can use it."""
        is_gone = self._has_died or self.desk.silence or not self.desk.session.is_alive
        return not is_gone and self.desk.session is current()

    def ask(self, question: Question) -> Answer:
        def send() -> Any:
            inquiry: Any = Inquiry({"": question})
            if question.rows.nbytes > _INLINE_BYTES:
                inquiry = self.desk.session.put(inquiry)
            calls = len(question.calls) - 1
            return self.desk.call("ask", student, [inquiry], "", calls, returns=2)

        @self.reaching()
        def wait() -> list[Block]:
            sent, losses = first, 0
            while True:
                try:
                    reply = self.desk.answer(sent[0])
                    self._result(sent[1])
                    return self.desk.wait(reply)(self.desk.check)  # type: ignore[no-any-return]
                except BlockLostError:
                    if (losses := losses + 1) > MOST_LOSSES:
                        raise
                    sent = send()
                except KeyboardInterrupt:
                    self.withdraw(student)
                    raise

        student = secrets.token_hex(8)
        with self.reaching():
            first = send()
        return wait

    def prepare(self, wait: bool) -> None:
        if wait:
            self._ask("prepare")
        else:
            self.desk.tell("prepare")

    def resize(self, replicas: int) -> None:
        self._ask("resize", replicas)

    def replicas(self) -> int:
        return self._ask("replicas")  # type: ignore[no-any-return]

    def withdraw(self, student: str) -> None:
        self.desk.tell("withdraw", student)

    def stop(self) -> None:
        """The replicas end with the desk that made them."""
        self.desk.kill()

    def publish(self, name: str, card: Any) -> Callable[[], None]:
        """Until the result is called, `find(name)` gives this link and the card to any job."""
        session = self.desk.session
        options = {"name": name, "namespace": _NAMESPACE, **beside_caller(session)}
        try:
            signpost = session.start("link.Signpost", options, self, card)
        except ValueError:
            raise ArgumentError(f"a teacher is served as {name!r} already") from None
        withdraw = session.advertise()

        def remove() -> None:
            withdraw()
            signpost.kill()

        return remove

    @classmethod
    def find(cls, name: str, seconds: float) -> tuple["Link", Any]:
        _, (link, card) = connect().find("teacher", name, _NAMESPACE, seconds, TeacherError)
        link.desk.watch()
        return link, card

    def gone(self, error: BaseException) -> TeacherError:
        if isinstance(error, ClusterLostError):
            return TeacherError(f"{self.name} cannot be reached, since {error}")
        self._has_died |= isinstance(error, ActorDiedError)
        if silence := self.desk.silence:
            return TeacherError(
                f"the process that deals out the calls of {self.name} {silence}; make its loaders "
                "anew, and resume them from their state_dict()"
            )
        text = f"{self.name} was closed, or its job has ended; make its loaders anew"
        is_closed = "ray.kill" in str(error)
        return TeacherError(text if is_closed else f"{text}. Ray said: {said(error)}")

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn a failure to reach the desk into a `TeacherError`."""
        try:
            yield
        except CallError as error:
            raise self.gone(error) from None

    def _ask(self, method: str, *arguments: Any) -> Any:
        with self.reaching():
            return self._result(self.desk.call(method, *arguments))

    def _result(self, reference: Any) -> Any:
        result = self.desk.wait(self.desk.answer(reference))
        if isinstance(result, CarriedError):
            raise result.rebuild()
        return result


class Signpost:
    """An actor is named only as it starts, and a teacher may be served later, or twice."""

    def __init__(self, link: Link, card: Any) -> None:
        self._link, self._card = link, card

    def card(self) -> tuple[Link, Any]:
        return self._link, self._card


@dataclass(eq=False)
class DeskPool:
    """A scheduler's errands to one teacher."""

    link: Link
    wake: Callable[[], None]
    release: Callable[[], None]
    depth: int = 4
    _student: str = field(default_factory=lambda: secrets.token_hex(8))
    _running: int = 0
    _answers: queue.SimpleQueue[tuple[Job, Promise]] = field(default_factory=queue.SimpleQueue)

    def __post_init__(self) -> None:
        self.link.desk.watch()

    def idle(self) -> list[int]:
        return list(range(self.depth - self._running))

    def submit(self, worker: int, job: Job) -> None:
        def on_answer(answer: Promise) -> None:
            self._answers.put((job, answer))
            self.wake()

        errand, desk = job.task, self.link.desk
        assert isinstance(errand, Errand)
        job.handle, summary = desk.call(
            "ask", self._student, [job.inputs[0].handle], errand.service, errand.calls, returns=2
        )
        self._running += 1
        desk.answer(summary).when_done(on_answer)

    def finished(self) -> list[tuple[Job, Outcome]]:
        self.link.desk.session.check()
        if self.link.desk.silence:  # Readers may be waiting for it too, and do not watch it.
            raise self.link.gone(ActorDiedError())
        finished: list[tuple[Job, Outcome]] = []
        while not self._answers.empty():
            job, answer = self._answers.get()
            self._running -= 1
            if answer.error is not None:
                finished.append((job, self.link.gone(answer.error)))
            elif isinstance(result := answer.result(), Summary):
                self.depth = 2 * result.found + 2
                finished.append((job, result))
            else:
                finished.append((job, result.rebuild()))
        return finished

    def close(self) -> None:
        if self._running:
            self.link.withdraw(self._student)
        self.release()
