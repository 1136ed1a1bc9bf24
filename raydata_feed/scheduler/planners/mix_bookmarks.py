"""Where the feeds of a mix stand at its bookmarks, kept as arrays.

A mix leaves a bookmark every thousand rows, and few of them are ever saved. An object for each feed
at each bookmark would cost more than the rows do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.plan.position import Bookmark, Position, ResumePoints


@dataclass(frozen=True, eq=False)
class FeedPositions:
    """The name and position of each feed at one bookmark. It equals the tuple of those pairs."""

    names: Sequence[str]
    numbers: Array
    """For each feed, it has the pass, the window, the place and the sibling."""
    inner: dict[int, Bookmark | None]
    """These are the bookmarks of the feeds that are packed or mixed themselves."""

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[tuple[str, Position]]:
        for feed, (epoch, window, place, sibling) in enumerate(self.numbers.tolist()):
            at = Position(epoch, 0, window, place, 0, self.inner.get(feed), sibling)
            yield self.names[feed], at

    def __eq__(self, other: Any) -> bool:
        is_alike = isinstance(other, tuple | FeedPositions)
        return other is self or (is_alike and tuple(self) == tuple(other))

    def __hash__(self) -> int:
        return hash(tuple(self))


class PositionTable:
    """The positions of a mix's feeds at some bookmarks, which is filled feed by feed."""

    def __init__(self, names: Sequence[str], bookmarks: int) -> None:
        self._names = names
        self._numbers = np.zeros((len(names), 4, bookmarks), np.int64)
        self._inner: list[dict[int, Bookmark | None]] = [{} for _ in range(bookmarks)]

    def put(self, feed: int, first: int, epoch: int, points: ResumePoints) -> None:
        """Note where the feed stands in that pass, at the bookmarks from number `first` on."""
        numbers = self._numbers[feed, :, first : first + len(points.places)]
        numbers[0], numbers[1], numbers[2] = epoch, points.windows, points.places
        if any(points.siblings):
            numbers[3] = points.siblings
        for number, bookmark in enumerate(points.bookmarks if any(points.bookmarks) else (), first):
            self._inner[number][feed] = bookmark

    def __iter__(self) -> Iterator[FeedPositions]:
        """Yield each bookmark's positions. They are copies, so that none keeps the table alive."""
        for number, inner in enumerate(self._inner):
            yield FeedPositions(self._names, self._numbers[:, :, number].copy(), inner)
