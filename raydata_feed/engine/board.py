"""`Board`: the jobs that wait for a worker, and the results that consumers can share."""

import bisect
import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from raydata_feed.engine.jobs import READERS, Died, Job, Outcome, Pool, Readers
from raydata_feed.engine.ledger import Ledger
from raydata_feed.engine.lingering import Lingering
from raydata_feed.engine.tasks import Summary
from raydata_feed.errors import ReaderError

MOST_DEATHS = 4


class Board:
    """Cutters post a job only once its inputs exist, so no worker ever waits for another."""

    def __init__(
        self, readers: Readers, services: Mapping[str, Pool], ranks: int, budget: int
    ) -> None:
        """With several `ranks`, `budget` bytes of results wait for those that lag."""
        self.readers, self.ranks = readers, ranks
        self.cursors = 0
        """How many are open, not counting their branches."""
        self.stirred: set[int] = set()
        """The cursors that may be able to go on."""
        self.lingering = Lingering(budget)
        self.pools = {**services, READERS: readers}
        self.ledger = Ledger(readers.is_remote)
        self._numbers = itertools.count()
        self._roots: dict[int, int] = {}
        self._waiting: list[Job] = []
        self._running: set[Job] = set()
        self._shared: weakref.WeakValueDictionary[Hashable, Job] = weakref.WeakValueDictionary()
        self._kept: dict[Hashable, Job] = {}
        self._homes: dict[Hashable, int] = {}

    def new_consumer(self, parent: int | None = None) -> int:
        number = next(self._numbers)
        self._roots[number] = number if parent is None else self._roots[parent]
        return number

    def find(self, key: Hashable) -> Job | None:
        """The job posted under `key`, while anyone still holds it."""
        job = self._shared.get(key)
        return job if job is not None and job.error is None else None

    def post(self, job: Job, consumer: int, key: Hashable = None, keep: bool = False) -> Job:
        """Have `job` run, unless one with its key can serve. `keep` holds the result for good."""
        if (found := self.find(key)) is None:
            bisect.insort(self._waiting, job, key=_priority)
            if key is not None:
                self._shared[key] = job
                if self.ranks > 1 and not keep:
                    self.lingering.add(job)
        job = found or job
        job.consumers.add(consumer)
        if len(job.consumers) >= max(self.ranks, self.cursors):
            self.lingering.remove(job)
        if keep:
            self._kept[key] = job
            self.ledger.count("cached_blocks" if found else "uncached_blocks")
        return job

    def withdraw(self, consumer: int) -> None:
        self._roots.pop(consumer, None)
        for job in (*self._waiting, *self._running):
            job.consumers.discard(consumer)
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        dropped = {job for job in self._waiting if not job.consumers}
        if dropped:
            self._waiting = [job for job in self._waiting if job.consumers]
            self.forget(dropped.__contains__)

    def forget(self, is_gone: Callable[[Job], bool]) -> None:
        """Have those jobs run again for whoever asks for them next."""
        self._kept = {key: job for key, job in self._kept.items() if not is_gone(job)}
        for key in [key for key, job in self._shared.items() if is_gone(job)]:
            del self._shared[key]
        for job in filter(is_gone, self.lingering):
            self.lingering.remove(job)

    def forget_all_but_cache(self) -> None:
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
            worker = self._homes.get(job.affinity)
            if worker is None or not self.readers.has(worker):
                worker = free[0] if free else None
            if worker is None or worker not in free or not all(e.done for e in job.errands):
                number += 1
                continue
            del self._waiting[number]
            free.remove(worker)
            if job.affinity is not None:
                self._homes[job.affinity] = worker
            self._running.add(job)
            job.submitted = time.perf_counter()
            pool.submit(worker, job)

    def running(self) -> list[Job]:
        """The earliest first. Any thread may ask."""
        return sorted(self._running.copy(), key=_priority)

    def collect(self) -> None:
        for pool in self.pools.values():
            for job, outcome in pool.finished():
                self._running.discard(job)
                self._settle(job, outcome)
        self.ledger.warn(self.readers.warning)
        for job in [job for job in self._waiting if job.errands]:
            if error := next((errand.error for errand in job.errands if errand.error), None):
                self._waiting.remove(job)
                self._settle(job, error)

    def _settle(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Died):
            self.ledger.count("reader_deaths")
            job.deaths += 1
            if job.deaths < MOST_DEATHS:
                bisect.insort(self._waiting, job, key=_priority)
                return
            outcome = ReaderError(
                f"a reader died {job.deaths} times in a row while {job.task}; a row there may "
                f"crash the process or exhaust its memory. {outcome.reason}"
            )
        if isinstance(outcome, Summary):
            self.ledger.enter(job, outcome)
            if outcome.errands:
                self._send_errands(job, outcome)
                return
            job.summary = outcome
            outcome.errand_seconds = sum(errand.summary.seconds for errand in job.errands)
        else:
            job.error = outcome
        # Only now, or Ctrl-C could leave a job that is done and seems to have no rows.
        job.done, job.inputs, job.errands = True, (), ()
        self.stirred.update(self._roots[n] for n in job.consumers if n in self._roots)
        if not isinstance(outcome, Summary):
            return
        self.lingering.weigh(job)
        if outcome.ended:
            self._homes.pop(job.affinity, None)
        if job.on_done:
            job.on_done(outcome)

    def _send_errands(self, job: Job, summary: Summary) -> None:
        asked = Job(job.task, job.priority, handle=job.handle, done=True)
        job.errands = tuple(
            Job(errand, job.priority, (asked,), errand.service, consumers=job.consumers)
            for errand in summary.errands
        )
        job.inputs += (asked, *job.errands)
        for waiting in (*job.errands, job):
            bisect.insort(self._waiting, waiting, key=_priority)
        self._drop_unwanted()


def _priority(job: Job) -> Any:
    return job.priority
