"""A pool of reader actors, which replaces those that die or stop answering."""

import itertools
import os
import queue
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.errors import PathNotFoundError, ReaderError, ResourceError
from raydata_feed.primitives.memory import Memory, local_ranks, machine_memory
from raydata_feed.primitives.waiting import Promise
from raydata_feed.runtime.actor import Actor
from raydata_feed.runtime.cluster import placement
from raydata_feed.runtime.cluster.calls import ActorDiedError, ObjectLostError, brief
from raydata_feed.runtime.cluster.protocol import full_shared_memory
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.gateway.serialized import PlainlyPickled
from raydata_feed.runtime.readers import sizing
from raydata_feed.runtime.session import connect
from raydata_feed.scheduler.jobs import Job, Outcome, WorkerDeath
from raydata_feed.scheduler.retry import BlockLostError
from raydata_feed.shipping import Shipment
from raydata_feed.shipping.settings import Settings
from raydata_feed.usercode.pickling import CarriedError
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.tasks import Assemble, LoadChunks, Transform
from raydata_feed.worker.worker import Summary

_BLOCK_BYTES = 32 * 2**20
"""Whatever its size, an object costs Ray as much CPU time as copying about this much does."""
_SHARED_BLOCK_BYTES = 80 * 2**20
"""All ranks' blocks pass one scheduler, which takes a few milliseconds for each."""
_MOST_FAILED_STARTS = 4


@dataclass(eq=False)
class _ReaderState:
    """What the pool tracks about one reader actor."""

    actor: Actor
    deadline: placement.StartDeadline | None
    """It is None once Ray has placed the actor on a node."""
    failed_starts: int = 0
    """This many actors in a row died as they started, before this one replaced them."""
    number: int = field(default_factory=itertools.count().__next__)
    node: str = ""
    address: str = ""
    is_idle: bool = False
    is_loaded: bool = False
    changes: Any = None
    """This refers to the latest changes of the program's settings that the actor was sent."""
    blocks: weakref.WeakSet[Job] = field(default_factory=weakref.WeakSet)
    """The actor holds the results of these jobs, which a later task may still need."""


class ActorPool:
    """A `ReaderPool` of Ray actors.

    Ray's own restarts and retries are off, since the scheduler counts a task's deaths itself.
    """

    is_remote = True

    def __init__(
        self,
        shipment: Any,
        routers: dict[str, Any],
        pool_config: PoolConfig,
        wake: Callable[[], None],
        ranks: int = 1,
    ) -> None:
        """`shipment` is the program's `Shipment`, or a reference to it.

        `routers` holds the `RouterHandle` of each teacher, by its key. `ranks` share the pool.
        """
        self._session, self._routers, self._wake = connect(), routers, wake
        default_cpus = 0 if self._session.cluster.is_embedded else 1
        self._resources, self._role = (
            pool_config.resources.with_cpus(default_cpus),
            pool_config.role,
        )
        self._readers: dict[int, _ReaderState] = {}
        self._answers: queue.SimpleQueue[tuple[_ReaderState, Job | str, Promise]] = (
            queue.SimpleQueue()
        )
        self.size, self.warning, self._awaits_autoscaler = 0, "", False
        self._settings, self._changes = Settings(), Settings()
        self._stored_changes: Any = None
        self.block_bytes = _BLOCK_BYTES if ranks == 1 else _SHARED_BLOCK_BYTES
        self._ranks, self._pools_here = ranks, local_ranks() if ranks == 1 else 1
        self._nodes = placement.matching_nodes(self._session, self._resources)
        self._growth: sizing.Growth | None = None
        if pool_config.size:
            self.resize(pool_config.size)
        else:
            self._choose_size()
        self._match_size()
        try:
            # The program may be large, so it is stored while the readers start.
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
        """Set the size, from any thread. A spare reader stops once it has finished its task."""
        self._session.check()
        if size > self.size:
            advice = f"Lower num_workers, or ask for less with {self._role}_resources and _labels"
            if self._resources.held.keys() == {"CPU"} and not self._resources.labels:
                advice = f"Lower num_workers, add CPUs, or share busy ones with {self._role}_cpus=0"
            more = size - max(self.size, len(self._readers))
            actors = f"{self._role}(s)"
            short = more > 0 and placement.require(
                self._session, more, actors, self._resources, advice
            )
            self._awaits_autoscaler = bool(short)
        self._growth = None
        self._set_size(size)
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
        return [number for number, reader in self._readers.items() if reader.is_idle]

    def has(self, worker: int) -> bool:
        return worker in self._readers

    def dead_nodes(self) -> set[str]:
        return placement.dead_nodes(self._session)

    def memory(self, loaders: int) -> Memory | None:
        if self._session.cluster.is_embedded:
            return machine_memory(loaders)
        return placement.node_memory(self._session, self._resources)

    def submit(self, worker: int, job: Job) -> None:
        reader = self._readers[worker]
        if reader.changes is not (changes := self._stored_changes):
            reader.changes = changes
            reader.actor.tell("update", changes)
        kept = list(reader.blocks)
        new = [given for given in dict.fromkeys(job.inputs) if given not in reader.blocks]
        reader.blocks.update(new)
        job.node = reader.node
        numbers = [given.number for given in job.inputs], [given.number for given in kept]
        assignment: Any = (job.task, job.path, *numbers)
        if isinstance(job.task, Assemble | LoadChunks | Transform):
            assignment = PlainlyPickled(assignment)
        handles = (given.handle for given in new)
        job.handle, summary = reader.actor.call("run", assignment, *handles, returns=2)
        if isinstance(job.task, Assemble):
            self._session.prefetch(job.handle)
        self._track(reader, job, summary)

    def finished(self) -> list[tuple[Job, Outcome]]:
        self._session.check()
        finished = []
        while not self._answers.empty():
            reader, call, answer = self._answers.get()
            if answer.error:
                self._session.check()
            if isinstance(call, Job):
                if answer.error:  # The block has the same error, which Ray logs if nobody looks.
                    self._session.fetch(call.handle)
                finished.append((call, outcome := self._outcome(reader, answer)))
                self._grow_after(outcome)
            elif reader.number in self._readers:
                self._on_start_up(reader, call, answer)
        for reader in list(self._readers.values()):
            if reader.is_idle and reader.actor.silence:
                self._stop(reader)
        self._match_size()
        self._check_deadlines()
        return finished

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        try:
            return self._session.get(handle, timeout)
        except ObjectLostError as error:
            raise BlockLostError(f"a block was lost with its node: {error}") from None

    def close(self) -> None:
        readers, self._readers, self._shipment = self._readers, {}, None
        self._stored_changes = None
        for reader in readers.values():
            reader.actor.kill()

    def _choose_size(self) -> None:
        cluster, pools = self._session.cluster, self._pools_here
        most = sizing.most_readers(cluster, self._nodes, self._resources, pools)
        self.resize(min(most, sizing.FIRST_READERS))
        if most > self.size:
            memory = self.memory(pools)
            self._growth = sizing.Growth(most, memory.nbytes if memory else None)

    def _set_size(self, size: int) -> None:
        store = sizing.store_bytes(self._session.cluster, self._nodes, size) // self._pools_here
        self.size, self.budget = size, sizing.default_budget(size, self._ranks, store)

    def _grow_after(self, outcome: Outcome) -> None:
        """Add readers to a pool of the default size if those that it has are all busy."""
        if (growth := self._growth) is None or not isinstance(outcome, Summary):
            return
        if outcome.probe or sum(each.is_loaded for each in self._readers.values()) < self.size:
            growth.restart()
        elif more := growth.size_after(outcome, self.size) - self.size:
            # Others may have taken the room since the pool started.
            is_short = placement.shortfall(self._session, more, self._role, self._resources)
            if not is_short and self._growth:
                self._set_size(self.size + more)

    def _track(self, reader: _ReaderState, call: Job | str, reference: Any) -> None:
        def on_answer(answer: Promise) -> None:
            self._answers.put((reader, call, answer))
            self._wake()

        reader.is_idle = False
        reader.actor.answer(reference).when_done(on_answer)

    def _match_size(self) -> None:
        if (spare := len(self._readers) - self.size) > 0:
            free = [each for each in self._readers.values() if each.is_idle or not each.is_loaded]
            free.sort(key=lambda each: (each.is_loaded, -each.number))
            for reader in free[:spare]:
                self._stop(reader)
        elif spare:
            # If all readers started at once, none would be up soon. So two more start for each that
            # is up, unless an autoscaler must see the whole demand.
            up = sum(reader.is_loaded for reader in self._readers.values())
            wanted = self.size if self._awaits_autoscaler else min(self.size, 2 * up + 2)
            for _ in range(len(self._readers), wanted):
                self._start()

    def _check_deadlines(self) -> None:
        """Raise if no reader has found room in time. If only some have not, set a warning."""
        waiting = [reader.deadline for reader in self._readers.values() if reader.deadline]
        is_alone = len(waiting) == len(self._readers)
        if waiting and (is_alone or not self.warning) and waiting[0].has_passed():
            reason = waiting[0].explain(len(waiting), f"{self._role}(s)")
            if is_alone:
                raise ResourceError(reason)
            self.warning = f"{len(waiting)} of {self.size} {reason}. The others go on"

    def _start(self, failed_starts: int = 0) -> None:
        actor = Actor.start(
            self._session, "readers.reader.Reader", placement.options(self._resources)
        )
        reader = _ReaderState(
            actor, placement.StartDeadline(self._session, self._resources), failed_starts
        )
        self._readers[reader.number] = reader
        self._track(reader, "ping", actor.call("ping"))

    def _stop(self, reader: _ReaderState) -> None:
        self._readers.pop(reader.number).actor.kill()

    def _on_start_up(self, reader: _ReaderState, call: str, answer: Promise) -> None:
        if (death := answer.error) is not None:
            if (failed := reader.failed_starts + 1) >= _MOST_FAILED_STARTS:
                raise ReaderError(
                    f"a reader died {failed} times as it started. {_cause(reader, death)}"
                )
            self._stop(reader)
            self._start(failed)
        elif call == "ping" and not reader.is_loaded:
            reader.deadline, (reader.node, reader.address) = None, answer.result()
            self._track(reader, "load", reader.actor.call("load", self._shipment, self._routers))
        elif call == "load" and (error := answer.result()) is not None:
            raise error.rebuild()
        else:
            reader.is_idle, reader.is_loaded, reader.failed_starts = True, True, 0

    def _outcome(self, reader: _ReaderState, answer: Promise) -> Outcome:
        error = answer.error
        if error is None:
            reader.is_idle = True
            result = answer.result()
            return (
                self._explain_missing_file(result.rebuild(), reader)
                if isinstance(result, CarriedError)
                else result
            )
        reader.blocks.clear()
        if isinstance(error, ObjectLostError):
            reader.is_idle = True
            return BlockLostError(f"a block was lost with its node: {error}")
        if not isinstance(error, ActorDiedError):
            reader.is_idle = True
            return ReaderError(f"Ray could not run a reader's task: {error}")
        self._stop(reader)
        # Other readers may have died with it. Find them now, or they would count against the retry.
        for other in self._readers.values():
            if other.is_idle:
                self._track(other, "ping", other.actor.call("ping"))
        return WorkerDeath(_cause(reader, error))

    def _explain_missing_file(self, error: BaseException, reader: _ReaderState) -> BaseException:
        """Where a file that this node has is missing on the reader's, say so."""
        path = getattr(error, "filename", None) or getattr(error, "path", None)
        is_missing = isinstance(error, FileNotFoundError) and isinstance(path, str | os.PathLike)
        if not (is_missing and os.path.exists(path or "")):
            return error
        text = (
            f"{path} is on this node, but the {self._role}s' node {reader.address} cannot see it. "
            "Use storage that all nodes share, such as NFS or S3, or keep the actors on the nodes "
            f"that have it, with {self._role}_labels="
        )
        if isinstance(error, PathNotFoundError):
            return PathNotFoundError(text)
        error.add_note(text)
        return error


def _cause(reader: _ReaderState, death: BaseException) -> str:
    """Return a sentence that says why the reader died."""
    if reader.actor.silence:
        return f"The last one {reader.actor.silence}."
    return full_shared_memory().strip() or f"Ray said: {brief(death)}"
