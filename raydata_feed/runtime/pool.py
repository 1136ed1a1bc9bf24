"""A pool of reader actors, which replaces those that die."""

import queue
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayError, RayTaskError

from raydata_feed.engine.jobs import BlockLostError, Died, Job, Outcome
from raydata_feed.errors import FeedTimeoutError, ReaderError, ResourceError
from raydata_feed.pickling import CarriedError
from raydata_feed.runtime import resources
from raydata_feed.runtime.actor import Reader
from raydata_feed.runtime.resources import PLACEMENT_SECONDS
from raydata_feed.runtime.session import Session, connect, said
from raydata_feed.shipping import Shipment

_MOST_DEFAULT_READERS = 8
_MOST_FAILED_STARTS = 4
_IF_SHORT = (
    "Lower num_workers, add CPUs, or share busy ones with reader_cpus=0 (worker_cpus=0 when "
    "writing)"
)

_ReaderActor: Any = ray.remote(Reader)


@dataclass
class _Slot:
    actor: Any = None
    is_idle: bool = False
    is_loaded: bool = False
    unplaced_since: float | None = None
    failed_starts: int = 0
    blocks: weakref.WeakSet[Job] = field(default_factory=weakref.WeakSet)
    """The results that the actor holds, and that a later task may still need."""


class ActorPool:
    """Ray's own restarts and retries are off: the scheduler counts a task's deaths itself."""

    block_bytes = 16 * 2**20

    def __init__(
        self,
        shipment: Shipment,
        links: dict[str, Any],
        size: int | None,
        cpus: float | None,
        wake: Callable[[], None],
    ) -> None:
        self._session, self._links, self._wake = connect(), links, wake
        self._cpus = (0 if self._session.is_embedded else 1) if cpus is None else cpus
        self.size = size or _default_size(self._cpus)
        self.depth = 2 * self.size + 2
        resources.require(self.size, "reader(s)", {"CPU": self._cpus}, _IF_SHORT)
        self._slots = [_Slot() for _ in range(self.size)]
        self._answers: queue.SimpleQueue[tuple[_Slot, Job | str, Future[Any]]] = queue.SimpleQueue()
        self._start_two()
        try:
            self._shipment: Any = ray.put(shipment)  # While they start, since it may be large.
        except BaseException:
            self.close()
            raise

    def idle(self) -> list[int]:
        return [number for number, slot in enumerate(self._slots) if slot.is_idle]

    def submit(self, worker: int, job: Job) -> None:
        slot = self._slots[worker]
        kept = list(slot.blocks)
        new = [given for given in dict.fromkeys(job.inputs) if given not in slot.blocks]
        slot.blocks.update(new)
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
                finished.append((call, self._outcome(slot, answer)))
            else:
                self._on_start_up(slot, call, answer)
        for slot in self._slots:
            if slot.unplaced_since and time.monotonic() - slot.unplaced_since > PLACEMENT_SECONDS:
                raise ResourceError(
                    f"a reader did not start in {PLACEMENT_SECONDS:.0f} s; it needs "
                    f"{self._cpus:g} CPU, and the cluster has {resources.free('CPU'):g} free"
                )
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
        slots, self._slots, self._shipment = self._slots, [], None
        for slot in slots:
            if slot.actor is not None and self._session.is_alive:
                ray.kill(slot.actor)

    def _watch(self, slot: _Slot, call: Job | str, reference: Any) -> None:
        def on_answer(answer: Future[Any]) -> None:
            self._answers.put((slot, call, answer))
            self._wake()

        slot.is_idle = False
        reference.future().add_done_callback(on_answer)

    def _start_two(self) -> None:
        """Each reader that is up starts two more. Started all at once, none would be up soon."""
        for slot in [slot for slot in self._slots if slot.actor is None][:2]:
            self._start(slot)

    def _start(self, slot: _Slot) -> None:
        slot.actor = _ReaderActor.options(num_cpus=self._cpus, enable_task_events=False).remote()
        slot.blocks.clear()
        slot.is_loaded, slot.unplaced_since = False, time.monotonic()
        self._watch(slot, "ping", slot.actor.ping.remote())

    def _on_start_up(self, slot: _Slot, call: str, answer: Future[Any]) -> None:
        if (death := answer.exception()) is not None:
            slot.failed_starts += 1
            if slot.failed_starts >= _MOST_FAILED_STARTS:
                raise ReaderError(
                    f"a reader died {slot.failed_starts} times as it started: {death}"
                )
            self._replace(slot)
        elif call == "ping" and not slot.is_loaded:
            slot.unplaced_since = None
            self._watch(slot, "load", slot.actor.load.remote(self._shipment, self._links))
        elif (error := answer.result()) is not None:
            raise error.rebuild()
        else:
            slot.is_idle, slot.is_loaded, slot.failed_starts = True, True, 0
            self._start_two()

    def _outcome(self, slot: _Slot, answer: Future[Any]) -> Outcome:
        error = answer.exception()
        if error is None:
            slot.is_idle = True
            result = answer.result()
            return result.rebuild() if isinstance(result, CarriedError) else result
        slot.blocks.clear()
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, ObjectLostError):
            slot.is_idle = True
            return BlockLostError(f"a block was lost with its node: {cause}")
        if isinstance(error, RayTaskError) or not isinstance(error, RayError):
            slot.is_idle = True
            return ReaderError(f"Ray could not run a reader's task: {error}")
        self._replace(slot)
        # Its neighbours may have died with it, and must not count against the task that is retried.
        for other in self._slots:
            if other.is_idle:
                self._watch(other, "ping", other.actor.ping.remote())
        return Died(said(error))

    def _replace(self, slot: _Slot) -> None:
        ray.kill(slot.actor)
        self._start(slot)


def _require_alive(session: Session) -> None:
    if not session.is_alive:
        raise ReaderError("Ray was shut down while the loader was open; make a new loader")


def _default_size(cpus: float) -> int:
    """A reader for each core; where readers hold CPUs, half of them stay free for other loaders."""
    room = resources.free("CPU") / cpus / 2 if cpus else ray.cluster_resources().get("CPU", 1)
    return max(1, min(int(room), _MOST_DEFAULT_READERS))
