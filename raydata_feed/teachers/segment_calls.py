"""Calls of a user's own model on the segments of packed rows.

A model that was written for packed rows takes arrays, and one that was written for the rows before
`pack` takes sequences. Both get the segments with no padding: arrays hold those of one length.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.column import Nested, take
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.columns.ragged import unchecked
from raydata_feed.columns.types import Array, Schema, Sequence
from raydata_feed.teachers.knowledge import knowledge_of, refuse_padding
from raydata_feed.teachers.spec import Spec
from raydata_feed.worker.remote_step import Request

Call = Callable[[Any, Array], Any]
"""It calls the model with a batch and its row ids, and returns the model's result."""
_OF_ANOTHER_TYPE = AttributeError, IndexError, TypeError
"""Code raises these when it gets an array instead of a `Ragged`, or the other way round."""


class SegmentCalls:
    """It finds by trial whether a model takes arrays or sequences, and calls it that way."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._takes_arrays: bool | None = None

    def answer(
        self, request: Request, call_at: Callable[..., Any], after_call: Callable[[], None]
    ) -> Block:
        """`call_at` is a `Call` that also takes `start`, the batch's first row in the request."""
        schema, blocks = request.schema, []
        for start, stop in pairwise(request.calls.tolist()):
            while start < stop:
                call = partial(call_at, start=start)
                rows, made = self._score(request, request.rows.cut(start, stop), call, schema)
                blocks.append(knowledge_of(made, rows, self._spec, schema))
                if request.schema is None:
                    refuse_padding(blocks[-1], rows, self._spec)
                    schema = blocks[0].schema
                start += len(rows)
                del made
                after_call()
        return join(blocks)

    def _score(
        self, request: Request, rows: Block, call: Call, schema: Schema | None
    ) -> tuple[Block, Any]:
        """Score the first few of these rows, or all. Return those rows and the model's result."""
        if not (names := request.arrays) or self._takes_arrays is False:
            return rows, call(self._batch_of(rows, ()), rows.ids)
        lengths = _lengths(rows, names)
        alike = rows.cut(0, int(np.append(lengths != lengths[0], True).argmax()))
        try:
            made = call(self._batch_of(alike, names), alike.ids)
        except _OF_ANOTHER_TYPE as error:
            if self._takes_arrays:
                raise
            try:
                made = call(self._batch_of(rows, ()), rows.ids)
            except _OF_ANOTHER_TYPE as second:
                raise error from second
            self._takes_arrays = False
            return rows, made
        self._takes_arrays = True
        if not isinstance(made, Mapping):
            return alike, made
        width = int(lengths[0])
        wide = _as_wide_as(made, len(alike), width, self._spec)
        if schema:
            wide = {name for name in wide if self._is_sequence_in(schema, name)}
        elif wide:
            # A classifier may have as many classes as these segments have tokens.
            other = _of_another_length(request.rows, names, width)
            again = call(self._batch_of(other, names), other.ids)
            wide &= _as_wide_as(again, 1, int(_lengths(other, names)[0]), self._spec)
            # The second call may have overwritten the arrays of the first.
            made = call(self._batch_of(alike, names), alike.ids)
        offsets = np.arange(len(alike) + 1) * width
        return alike, dict(made) | {
            name: unchecked(made[name].reshape(offsets[-1], *made[name].shape[2:]), [offsets])
            for name in wide
        }

    def _batch_of(self, rows: Block, names: tuple[str, ...]) -> Any:
        """Make a batch in which the sequences with these names, all of one length, are arrays."""
        columns: dict[str, Any] = dict(rows.columns)
        for name in names:
            items = columns[name].items
            columns[name] = items.reshape(len(rows), len(items) // len(rows), *items.shape[1:])
        slicer = batch_slicer(Block(columns, rows.ids), self._spec.framework)
        return slicer(BatchSlice.alone(0, len(rows)))

    def _is_sequence_in(self, schema: Schema, name: str) -> bool:
        fields = (each.fields()[0] for each in self._spec.wanted if each.output == name)
        return isinstance(schema.get(next(fields, name)), Sequence)


def _lengths(rows: Block, names: tuple[str, ...]) -> Array:
    column: Any = rows.columns[names[0]]
    lengths: Array = np.diff(column.offsets)
    return lengths


def _as_wide_as(made: Mapping[str, Any], rows: int, width: int, spec: Spec) -> set[str]:
    """Name the wanted outputs that are arrays whose first axes are of these sizes."""
    names = spec.outputs or made
    return {n for n in names if tuple(getattr(made.get(n), "shape", ()))[:2] == (rows, width)}


def _of_another_length(rows: Block, names: tuple[str, ...], width: int) -> Block:
    """Return a row whose token count is not `width`. If none has, make one from the first."""
    if (others := np.flatnonzero(_lengths(rows, names) != width)).size:
        return rows.take(others[:1])
    indices, first = np.arange(width - 1) if width > 1 else np.zeros(2, np.int64), rows.cut(0, 1)
    columns = {
        name: Nested("sequence", np.array([0, len(indices)]), take(column.items, indices))
        for name, column in first.columns.items()
        if isinstance(column, Nested) and column.kind == "sequence" and len(column.items) == width
    }
    return Block(first.columns | columns, first.ids)
