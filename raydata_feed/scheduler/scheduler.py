"""The scheduler, a plain object that submits every task and holds only handles and summaries."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce

from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.budgets import RANK_BUDGET, Budget
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.job_queue import JobQueue
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.mix_memory import MixMemory
from raydata_feed.scheduler.planners.batch import ReadyBlock, plan_batches
from raydata_feed.scheduler.planners.phase import plan_phase
from raydata_feed.scheduler.planners.skip import can_compute_skip, compute_skip, plan_skip
from raydata_feed.scheduler.planners.source import plan_source
from raydata_feed.scheduler.pools import Pool, Pools
from raydata_feed.scheduler.prefetch import EpochEnd, PlanFailure, Planner, PrefetchQueue
from raydata_feed.scheduler.program_state import ProgramState
from raydata_feed.scheduler.stats import SchedulerStats, StatsReport
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import ProbeResult

DEFAULT_BUDGET = 0
"""With this, the pool's own `budget` holds, if it has one, or else that for one rank."""
_DESCRIBED_JOBS = 3


@dataclass(frozen=True)
class PlannerChain:
    """A consumer's planners: `first`, then one for each of some phases, and then `last`."""

    first: Callable[[Cursor], Planner] = plan_source
    first_phase: int = 0
    stop_phase: int | None = None
    last: Callable[[Cursor, PrefetchQueue], Planner] | None = plan_batches
    rereads: bool = True
    """Whether the consumer may read more than one epoch."""


TO_BATCHES = PlannerChain()
_COMPUTED_SKIP = PlannerChain(compute_skip, stop_phase=0, last=None)


class Scheduler:
    """No method blocks, and one thread at a time may call them. A host decides when.

    Each consumer has a cursor with its own chain of planners, so none waits for another. What two
    of them ask for is computed once, if either still holds it or it is kept for lagging ranks.
    """

    def __init__(
        self,
        program: Program,
        pools: Pools,
        budget: int = DEFAULT_BUDGET,
        ranks: int = 1,
        probe: ProbeResult | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`ranks` is how many share it and its `budget` of bytes. `probe` spares it the probe."""
        self.readers = readers = pools[0]

        def total() -> int:
            return budget or getattr(readers, "budget", RANK_BUDGET)

        self._stats = SchedulerStats(self.readers.is_remote)
        self._queue = JobQueue(pools, self._stats, ranks, total(), clock)
        self._state = ProgramState(program, Budget.of(program, total), probe=probe)
        self._cursors: dict[int, Cursor] = {}
        self._memories: dict[int, MixMemory] = {}

    @property
    def runnable(self) -> set[int]:
        """The numbers of the cursors that may be able to go on. `dispatch` empties it."""
        return self._queue.runnable

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int = 0,
        stop: int | None = None,
        chain: PlannerChain = TO_BATCHES,
        collate: CollateFunction | None = None,
    ) -> Cursor:
        """Return a new consumer's cursor. `stop` is the end of `take`, if saved state has it."""
        if self._state.stop is None:
            self._state.stop = stop
        loaders = share.world_size if self._queue.ranks == 1 else 1
        cursor = Cursor(
            self._state,
            self._queue,
            self._stats,
            self._memory_of(loaders),
            partial(_start, chain=PlannerChain(last=None)),
            self._queue.new_consumer(),
            start,
            share,
            first_step,
            last_epoch=start.epoch,
            rereads=chain.rereads,
            collate=collate,
        )
        if not cursor.needs_values:
            chain = _COMPUTED_SKIP if can_compute_skip(cursor) else PlannerChain(last=plan_skip)
        _start(cursor, chain)
        self._cursors[cursor.number] = cursor
        self._queue.open_cursors = len(self._cursors)
        self.runnable.add(cursor.number)
        return cursor

    def _memory_of(self, loaders: int) -> MixMemory:
        """Return the count of its windows, where that many ranks each hold a copy of them."""
        if loaders not in self._memories:
            pool = self.readers
            self._memories[loaders] = MixMemory(self._state.program, lambda: pool.memory(loaders))
        return self._memories[loaders]

    def poll(self, cursor: Cursor) -> ReadyBlock | EpochEnd | None:
        """Return the cursor's next block or epoch end if it is there, or raise a task's error."""
        self.runnable.add(cursor.number)
        try:
            return cursor.chain[-1].poll()  # type: ignore[no-any-return]
        except PlanFailure as failure:
            error = failure.error
        raise error

    def collect(self) -> None:
        """Take note of finished tasks and closed cursors."""
        self._queue.collect()
        for cursor in [cursor for cursor in self._cursors.values() if cursor.closed]:
            self._cursors.pop(cursor.number).close()
        self._queue.open_cursors = len(self._cursors)

    def dispatch(self) -> None:
        """Plan as far ahead as the budget allows, and give work to the free workers."""
        runnable, self._queue.runnable = self.runnable, set()
        for number in sorted(runnable & self._cursors.keys()):
            self._cursors[number].plan_ahead()
        self._queue.dispatch()

    def forget(self, is_gone: Callable[[Job], bool]) -> None:
        """Have those jobs run again for whoever asks for them next."""
        self._queue.forget(is_gone)

    def forget_all_but_cache(self) -> None:
        self._queue.forget_all_but_kept()

    @property
    def nbytes(self) -> int:
        """The size of the blocks that are made, or being made, ahead of the consumers."""
        queues = (queue for cursor in self._cursors.values() for queue in cursor.prefetch_queues())
        jobs = {job for queue in queues for job in queue.jobs()}
        jobs.update(job for job in self._queue.shared_results if job.done)
        return sum(job.nbytes for job in jobs)

    def report(self, loaders: int, bytes_ahead: int) -> StatsReport:
        """Return its totals, together with these figures of its host."""
        stop = self._state.stop if self._state.program.recipe.limits else None
        readers = self.readers.size * self.readers.is_remote
        return self._stats.report(stop, readers, loaders, bytes_ahead)

    def activity(self) -> str:
        """Say what the earliest running jobs are doing. Any thread may ask."""
        texts = []
        for job in self._queue.running()[:_DESCRIBED_JOBS]:
            program = reduce(lambda whole, part: whole.parts[part], job.path, self._state.program)
            texts.append(job.task.activity(program))
        return ", and ".join(texts) or "starting"

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()
        self._cursors.clear()
        self.forget(lambda job: True)
        for pool in self._queue.pools.values():
            pool.close()


def _start(cursor: Cursor, chain: PlannerChain) -> None:
    queues, budget = cursor.chain, lambda: cursor.budget
    is_composed = chain.first is plan_source and bool(cursor.program.parts)
    of_readers = partial(_depth, [cursor.queue.readers])
    of_all = partial(_depth, cursor.queue.pools.values())
    first, windows = chain.first(cursor), cursor.windows_ahead
    queues.append(PrefetchQueue(first, of_readers, budget, is_composed, windows))
    phases = list(enumerate(cursor.program.phases))[: cursor.phase_count]
    for number, phase in phases[chain.first_phase : chain.stop_phase]:
        depth = of_all if phase.remote else partial(_phase_depth, cursor)
        queues.append(PrefetchQueue(plan_phase(cursor, number, queues[-1]), depth, budget))
    if chain.last:
        planner = chain.last(cursor, queues[-1])
        queues.append(PrefetchQueue(planner, lambda: cursor.depth, lambda: cursor.rank_budget))


def _phase_depth(cursor: Cursor) -> int:
    """One of many feeds has one block under way while they grow, since each costs a task."""
    state = cursor.state
    is_growing = state.is_one_of_many and any(sizer.is_growing for sizer in state.sizers.values())
    return 1 if is_growing else cursor.queue.readers.depth


def _depth(pools: Iterable[Pool]) -> int:
    return max(pool.depth for pool in pools)
