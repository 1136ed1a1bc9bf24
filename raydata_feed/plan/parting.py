"""The arithmetic of parting siblings: how far a span reaches, and the order of its rows.

A *family* is the rows that were made from one row, such as the chunks of a document, or the
packed rows that a long sequence fills.
"""

import numpy as np

from raydata_feed.plan.keys import key_of, keys_of
from raydata_feed.plan.permutation import Ints

SPAN_FAMILIES, _SPAN_ROWS = 1024, 2**18
LEAST_SPAN_BYTES = 2**20


def most_span_bytes(window_bytes: int) -> int:
    """Return the most bytes that a span has under a shuffle with windows of that size."""
    return max(window_bytes // 2, LEAST_SPAN_BYTES)


def parting_span_rows(totals: Ints, most_bytes: int, is_end: bool) -> int | None:
    """Return the row count of the span that starts here, or None if more rows are needed to tell.

    `totals` has the running totals of the families that have begun, and of the rows' bytes. A span
    has two thirds of `most_bytes`, so that an epoch's last one can take in a short rest, whose few
    families could not be parted.
    """
    if _rows_within(totals, SPAN_FAMILIES * 3 // 2, most_bytes, _SPAN_ROWS * 3 // 2) is None:
        return totals.shape[1] - 1 if is_end else None
    return _rows_within(totals, SPAN_FAMILIES, most_bytes * 2 // 3, _SPAN_ROWS)


def _rows_within(totals: Ints, families: int, nbytes: int, most_rows: int) -> int | None:
    """Return how many rows stay within the limits, but at least one; or None if all of them do."""
    by_family = int(totals[0].searchsorted(totals[0, 0] + families, "right")) - 1
    by_size = int(totals[1].searchsorted(totals[1, 0] + nbytes, "right")) - 1
    rows = max(min(by_family, by_size, most_rows), 1)
    return rows if rows < totals.shape[1] - 1 else None


def parted(sizes: Ints, key: int) -> Ints:
    """Return a random order of the rows of consecutive families with these sizes.

    The order is cut into as many equal stretches as a family has rows, and each stretch gets one of
    those rows at random. So siblings meet far less often than in a uniform order.
    """
    rows = np.arange(sizes.sum())
    family = np.arange(len(sizes)).repeat(sizes)
    drawn = np.lexsort((keys_of(key, rows), family))
    stretch = rows - (sizes.cumsum() - sizes)[family]
    jitter = (keys_of(key_of(key), rows) >> np.uint64(32)).astype(np.int64)
    return drawn[np.argsort((stretch * 2**32 + jitter) // sizes[family], kind="stable")]
