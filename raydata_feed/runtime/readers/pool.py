"""A pool of reader actors, which replaces those that die or stop answering."""

import itertools
import os
import queue
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.errors import PathNotFoundError, ReaderError, ResourceError
from raydata_feed.primitives.waiting import Promise
from raydata_feed.runtime.actor import Actor
from raydata_feed.runtime.cluster import placement
from raydata_feed.runtime.cluster.calls import ActorDiedError, ObjectLostError, brief
from raydata_feed.runtime.cluster.protocol import Session, full_shared_memory
from raydata_feed.runtime.cluster.resources import PoolConfig, Resources
from raydata_feed.runtime.session import connect
from raydata_feed.scheduler.jobs import Job, Outcome, WorkerDeath
from raydata_feed.scheduler.retry import BlockLostError
from raydata_feed.shipping import Shipment
from raydata_feed.shipping.settings import Settings
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.tasks import Assemble

_MOST_DEFAULT_READERS = 8
_MOST_FAILED_STARTS = 4


@dataclass(eq=False)
class _ReaderSlot:
    """One actor, for as long as it lives."""

    actor: Actor
    deadline: placement.StartDeadline | None
    """Until it has a place."""
    failed_starts: int = 0
    """Of those that it follows."""
    number: int = field(default_factory=itertools.count().__next__)
    node: str = ""
    address: str = ""
    is_idle: bool = False
    is_loaded: bool = False
    changes: Any = None
    """The latest changes of the program's settings that it was sent."""
    blocks: weakref.WeakSet[Job] = field(default_factory=weakref.WeakSet)
    """The results that the actor holds, and that a later task may still need."""


class ActorPool:
    """Ray's own restarts and retries are off: the scheduler counts a task's deaths itself."""

    is_remote = True
    block_bytes = 32 * 2**20
    """Whatever its size, an object costs Ray as much CPU time as copying about this much does."""

    def __init__(
        self,
        shipment: Any,
        links: dict[str, Any],
        pool_config: PoolConfig,
        wake: Callable[[], None],
    ) -> None:
        """`shipment` has the program, and may be in the object store already."""
        self._session, self._links, self._wake = connect(), links, wake
        self._needs, self._word = (
            pool_config.needs.with_cpus(0 if self._session.cluster.is_embedded else 1),
            pool_config.word,
        )
        self._slots: dict[int, _ReaderSlot] = {}
        self._answers: queue.SimpleQueue[tuple[_ReaderSlot, Job | str, Promise]] = (
            queue.SimpleQueue()
        )
        self.size, self.warning, self._is_short = 0, "", False
        self._settings, self._changes = Settings(), Settings()
        self._stored_changes: Any = None
        self.resize(pool_config.size or _default_size(self._session, self._needs))
        self._staff()
        try:
            # While they start, since it may be large.
            if isinstance(shipment, Shipment):
                shipment = shipment.up_to_date(self._session.cluster.is_embedded)
                self._settings = shipment.settings
                shipment = self._session.put(shipment, is_kept=True)
            self._shipment = shipment
        except BaseException:
            self.close()
            raise

    @property
    def depth(self) -> int:
        return 2 * self.size + 2

    def resize(self, size: int) -> None:
        """From any thread. A spare reader leaves once it has finished its task."""
        self._session.check()
        if size > self.size:
            advice = f"Lower num_workers, or ask for less with {self._word}_resources and _labels"
            if self._needs.held.keys() == {"CPU"} and not self._needs.labels:
                advice = f"Lower num_workers, add CPUs, or share busy ones with {self._word}_cpus=0"
            more = size - max(self.size, len(self._slots))
            actors = f"{self._word}(s)"
            short = more > 0 and placement.require(self._session, more, actors, self._needs, advice)
            self._is_short = bool(short)
        self.size = size
        self._wake()

    def refresh(self, collate: CollateFunction | None) -> bool:
        if collate is not None and isinstance(collate.code, Shipment):
            self._settings = Settings(used=collate.code.settings.used) | self._settings
        if (changes := self._settings.changes(self._session.cluster.is_embedded)) is None:
            return False
        self._stored_changes = self._session.put(self._changes | changes)
        self._settings, self._changes = self._settings | changes, self._changes | changes
        return True

    def idle(self) -> list[int]:
        return [number for number, slot in self._slots.items() if slot.is_idle]

    def has(self, worker: int) -> bool:
        return worker in self._slots

    def dead_nodes(self) -> set[str]:
        return placement.dead_nodes(self._session)

    def submit(self, worker: int, job: Job) -> None:
        slot = self._slots[worker]
        if slot.changes is not (changes := self._stored_changes):
            slot.changes = changes
            slot.actor.tell("update", changes)
        kept = list(slot.blocks)
        new = [given for given in dict.fromkeys(job.inputs) if given not in slot.blocks]
        slot.blocks.update(new)
        job.node = slot.node
        numbers = [given.number for given in job.inputs], [given.number for given in kept]
        job.handle, summary = slot.actor.call(
            "run", (job.task, job.path, *numbers), *(given.handle for given in new), returns=2
        )
        if isinstance(job.task, Assemble):
            self._session.prefetch(job.handle)
        self._watch(slot, job, summary)

    def finished(self) -> list[tuple[Job, Outcome]]:
        self._session.check()
        finished = []
        while not self._answers.empty():
            slot, call, answer = self._answers.get()
            if answer.error:
                self._session.check()
            if isinstance(call, Job):
                if answer.error:  # The block has the same error, which Ray logs if nobody looks.
                    self._session.fetch(call.handle)
                finished.append((call, self._outcome(slot, answer)))
            elif slot.number in self._slots:
                self._on_start_up(slot, call, answer)
        for slot in [slot for slot in self._slots.values() if slot.is_idle and slot.actor.silence]:
            self._dismiss(slot)
        self._staff()
        self._check_places()
        return finished

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        try:
            return self._session.get(handle, timeout)
        except ObjectLostError as error:
            raise BlockLostError(f"a block was lost with its node: {error}") from None

    def close(self) -> None:
        slots, self._slots, self._shipment = self._slots, {}, None
        self._stored_changes = None
        for slot in slots.values():
            slot.actor.kill()

    def _watch(self, slot: _ReaderSlot, call: Job | str, reference: Any) -> None:
        def on_answer(answer: Promise) -> None:
            self._answers.put((slot, call, answer))
            self._wake()

        slot.is_idle = False
        slot.actor.answer(reference).when_done(on_answer)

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
        waiting = [slot.deadline for slot in self._slots.values() if slot.deadline]
        is_alone = len(waiting) == len(self._slots)
        if waiting and (is_alone or not self.warning) and waiting[0].has_passed():
            reason = waiting[0].explain(len(waiting), f"{self._word}(s)")
            if is_alone:
                raise ResourceError(reason)
            self.warning = f"{len(waiting)} of {self.size} {reason}. The others go on"

    def _start(self, failed_starts: int = 0) -> None:
        actor = Actor.start(self._session, "readers.reader.Reader", placement.options(self._needs))
        slot = _ReaderSlot(
            actor, placement.StartDeadline(self._session, self._needs), failed_starts
        )
        self._slots[slot.number] = slot
        self._watch(slot, "ping", actor.call("ping"))

    def _dismiss(self, slot: _ReaderSlot) -> None:
        self._slots.pop(slot.number).actor.kill()

    def _on_start_up(self, slot: _ReaderSlot, call: str, answer: Promise) -> None:
        if (death := answer.error) is not None:
            if (failed := slot.failed_starts + 1) >= _MOST_FAILED_STARTS:
                raise ReaderError(
                    f"a reader died {failed} times as it started. {_cause(slot, death)}"
                )
            self._dismiss(slot)
            self._start(failed)
        elif call == "ping" and not slot.is_loaded:
            slot.deadline, (slot.node, slot.address) = None, answer.result()
            self._watch(slot, "load", slot.actor.call("load", self._shipment, self._links))
        elif call == "load" and (error := answer.result()) is not None:
            raise error.rebuild()
        else:
            slot.is_idle, slot.is_loaded, slot.failed_starts = True, True, 0

    def _outcome(self, slot: _ReaderSlot, answer: Promise) -> Outcome:
        error = answer.error
        if error is None:
            slot.is_idle = True
            result = answer.result()
            return (
                self._located(result.rebuild(), slot)
                if isinstance(result, CarriedError)
                else result
            )
        slot.blocks.clear()
        if isinstance(error, ObjectLostError):
            slot.is_idle = True
            return BlockLostError(f"a block was lost with its node: {error}")
        if not isinstance(error, ActorDiedError):
            slot.is_idle = True
            return ReaderError(f"Ray could not run a reader's task: {error}")
        self._dismiss(slot)
        # Its neighbours may have died with it, and must not count against the task that is retried.
        for other in self._slots.values():
            if other.is_idle:
                self._watch(other, "ping", other.actor.call("ping"))
        return WorkerDeath(_cause(slot, error))

    def _located(self, error: BaseException, slot: _ReaderSlot) -> BaseException:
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


def _cause(slot: _ReaderSlot, death: BaseException) -> str:
    if slot.actor.silence:
        return f"The last one {slot.actor.silence}."
    return full_shared_memory().strip() or f"Ray said: {brief(death)}"


def _default_size(session: Session, needs: Resources) -> int:
    """A reader for each core. Of what readers hold, half stays free for other loaders."""
    nodes = placement.nodes_for(session, needs)
    count = sum(node.total.get("CPU", 0) for node in nodes)
    if needs.held:
        count = sum(placement.room(needs, node.free) for node in nodes) / 2
    return max(1, min(int(count), _MOST_DEFAULT_READERS))
