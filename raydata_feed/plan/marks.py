"""`Mark`, which says what a run has used of a feed's rows, whatever its batches were.

Rows that are used out of order are listed in a *table*, which is an array with a line for each used
piece of a row. The first columns name the row. Then comes a sibling's number for each `flat_map`
that has divided the row, or -1, and last a range of tokens. The range of a whole piece is 0 to
`WHOLE`, and so is the end of any range that reaches the last token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import PackBookmark, Position

WHOLE = 2**41
PARTS = 2**12
ADDRESS = 3
"""In a mark's table, this many columns name a row: its pass, its window and its place."""
NO_ROWS, NOTHING = np.zeros((0, 3), np.int64), np.zeros((0, ADDRESS + 2), np.int64)
"""These are the empty tables whose rows are named by an index, and by an address."""


class Mark(NamedTuple):
    """What has been used of the rows of a source, or of those that a step has made of others."""

    at: Position = Position()
    """All rows before it are used. In a feed of a mix, its epoch is the number of the pass."""
    used: Ints = NOTHING
    """This table has what is used from there on."""
    rows: int = 0
    """For a feed of a mix, it counts the rows that the feed has given in the whole run."""
    is_rough: bool = False
    """Whether its table leaves out something that is used. That of a mix is always left out."""
    is_mix: bool = False
    parts: tuple["Mark", ...] = ()
    ahead: int = 0
    """This many whole rows of its epoch are used from `at` on."""
    begun: int = 0
    """It adds up the used parts of the rows that `pack` has begun, in units of `1 / PARTS` rows."""

    def moved_to(self, at: Position) -> "Mark":
        """Return the mark for a place that was not reached by reading. A mix's feeds stay."""
        parts = self.parts
        if parts and not self.is_mix:
            inner = at.bookmark.source if isinstance(at.bookmark, PackBookmark) else Position()
            parts = (parts[0].moved_to(inner._replace(epoch=at.epoch, sibling=0)),)
        used = from_on(self.used, at)
        return Mark(at, used, self.rows, False, self.is_mix, parts, count_ahead(used, at))


def address(at: Position) -> tuple[int, int, int]:
    return at.epoch, at.window, at.place


def from_on(table: Ints, at: Position) -> Ints:
    """Return the lines of a mark's table that do not lie before the position."""
    if not len(table):
        return NOTHING
    epoch, window, place = table.T[:ADDRESS]
    is_later = (window > at.window) | ((window == at.window) & (place >= at.place))
    return table.compress((epoch > at.epoch) | ((epoch == at.epoch) & is_later), axis=0)


def count_ahead(table: Ints, at: Position) -> int:
    """Return how many whole rows of the position's epoch a mark's table has."""
    return int((is_whole(table, ADDRESS) & (table[:, 0] == at.epoch)).sum()) if len(table) else 0


def without_pieces(table: Ints) -> Ints:
    """Return a mark's table without the rows that are only partly used."""
    return union([table[is_whole(table, ADDRESS)]], ADDRESS)


def whole_rows(rows: Ints) -> Ints:
    """Return the table of the rows with these indices."""
    return np.stack([rows, np.zeros_like(rows), np.full_like(rows, WHOLE)], axis=1)


def is_whole(table: Ints, names: int = 1) -> npt.NDArray[np.bool_]:
    """Tell which lines stand for a whole row. The first `names` columns name it."""
    is_undivided = (table[:, names:-2] < 0).all(axis=1)
    return np.asarray(is_undivided & (table[:, -2] == 0) & (table[:, -1] == WHOLE))


def renamed(table: Ints, *names: Ints | int, old: int = 1) -> Ints:
    """Return the table with these columns in place of its `old` first ones."""
    columns = [np.broadcast_to(name, len(table)) for name in names]
    return np.column_stack([*columns, table[:, old:]]).astype(np.int64, copy=False)


def union(tables: Sequence[Ints], names: int = 1) -> Ints:
    """Return the one form that all tables with these pieces have: sorted, merged and narrow."""
    if not (tables := [table for table in tables if len(table)]):
        return np.zeros((0, names + 2), np.int64)
    width = max(table.shape[1] for table in tables)
    table: Ints = np.concatenate(
        [np.insert(t, [-2] * (width - t.shape[1]), -1, axis=1) for t in tables]
    )
    table = table[np.lexsort(table.T[-2::-1])]
    shift = np.cumsum(_changes(table[:, :-2])) * (WHOLE + 1)
    reach = np.maximum.accumulate(table[:, -1] + shift)
    firsts = np.flatnonzero(np.append(True, (table[:, -2] + shift)[1:] > reach[:-1]))
    table = table[firsts]
    table[:, -1] = reach[np.append(firsts[1:], len(reach)) - 1] - shift[firsts]
    # A whole row's line comes first among those of its row, and makes the others needless.
    is_first = _changes(table[:, :names])
    table = table[is_first | ~is_whole(table, names)[is_first][np.cumsum(is_first) - 1]]
    while table.shape[1] > names + 2 and (table[:, -3] < 0).all():
        table = np.delete(table, -3, axis=1)
    return np.asarray(table)


def _changes(keys: Ints) -> npt.NDArray[np.bool_]:
    return np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
