"""`BlockSizer`, which decides how many rows go into the next block."""

from raydata_feed.worker.worker import Summary

_BLOCK_SECONDS = 0.2
_REMOTE_SECONDS = 1.0
"""A block with remote calls may take longer, since it holds no reader meanwhile."""
_GROWTH = 8
MANY_FEEDS = 8
FEED_ROWS, FEED_BYTES, _FEED_SECONDS = 1024, 2**16, 0.01
"""A block of a mix costs some work for each feed, so it may grow by this much for each."""
_MOST_MIX_SECONDS = 5.0


class BlockSizer:
    """Blocks have few rows at first and where code is slow, and otherwise grow to several MB.

    This follows timing, so it may decide where blocks end but never what rows become.
    """

    def __init__(
        self, rows: int, most_rows: int, block_bytes: int, ranks: int = 1, feeds: int = 1
    ) -> None:
        """With more `ranks` to serve blocks may take longer, or the tasks would multiply."""
        for_feeds = min(_FEED_SECONDS * feeds, _MOST_MIX_SECONDS)
        self._seconds = max(min(_BLOCK_SECONDS * ranks, _REMOTE_SECONDS), for_feeds)
        self.rows, self._most_rows, self._block_bytes = rows, most_rows, block_bytes
        self._row_bytes: float | None = None
        self.is_growing = True
        """Whether the next block will be as many times larger than the last as it may."""

    def estimate(self, rows: int) -> int:
        """Return the bytes to expect of a block of that many rows."""
        return 2 * self._block_bytes if self._row_bytes is None else int(rows * self._row_bytes)

    def record(self, rows: int, summary: Summary) -> None:
        """Adjust `rows` to the size and time of a finished block, whose task took these `rows`."""
        self._row_bytes = summary.nbytes / rows
        by_size = rows * self._block_bytes / max(summary.nbytes, summary.input_bytes, 1)
        blocks = summary.seconds / self._seconds + summary.remote_seconds / _REMOTE_SECONDS
        if rows * _GROWTH < self.rows <= by_size and blocks < 1 / _GROWTH:
            self.is_growing = False
            return  # A short final block is ignored, since fixed overhead dominates its time.
        by_time = rows / max(blocks, 1e-5)
        most = min(max(rows * _GROWTH, self.rows), self._most_rows)
        self.is_growing = self.rows < most <= min(by_size, by_time)
        self.rows = max(1, int(min(most, by_size, by_time)))
