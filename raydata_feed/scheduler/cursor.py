"""`Cursor`, which is all that the planners of one consumer see of the scheduler."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from raydata_feed.columns.block import width_factor
from raydata_feed.plan.batches import Share
from raydata_feed.plan.ledger import Ledger, Origin
from raydata_feed.plan.permutation import Ints, Permutation
from raydata_feed.plan.position import Bookmark, Position, ResumePoints
from raydata_feed.plan.provenance import Record, Stretch
from raydata_feed.plan.runs import Run, places_after
from raydata_feed.plan.windows import Shuffle
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.seeking import UNCHANGED, origin_of_part, with_seeds
from raydata_feed.scheduler.block_sizer import FEED_BYTES, FEED_ROWS, BlockSizer
from raydata_feed.scheduler.job_queue import JobQueue
from raydata_feed.scheduler.jobs import BEFORE_ALL_EPOCHS, Job
from raydata_feed.scheduler.mix_memory import MixMemory
from raydata_feed.scheduler.prefetch import PrefetchQueue, wait_for
from raydata_feed.scheduler.program_state import ProgramState
from raydata_feed.scheduler.stats import SchedulerStats
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import ProbeResult, RemoteProbe
from raydata_feed.worker.operations import steps_in
from raydata_feed.worker.tasks import Probe

_WIDEST_BLOCK = 32 * 2**20
_MOST_BLOCK_ROWS = 2**18
_PART_BLOCK_BYTES = 2**18
"""A feed of a mix has blocks of this size before it has several under way."""
_LEAST_DEPTH = _MOST_WINDOWS_AHEAD = 3
_AFTER_ALL_WINDOWS = 2**63


@dataclass(eq=False)
class Cursor:
    """One consumer's way through the epochs, from `start` on.

    A composed source reads each of its parts through a child, which is a cursor too.
    """

    state: ProgramState
    queue: JobQueue
    stats: SchedulerStats
    memory: MixMemory
    start_child: Callable[["Cursor"], None]
    """It gives a child the chain of planners that ends with the last phase of its program."""
    number: int
    start: Position
    share: Share = field(default_factory=Share)
    first_step: int = 0
    """Earlier steps are planned but not made."""
    last_epoch: int = 0
    """No work is started on a later epoch."""
    rereads: bool = True
    """Whether it may read another epoch, so that keeping blocks can pay."""
    collate: CollateFunction | None = None
    first_pass: int | None = None
    """In a child of a mix, the epochs after this one repeat the feed in a fresh order."""
    is_migrated: bool = False
    """Whether it is a child of a mix, in an epoch that was begun under state version 1."""
    ledger: Ledger | None = None
    """A loader's cursor has what its run has used before `start`, and a child has its own marks."""
    origin: Origin = UNCHANGED
    is_in_mix: bool = False
    needs_values: bool = True
    """It is False while steps are skipped, unless these rows' values decide where that ends."""
    needed_field: str | None = None
    """While steps are skipped, it is set if no other field of its rows decides where that ends."""
    closed: bool = False
    """Any thread may set it, and the scheduler then closes the cursor."""
    chain: list[PrefetchQueue] = field(default_factory=list)
    children: dict[int, "Cursor"] = field(default_factory=dict)
    """They are keyed by their numbers."""
    _consumer_epoch: int | None = None
    """In a child, this is the epoch of the consumer for which it works."""
    _children_epoch: int | None = None
    _bookmarks: dict[int, deque[Bookmark | None]] = field(default_factory=dict)
    _new_bookmarks: list[Bookmark | None] = field(default_factory=list)
    _records: deque[Record] = field(default_factory=deque)

    def __post_init__(self) -> None:
        if (history := self.start.history) is not None:
            self.ledger = ledger = history.ledger_at(self.start.step)
            self.start = self.start._replace(history=None)
            self.origin = ledger.change.origin if ledger.change else UNCHANGED
            self.needs_values = not ledger.steps_to_skip
            batching, weigher = (
                self.state.program.recipe.batching,
                self.state.program.recipe.weigher,
            )
            if ledger.steps_to_skip and weigher and batching and not batching.bucket:
                self.needed_field = weigher.field
        if self.origin.seeds:
            self.first_pass = self.origin.first_pass

    @cached_property
    def program(self) -> Program:
        """Its program, with the order and the draws that the feed had before any change."""
        program = self.state.program
        if (seeds := self.origin.seeds) is None:
            return program
        salt = (*seeds.salt, *(own for own in program.draws.salt if own < 0))
        draws = replace(program.draws, seed=seeds.shuffle or 0, salt=salt)
        if draws == program.draws:
            return program
        return replace(program, recipe=with_seeds(program.recipe, self.origin), draws=draws)

    @property
    def variant(self) -> Hashable:
        """Cursors of one program have the same rows at the same places if this is equal."""
        change = self.ledger and self.ledger.change
        return self.is_migrated or self.start.is_migrated, change and change.key, self.needed_field

    @property
    def phase_count(self) -> int:
        """How many of its phases must run. A skip leaves out those that decide nothing."""
        phases = self.program.phases
        deciding = (
            number + 1
            for number, phase in enumerate(phases)
            if phase.weigher or any(step.changes_row_count for step in steps_in(phase.operations))
        )
        return len(phases) if self.needs_values else max(deciding, default=0)

    def can_omit(self, first_phase: int) -> bool:
        """Tell whether only teachers follow from that phase on, and none adds `needed_field`."""
        if self.needed_field is None:
            return False
        phases, schemas = self.program.phases[first_phase:], self.probe.schemas
        operations = [
            *(own for phase in phases for own in phase.operations),
            *self.program.assemble,
        ]
        if not operations or not all(step.mode == "remote" for step in steps_in(operations)):
            return not operations
        before = max((key for key in schemas if key < operations[0].schema_key), default=None)
        fields = self.recipe.source.schema if before is None else schemas[before]
        return self.needed_field in (fields or ())

    @property
    def recipe(self) -> Recipe:
        return self.program.recipe

    @property
    def probe(self) -> ProbeResult:
        """The probe's result, for which a planner must have waited."""
        assert self.state.probe is not None
        is_usual = self.program is self.state.program
        return self.state.probe if is_usual else replace(self.state.probe, draws=self.program.draws)

    @property
    def num_readers(self) -> int:
        return self.queue.readers.size

    @property
    def served_ranks(self) -> int:
        """How many ranks share this scheduler, and so its readers and its budget."""
        return self.queue.ranks

    @property
    def budget(self) -> int:
        """Each of its prefetch queues may have this many bytes under way."""
        return self.state.budget.each

    @property
    def rank_budget(self) -> int:
        """The bytes that a rank's own blocks may have under way."""
        return self.budget // self.served_ranks

    @property
    def windows_ahead(self) -> int:
        """How many shuffled windows of chunks load side by side, within a third of the budget.

        Each load costs a service's scheduler some work for each rank. With several windows under
        way, fewer and larger loads keep as many readers busy.
        """
        shuffle, is_served = self.recipe.shuffle, self.served_ranks > 1 and not self.state.path
        if not (shuffle and is_served and self.recipe.source.chunks is not None):
            return 1
        return min(max(self.budget // (3 * shuffle.window_bytes), 1), _MOST_WINDOWS_AHEAD)

    @property
    def span(self) -> int:
        """How many places its phases work on together, where no ranks divide the rows."""
        wanted = max((probe.span for probe in self.remote_probes()), default=1)
        return -(-wanted // self.program.span) * self.program.span

    @property
    def depth(self) -> int:
        """How many of its own blocks may be under way."""
        return min(self._rank_depth(self.queue.open_cursors), self.share.most_ahead)

    @property
    def most_block_steps(self) -> int:
        """The most steps in a block. Beside `depth` blocks, the consumer is reading one more."""
        return (self.share.most_ahead + 1) // (self.depth + 1)

    def _rank_depth(self, ranks: int) -> int:
        depth = self.queue.readers.depth
        return max(-(-depth // ranks), min(_LEAST_DEPTH, depth))

    def remote_probes(self) -> list[RemoteProbe]:
        """Return what the probe has found of the remote operations of its phases."""
        keys = (phase.remote.schema_key for phase in self.program.phases if phase.remote)
        return [self.probe.remote[key] for key in keys if key in self.probe.remote]

    def post(self, job: Job, key: Hashable = None, keep: bool = False) -> Job:
        """Queue the job as `JobQueue.post` does. Its key need be unique only in this program."""
        path = self.state.path
        job.path, job.priority = path, (job.epoch, *job.priority)
        if (epoch := self._consumer_epoch) is not None:  # It yields to the consumer's own jobs.
            job.epoch, job.priority = epoch, (epoch, _AFTER_ALL_WINDOWS, *job.priority)
        job.affinity = None if job.affinity is None else (path, job.affinity)
        key = None if key is None else self._full_key(key)
        return self.queue.post(job, self.number, key, keep and self.rereads)

    def find(self, key: Hashable) -> Job | None:
        """Return the job that any cursor has posted under that key, if it is still held."""
        return self.queue.find(self._full_key(key))

    def _full_key(self, key: Hashable) -> Hashable:
        is_usual = self.program is self.state.program
        return self.state.path, key if is_usual else (key, self.origin.seeds)

    def phase_sizer(self, key: Hashable, first_rows: int, most_rows: int | None) -> BlockSizer:
        """Return the sizer that all cursors use for the blocks of a phase."""
        most_rows = most_rows or self._most_block_rows
        if self.served_ranks == 1:  # Only the rank's part of those rows is made.
            most_rows *= self.share.world_size
        room = self.budget // self.queue.readers.depth
        if self.state.path:
            room = max(room, min(self.budget, _PART_BLOCK_BYTES))
        return self._sizer(key, first_rows, most_rows, room)

    def batch_sizer(self, first_rows: int) -> BlockSizer:
        """Return the sizer of this rank's own blocks. It counts the rows of global batches."""
        room = self.rank_budget // self._rank_depth(self.served_ranks)
        most_rows = self._most_block_rows * self.share.world_size
        return self._sizer(self.share, first_rows, most_rows, room)

    @property
    def _most_block_rows(self) -> int:
        return max(_MOST_BLOCK_ROWS, FEED_ROWS * self.state.feeds)

    def _sizer(self, key: Hashable, first_rows: int, most_rows: int, room: int) -> BlockSizer:
        source, feeds, usual = self.recipe.source, self.state.feeds, self.queue.readers.block_bytes
        wide = min(usual * width_factor(len(source.schema or ())), _WIDEST_BLOCK)
        wanted = max(usual, wide, FEED_BYTES * feeds, source.least_block_bytes)
        block_bytes = max(min(wanted, room), 1)
        fresh = BlockSizer(first_rows, most_rows, block_bytes, self.served_ranks, feeds)
        return self.state.sizers.setdefault(key, fresh)

    def wait_for_probe(self) -> Generator[None, None, None]:
        """Have the probe run if no cursor has done so, and yield None until it has."""
        state = self.state
        if state.probe is None and not self.program.needs_probe:
            state.probe = ProbeResult()
        elif state.probe is None:
            job = self.post(Job(Probe(state.stop), BEFORE_ALL_EPOCHS), key="probe")
            yield from wait_for([job])
            state.probe = job.summary.probe
        state.stop = self.probe.stop

    def is_repeat(self, epoch: int) -> bool:
        """Tell whether a mix has read this feed through before that epoch of the feed."""
        return self.first_pass is not None and epoch > self.first_pass

    def row_order(self, epoch: int, window: int, rows: int) -> Permutation | None:
        """Return a window's order. A feed that a mix repeats is reordered even with no shuffle."""
        shuffle = self.recipe.shuffle or (Shuffle(0) if self.is_repeat(epoch) else None)
        return shuffle.row_order(epoch, window, rows) if shuffle else None

    def begin_epoch(self, epoch: int) -> None:
        """Count its children's further jobs for the consumer's epoch, which may be this one."""
        self._children_epoch = epoch if self._consumer_epoch is None else self._consumer_epoch
        for child in self.children.values():
            child._consumer_epoch = self._children_epoch
            child.begin_epoch(epoch)

    def open_child(
        self, part: int, start: Position, first_pass: int | None, is_migrated: bool
    ) -> "Cursor":
        """Return a cursor on that part of the composed source. Its `chain` ends with its runs."""
        is_mix = bool(self.ledger and self.ledger.marks.is_mix)
        ledger = self.ledger and replace(self.ledger, marks=self.ledger.marks.parts[part])
        child = Cursor(
            self.state.part(part),
            self.queue,
            self.stats,
            self.memory,
            self.start_child,
            self.queue.new_consumer(self.number),
            start,
            last_epoch=start.epoch,
            rereads=self.rereads or first_pass is not None,
            first_pass=first_pass,
            is_migrated=is_migrated,
            ledger=ledger,
            origin=origin_of_part(self.origin, part),
            is_in_mix=self.is_in_mix or is_mix,
            needs_values=self.needs_values or self.phase_count > 0,
            needed_field=self.needed_field if is_mix and self.can_omit(0) else None,
            _consumer_epoch=self._children_epoch,
        )
        self.start_child(child)
        self.children[child.number] = child
        child.wake()
        return child

    def close_children(self) -> None:
        self.queue.withdraw(*(n for child in self.children.values() for n in child._dismantle()))
        self.children.clear()

    def close(self) -> None:
        self.queue.withdraw(*self._dismantle())

    def _dismantle(self) -> list[int]:
        """Drop its planners and its children. Return their numbers, and its own."""
        numbers = [number for child in self.children.values() for number in child._dismantle()]
        self.children.clear()
        self.chain.clear()
        return [*numbers, self.number]

    def wake(self) -> None:
        """Tell a child that it may be able to plan further ahead. A finished job does so too."""
        self.queue.wake_child(self.number)

    def plan_ahead(self) -> None:
        """Fill its queues, and those of the children that were woken.

        Later queues come first, since what they take makes room in the rest.
        """
        for queue in reversed(self.chain):
            if not queue.on_demand:
                queue.fill()
        for number in self.queue.woken_children(self.number):
            if child := self.children.get(number):
                child.plan_ahead()

    def prefetch_queues(self) -> Iterator[PrefetchQueue]:
        yield from self.chain
        for child in self.children.values():
            yield from child.prefetch_queues()

    def add_bookmark(self, epoch: int, bookmark: Bookmark | None) -> None:
        """Note the epoch's next bookmark. The first must serve for the first row that is cut."""
        if epoch not in self._bookmarks:
            self._new_bookmarks.clear()
        self._bookmarks.setdefault(epoch, deque()).append(bookmark)
        if self.ledger:
            self._new_bookmarks.append(bookmark)

    def add_record(self, make: Callable[..., Record], run: Run, *details: object) -> None:
        """Note how its planner has made that run, once the run's bookmarks have been added."""
        bookmarks, has_mix = tuple(self._new_bookmarks), self._has_mix
        del self._new_bookmarks[:-1]
        # A feed of a mix is taken apart only if its functions change, and may then repeat pieces.
        keeps_pieces = has_mix or not self.is_in_mix
        self._records.append(
            make(run.window.epoch, run.places, bookmarks, has_mix, keeps_pieces, *details)
        )

    @cached_property
    def _has_mix(self) -> bool:
        return any(member.source.access == "mixed" for member in self.recipe.family())

    def stretch_of(self, run: Run) -> Stretch:
        """Return where the run's rows came from."""
        if not (records := self._records):
            return Stretch(run.window, run.places, run.siblings)
        first, last = ((run.window.epoch, int(run.places[at])) for at in (0, -1))
        own = (
            record
            for record in records
            if first < (record.epoch, record.places.stop)
            and (record.epoch, record.places.start) <= last
        )
        return Stretch(run.window, run.places, run.siblings, tuple(own))

    def forget_records(self, last: Stretch) -> None:
        """Let go of the records before that of the last row that was taken."""
        while last.records and self._records[0] is not last.records[0]:
            self._records.popleft()

    def resume_points(self, runs: Sequence[Run], counts: Ints) -> ResumePoints:
        """Return where reading goes on after each of these rising counts of one epoch's rows.

        Calls must follow the rows' order, since earlier bookmarks are let go.
        """
        points, epoch = places_after(runs, counts), runs[0].window.epoch
        if (trail := self._bookmarks.get(epoch)) is None:
            return points
        self._bookmarks = {later: kept for later, kept in self._bookmarks.items() if later >= epoch}
        bookmarks, span = [], self.span
        for window, place in zip(points.windows, points.places, strict=True):
            while len(trail) > 1 and trail[1] and trail[1].place <= place - place % span:
                trail.popleft()
            bookmarks.append(trail[-1] if window else trail[0])
        return points._replace(bookmarks=bookmarks)
