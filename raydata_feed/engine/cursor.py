"""What the cutters of one consumer share: its position, and the scheduler's common state."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.engine.board import Board
from raydata_feed.engine.chunks import ChunkPlan
from raydata_feed.engine.collating import Collation
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.context import Facts, Survey
from raydata_feed.engine.flow import Ahead, Pace, wait_for
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Probe
from raydata_feed.plan.batches import Share
from raydata_feed.plan.permutation import Ints, Permutation
from raydata_feed.plan.position import Bookmark, Position
from raydata_feed.plan.runs import Run, places_after
from raydata_feed.plan.windows import Shuffle

_MOST_BLOCK_ROWS = 2**18
_LEAST_DEPTH = 3
_AFTER_ALL_WINDOWS = 2**63

Marks = Sequence[Sequence[Any]]
"""Some positions without their epochs and steps: a sequence for each other field."""


@dataclass
class Common:
    program: Program
    board: Board
    budget: int
    """The bytes that each stage may have under way for each consumer."""
    start_branch: Callable[["Cursor"], None]
    """Gives a cursor the chain of cutters that ends with its program's last stage."""
    path: tuple[int, ...] = ()
    """The numbers of the parts that lead to this program from the scheduler's."""
    stop: int | None = None
    """The end of the feed's `take`, once the probe or saved state has told."""
    facts: Facts | None = None
    cache_order: Permutation | None = None
    """The order in which `cache()` stores the rows of a shuffled indexed source."""
    plan: ChunkPlan | None = None
    paces: dict[Hashable, Pace] = field(default_factory=dict)
    cuts: weakref.WeakValueDictionary[Any, Job] = field(default_factory=weakref.WeakValueDictionary)
    """The stages' blocks that the ranks of a service may share, by their keys."""
    parts: dict[int, "Common"] = field(default_factory=dict)

    @property
    def rank_budget(self) -> int:
        """For a rank's own blocks."""
        return self.budget // self.board.ranks

    def rank_depth(self, ranks: int) -> int:
        return max(
            -(-self.board.readers.depth // ranks), min(_LEAST_DEPTH, self.board.readers.depth)
        )

    def part(self, number: int) -> "Common":
        assert self.facts is not None
        program, path = self.program.parts[number], (*self.path, number)
        facts = self.facts.parts[number] if self.facts.parts else Facts()
        fresh = Common(program, self.board, self.budget, self.start_branch, path, facts=facts)
        return self.parts.setdefault(number, fresh)


@dataclass(eq=False)
class Cursor:
    """One consumer's way through the epochs, from `start` on.

    A composed source reads each of its parts through a branch, which is a cursor too.
    """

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
    collation: Collation | None = None
    first_pass: int | None = None
    """For a branch of a mix: the epochs after this one repeat the feed, in a fresh order."""
    priority: tuple[int, ...] = ()
    """A branch's jobs count to the consumer's epoch, and yield to the consumer's own."""
    is_migrated: bool = False
    """Whether it is a branch of a mix in an epoch that was begun under state version 1."""
    closed: bool = False
    installed: tuple[Job, ...] = ()
    """The job whose result is the collation, if there is one."""
    chain: list[Ahead] = field(default_factory=list)
    branches: list["Cursor"] = field(default_factory=list)
    _bookmarks: dict[int, deque[Bookmark | None]] = field(default_factory=dict)
    _branch_priority: tuple[int, ...] = ()

    @property
    def program(self) -> Program:
        return self.common.program

    @property
    def facts(self) -> Facts:
        assert self.common.facts is not None
        return self.common.facts

    @property
    def span(self) -> int:
        """The places that its stages work on together, where no rank shares them."""
        liked = max((survey.span for survey in self.surveys()), default=1)
        return -(-liked // self.program.span) * self.program.span

    @property
    def depth(self) -> int:
        """How many of its own blocks may be under way."""
        return min(self.common.rank_depth(self.common.board.cursors), self.share.most_ahead)

    @property
    def most_block_steps(self) -> int:
        """The consumer holds one block more, of which it has taken a step."""
        return (self.share.most_ahead + 1) // (self.depth + 1)

    def surveys(self) -> list[Survey]:
        slots = (stage.consulting.slot for stage in self.program.stages if stage.consulting)
        return [self.facts.surveys[slot] for slot in slots if slot in self.facts.surveys]

    def post(self, job: Job, key: Hashable = None, keep: bool = False) -> Job:
        path = self.common.path
        job.path, job.priority = path, (*self.priority, *job.priority)
        job.affinity = None if job.affinity is None else (path, job.affinity)
        key = None if key is None else (path, key)
        return self.common.board.post(job, self.number, key, keep and self.rereads)

    def find(self, key: Hashable) -> Job | None:
        return self.common.board.find((self.common.path, key))

    def pace(self, key: Hashable, first_rows: int, most_rows: int = _MOST_BLOCK_ROWS) -> Pace:
        """With a `Share` for a key, it is that of a rank's own blocks."""
        common, board = self.common, self.common.board
        room = common.budget // board.readers.depth
        if is_own := isinstance(key, Share):
            room = common.rank_budget // common.rank_depth(board.ranks)
        if is_own or board.ranks == 1:  # Only the rank's part of those rows is made.
            most_rows *= self.share.world_size
        block_bytes = max(min(board.readers.block_bytes, room), 1)
        return common.paces.setdefault(key, Pace(first_rows, most_rows, block_bytes, board.ranks))

    def probe(self) -> Generator[None, None, None]:
        common = self.common
        if common.facts is None and not self.program.needs_probe:
            common.facts = Facts()
        elif common.facts is None:
            job = self.post(Job(Probe(common.stop), priority=(-1,)), key="probe")
            yield from wait_for([job])
            common.facts = job.summary.found
        common.stop = self.facts.stop

    def is_repeat(self, epoch: int) -> bool:
        return self.first_pass is not None and epoch > self.first_pass

    def row_order(self, epoch: int, window: int, rows: int) -> Permutation | None:
        """A feed that a mix repeats gets a fresh order within its windows, even with no shuffle."""
        shuffle = self.program.recipe.shuffle or (Shuffle(0) if self.is_repeat(epoch) else None)
        return shuffle.row_order(epoch, window, rows) if shuffle else None

    @property
    def ordering(self) -> Hashable:
        """Cursors for which this is equal have the same rows at the same places."""
        return self.is_migrated or self.start.is_migrated

    def rank_branches(self, epoch: int) -> None:
        """Count its branches' further jobs to the consumer's epoch, which may be this one."""
        self._branch_priority = self.priority or (epoch, _AFTER_ALL_WINDOWS)
        for branch in self.branches:
            branch.priority = self._branch_priority
            branch.rank_branches(epoch)

    def open_branch(
        self, part: int, start: Position, first_pass: int | None, is_migrated: bool
    ) -> "Cursor":
        number = self.common.board.new_consumer(self.number)
        branch = Cursor(self.common.part(part), number, start, Share(), 0, start.epoch)
        branch.rereads = self.rereads or first_pass is not None
        branch.first_pass, branch.is_migrated = first_pass, is_migrated
        branch.priority = self._branch_priority
        self.common.start_branch(branch)
        self.branches.append(branch)
        return branch

    def close_branches(self) -> None:
        while self.branches:
            self.branches.pop().close()

    def close(self) -> None:
        self.close_branches()
        self.chain.clear()
        self.common.board.withdraw(self.number)

    def queues(self) -> Iterator[Ahead]:
        """Later cutters first: what they take makes room in the earlier ones."""
        yield from reversed(self.chain)
        for branch in self.branches:
            yield from branch.queues()

    def mark(self, epoch: int, bookmark: Bookmark | None) -> None:
        """Note the epoch's next bookmark. The first must serve for the first row that is cut."""
        self._bookmarks.setdefault(epoch, deque()).append(bookmark)

    def marks_after(self, runs: Sequence[Run], counts: Ints) -> Marks:
        """Where reading goes on after each of these rising counts of one epoch's rows.

        Calls must follow the rows' order, since earlier bookmarks are let go.
        """
        windows, places = (part.tolist() for part in places_after(runs, counts))
        epoch = runs[0].window.epoch
        if (trail := self._bookmarks.get(epoch)) is None:
            return windows, places
        self._bookmarks = {later: kept for later, kept in self._bookmarks.items() if later >= epoch}
        bookmarks, span = [], self.span
        for window, place in zip(windows, places, strict=True):
            while len(trail) > 1 and trail[1] and trail[1].place <= place - place % span:
                trail.popleft()
            bookmarks.append(trail[-1] if window else trail[0])
        return windows, places, [0] * len(places), bookmarks
