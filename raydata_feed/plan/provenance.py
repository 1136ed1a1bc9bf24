"""Where the rows of a batch came from, down to the rows of the sources.

The planner of a mix, a `pack` or a `flat_map` leaves a `Record` of each run that it makes, which
only refers to arrays that it has anyway. The work is done when state is saved: `mark_of` then
follows the used rows down through the records.
"""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydata_feed.plan.marks import (
    ADDRESS,
    NO_ROWS,
    NOTHING,
    PARTS,
    WHOLE,
    Mark,
    address,
    count_ahead,
    from_on,
    is_whole,
    renamed,
    union,
    whole_rows,
    without_pieces,
)
from raydata_feed.plan.mixing import by_feed
from raydata_feed.plan.packing import Pieces
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Bookmark, Position
from raydata_feed.plan.runs import Window

Path = tuple[int, ...]
"""It has the numbers of the parts that lead from a loader's feed to one within it."""


class Stretch(NamedTuple):
    """Some rows of one window in order, with the records of the runs that made them."""

    window: Window
    places: range | Ints
    siblings: Ints | None = None
    records: tuple["Record", ...] = ()

    @property
    def size(self) -> int:
        return len(self.places)

    def places_of(self, rows: Ints) -> Ints:
        return rows + self.places.start if isinstance(self.places, range) else self.places[rows]

    def last_row(self) -> "Stretch":
        place = int(self.places[-1])
        siblings = None if self.siblings is None else self.siblings[-1:].copy()
        return Stretch(self.window, range(place, place + 1), siblings, self.records[-1:])


class Taken(NamedTuple):
    """Consecutive rows that a planner has taken from a feed."""

    stretches: tuple[Stretch, ...]
    before: Stretch | Mark | None
    """This is the row before them, or else the feed's mark there if that is known."""
    spent: Ints = NO_ROWS
    """This table has the pieces of them that were used before the run was changed."""
    ends_family: bool = True
    """Whether no sibling of the last row follows."""
    overlaps: bool = False
    """Whether the first row is also the last of those that were taken before."""

    @property
    def size(self) -> int:
        return sum(stretch.size for stretch in self.stretches)


class Use(NamedTuple):
    """The first `count` of some rows are used, and of the others the pieces in `table`."""

    rows: Taken
    count: int  # type: ignore[assignment]
    table: Ints = NO_ROWS


@dataclass(frozen=True, eq=False)
class Record:
    """How the rows at some places were made from those of the parts."""

    epoch: int
    places: range
    bookmarks: tuple[Bookmark | None, ...]
    """They are those from which any of its rows can be made again, in order."""
    has_mix: bool
    """Whether any of the rows have passed a mix."""
    keeps_pieces: bool
    """Whether the marks of its parts must list the rows that are partly used."""

    def uses(self, count: int, table: Ints) -> Mapping[int, Use]:
        """Return what is used of each part, if this much is used of its own rows."""
        raise NotImplementedError

    def spent(self) -> Ints:
        """Return the table of the pieces of its rows that were used before the run was changed."""
        return NO_ROWS

    def count_tokens(self, rows: Ints, tokens: Ints | None, path: Path, out: Counter[Path]) -> None:
        """Add the tokens of these rows to the feeds that gave them. They may be known already."""
        raise NotImplementedError

    def bookmark_for(self, at: Position) -> Bookmark | None:
        earlier = (b for b in reversed(self.bookmarks) if not b or at.window or b.place <= at.place)
        return next(earlier, None)


@dataclass(frozen=True, eq=False)
class MixRecord(Record):
    turns: Ints
    feeds: Mapping[int, Taken]
    given: Sequence[int]
    """It has the rows that each feed has given before, in the whole run."""

    def uses(self, count: int, table: Ints) -> Mapping[int, Use]:
        counts = np.bincount(self.turns[:count], minlength=len(self.given)).tolist()
        tables = {}
        if len(table):
            turns, own = self._own_rows(table[:, 0])
            order, slices = by_feed(turns)
            table = renamed(table, own)[order]
            tables = {number: table[lines] for number, lines in slices.items()}
        return {n: Use(rows, counts[n], tables.get(n, NO_ROWS)) for n, rows in self.feeds.items()}

    def spent(self) -> Ints:
        return union(
            [
                renamed(rows.spent, np.flatnonzero(self.turns == number)[rows.spent[:, 0]])
                for number, rows in self.feeds.items()
                if len(rows.spent)
            ]
        )

    def count_tokens(self, rows: Ints, tokens: Ints | None, path: Path, out: Counter[Path]) -> None:
        for number, lines, own in self.by_feed(rows):
            known = None if tokens is None else tokens[lines]
            count_tokens(self.feeds[number], own, known, (*path, number), out)

    def by_feed(self, rows: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each feed that has some of the rows, which these are, and their indices in it."""
        turns, own = self._own_rows(rows)
        order, slices = by_feed(turns)
        for number, lines in slices.items():
            yield number, order[lines], own[order[lines]]

    def _own_rows(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the feed of each of these rows, and its index among the rows of that feed."""
        start, stop = int(rows.min()), int(rows.max()) + 1
        turns = self.turns[start:stop]
        counts = np.bincount(turns, minlength=len(self.given))
        before = np.bincount(self.turns[:start], minlength=len(self.given))
        own = np.empty(len(turns), np.int64)
        firsts = (before + counts - counts.cumsum()).repeat(counts)
        own[turns.argsort(kind="stable")] = firsts + np.arange(len(turns))
        return turns[rows - start], own[rows - start]


@dataclass(frozen=True, eq=False)
class SiblingRecord(Record):
    rows: Taken
    order: Ints | None
    """Its row i is row `order[i]` of those that it has taken."""

    def uses(self, count: int, table: Ints) -> Mapping[int, Use]:
        if self.order is None or count == len(self.places):
            return {0: Use(self.rows, count, table)}
        pieces = renamed(table, self.order[table[:, 0]])
        return {0: Use(self.rows, 0, union([whole_rows(self.order[:count]), pieces]))}

    def spent(self) -> Ints:
        spent = self.rows.spent
        if self.order is None or not len(spent):
            return spent
        return renamed(spent, self.order.argsort()[spent[:, 0]])

    def count_tokens(self, rows: Ints, tokens: Ints | None, path: Path, out: Counter[Path]) -> None:
        if tokens is not None:
            own = rows if self.order is None else self.order[rows]
            count_tokens(self.rows, own, tokens, (*path, 0), out)


@dataclass(frozen=True, eq=False)
class PackRecord(Record):
    sequences: Taken
    pieces: Pieces
    ends: Ints
    """For each sequence, it has the end of its last piece, which may lie in a later span."""
    begun: int
    """This many tokens of the first sequence are in earlier spans."""

    def uses(self, count: int, table: Ints) -> Mapping[int, Use]:
        rows = np.append(np.arange(count), table[is_whole(table), 0])
        used = self.pieces.of_rows(rows)
        stops = used.starts + used.lengths
        stops[stops >= self.ends[used.sequences]] = WHOLE
        tables = [
            np.stack([used.sequences, used.starts, stops], axis=1),
            whole_rows(np.flatnonzero(self.ends == 0)),
            self.sequences.spent,
        ]
        if self.begun and count:
            tables.append(np.array([[0, 0, self.begun]]))
        return {0: Use(self.sequences, 0, union(tables))}

    def count_tokens(self, rows: Ints, tokens: Ints | None, path: Path, out: Counter[Path]) -> None:
        if self.has_mix:
            used = self.pieces.of_rows(rows)
            count_tokens(self.sequences, used.sequences, used.lengths, (*path, 0), out)
        else:
            out[path] += int(self._row_tokens[rows].sum())

    @cached_property
    def _row_tokens(self) -> Ints:
        return np.add.reduceat(self.pieces.lengths, self.pieces.offsets[:-1], dtype=np.int64)


def count_tokens(
    taken: Taken, rows: Ints, tokens: Ints | None, path: Path, out: Counter[Path]
) -> None:
    """Add the tokens of these rows to the feeds that gave them, where they are known."""
    for stretch, lines, own in _by_stretch(taken.stretches, rows):
        known = None if tokens is None else tokens[lines]
        knows_better = any(own.has_mix or isinstance(own, PackRecord) for own in stretch.records)
        if known is not None and not knows_better:
            out[path] += int(known.sum())
            continue
        places = stretch.places_of(own)
        for record in stretch.records:
            if (here := (places >= record.places.start) & (places < record.places.stop)).any():
                some = None if known is None else known[here]
                record.count_tokens(places[here] - record.places.start, some, path, out)


def spent_of(stretch: Stretch, used: Ints) -> Ints:
    """Return the pieces of the stretch's rows that are in `used`, or in such a table of a part."""
    window = stretch.window
    own = used[(used[:, 0] == window.epoch) & (used[:, 1] == window.number), ADDRESS - 1 :]
    lower = [(record.spent(), record.places.start) for record in stretch.records]
    table = union([own, *(renamed(t, t[:, 0] + start) for t, start in lower if len(t))])
    count = bisect.bisect_right(stretch.places, table[-1, 0]) if len(table) else 0
    if not count:
        return NO_ROWS
    places = stretch.places_of(np.arange(count))
    firsts = places.searchsorted(table[:, 0]).clip(max=count - 1)
    table = renamed(table, firsts).compress(places[firsts] == table[:, 0], axis=0)
    if stretch.siblings is None:
        return table
    families = places.searchsorted(places)
    whole = whole_rows(np.flatnonzero(np.isin(families, table[is_whole(table), 0])))
    if table.shape[1] == NO_ROWS.shape[1]:
        return whole
    keys, wanted = families * WHOLE + stretch.siblings[:count], table[:, 0] * WHOLE + table[:, 1]
    rows = keys.searchsorted(wanted).clip(max=count - 1)
    return union([whole, renamed(table, rows, old=2)[keys[rows] == wanted]])


def mark_of(
    uses: Sequence[Use], base: Mark, epoch: int, keeps_pieces: bool = True, is_rough: bool = False
) -> Mark:
    """Return a feed's mark, given what is used of some of its rows in turn.

    Args:
        uses: All rows before these are used, and none after them unless `base` says so.
        base: An earlier mark of the feed.
        epoch: The mark lies in no earlier epoch.
        keeps_pieces: Whether to list the rows that are partly used.
        is_rough: Whether pieces of the rows are used that `uses` leaves out.
    """
    if isinstance(uses[0].rows.before, Mark):
        base = uses[0].rows.before
    stretches, count, table = _joined(uses)
    if not count and not len(table):
        return base._replace(is_rough=base.is_rough or is_rough)
    has_siblings = stretches[0].siblings is not None
    if has_siblings:
        stretches, count, table = _by_family(stretches, count, table, uses[-1].rows.ends_family)
    whole = table[is_whole(table), 0]
    count += int(np.searchsorted(whole - np.arange(len(whole)), count, "right"))
    table, at = table[table[:, 0] >= count], Position(epoch)
    if has_siblings and len(table) and table[0, 0] == count:
        # The family before it may be out of sight, and the mark must not depend on that.
        window, place = _locate(stretches, count)
        at = Position(window.epoch, 0, window.number, place)
    elif count:
        window, place = _locate(stretches, count - 1)
        where = (window.following, 0) if place + 1 == window.rows else (window.number, place + 1)
        at = max(at, Position(window.epoch, 0, *where), key=address)
    at = max(base.at, at, key=address)
    used = from_on(union([*_addressed(stretches, table), base.used], ADDRESS), at)
    records = _records_from(stretches, at, used)
    if records and records[0].epoch == at.epoch:
        at = at._replace(bookmark=records[0].bookmark_for(at))
    parts = _marks_of_parts(records, at, used, base, is_rough)
    kept = NOTHING if base.is_mix else used if keeps_pieces else without_pieces(used)
    is_rough = is_rough or len(kept) < len(used)
    return Mark(at, kept, base.rows, is_rough, base.is_mix, parts, count_ahead(used, at))


def _joined(uses: Sequence[Use]) -> tuple[list[Stretch], int, Ints]:
    before = uses[0].rows.before
    stretches = [before] if isinstance(before, Stretch) else []
    count = start = len(stretches)
    tables = []
    for number, (rows, used, table) in enumerate(uses):
        if number and rows.overlaps:  # Only `pack` overlaps, and it lists all rows in its table.
            start, stretches = start - 1, _without_last_row(stretches)
        if count == start:
            count += used
        elif used:
            tables.append(whole_rows(np.arange(start, start + used)))
        if len(table):
            tables.append(renamed(table, table[:, 0] + start))
        stretches += rows.stretches
        start += rows.size
    table = union(tables)
    return stretches, count, table[table[:, 0] >= count]


def _without_last_row(stretches: list[Stretch]) -> list[Stretch]:
    *earlier, last = stretches
    return [*earlier, last._replace(places=last.places[:-1])] if last.size > 1 else earlier


def _by_family(
    stretches: list[Stretch], count: int, table: Ints, ends_family: bool
) -> tuple[list[Stretch], int, Ints]:
    """Turn a use of siblings into a use of the rows from which they were made."""
    rows, firsts, last = [], [], None
    for stretch in stretches:
        places = np.asarray(stretch.places)
        is_first = np.append((stretch.window, places[0]) != last, places[1:] != places[:-1])
        last = stretch.window, places[-1]
        rows.append(stretch._replace(places=places[is_first], siblings=None))
        firsts.append(is_first)
    families = np.concatenate(firsts).cumsum() - 1
    siblings = np.concatenate([s.siblings for s in stretches if s.siblings is not None])
    is_used = np.arange(len(families)) < count
    is_used[table[is_whole(table), 0]] = True
    is_open = np.bincount(families, ~is_used) > 0
    is_open[-1] |= not ends_family
    table = union([table, whole_rows(np.flatnonzero(is_open[families[:count]]))])
    table = table[is_open[families[table[:, 0]]]]
    earlier = np.arange(int(siblings[0]) * int(is_open[0]))
    tables = [
        whole_rows(np.flatnonzero(~is_open)),
        renamed(table, families[table[:, 0]], siblings[table[:, 0]]),
        renamed(whole_rows(earlier), 0, earlier),
    ]
    return [stretch for stretch in rows if stretch.size], 0, union(tables)


def _locate(stretches: Sequence[Stretch], row: int) -> tuple[Window, int]:
    ((stretch, _, own),) = _by_stretch(stretches, np.array([row]))
    return stretch.window, int(stretch.places[own[0]])


def _by_stretch(stretches: Sequence[Stretch], rows: Ints) -> Iterator[tuple[Stretch, Ints, Ints]]:
    """Yield each stretch that has some of the rows, which these are, and their indices in it."""
    start = 0
    for stretch in stretches:
        if len(lines := np.flatnonzero((rows >= start) & (rows < start + stretch.size))):
            yield stretch, lines, rows[lines] - start
        start += stretch.size


def _addressed(stretches: Sequence[Stretch], table: Ints) -> Iterator[Ints]:
    for stretch, lines, own in _by_stretch(stretches, table[:, 0]) if len(table) else ():
        window = stretch.window
        yield renamed(table[lines], window.epoch, window.number, stretch.places_of(own))


def _records_from(stretches: Sequence[Stretch], at: Position, used: Ints) -> list[Record]:
    """Return the records from that of the last row before `at` to that of the last used row."""
    records = list(dict.fromkeys(record for stretch in stretches for record in stretch.records))
    first = at.epoch, WHOLE**2 if at.window else at.place
    last = (int(used[-1, 0]), int(used[-1, 2]) + 1) if len(used) else first
    starts = [(record.epoch, record.places.start) for record in records]
    chosen = records[
        max(bisect.bisect_left(starts, first) - 1, 0) : bisect.bisect_left(starts, last)
    ]
    return [record for record in chosen if record.epoch >= at.epoch]


def _marks_of_parts(
    records: Sequence[Record], at: Position, used: Ints, base: Mark, is_rough: bool
) -> tuple[Mark, ...]:
    uses: dict[int, list[Use]] = {}
    for record in records:
        start, size = record.places.start, len(record.places)
        count = 0 if record.epoch > at.epoch else size if at.window else at.place - start
        places = used[:, ADDRESS - 1]
        own = used[(used[:, 0] == record.epoch) & (places >= start) & (places < start + size)]
        table = renamed(own, own[:, ADDRESS - 1] - start, old=ADDRESS)
        is_rough |= isinstance(record, PackRecord) and not is_whole(table).all()
        for number, use in record.uses(min(max(count, 0), size), table).items():
            uses.setdefault(number, []).append(use)
    parts = list(base.parts)
    for number, own_uses in uses.items():
        first, epoch = records[0], 0 if base.is_mix else at.epoch
        part = mark_of(own_uses, parts[number], epoch, first.keeps_pieces, is_rough)
        if isinstance(first, MixRecord):
            counts = (use.count + int(is_whole(use.table).sum()) for use in own_uses)
            part = part._replace(rows=first.given[number] + sum(counts))
        parts[number] = part
    if records and isinstance(last := records[-1], PackRecord):
        table = uses[0][-1].table
        rows, starts, stops = table[~is_whole(table)][:, [0, -2, -1]].T
        ends = last.ends[rows]
        shares = (np.minimum(stops, ends) - starts).clip(0) * PARTS // ends.clip(1)
        parts[0] = _with_begun(parts[0], [(last.sequences, rows, shares)])
    return tuple(parts)


def _with_begun(mark: Mark, begun: Sequence[tuple[Taken, Ints, Ints]]) -> Mark:
    """Return the mark with the used shares of these rows, which a mix hands on to its feeds."""
    if not mark.is_mix:
        return mark._replace(begun=sum(int(shares.sum()) for *_, shares in begun))
    feeds: list[list[tuple[Taken, Ints, Ints]]] = [[] for _ in mark.parts]
    for taken, rows, shares in begun:
        for record, lines, own in _by_record(taken, rows):
            assert isinstance(record, MixRecord)
            for number, some, in_feed in record.by_feed(own):
                feeds[number].append((record.feeds[number], in_feed, shares[lines[some]]))
    return mark._replace(parts=tuple(map(_with_begun, mark.parts, feeds)))


def _by_record(taken: Taken, rows: Ints) -> Iterator[tuple[Record, Ints, Ints]]:
    """Yield each record that has some of the rows, which these are, and their indices in it."""
    for stretch, lines, own in _by_stretch(taken.stretches, rows):
        places = stretch.places_of(own)
        for record in stretch.records:
            if (here := (places >= record.places.start) & (places < record.places.stop)).any():
                yield record, lines[here], places[here] - record.places.start
