"""`mix` as a source. Each feed has its own cutters; its last steps run where rows are needed."""

import math
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any, Self

import numpy as np

from raydata_feed.arguments import whole_number
from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array, Schema
from raydata_feed.engine.chunks import can_seek, position_of
from raydata_feed.engine.composed import Composed
from raydata_feed.engine.context import SOURCE
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import inputs_of
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.holding import Holding
from raydata_feed.engine.probe import plain_schema
from raydata_feed.engine.recipe import Recipe, digest, shortened
from raydata_feed.engine.staging import widest_span
from raydata_feed.engine.tasks import Worker
from raydata_feed.errors import ArgumentError, FeedWarning, SchemaError
from raydata_feed.plan.mixing import first_row, shares_of, turns_between
from raydata_feed.plan.position import Bookmark, Position
from raydata_feed.plan.runs import Run, Window

_PLANNED_AT_ONCE = 2**16
_BOOKMARK_PLACES = 1024
_MOST_HELD_RUNS, _MOST_HELD_BYTES = 64, 4 * 2**20
_MOST_EMPTY_PASSES = 32
_PASSES_AHEAD = 8


class Mixed(Composed):
    word = "mix"
    repeats_rows = True
    num_rows: int

    def __init__(self, parts: Sequence[Recipe], weights: Sequence[float], rows: int) -> None:
        self.parts, self._weights = tuple(parts), weights
        self._share_out(rows)
        ranges = [part.source.id_range for part in parts]
        self._first_ids = None if None in ranges else offsets_of(ranges)
        self.id_range = None if self._first_ids is None else int(self._first_ids[-1])
        schemas = [plain_schema(part) or {} for part in parts]
        schema = self.schema_of(schemas)
        self.schema = schema if all(schemas) else None

    @classmethod
    def of(cls, parts: Sequence[Recipe], weights: Any, rows: Any) -> "Mixed":
        weights = as_array(weights)
        given = list(weights) if isinstance(weights, list | tuple | np.ndarray) else []
        are_numbers = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in given)
        if len(given) != len(parts) or not are_numbers or not any(given):
            raise ArgumentError(
                f"weights must be a list with a number from 0 up for each of the {len(parts)} "
                f"feeds, not all 0; but it is {repr(weights)[:80]}"
            )
        if rows is None:
            counts = [part.num_rows for part, weight in zip(parts, given, strict=True) if weight]
            if None in counts:
                unknown = next(
                    p for p, w in zip(parts, given, strict=True) if w and p.num_rows is None
                )
                raise ArgumentError(
                    f"mix needs rows=, the length of an epoch, since only reading can tell how "
                    f"many rows {unknown} has"
                )
            rows = sum(filter(None, counts))
        mix = cls(parts, list(map(float, given)), whole_number("rows", rows, bits=48))
        if unread := [n for n, share in enumerate(mix.shares) if rows and given[n] and not share]:
            warnings.warn(
                f"{mix._named(unread[0])} is never read, since its share of {rows:,} rows rounds "
                "to 0; raise rows=",
                FeedWarning,
                stacklevel=3,
            )
        return mix

    def _share_out(self, rows: int) -> None:
        self.num_rows, self.shares = rows, shares_of(self._weights, rows)
        for number, part in enumerate(self.parts):
            if self.shares[number] and part.num_rows == 0:
                raise self.no_rows(number)

    def with_parts(self, parts: Iterable[Recipe], fraction: float = 1.0) -> Self:
        changed = super().with_parts(parts)
        changed._share_out(self.num_rows if fraction == 1 else round(self.num_rows * fraction))
        return changed

    def __str__(self) -> str:
        more = ", ..." * (len(self.parts) > 3)
        return f"mix({', '.join(map(str, self.parts[:3]))}{more})"

    def settings(self) -> str:
        return f"rows={self.num_rows} shares={list(self.shares)}"

    def fingerprint(self, steps: str) -> dict[str, str]:
        def short(part: Recipe) -> str:
            data, *rest = part.rows_fingerprint().values()
            return "/".join(
                [digest(data)[:10], *(digest(each)[:6] for each in (*rest[:3], rest[3:]))]
            )

        feeds = {f"feed {number}": short(part) for number, part in enumerate(self.parts)}
        return {"mix": shortened(self.settings(), 120), **feeds, "steps": shortened(steps)}

    def ids_of(self, part: int, ids: Array) -> Array:
        if self._first_ids is not None:
            return ids + int(self._first_ids[part])
        # Ids that encode a very high chunk wrap round, since a negative one would mean padding.
        count = len(self.parts)
        return np.asarray(ids % ((2**63 - 1) // count) * count + part)

    def name_row(self, row_id: int) -> str:
        own, part = divmod(row_id, len(self.parts))
        if self._first_ids is not None:
            part = int(self._first_ids.searchsorted(row_id, "right")) - 1
            own = row_id - int(self._first_ids[part])
        return f"{self.parts[part].source.name_row(own)} of feed {part} of the mix"

    def no_rows(self, part: int) -> ArgumentError:
        return ArgumentError(
            f"{self._named(part)} has no row, but the mix needs {self.shares[part]:,} from it; "
            "leave it out, give it the weight 0, or split a feed that is so small before the mix"
        )

    def schema_of(self, schemas: Sequence[Schema]) -> Schema:
        known = [(self._named(number), schema) for number, schema in enumerate(schemas) if schema]
        (first_name, first), *others = known or [("", {})]
        for other_name, other in others:
            faults = [
                f"{name!r} is {first.get(name, 'missing')} in the first and "
                f"{other.get(name, 'missing')} in the second"
                for name in {**first, **other}
                if first.get(name) != other.get(name)
            ]
            if faults:
                raise SchemaError(
                    f"mix needs one schema, but {first_name} and {other_name} disagree: "
                    f"{'; '.join(faults)}. Make them agree with select, map or schema="
                )
        return first

    def first_rows(self, parts: Sequence[Iterator[Block]], schema: Schema) -> Iterator[Block]:
        for number, blocks in enumerate(parts):
            for block in filter(len, blocks):
                columns = {name: block.columns[name] for name in schema}
                yield Block(columns, self.ids_of(number, block.ids))

    def runs(self, cursor: Cursor, start: Position) -> Iterator[Run | None]:
        shares, window = self.shares, Window(start.epoch, 0, self.num_rows, 1)
        used = [number for number, share in enumerate(shares) if share]
        marked = [number for number in used if not can_seek(self.parts[number])]
        place, saved = start.place - start.place % widest_span(cursor), {}
        if marked:
            place, positions = cursor.first_bookmark(start, len(marked)) or (
                0,
                [Position()] * len(marked),
            )
            saved = dict(zip(marked, positions, strict=True))
        if start.window or place >= self.num_rows:
            return
        given = turns_between(shares, place, place)[0].tolist()
        feeds = {
            n: _Feed(self, cursor, start.epoch, n, shares[n], given[n], saved.get(n)) for n in used
        }
        names = tuple(self.schema or cursor.facts.schemas[SOURCE])
        while place < self.num_rows:
            first, stop = place, min(place + _PLANNED_AT_ONCE, self.num_rows)
            turns = turns_between(shares, first, stop)[1].astype(np.min_scalar_type(len(shares)))
            due = {number: first + np.flatnonzero(turns == number) for number in used}
            while place < stop:
                end = stop
                for number, feed in feeds.items():
                    yield from feed.hold(len(due[number]))
                    end = min([end, *due[number][feed.held.rows :][:1].tolist()])
                if marked:
                    places = (
                        np.arange(place // _BOOKMARK_PLACES + 1, end // _BOOKMARK_PLACES + 1)
                        * _BOOKMARK_PLACES
                    )
                    each = [feeds[n].positions(due[n].searchsorted(places)) for n in marked]
                    for at, *parts in zip(places.tolist(), *each, strict=True):
                        cursor.mark(start.epoch, Bookmark(at, tuple(parts)))
                counts = {number: int(due[number].searchsorted(end)) for number in used}
                runs = {n: feeds[n].held.take(count) for n, count in counts.items() if count}
                gathers = {n: Gather.of(feeds[n].branch.facts, taken) for n, taken in runs.items()}
                maker = _Blend(names, turns[place - first : end - first], gathers)
                blocks = inputs_of(list(chain(*runs.values())))
                yield Run(window, range(place, end), range(end - place), blocks, maker=maker)
                due, place = {number: due[number][counts[number] :] for number in used}, end
                del runs, blocks

    def _named(self, part: int) -> str:
        return f"feed {part}, {self.parts[part]},"


class _Feed:
    """One feed's rows in an epoch of the mix: pass after pass, each an epoch of the feed's own."""

    def __init__(
        self,
        mix: Mixed,
        cursor: Cursor,
        epoch: int,
        number: int,
        share: int,
        given: int,
        saved: Position | None,
    ) -> None:
        """It has `given` rows already. Without counts, only the position `saved` tells where."""
        self._mix, self._number, recipe = mix, number, mix.parts[number]
        rows = recipe.num_rows if saved is None else None
        self._first_pass, row = first_row(share, rows, epoch)
        if saved is None:
            assert rows is not None
            start = position_of(
                recipe, self._first_pass + (row + given) // rows, (row + given) % rows
            )
        else:
            start = saved._replace(epoch=self._first_pass + saved.epoch)
        original = self._first_pass - cursor.is_repeat(epoch)
        self.branch = cursor.open_branch(number, epoch, start, original)
        self._is_counted, self._empty_passes = rows is not None, 0
        if rows:
            self.branch.last_epoch = self._first_pass + (row + share - 1) // rows
        self.held = Holding(self.branch, self.branch.chain[-1])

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

    def positions(self, counts: Array) -> list[Position]:
        return [
            at._replace(epoch=at.epoch - self._first_pass) for at in self.held.positions(counts)
        ]

    def _has_room(self) -> bool:
        runs = self.held.runs
        nbytes = sum(job.nbytes for job in set(inputs_of(runs)))
        return len(runs) < _MOST_HELD_RUNS and nbytes < _MOST_HELD_BYTES

    def _after_pass(self, number: int) -> None:
        # A filter that draws at random may empty a pass now and then.
        self._empty_passes += 1
        if self._empty_passes > _MOST_EMPTY_PASSES:
            raise self._mix.no_rows(self._number)
        if not self._is_counted:
            self.branch.last_epoch = number + 1 + min(number - self._first_pass, _PASSES_AHEAD)


@dataclass(frozen=True, eq=False)
class _Blend:
    names: tuple[str, ...]
    turns: Array
    feeds: dict[int, Gather]

    def take(self, rows: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        mix, turns = worker.program.recipe.source, self.turns[rows]
        assert isinstance(mix, Mixed)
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
