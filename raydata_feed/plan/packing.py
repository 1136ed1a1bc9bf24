"""The pack cutter: which pieces of a span's sequences share a row."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.weights import heaviest_first, span_rows, stretches

_SPAN_ROWS, _FEWEST_SPAN_ROWS = 1024, 16


@dataclass(frozen=True, eq=False)
class Pieces:
    """By row. Piece i is `lengths[i]` tokens of sequence `sequences[i]`, from `starts[i]`."""

    sequences: Ints
    starts: Ints
    lengths: Ints
    offsets: Ints
    """Of the rows among the pieces."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def of_rows(self, rows: Ints) -> "Pieces":
        counts = self.offsets[rows + 1] - self.offsets[rows]
        picked, offsets = stretches(self.offsets[rows], counts), np.append(0, counts.cumsum())
        return Pieces(self.sequences[picked], self.starts[picked], self.lengths[picked], offsets)


def pack_span_rows(length: int, totals: Ints, most_bytes: int) -> int | None:
    return span_rows(totals, _SPAN_ROWS * length, _FEWEST_SPAN_ROWS * length, most_bytes)


def pack(tokens: Ints, length: int, splits: bool) -> Pieces:
    """Sequences of so many tokens. What is past `length` becomes further pieces, or is left out.

    Rows stand in the order of their longest pieces, which says nothing of their lengths.
    """
    counts = -(-tokens // length) if splits else np.minimum(tokens, 1)
    sequences = np.arange(len(tokens)).repeat(counts)
    starts = stretches(np.zeros_like(counts), counts) * length
    lengths = np.minimum(tokens[sequences] - starts, length)
    falling = heaviest_first(lengths)
    bins = _first_fit(lengths[falling], length)
    leaders = falling[np.unique(bins, return_index=True)[1]]
    rows = np.empty_like(bins)
    rows[falling] = leaders.argsort().argsort()[bins]
    order = heaviest_first(len(leaders) - rows)
    offsets = np.append(0, np.bincount(rows).cumsum())
    return Pieces(sequences[order], starts[order], lengths[order], offsets)


def _first_fit(falling: Ints, length: int) -> Ints:
    """The bin of each piece, where each bin in turn takes the longest pieces that still fit.

    It works on the count of each length, and fills as many equal bins at once as the counts allow.
    """
    sizes, counts = (part.tolist() for part in np.unique(falling, return_counts=True))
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
