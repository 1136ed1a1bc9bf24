"""The arithmetic of `pack`: which pieces of a span's sequences share a packed row."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.weights import heaviest_first, span_rows, stretches

_SPAN_TOKENS = 2**21
_SPAN_ROWS, _FEWEST_ROWS = (256, 4096), 16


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
        """Return the pieces of these rows, as int64 arrays.

        `pack` itself returns the narrowest types, since its result travels with each task.
        """
        counts = self.offsets[rows + 1] - self.offsets[rows]
        picked, offsets = stretches(self.offsets[rows], counts), np.append(0, counts.cumsum())
        sequences, starts, lengths = (
            p[picked].astype(np.int64) for p in (self.sequences, self.starts, self.lengths)
        )
        return Pieces(sequences, starts, lengths, offsets)


def pack_span_rows(length: int, totals: Ints, most_bytes: int) -> int | None:
    """Return how many sequences the next span packs together, or None if more are needed to tell.

    Spans are long, because each ends with a row that is half empty on average and takes
    milliseconds to plan.
    """
    rows = int(np.clip(_SPAN_TOKENS // length, *_SPAN_ROWS))
    return span_rows(totals, rows * length, _FEWEST_ROWS * length, most_bytes)


def pack(tokens: Ints, length: int, splits: bool) -> Pieces:
    """Pack sequences with these token counts into rows of at most `length` tokens.

    With `splits`, tokens past `length` become further pieces; otherwise they are left out. Each row
    stands where its longest piece stood in the input, so the rows are not sorted by length.
    """
    sequences = np.flatnonzero(tokens)
    starts, lengths = np.zeros_like(sequences), np.minimum(tokens[sequences], length)
    if splits and tokens.max(initial=0) > length:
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
