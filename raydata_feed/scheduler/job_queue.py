"""`JobQueue`, which holds the jobs that wait for a worker and the results that can be shared."""

import bisect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from operator import attrgetter

from raydata_feed.errors import ReaderError
from raydata_feed.scheduler.jobs import READERS, Job, Outcome, WorkerDeath
from raydata_feed.scheduler.pools import Pools
from raydata_feed.scheduler.shared_results import SharedResultCache
from raydata_feed.scheduler.stats import SchedulerStats
from raydata_feed.worker.tasks import Transform
from raydata_feed.worker.worker import RemoteCall, Summary

MOST_DEATHS = 4
"""A task that has killed this many workers is an error."""
_priority = attrgetter("priority")


class JobQueue:
    """Planners post a job only once its inputs exist, so no worker ever waits for another."""

    def __init__(
        self,
        pools: Pools,
        stats: SchedulerStats,
        ranks: int,
        budget: int,
        clock: Callable[[], float],
    ) -> None:
        """With several `ranks`, up to `budget` bytes of results are kept for those that lag."""
        self.readers, backends = pools
        self.pools = {**backends, READERS: self.readers}
        self.ranks = ranks
        self.open_cursors = 0
        """This counts the consumers' own cursors, and not their children."""
        self.runnable: set[int] = set()
        """These are the numbers of the cursors that may be able to go on."""
        self.shared_results = SharedResultCache(budget)
        self._stats, self._clock = stats, clock
        self._numbers = itertools.count()
        self._parents: dict[int, int | None] = {}
        self._woken: dict[int, set[int]] = {}
        self._waiting: list[Job] = []
        self._awaiting_calls: list[Job] = []
        self._running: set[Job] = set()
        self._by_key: weakref.WeakValueDictionary[Hashable, Job] = weakref.WeakValueDictionary()
        self._kept: dict[Hashable, Job] = {}
        self._workers_by_affinity: dict[Hashable, int] = {}

    def new_consumer(self, parent: int | None = None) -> int:
        """Return a number for a new cursor. A child's finished jobs make its root runnable."""
        number = next(self._numbers)
        self._parents[number] = parent
        return number

    def wake_child(self, consumer: int) -> int:
        """Note that a child and its ancestors may be able to go on, and return its root."""
        while (parent := self._parents.get(consumer)) is not None:
            self._woken.setdefault(parent, set()).add(consumer)
            consumer = parent
        return consumer

    def woken_children(self, consumer: int) -> list[int]:
        """Return the cursor's children that were woken since the last call."""
        return sorted(self._woken.pop(consumer, ()))

    def find(self, key: Hashable) -> Job | None:
        """Return the job that was posted under `key`, if anyone still holds it."""
        job = self._by_key.get(key)
        return job if job is not None and job.error is None else None

    def post(self, job: Job, consumer: int, key: Hashable = None, keep: bool = False) -> Job:
        """Queue the job unless one with its key can serve, and return the one that will.

        With `keep`, the result is held for good.
        """
        if (found := self.find(key)) is None:
            bisect.insort(self._waiting, job, key=_priority)
            if key is not None:
                self._by_key[key] = job
                if self.ranks > 1 and not keep:
                    self.shared_results.add(job)
        job = found or job
        job.consumers.add(consumer)
        if len(job.consumers) >= max(self.ranks, self.open_cursors):
            self.shared_results.remove(job)
        if keep:
            self._kept[key] = job
            self._stats.count("cached_blocks" if found else "uncached_blocks")
        return job

    def withdraw(self, *consumers: int) -> None:
        """Drop the waiting jobs that only these consumers wanted."""
        for consumer in (gone := set(consumers)):
            self._parents.pop(consumer, None)
            self._woken.pop(consumer, None)
        for job in (*self._waiting, *self._running):
            job.consumers -= job.consumers & gone
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        dropped = {job for job in self._waiting if not job.consumers}
        if dropped:
            self._waiting = [job for job in self._waiting if job.consumers]
            self._awaiting_calls = [job for job in self._awaiting_calls if job.consumers]
            self.forget(dropped.__contains__)

    def forget(self, is_gone: Callable[[Job], bool]) -> None:
        """Have those jobs run again for whoever asks for them next."""
        self._kept = {key: job for key, job in self._kept.items() if not is_gone(job)}
        # The list holds the jobs too, or a collection could remove their keys meanwhile.
        for key, job in list(self._by_key.items()):
            if is_gone(job):
                del self._by_key[key]
        for job in filter(is_gone, self.shared_results):
            self.shared_results.remove(job)

    def forget_all_but_kept(self) -> None:
        kept = set(self._kept.values())
        self.forget(lambda job: job not in kept)

    def dispatch(self) -> None:
        """Give each free worker the earliest job that it may run."""
        idle = {pool: pool.idle() for pool in self.pools.values()}
        number = 0
        while number < len(self._waiting) and any(idle.values()):
            job = self._waiting[number]
            pool = self.pools[job.pool]
            free = idle[pool]
            worker = self._workers_by_affinity.get(job.affinity)
            if worker is None or not self.readers.has(worker):
                # After a warning that some readers find no room, the others must do their work.
                is_exclusive = job.is_exclusive and not self.readers.warning
                taken = self._workers_by_affinity.values() if is_exclusive else ()
                worker = next((each for each in free if each not in taken), None)
            if worker is None or worker not in free or not all(c.done for c in job.remote_calls):
                number += 1
                continue
            del self._waiting[number]
            if job in self._awaiting_calls:
                self._awaiting_calls.remove(job)
            free.remove(worker)
            if job.affinity is not None:
                self._workers_by_affinity[job.affinity] = worker
            self._running.add(job)
            job.submitted = self._clock()
            pool.submit(worker, job)

    def running(self) -> list[Job]:
        """Return the running jobs, with the earliest first. Any thread may ask."""
        return sorted(self._running.copy(), key=_priority)

    def collect(self) -> None:
        """Take the outcomes from the pools, and queue again what must run again."""
        for pool in self.pools.values():
            for job, outcome in pool.finished():
                self._running.discard(job)
                self._settle(job, outcome)
        self._stats.warn(self.readers.warning)
        for job in list(self._awaiting_calls):
            if error := next((call.error for call in job.remote_calls if call.error), None):
                self._waiting.remove(job)
                self._awaiting_calls.remove(job)
                self._settle(job, error)

    def _settle(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, WorkerDeath):
            self._stats.count("reader_deaths")
            job.deaths += 1
            if job.deaths < MOST_DEATHS:
                bisect.insort(self._waiting, job, key=_priority)
                return
            outcome = ReaderError(
                f"a reader died {job.deaths} times in a row while {job.task}; a row there may "
                f"crash the process or exhaust its memory. {outcome.reason}"
            )
        if isinstance(outcome, Summary):
            self._stats.record(job, outcome, self._clock())
            if outcome.remote_calls:
                self._post_remote_calls(job, outcome.remote_calls)
                return
            job.summary = outcome
            outcome.remote_seconds = sum(call.summary.seconds for call in job.remote_calls)
        else:
            job.error = outcome
        # This comes last, or Ctrl-C could leave a job that is done and seems to have no rows.
        job.done, job.inputs, job.remote_calls = True, (), ()
        self.runnable.update(self.wake_child(n) for n in job.consumers if n in self._parents)
        if not isinstance(outcome, Summary):
            return
        self.shared_results.update_size(job)
        if outcome.ended:
            self._workers_by_affinity.pop(job.affinity, None)
        if job.on_done:
            job.on_done(outcome)

    def _post_remote_calls(self, job: Job, calls: Iterable[RemoteCall]) -> None:
        """Queue the calls, and the job's second run, which waits for their responses."""
        assert isinstance(job.task, Transform)
        requests = Job(job.task, job.epoch, job.priority, handle=job.handle, done=True)
        job.task = replace(job.task, has_responses=True)
        job.remote_calls = tuple(
            Job(call, job.epoch, job.priority, (requests,), call.backend, consumers=job.consumers)
            for call in calls
        )
        job.inputs += (requests, *job.remote_calls)
        for waiting in (*job.remote_calls, job):
            bisect.insort(self._waiting, waiting, key=_priority)
        self._awaiting_calls.append(job)
        self._drop_unwanted()
