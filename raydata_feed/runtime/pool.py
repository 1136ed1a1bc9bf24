"""A pool of reader actors, which replaces those that die."""

import itertools
import os
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayError, RayTaskError

from raydata_feed.engine.jobs import BlockLostError, Died, Job, Outcome
from raydata_feed.errors import FeedTimeoutError, PathNotFoundError, ReaderError, ResourceError
from raydata_feed.pickling import CarriedError
from raydata_feed.runtime import placing
from raydata_feed.runtime.actor import Reader
from raydata_feed.runtime.session import Session, connect, said
from raydata_feed.runtime.staffing import Crew, Needs
from raydata_feed.shipping import Shipment

_MOST_DEFAULT_READERS = 8
_MOST_FAILED_STARTS = 4

_ReaderActor: Any = ray.remote(Reader)


@dataclass(eq=False)
class _Slot:
    """One actor, for as long as it lives."""

    actor: Any
    patience: placing.Patience | None
    """Until it has a place."""
    failed_starts: int = 0
    """Of those that it follows."""
    number: int = field(default_factory=itertools.count().__next__)
    node: str = ""
    address: str = ""
    is_idle: bool = False
    is_loaded: bool = False
    blocks: weakref.WeakSet[Job] = field(default_factory=weakref.WeakSet)
    """The results that the actor holds, and that a later task may still need."""


class ActorPool:
    """Ray's own restarts and retries are off: the scheduler counts a task's deaths itself."""

    is_remote = True
    block_bytes = 32 * 2**20
    """Whatever its size, an object costs Ray as much CPU time as copying about this much does."""

    def __init__(
        self, shipment: Any, links: dict[str, Any], crew: Crew, wake: Callable[[], None]
    ) -> None:
        """`shipment` has the program, and may be in the object store already."""
        self._session, self._links, self._wake = connect(), links, wake
        self._needs, self._word = (
            crew.needs.with_cpus(0 if self._session.is_embedded else 1),
            crew.word,
        )
        self._slots: dict[int, _Slot] = {}
        self._answers: queue.SimpleQueue[tuple[_Slot, Job | str, Future[Any]]] = queue.SimpleQueue()
        self.size, self.warning, self._is_short = 0, "", False
        self.resize(crew.size or _default_size(self._needs))
        self._staff()
        try:
            # While they start, since it may be large.
            self._shipment = ray.put(shipment) if isinstance(shipment, Shipment) else shipment
        except BaseException:
            self.close()
            raise

    @property
    def depth(self) -> int:
        return 2 * self.size + 2

    def resize(self, size: int) -> None:
        """From any thread. A spare reader leaves once it has finished its task."""
        _require_alive(self._session)
        if size > self.size:
            advice = f"Lower num_workers, or ask for less with {self._word}_resources and _labels"
            if self._needs.held.keys() == {"CPU"} and not self._needs.labels:
                advice = f"Lower num_workers, add CPUs, or share busy ones with {self._word}_cpus=0"
            more = size - max(self.size, len(self._slots))
            short = more > 0 and placing.require(more, f"{self._word}(s)", self._needs, advice)
            self._is_short = bool(short)
        self.size = size
        self._wake()

    def idle(self) -> list[int]:
        return [number for number, slot in self._slots.items() if slot.is_idle]

    def has(self, worker: int) -> bool:
        return worker in self._slots

    def dead_nodes(self) -> set[str]:
        _require_alive(self._session)
        return placing.dead_nodes()

    def submit(self, worker: int, job: Job) -> None:
        slot = self._slots[worker]
        kept = list(slot.blocks)
        new = [given for given in dict.fromkeys(job.inputs) if given not in slot.blocks]
        slot.blocks.update(new)
        job.node = slot.node
        job.handle, summary = slot.actor.run.remote(
            job.task,
            job.path,
            [given.number for given in job.inputs],
            [given.number for given in kept],
            *(given.handle for given in new),
        )
        self._watch(slot, job, summary)

    def finished(self) -> list[tuple[Job, Outcome]]:
        _require_alive(self._session)
        finished = []
        while not self._answers.empty():
            slot, call, answer = self._answers.get()
            if isinstance(call, Job):
                if answer.exception():
                    call.handle.future()  # It has the same error, which Ray logs if nobody looks.
                finished.append((call, self._outcome(slot, answer)))
            elif slot.number in self._slots:
                self._on_start_up(slot, call, answer)
        self._staff()
        self._check_places()
        return finished

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        _require_alive(self._session)
        try:
            return ray.get(handle, timeout=timeout)
        except GetTimeoutError:
            raise FeedTimeoutError(f"a block did not arrive within timeout={timeout} s") from None
        except ObjectLostError as error:
            raise BlockLostError(f"a block was lost with its node: {error}") from None

    def close(self) -> None:
        slots, self._slots, self._shipment = self._slots, {}, None
        for slot in slots.values():
            if self._session.is_alive:
                ray.kill(slot.actor)

    def _watch(self, slot: _Slot, call: Job | str, reference: Any) -> None:
        def on_answer(answer: Future[Any]) -> None:
            self._answers.put((slot, call, answer))
            self._wake()

        slot.is_idle = False
        reference.future().add_done_callback(on_answer)

    def _staff(self) -> None:
        if (spare := len(self._slots) - self.size) > 0:
            free = [slot for slot in self._slots.values() if slot.is_idle or not slot.is_loaded]
            for slot in sorted(free, key=lambda slot: (slot.is_loaded, -slot.number))[:spare]:
                self._dismiss(slot)
        elif spare:
            # Each reader that is up starts two more: started all at once, none would be up soon.
            # But an autoscaler must see the whole demand.
            up = sum(slot.is_loaded for slot in self._slots.values())
            for _ in range(
                len(self._slots), self.size if self._is_short else min(self.size, 2 * up + 2)
            ):
                self._start()

    def _check_places(self) -> None:
        """Readers with no place go on waiting for one, as long as another can do the work."""
        waiting = [slot.patience for slot in self._slots.values() if slot.patience]
        is_alone = len(waiting) == len(self._slots)
        if waiting and (is_alone or not self.warning) and waiting[0].is_spent():
            complaint = waiting[0].complaint(len(waiting), f"{self._word}(s)")
            if is_alone:
                raise ResourceError(complaint)
            self.warning = f"{len(waiting)} of {self.size} {complaint}. The others go on"

    def _start(self, failed_starts: int = 0) -> None:
        actor = _ReaderActor.options(**placing.options(self._needs)).remote()
        slot = _Slot(actor, placing.Patience(self._needs), failed_starts)
        self._slots[slot.number] = slot
        self._watch(slot, "ping", actor.ping.remote())

    def _dismiss(self, slot: _Slot) -> None:
        ray.kill(self._slots.pop(slot.number).actor)

    def _on_start_up(self, slot: _Slot, call: str, answer: Future[Any]) -> None:
        if (death := answer.exception()) is not None:
            if (failed := slot.failed_starts + 1) >= _MOST_FAILED_STARTS:
                raise ReaderError(f"a reader died {failed} times as it started: {death}")
            self._dismiss(slot)
            self._start(failed)
        elif call == "ping" and not slot.is_loaded:
            slot.patience, (slot.node, slot.address) = None, answer.result()
            self._watch(slot, "load", slot.actor.load.remote(self._shipment, self._links))
        elif call == "load" and (error := answer.result()) is not None:
            raise error.rebuild()
        else:
            slot.is_idle, slot.is_loaded, slot.failed_starts = True, True, 0

    def _outcome(self, slot: _Slot, answer: Future[Any]) -> Outcome:
        error = answer.exception()
        if error is None:
            slot.is_idle = True
            result = answer.result()
            return (
                self._located(result.rebuild(), slot)
                if isinstance(result, CarriedError)
                else result
            )
        slot.blocks.clear()
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, ObjectLostError):
            slot.is_idle = True
            return BlockLostError(f"a block was lost with its node: {cause}")
        if isinstance(error, RayTaskError) or not isinstance(error, RayError):
            slot.is_idle = True
            return ReaderError(f"Ray could not run a reader's task: {error}")
        self._dismiss(slot)
        # Its neighbours may have died with it, and must not count against the task that is retried.
        for other in self._slots.values():
            if other.is_idle:
                self._watch(other, "ping", other.actor.ping.remote())
        return Died(said(error))

    def _located(self, error: BaseException, slot: _Slot) -> BaseException:
        """Where a file that this node has is missing on the reader's, say so."""
        path = getattr(error, "filename", None) or getattr(error, "path", None)
        is_missing = isinstance(error, FileNotFoundError) and isinstance(path, str | os.PathLike)
        if not (is_missing and os.path.exists(path or "")):
            return error
        text = (
            f"{path} is on this node, but the {self._word}s' node {slot.address} cannot see it. "
            "Use storage that all nodes share, such as NFS or S3, or keep the actors on the nodes "
            f"that have it, with {self._word}_labels="
        )
        if isinstance(error, PathNotFoundError):
            return PathNotFoundError(text)
        error.add_note(text)
        return error


def _require_alive(session: Session) -> None:
    if not session.is_alive:
        raise ReaderError("Ray was shut down while the loader was open; make a new loader")


def _default_size(needs: Needs) -> int:
    """A reader for each core. Of what readers hold, half stays free for other loaders."""
    nodes = placing.nodes_for(needs)
    count = sum(node.total.get("CPU", 0) for node in nodes)
    if needs.held:
        count = sum(placing.room(needs, node.free) for node in nodes) / 2
    return max(1, min(int(count), _MOST_DEFAULT_READERS))
