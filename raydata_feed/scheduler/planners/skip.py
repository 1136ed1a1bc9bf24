"""The planners of `Loader.skip`. They make no batch, and answer with one position."""

from dataclasses import dataclass, replace

from raydata_feed.plan.batches import Layout
from raydata_feed.plan.ledger import Ledger, ledger_of
from raydata_feed.plan.marks import from_on
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import MixBookmark, Position, ResumePoints
from raydata_feed.plan.runs import Run
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.seeking import mark_at, position_after, row_at
from raydata_feed.recipe.windows import can_seek
from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.planners.batch import BatchPlanner
from raydata_feed.scheduler.prefetch import EpochEnd, PendingResult, Planner, PrefetchQueue

_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True, kw_only=True)
class Skipped(EpochEnd):
    """The answer to a skip, which has passed over `steps` steps and ends the consumer's work."""

    position: Position
    ends_epoch: bool

    @classmethod
    def to(cls, position: Position, steps: int, ends_epoch: bool) -> "Skipped":
        return cls(position.epoch, steps, position=position, ends_epoch=ends_epoch)


def can_compute_skip(cursor: Cursor) -> bool:
    """Tell whether the position after any number of steps follows from the feed's lengths."""
    recipe, batching = cursor.recipe, cursor.recipe.batching
    assert batching is not None
    counts_weights = recipe.weigher is not None and bool(recipe.parts)
    is_plain = batching.size and not batching.bucket and not counts_weights
    is_in_order = not len(from_on(cursor.origin.used, cursor.start))
    return bool(is_plain) and is_in_order and can_seek(recipe) and not cursor.start.is_migrated


def compute_skip(cursor: Cursor) -> Planner:
    """Answer by arithmetic, for any number of epochs."""
    recipe, ledger, start = cursor.recipe, cursor.ledger, cursor.start
    batching, rows = recipe.batching, recipe.num_rows
    assert ledger and batching and rows is not None
    epoch, step, row = start.epoch, start.step, row_at(recipe, start)
    steps, each, given = ledger.steps_to_skip, batching.steps(rows), 0
    if steps > (rest := batching.steps(rows - row)) and each:
        epochs, steps = divmod(steps - rest - 1, each)
        given = min(rest * batching.size, rows - row) + epochs * min(each * batching.size, rows)
        epoch, step, row, steps, rest = epoch + epochs + 1, 0, 0, steps + 1, each
    if steps > rest:
        yield Skipped.to(start._replace(history=replace(ledger, steps_to_skip=0)), 0, True)
        return
    stop = min(row + steps * batching.size, rows)
    at = position_after(recipe, epoch, stop)
    marks = mark_at(recipe, cursor.origin, at, ledger.marks)
    after = Ledger(
        ledger.blank, marks, ledger.rows + given + stop - row, ledger.tokens, ledger.change
    )
    yield Skipped.to(
        at._replace(step=step + steps, history=after), ledger.steps_to_skip, steps == rest
    )


def plan_skip(cursor: Cursor, upstream: PrefetchQueue) -> Planner:
    """Cut batches as a loader does, up to the epoch's end at most."""
    ledger, start = cursor.ledger, cursor.start
    assert ledger is not None
    target, planner = start.step + ledger.steps_to_skip, _CuttingOnly(cursor, upstream)
    position, ends_epoch = start._replace(history=replace(ledger, steps_to_skip=0)), True
    for item in planner.plan():
        if item is None:
            yield None
            continue
        if isinstance(item, EpochEnd):
            break
        first, points = item.result()
        if first < target:
            steps = range(first + 1, min(first + len(points.places), target) + 1)
            position = points.positions(start.epoch, steps)[-1]
        if first + len(points.places) > target:
            ends_epoch = False
            break
    if cursor.program.remote_steps and position.step > start.step:
        position = _with_own_bookmark(cursor, position)
    yield Skipped.to(position, position.step - start.step, ends_epoch)


def _with_own_bookmark(cursor: Cursor, at: Position) -> Position:
    """Move a mix's bookmark up to the position, or teachers would be asked for the rows between."""
    mix, saved = cursor.recipe.source, at.bookmark
    is_between_spans = cursor.program.span == 1 and not (at.window or at.emitted or at.is_migrated)
    if not (isinstance(mix, Mixed) and isinstance(saved, MixBookmark) and is_between_spans):
        return at
    marks = dict(zip(mix.names, ledger_of(at).marks.parts, strict=True))
    feeds = tuple((name, marks[name].at) for name, _ in saved.feeds)
    return at._replace(bookmark=MixBookmark(at.place, feeds))


class _CuttingOnly(BatchPlanner):
    def _new_sizer(self) -> BlockSizer:
        return BlockSizer(_ROWS_AT_ONCE, _ROWS_AT_ONCE, 1)

    def _post(
        self,
        runs: list[Run],
        step: int,
        layout: Layout,
        points: ResumePoints,
        order: Ints | None = None,
    ) -> PendingResult:
        return PendingResult((), lambda: (step, points))
