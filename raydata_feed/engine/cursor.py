"""What the cutters of one consumer share: its position, and the scheduler's common state."""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

from raydata_feed.engine.board import Board
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.context import Facts
from raydata_feed.engine.flow import Ahead, Pace, wait_for
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Probe
from raydata_feed.plan.batches import Share
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.position import Position

_MOST_BLOCK_ROWS = 2**18


@dataclass
class Common:
    program: Program
    board: Board
    budget: int
    """The bytes that each stage may have under way for each consumer."""
    stop: int | None = None
    """The end of the feed's `take`, once the probe or saved state has told."""
    facts: Facts | None = None
    cache_order: Permutation | None = None
    """The order in which `cache()` stores the rows of a shuffled indexed source."""
    paces: dict[Hashable, Pace] = field(default_factory=dict)


@dataclass(eq=False)
class Cursor:
    """One consumer's way through the epochs, from `start` on."""

    common: Common
    number: int
    start: Position
    share: Share
    first_step: int = 0
    """Earlier steps are cut but not made."""
    last_epoch: int = 0
    """No work is started on a later one."""
    rereads: bool = True
    """Whether it may read another epoch, so that keeping blocks can pay."""
    closed: bool = False
    chain: list[Ahead] = field(default_factory=list)

    @property
    def program(self) -> Program:
        return self.common.program

    @property
    def facts(self) -> Facts:
        assert self.common.facts is not None
        return self.common.facts

    def post(self, job: Job, key: Hashable = None, keep: bool = False) -> Job:
        return self.common.board.post(job, self.number, key, keep and self.rereads)

    def pace(self, key: Hashable, first_rows: int, most_rows: int = _MOST_BLOCK_ROWS) -> Pace:
        pool = self.common.board.readers
        block_bytes = max(min(pool.block_bytes, self.common.budget // pool.depth), 1)
        pace = Pace(first_rows, most_rows * self.share.world_size, block_bytes)
        return self.common.paces.setdefault(key, pace)

    def probe(self) -> Generator[None, None, None]:
        common = self.common
        if common.facts is None and not self.program.needs_probe:
            common.facts = Facts()
        elif common.facts is None:
            job = self.post(Job(Probe(common.stop), priority=(-1,)), key="probe")
            yield from wait_for([job])
            common.facts = job.summary.found
        common.stop = self.facts.stop
