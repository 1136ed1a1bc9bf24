"""A student's side of a teacher's desk, and finding a desk by name from another job."""

import queue
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from raydata_feed.columns.block import Block
from raydata_feed.engine.consulting import Answer, Inquiry, Question
from raydata_feed.engine.jobs import MOST_LOSSES, BlockLostError, Job, Outcome
from raydata_feed.engine.tasks import Errand, Summary
from raydata_feed.errors import ArgumentError, TeacherError
from raydata_feed.pickling import CarriedError
from raydata_feed.runtime.desk import Desk
from raydata_feed.runtime.placing import MOST_WAITING, beside_caller
from raydata_feed.runtime.session import Session, connect, find_served, said
from raydata_feed.runtime.staffing import Staffing
from raydata_feed.shipping import Shipment

_NAMESPACE = "raydata_feed.teachers"
_INLINE_BYTES = 2**16
"""A smaller question travels with its call, which is quicker than the object store."""

_DeskActor: Any = ray.remote(Desk)


@dataclass(frozen=True)
class Link:
    desk: Any
    name: str
    session: Session | None
    """None in a reader, which ends with its session."""

    @classmethod
    def start(cls, staffing: Staffing, shipment: Shipment) -> "Link":
        session = connect()
        options = _DeskActor.options(max_concurrency=MOST_WAITING, **beside_caller())
        return cls(options.remote(staffing, [ray.put(shipment)]), staffing.name, session)

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.desk, self.name, None)

    @property
    def is_alive(self) -> bool:
        return self.session is None or self.session.is_alive

    def ask(self, question: Question) -> Answer:
        def send() -> Any:
            inquiry: Any = Inquiry({"": question})
            if question.rows.nbytes > _INLINE_BYTES:
                inquiry = ray.put(inquiry)
            return self._desk().ask.remote(student, [inquiry], "", len(question.calls) - 1)

        def wait() -> list[Block]:
            sent, losses = first, 0
            while True:
                try:
                    self._result(sent[1])
                    return self._result(sent[0])()  # type: ignore[no-any-return]
                except BlockLostError:
                    if (losses := losses + 1) > MOST_LOSSES:
                        raise
                    sent = send()
                except KeyboardInterrupt:
                    self.withdraw(student)
                    raise

        student = secrets.token_hex(8)
        first = send()
        return wait

    def prepare(self, wait: bool) -> None:
        preparing = self._desk().prepare.remote()
        if wait:
            self._result(preparing)

    def resize(self, replicas: int) -> None:
        self._result(self._desk().resize.remote(replicas))

    def replicas(self) -> int:
        return self._result(self._desk().replicas.remote())  # type: ignore[no-any-return]

    def withdraw(self, student: str) -> None:
        if self.is_alive:
            self.desk.withdraw.remote(student)

    def stop(self) -> None:
        """The replicas end with the desk that made them."""
        if self.is_alive:
            ray.kill(self.desk)

    def publish(self, name: str, card: Any) -> Callable[[], None]:
        """Until the result is called, `find(name)` gives this link and the card to any job."""
        options = _Signpost.options(name=name, namespace=_NAMESPACE, **beside_caller())  # type: ignore[attr-defined]
        try:
            signpost = options.remote(self, card)
        except ValueError:
            raise ArgumentError(f"a teacher is served as {name!r} already") from None

        def remove() -> None:
            if self.is_alive:
                ray.kill(signpost)

        return remove

    @classmethod
    def find(cls, name: str, seconds: float) -> tuple["Link", Any]:
        session = connect()
        _, (link, card) = find_served(
            "teacher", name, _NAMESPACE, seconds, lambda post: post.read.remote(), TeacherError
        )
        return cls(link.desk, link.name, session), card

    def gone(self, error: BaseException) -> TeacherError:
        text = f"{self.name} was closed, or its job has ended; make its loaders anew"
        is_closed = "ray.kill" in str(error)
        return TeacherError(text if is_closed else f"{text}. Ray said: {said(error)}")

    def _desk(self) -> Any:
        if not self.is_alive:
            raise TeacherError(f"Ray was shut down while {self.name} was running on it")
        return self.desk

    def _result(self, reference: Any) -> Any:
        try:
            result = ray.get(reference)
        except RayError as error:
            raise self.gone(error) from None
        if isinstance(result, CarriedError):
            raise result.rebuild()
        return result


@ray.remote
@dataclass
class _Signpost:
    """An actor is named only as it starts, and a teacher may be served later, or twice."""

    link: Link
    card: Any

    def read(self) -> tuple[Link, Any]:
        return self.link, self.card


@dataclass(eq=False)
class DeskPool:
    """A scheduler's errands to one teacher."""

    link: Link
    wake: Callable[[], None]
    release: Callable[[], None]
    depth: int = 4
    _student: str = field(default_factory=lambda: secrets.token_hex(8))
    _running: int = 0
    _answers: queue.SimpleQueue[tuple[Job, Future[Any]]] = field(default_factory=queue.SimpleQueue)

    def idle(self) -> list[int]:
        return list(range(self.depth - self._running))

    def submit(self, worker: int, job: Job) -> None:
        def on_answer(answer: Future[Any]) -> None:
            self._answers.put((job, answer))
            self.wake()

        errand = job.task
        assert isinstance(errand, Errand)
        job.handle, summary = self.link.desk.ask.remote(
            self._student, [job.inputs[0].handle], errand.service, errand.calls
        )
        self._running += 1
        summary.future().add_done_callback(on_answer)

    def finished(self) -> list[tuple[Job, Outcome]]:
        finished: list[tuple[Job, Outcome]] = []
        while not self._answers.empty():
            job, answer = self._answers.get()
            self._running -= 1
            if (error := answer.exception()) is not None:
                finished.append((job, self.link.gone(error)))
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
