"""The arithmetic of `pack`: which pieces of a span's sequences share a packed row."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from raydata_feed.plan.parting import SPAN_FAMILIES, parted
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.weights import heaviest_first, span_rows, stretches

_SPAN_TOKENS = 2**21
_SPAN_ROWS, _FEWEST_ROWS = (256, 4096), 16
_MOST_PARTED_ROWS = 2**14
"""Saved state lists the used pieces of a span, and has 64 KB for them."""
_CHANGED_PARTED_ROWS = 2**12
"""A change within a span shortens the later ones, since state lists the pieces of two."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """The pieces of sequences that make up some packed rows, ordered by row.

    Piece i is `lengths[i]` tokens of sequence `sequences[i]`, from token `starts[i]` on.
    """

    sequences: Ints
    starts: Ints
    lengths: Ints
    offsets: Ints
    """Row r consists of the pieces from `offsets[r]` up to `offsets[r + 1]`."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def of_rows(self, rows: Ints) -> "Pieces":
        """Return the pieces of these rows, as int64 arrays."""
        counts = self.offsets[rows + 1] - self.offsets[rows]
        picked, offsets = stretches(self.offsets[rows], counts), np.append(0, counts.cumsum())
        sequences, starts, lengths = (
            p[picked].astype(np.int64) for p in (self.sequences, self.starts, self.lengths)
        )
        return Pieces(sequences, starts, lengths, offsets)

    def narrowed(self) -> "Pieces":
        """Return them in the narrowest types, since a span's pieces travel with each task."""
        sequences, starts, lengths = map(_narrowed, (self.sequences, self.starts, self.lengths))
        return Pieces(sequences, starts, lengths, self.offsets)


def pack_span_rows(length: int, totals: Ints, most_bytes: int, done: int = 0) -> int | None:
    """Return how many sequences the next span packs together, or None if more are needed to tell.

    Spans are long, because each ends with a row that is half empty on average and takes
    milliseconds to plan. `done` tokens of the first sequence are in earlier rows.
    """
    rows = int(np.clip(_SPAN_TOKENS // length, *_SPAN_ROWS))
    return span_rows(totals, rows * length + done, _FEWEST_ROWS * length + done, most_bytes)


def parted_span_rows(
    length: int, totals: Ints, most_bytes: int, is_changed: bool = False
) -> int | None:
    """Return how many sequences a span needs to part their pieces, or None if more must come.

    As in `parting_span_rows`, the epoch's last span takes in a rest of up to half a span.
    """
    most_rows = _CHANGED_PARTED_ROWS if is_changed else _MOST_PARTED_ROWS

    def within(halves: int) -> int:
        limits = most_rows * length * halves // 2, most_bytes * halves // 3
        pairs = zip(totals, limits, strict=True)
        ends = (int(own.searchsorted(own[0] + most, "right")) - 1 for own, most in pairs)
        return min(SPAN_FAMILIES * halves // 2, *ends)

    return within(2) if within(3) < totals.shape[1] - 1 else None


def parted_rows(pieces: Pieces, key: int) -> Ints:
    """Return a random order of the rows, in which those of one sequence are evenly spread.

    A row belongs to the sequence of its longest piece. The rows of a sequence must be neighbours.
    """
    count = len(pieces.lengths)
    ranked = pieces.lengths.astype(np.int64) * count + np.arange(count)
    families = pieces.sequences[np.maximum.reduceat(ranked, pieces.offsets[:-1]) % count]
    changes = np.flatnonzero(families[1:] != families[:-1]) + 1
    return parted(np.diff(changes, prepend=0, append=len(pieces)), key)


def join(tokens: Ints, length: int, done: int, is_last: bool) -> tuple[Pieces, int, int]:
    """Join sequences with these token counts end to end, and cut them into rows of `length`.

    It leaves out `done` tokens of the first sequence, and unless `is_last` also those that would
    not fill a row. It returns the pieces, how many sequences are used up, and how many tokens of
    the next one are.
    """
    done = min(done, int(tokens[:1].sum()))
    bounds = np.append(0, tokens.cumsum()) - done
    total = int(bounds[-1] if is_last else bounds[-1] // length * length)
    firsts, stops = np.clip(bounds[:-1], 0, total), np.minimum(bounds[1:], total)
    counts = np.where(stops > firsts, (stops - 1) // length - firsts // length + 1, 0)
    sequences, rows = np.arange(len(tokens)).repeat(counts), stretches(firsts // length, counts)
    begins = np.maximum(firsts[sequences], rows * length)
    offsets = np.append(0, np.bincount(rows).cumsum())
    pieces = Pieces(sequences, begins - bounds[sequences], np.diff(begins, append=total), offsets)
    used = int(bounds.searchsorted(total, "right")) - 1
    return pieces.narrowed(), used, total - int(bounds[used])


def pack(tokens: Ints, length: int) -> Pieces:
    """Pack sequences with these token counts into rows of at most `length` tokens.

    Tokens past `length` become further pieces. Each row stands where its longest piece stood in the
    input, so the rows are not sorted by length.
    """
    sequences = np.flatnonzero(tokens)
    starts, lengths = np.zeros_like(sequences), tokens[sequences]
    if tokens.max(initial=0) > length:
        counts = -(-tokens // length)
        sequences = np.arange(len(tokens)).repeat(counts)
        starts = stretches(np.zeros_like(counts), counts) * length
        lengths = np.minimum(tokens[sequences] - starts, length)
    falling = heaviest_first(lengths)
    bins = _first_fit(lengths[falling], length)
    # Bins are opened in the order of their numbers, each by its longest piece.
    leaders = falling[np.flatnonzero(np.diff(np.maximum.accumulate(bins), prepend=-1))]
    numbers, rows = np.empty_like(leaders), np.empty_like(bins)
    numbers[leaders.argsort()] = np.arange(len(leaders))
    rows[falling] = numbers[bins]
    order = heaviest_first(len(leaders) - rows)
    sequences, starts, lengths = (_narrowed(part)[order] for part in (sequences, starts, lengths))
    return Pieces(sequences, starts, lengths, np.append(0, np.bincount(rows).cumsum()))


def _narrowed(numbers: Ints) -> Ints:
    return numbers.astype(np.min_scalar_type(-1 - numbers.max(initial=0)))


def _first_fit(falling: Ints, length: int) -> Ints:
    """Return the bin of each piece, where each bin in turn takes the longest pieces that fit.

    It works on the count of each length, and fills as many equal bins at once as the counts allow.
    """
    changes = np.flatnonzero(np.diff(falling, prepend=0, append=0))
    sizes, counts = falling[changes[:-1]][::-1].tolist(), np.diff(changes)[::-1].tolist()
    takes: list[int] = []
    bins = 0
    while sizes:
        room, at, pattern, times = length, len(sizes), [], len(falling)
        while (at := bisect_right(sizes, room, 0, at) - 1) >= 0:
            each = min(room // sizes[at], counts[at])
            room, times = room - each * sizes[at], min(times, counts[at] // each)
            pattern.append((at, each))
        for at, each in pattern:
            takes += (sizes[at], bins, times, each)
            counts[at] -= each * times
            if not counts[at]:
                del sizes[at], counts[at]
        bins += times
    table = np.array(takes, np.int64).reshape(-1, 4)
    _, firsts, repeats, in_each = table[heaviest_first(table[:, 0])].T
    return stretches(firsts, repeats).repeat(in_each.repeat(repeats))
