"""The planner of a mix. Each feed has its own cutters; its last steps run where rows are needed."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, cast

import numpy as np

from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.engine.chunks import can_seek, position_of
from raydata_feed.engine.context import SOURCE
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import inputs_of
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.holding import Holding
from raydata_feed.engine.staging import widest_span
from raydata_feed.engine.tasks import Worker
from raydata_feed.plan.keys import Use, key_of, keys_of
from raydata_feed.plan.mixing import start_in_version_1, turns_between
from raydata_feed.plan.position import MixBookmark, Position
from raydata_feed.plan.runs import Run, Window

if TYPE_CHECKING:
    from raydata_feed.engine.mixing import Mixed

_PLANNED_AT_ONCE = 2**16
_BOOKMARK_PLACES = 1024
_MOST_HELD_RUNS, _MOST_HELD_BYTES = 64, 4 * 2**20
_MOST_EMPTY_PASSES = 32
_PASSES_AHEAD = 8
_LONG_REPLAY_ROWS = 2**18
_LONG_REPLAY = (
    "Reading %s rows of %s to find where epoch %d starts, since its feeds do not know their "
    "lengths. If you have only looked at a first batch, call set_epoch(0) before the loop."
)
_log = logging.getLogger("raydata_feed")


class MixPlanner:
    """Cuts one cursor's epochs of a mix. The feeds stay open from each epoch to the next."""

    def __init__(self, mix: "Mixed", cursor: Cursor) -> None:
        self._mix, self._cursor, self._seed = mix, cursor, mix.turn_seed
        self._used = [number for number, share in enumerate(mix.shares) if share]
        marked = [number for number in self._used if not can_seek(mix.parts[number])]
        self._marked = sorted(marked, key=mix.names.__getitem__)
        self._streams: dict[int, _Stream] = {}
        saved = cursor.start.bookmark
        self._latest = saved if isinstance(saved, MixBookmark) else None
        self._is_migrated = False

    def runs(self, start: Position) -> Iterator[Run | None]:
        saved = self._latest
        is_this_epochs = saved is not None and not saved.epochs_ago
        self._is_migrated = self._cursor.is_migrated or bool(
            saved and is_this_epochs and saved.is_migrated
        )
        if not start.window and start.place < self._mix.num_rows:
            place = start.place - start.place % widest_span(self._cursor)
            if self._marked:
                place -= place % _BOOKMARK_PLACES
                place = max(place, saved.place if saved and is_this_epochs else 0)
            if not self._streams:
                yield from self._open(start.epoch, place, saved)
            yield from self._cut(start.epoch, place)
        self._latest = self._latest and self._latest.after(1)
        if self._is_migrated:
            self._cursor.close_branches()
            self._streams.clear()

    def _turns(self, epoch: int, start: int, stop: int, is_migrated: bool) -> tuple[Array, Array]:
        mix, keys = self._mix, None
        if self._seed is not None and not is_migrated:
            keys = keys_of(key_of(Use.TURNS, self._seed, epoch), np.array(mix.part_keys))
        return turns_between(mix.shares, start, stop, keys)

    def _given(self, epoch: int, place: int, is_migrated: bool) -> list[int]:
        """Return how many rows each feed has given in the epoch before that place."""
        return list(self._turns(epoch, place, place, is_migrated)[0].tolist())

    def _open(
        self, epoch: int, place: int, saved: MixBookmark | None
    ) -> Generator[None, None, None]:
        """Open each feed where the bookmark has it, or else at its start, and go on to `place`."""
        mix, is_migrated = self._mix, self._is_migrated
        saved = saved or MixBookmark(0, ())
        saved_epoch, positions = epoch - saved.epochs_ago, dict(saved.feeds)
        now = self._given(epoch, place, is_migrated)
        then = self._given(saved_epoch, saved.place, saved.is_migrated)
        behind = {}
        for number in self._used:
            part, share = mix.parts[number], mix.shares[number]
            rows = part.num_rows if can_seek(part) else None
            # An epoch that is one whole pass repeats nothing, so it keeps the feed's own order.
            fresh_after = self._cursor.first_pass if share == part.num_rows else 0
            base, row = 0, epoch * share
            serves = not saved.is_migrated or (
                # Both versions read the same stream in epoch 0, unless it is a mix again.
                saved_epoch == 0 and not any(each.source.repeats_rows for each in part.family())
            )
            if is_migrated:
                base, row = start_in_version_1(share, rows, epoch)
                fresh_after, serves = base - self._cursor.is_repeat(epoch), not saved.epochs_ago
            start, behind[number] = Position(base), row + now[number]
            if rows:
                passes, row = divmod(behind.pop(number), rows)
                start = position_of(part, base + passes, row)
            elif serves and (at := positions.get(mix.names[number])):
                start = at._replace(epoch=base + at.epoch)
                behind[number] = saved.epochs_ago * share + now[number] - then[number]
            branch = self._cursor.open_branch(number, start, fresh_after, is_migrated)
            self._streams[number] = _Stream(mix, number, branch, base, row if rows else None)
        if (total := sum(behind.values())) > _LONG_REPLAY_ROWS:
            _log.warning(_LONG_REPLAY, f"{total:,}", mix, epoch)
        for number, count in behind.items():
            yield from self._streams[number].pass_over(count)

    def _cut(self, epoch: int, place: int) -> Iterator[Run | None]:
        mix, cursor, streams = self._mix, self._cursor, self._streams
        window = Window(epoch, 0, mix.num_rows, 1)
        names = tuple(mix.schema or cursor.facts.schemas[SOURCE])
        given = self._given(epoch, place, self._is_migrated)
        for number, stream in streams.items():
            stream.allow(mix.shares[number] - given[number])
        if self._marked or self._is_migrated:
            self._mark(
                epoch, place, [streams[n].positions(np.zeros(1, int))[0] for n in self._marked]
            )
        while place < mix.num_rows:
            first, stop = place, min(place + _PLANNED_AT_ONCE, mix.num_rows)
            turns = self._turns(epoch, first, stop, self._is_migrated)[1]
            turns = turns.astype(np.min_scalar_type(len(mix.shares)))
            due = {number: first + np.flatnonzero(turns == number) for number in streams}
            while place < stop:
                end = stop
                for number, stream in streams.items():
                    yield from stream.hold(len(due[number]))
                    end = min([end, *due[number][stream.held.rows :][:1].tolist()])
                if self._marked:
                    self._mark_between(epoch, place, end, due)
                counts = {number: int(due[number].searchsorted(end)) for number in streams}
                runs = {n: streams[n].held.take(count) for n, count in counts.items() if count}
                gathers = {n: Gather.of(streams[n].branch.facts, own) for n, own in runs.items()}
                maker = _Blend(names, turns[place - first : end - first], gathers)
                blocks = inputs_of(list(chain(*runs.values())))
                yield Run(window, range(place, end), range(end - place), blocks, maker=maker)
                due, place = {number: due[number][counts[number] :] for number in streams}, end
                del runs, blocks

    def _mark_between(self, epoch: int, start: int, end: int, due: dict[int, Array]) -> None:
        """Leave a bookmark at regular places and at the end. `due` has each feed's turns."""
        every = _BOOKMARK_PLACES
        places = np.arange(start // every + 1, end // every + 1) * every
        if end == self._mix.num_rows and end % every:
            places = np.append(places, end)
        each = [self._streams[n].positions(due[n].searchsorted(places)) for n in self._marked]
        for place, *positions in zip(places.tolist(), *each, strict=True):
            self._mark(epoch, place, positions)

    def _mark(self, epoch: int, place: int, positions: list[Position]) -> None:
        feeds = tuple(zip((self._mix.names[n] for n in self._marked), positions, strict=True))
        self._latest = MixBookmark(place, feeds, 0, self._is_migrated)
        self._cursor.mark(epoch, self._latest)


class _Stream:
    """One feed's rows without end: pass after pass, each an epoch of the feed's own."""

    def __init__(
        self, mix: "Mixed", number: int, branch: Cursor, base: int, row: int | None
    ) -> None:
        """Bookmarks count passes from `base`. It starts at `row` of a pass, if that is known."""
        self._mix, self._number, self._base, self._end = mix, number, base, row
        self._empty_passes = 0
        self.branch, self.held = branch, Holding(branch, branch.chain[-1])

    def allow(self, count: int) -> None:
        """Let the readers work on the passes that hold that many more rows, where that is known."""
        if self._end is not None:
            self._end += count
            passes = max(self._end - 1, 0) // (self._mix.parts[self._number].num_rows or 1)
            self.branch.last_epoch = self.branch.start.epoch + passes

    def hold(self, rows: int) -> Generator[None, None, None]:
        """Wait for one of that many rows, and take more of them while that costs little."""
        held = self.held
        while held.rows < rows and (not held.rows or self._has_room()):
            before = held.rows
            if not held.poll():
                if held.rows:
                    return
                yield None
            elif held.end:
                self._after_pass(held.next_epoch().epoch)
            elif held.rows > before:
                self._empty_passes = 0

    def pass_over(self, rows: int) -> Generator[None, None, None]:
        while rows:
            yield from self.hold(rows)
            rows -= sum(map(len, self.held.take(min(rows, self.held.rows))))

    def positions(self, counts: Array) -> list[Position]:
        return [at._replace(epoch=at.epoch - self._base) for at in self.held.positions(counts)]

    def _has_room(self) -> bool:
        runs = self.held.runs
        nbytes = sum(job.nbytes for job in set(inputs_of(runs)))
        return len(runs) < _MOST_HELD_RUNS and nbytes < _MOST_HELD_BYTES

    def _after_pass(self, number: int) -> None:
        # A filter that draws at random may empty a pass now and then.
        self._empty_passes += 1
        if self._empty_passes > _MOST_EMPTY_PASSES:
            raise self._mix.no_rows(self._number)
        if self._end is None:
            ahead = min(number - self.branch.start.epoch, _PASSES_AHEAD)
            self.branch.last_epoch = number + 1 + ahead


@dataclass(frozen=True, eq=False)
class _Blend:
    names: tuple[str, ...]
    turns: Array
    feeds: dict[int, Gather]

    def take(self, rows: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        mix, turns = cast("Mixed", worker.program.recipe.source), self.turns[rows]
        blocks, places, first = [], [], 0
        for number, feed in self.feeds.items():
            own_inputs, first = inputs[first : first + feed.num_inputs], first + feed.num_inputs
            if (own := np.flatnonzero(turns == number)).size:
                ranks = np.flatnonzero(self.turns == number).searchsorted(rows[own])
                block = feed.finish(ranks, worker.part(number), own_inputs)
                blocks.append(Block(block.columns, mix.ids_of(number, block.ids)))
                places.append(own)
        if not blocks:
            return Block({}, rows)
        blended = gather(
            blocks, offsets_of(list(map(len, blocks))), np.concatenate(places).argsort()
        )
        return Block({name: blended.columns[name] for name in self.names}, blended.ids)
