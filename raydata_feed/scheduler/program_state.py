"""`ProgramState`, which is what all cursors of a scheduler share about one program."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

from raydata_feed.plan.batches import Share
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.windows import Shuffle
from raydata_feed.recipe.windows import ChunkPlan
from raydata_feed.scheduler.block_sizer import MANY_FEEDS, BlockSizer
from raydata_feed.scheduler.budgets import Budget
from raydata_feed.scheduler.jobs import Job
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import ProbeResult


class PhaseBlock(NamedTuple):
    """The key of a phase's block. Cursors that ask for equal keys get the same rows."""

    phase: int
    share: Share | None
    """It is set if the block holds only the rows of that share."""
    span: int
    variant: Hashable
    epoch: int
    window: int
    place: int


@dataclass
class ProgramState:
    """The state of the scheduler's own program, or of a part of a composed source."""

    program: Program
    budget: Budget
    path: tuple[int, ...] = ()
    """These are the numbers of the parts that lead to this program from the scheduler's."""
    probe: ProbeResult | None = None
    stop: int | None = None
    """This is the end of the feed's `take`, once the probe or saved state has told it."""
    cache_order: Permutation | None = None
    """`cache()` stores the rows of a shuffled indexed source in this order."""
    chunk_plans: dict[Shuffle | None, ChunkPlan] = field(default_factory=dict)
    sizers: dict[Hashable, BlockSizer] = field(default_factory=dict)
    phase_blocks: WeakValueDictionary[PhaseBlock, Job] = field(default_factory=WeakValueDictionary)
    """These are the blocks that the ranks of a service may share."""
    is_one_of_many: bool = False
    """Whether it is one of so many feeds of a mix that the others keep the readers busy."""
    parts: dict[int, "ProgramState"] = field(default_factory=dict)

    @cached_property
    def feeds(self) -> int:
        """How many plain feeds its rows come from, which is 1 unless it holds a mix."""
        return sum(not member.parts for member in self.program.recipe.family())

    def part(self, number: int) -> "ProgramState":
        """Return the state of that part of a composed source. The probe must have run."""
        assert self.probe is not None
        probe = self.probe.parts[number] if self.probe.parts else ProbeResult()
        fresh = ProgramState(
            self.program.parts[number], self.budget.parts[number], (*self.path, number), probe
        )
        fresh.is_one_of_many = self.is_one_of_many or len(self.program.parts) > MANY_FEEDS
        return self.parts.setdefault(number, fresh)
