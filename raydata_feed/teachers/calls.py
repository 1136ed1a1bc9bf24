"""The grouping of rows into calls of a model, which depends only on the rows and their places."""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Compound, Nested
from raydata_feed.columns.fit import NameRow
from raydata_feed.columns.types import Array
from raydata_feed.columns.weights import weights_of
from raydata_feed.errors import SchemaError
from raydata_feed.teachers.spec import Spec

_SORTED_CALLS = 16
_SPAN_BYTES = 32 * 2**20
_SPAN_ROWS = 8192


def span_for(specs: Iterable[Spec], rows: Block, shares: int) -> tuple[int, int]:
    """Return how many rows like these to sort by length together, and how many to hold at most.

    Sorting more rows wastes less on padding, but delays the first batch. The rows are divided into
    that many `shares`, which go to different teachers.
    """
    most = _SPAN_BYTES * len(rows) // rows.nbytes
    size = max(spec.batch_size for spec in specs)
    return size * max(1, min(_SORTED_CALLS * shares, min(most, _SPAN_ROWS) // size)), most


def plan_calls(rows: Block, spans: Array, spec: Spec, name_row: NameRow) -> tuple[Array, Array]:
    """Return an order of the rows, and the offsets that divide that order into calls.

    The longest of a span come first, so a model that lacks the memory for them fails at once.
    """
    tokens, is_exact = _tokens(rows)
    budget = spec.budget or math.inf
    if is_exact and (too_long := np.flatnonzero(tokens > budget)).size:
        raise SchemaError(
            f"{name_row(int(rows.ids[too_long[0]]))} has {tokens[too_long[0]]:,} tokens, over the "
            f"budget={budget} of {spec}; cut it in a map, or raise the budget"
        )
    order = np.lexsort((-tokens, spans))
    span_starts = np.flatnonzero(np.diff(spans[order], prepend=-1)).tolist()
    starts = []
    for at, stop in pairwise([*span_starts, len(rows)]):
        while at < stop:
            starts.append(at)
            at += max(int(min(spec.batch_size, budget / max(tokens.item(order.item(at)), 1))), 1)
    return order, np.array([*(starts or [0]), len(rows)])


def listed_rows(ids: Array) -> str:
    """Describe the rows of a call in a message, by their number and their first ids."""
    shown = ", ".join(map(str, ids[:8])) + ", ..." * (len(ids) > 8)
    return f"the {len(ids)} row(s) [{shown}]"


def _tokens(rows: Block) -> tuple[Array, bool]:
    """Return each row's token count, and whether those are exact, which they are not for text.

    A graph's tokens are its nodes.
    """
    nested = [column for column in rows.columns.values() if isinstance(column, Nested)]
    lengths = [np.diff(column.offsets) for column in nested if column.kind == "sequence"]
    lengths += [weights_of(c) for c in rows.columns.values() if isinstance(c, Compound)]
    if lengths:
        return np.max(lengths, axis=0), True
    if lengths := [np.diff(column.offsets) for column in nested if column.kind == "text"]:
        return np.sum(lengths, axis=0), False
    arrays = [column for column in rows.columns.values() if isinstance(column, np.ndarray)]
    widths = [array.shape[1] for array in arrays if array.ndim > 1 and array.dtype.kind in "iu"]
    return np.full(len(rows), max(widths, default=1)), True
