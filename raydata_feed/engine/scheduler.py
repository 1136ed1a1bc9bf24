"""The scheduler: a plain object that submits every task, and holds only handles and summaries."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from raydata_feed.engine.board import Board
from raydata_feed.engine.collating import Collation
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.cursor import Common, Cursor
from raydata_feed.engine.cutting import Delivery, cut_steps
from raydata_feed.engine.flow import Ahead, Cutter, EpochEnd, Failed
from raydata_feed.engine.jobs import Pool, Pools
from raydata_feed.engine.reading import read_epochs
from raydata_feed.engine.staging import cut_stage
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.sources.protocol import Indexed, Streamed

DEFAULT_BUDGET = 256 * 2**20


@dataclass(frozen=True)
class Route:
    """A consumer's chain of cutters: `first`, then some of the program's stages, then `last`."""

    first: Callable[[Cursor], Cutter] = read_epochs
    first_stage: int = 0
    stop_stage: int | None = None
    last: Callable[[Cursor, Ahead], Cutter] | None = cut_steps
    rereads: bool = True


TO_STEPS = Route()


class Scheduler:
    """No method blocks, and one thread at a time may call them; a host decides when.

    Each consumer has a cursor with its own chain of cutters, so none waits for another. What two
    of them ask for while either still holds it, or while it lingers, is computed once.
    """

    def __init__(
        self, program: Program, pools: Pools, budget: int = DEFAULT_BUDGET, ranks: int = 1
    ) -> None:
        """`ranks` is how many share it, and so its budget."""
        self.board = Board(*pools, ranks, budget)
        start_branch = partial(_start, route=Route(last=None))
        self.common = Common(program, self.board, budget // _queues(program), start_branch)
        self._cursors: dict[int, Cursor] = {}

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int = 0,
        route: Route = TO_STEPS,
        collation: Collation | None = None,
    ) -> Cursor:
        """To end it, set the cursor's `closed`, which is safe from any thread."""
        number = self.board.new_consumer()
        cursor = Cursor(
            self.common, number, start, share, first_step, start.epoch, route.rereads, collation
        )
        _start(cursor, route)
        self._cursors[number] = cursor
        self.board.cursors = len(self._cursors)
        self.board.stirred.add(number)
        return cursor

    def poll(self, cursor: Cursor) -> Delivery | EpochEnd | None:
        """The cursor's next block or epoch end, if it is there. Raises what a task raised."""
        self.board.stirred.add(cursor.number)
        try:
            return cursor.chain[-1].poll()  # type: ignore[no-any-return]
        except Failed as failed:
            error = failed.error
        raise error

    def collect(self) -> None:
        """Take note of finished tasks and closed cursors."""
        self.board.collect()
        for cursor in [cursor for cursor in self._cursors.values() if cursor.closed]:
            self._cursors.pop(cursor.number).close()
        self.board.cursors = len(self._cursors)

    def dispatch(self) -> None:
        """Cut as far ahead as the budget allows, and give work to the free workers."""
        stirred, self.board.stirred = self.board.stirred, set()
        for number in sorted(stirred & self._cursors.keys()):
            for ahead in self._cursors[number].queues():
                if not ahead.on_demand:
                    ahead.fill()
        self.board.dispatch()

    @property
    def nbytes(self) -> int:
        """Of the blocks that are made, or being made, ahead of the consumers."""
        queues = (ahead for cursor in self._cursors.values() for ahead in cursor.queues())
        jobs = {job for ahead in queues for job in ahead.jobs()}
        return sum(
            job.nbytes for job in jobs.union(job for job in self.board.lingering if job.done)
        )

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()
        self._cursors.clear()
        self.board.forget(lambda job: True)
        for pool in self.board.pools.values():
            pool.close()


def _queues(program: Program) -> int:
    """How many share the budget. A stream holds chunks both in its open shards and in its queue."""
    recipe = program.recipe
    reads_ahead = not (recipe.shuffle or recipe.parts or isinstance(recipe.source, Indexed))
    own = 1 + len(program.stages) + reads_ahead * (1 + isinstance(recipe.source, Streamed))
    return own + sum(_queues(part) - 1 for part in program.parts)


def _start(cursor: Cursor, route: Route) -> None:
    chain, common, board = cursor.chain, cursor.common, cursor.common.board
    is_composed = route.first is read_epochs and bool(cursor.program.parts)
    of_readers, of_all = (
        partial(_depth, pools) for pools in ([board.readers], board.pools.values())
    )
    chain.append(Ahead(route.first(cursor), of_readers, common.budget, on_demand=is_composed))
    stages = list(enumerate(cursor.program.stages))
    for number, stage in stages[route.first_stage : route.stop_stage]:
        depth = of_all if stage.consulting else of_readers
        chain.append(Ahead(cut_stage(cursor, number, chain[-1]), depth, common.budget))
    if route.last:
        cutter = route.last(cursor, chain[-1])
        chain.append(Ahead(cutter, lambda: cursor.depth, common.rank_budget))


def _depth(pools: Iterable[Pool]) -> int:
    return max(pool.depth for pool in pools)
