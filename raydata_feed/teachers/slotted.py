"""Conversion between columns and Propeller's slots, which have no names, sequences or text."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from raydata_feed.columns import types
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.cast import checked_text
from raydata_feed.columns.column import Column, Nested, offsets_of
from raydata_feed.columns.graph_batch import GraphBatch
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.sparse import Sparse
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.teachers.forms import Form
from raydata_feed.teachers.reduction import Reduction
from raydata_feed.teachers.spec import Spec
from raydata_feed.wire.client import Client

MOST_ROWS = 2**20


def answer_slots(
    score: Callable[[Block], Block], spec: Spec, texts: Collection[str], slots: list[Array]
) -> list[Array]:
    """Score the rows in a request's slots, and return the knowledge as the reply's slots."""
    rows = _rows_of(slots, spec, texts)
    try:
        knowledge = score(rows)
    except (KeyError, AttributeError) as error:
        raise SchemaError(
            f"the model raised {error!r}; from slots it gets {list(rows.columns)} (name them with "
            "inputs), and sequences as padded arrays"
        ) from error
    batch = batch_slicer(knowledge, "numpy")(BatchSlice.alone(0, len(knowledge)))
    return [_slot_of(column, name) for name, column in batch.items() if name not in spec.details]


def _rows_of(slots: list[Array], spec: Spec, texts: Collection[str]) -> Block:
    """Return a request's rows. The fields in `texts` come as rows of UTF-8, padded with zeros."""
    names = spec.inputs or [f"slot{number}" for number in range(max(len(slots), 1))]
    if len(slots) != len(names):
        raise SchemaError(f"the request has {len(slots)} slot(s), but {spec} takes {list(names)}")
    shapes = [slot.shape for slot in slots]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0] or shapes[0][0] > MOST_ROWS:
        raise SchemaError(
            f"the slots need one first axis, of at most {MOST_ROWS:,} rows, but have dims {shapes}"
        )
    columns = {
        name: _text_of(slot, name) if name in texts else slot
        for name, slot in zip(names, slots, strict=True)
    }
    return Block(columns, np.arange(shapes[0][0]))


def _slot_of(column: Any, name: str) -> Array:
    if isinstance(column.values if isinstance(column, Ragged) else column, Sparse | GraphBatch):
        raise SchemaError(
            f"field {name!r} is sparse or a graph, which a slot cannot hold; share the teacher "
            "with serve, or turn the field into arrays in a map"
        )
    if isinstance(column, Ragged):
        return column.pad()[0]  # type: ignore[no-any-return]
    if not isinstance(column, list):
        return column  # type: ignore[no-any-return]
    if not all(isinstance(row, str) and not row.endswith("\0") for row in column):
        raise SchemaError(
            f"field {name!r} has bytes, or text that ends with a zero, which a slot cannot hold"
        )
    rows = np.array([row.encode() for row in column], bytes)
    return rows.view(np.uint8).reshape(len(rows), rows.itemsize)


def _text_of(slot: Array, name: str) -> Column:
    if slot.ndim != 2 or slot.dtype != np.uint8:
        raise SchemaError(f"{name!r} is text, so its slot must be UINT8 with a row for each text")
    is_text = np.logical_or.accumulate(slot[:, ::-1] != 0, axis=1)[:, ::-1]
    try:
        return checked_text(Nested("text", offsets_of(is_text.sum(axis=1)), slot[is_text]))
    except Mismatch as mismatch:
        raise SchemaError(f"row {mismatch.row} of {name!r} is not UTF-8") from None


class RemoteModel:
    """The model of `Teacher.remote`, which sends each call to a Propeller server as one request."""

    def __init__(self, address: str, forms: dict[str, list[Form]], timeout: float) -> None:
        self._address, self._forms, self._client = address, forms, Client(address, timeout)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        slots = self._client([_slot_of(column, name) for name, column in batch.items()])
        if len(slots) != len(self._forms):
            raise SchemaError(
                f"the server at {self._address} replied with {len(slots)} slot(s), but outputs= "
                f"names {len(self._forms)}: {list(self._forms)}"
            )
        sent = [column for column in batch.values() if isinstance(column, Ragged)]
        return {
            name: _unpadded(slot, name, sent) if _is_per_token(forms, slot, sent) else slot
            for (name, forms), slot in zip(self._forms.items(), slots, strict=True)
        }


def _is_per_token(forms: list[Form], slot: Array, sent: Sequence[Ragged]) -> bool:
    """Tell whether an output has an item for each token, and so has padding to remove.

    If no sequence was sent, as with the segments of packed rows, no reply has padding.
    """
    kinds = types.Sequence | Reduction if slot.ndim > 2 else types.Sequence
    return bool(sent) and any(isinstance(form, kinds) for form in forms)


def _unpadded(slot: Array, name: str, sent: Sequence[Ragged]) -> Ragged:
    if slot.shape[:2] != (mask := sent[0].pad()[1]).shape:
        raise SchemaError(
            f"output {name!r} is for each token, but its dims {slot.shape} do not begin with the "
            "rows and the padded length of a sequence among the inputs"
        )
    if any(not np.array_equal(other.lengths, sent[0].lengths) for other in sent[1:]):
        raise SchemaError(
            f"output {name!r} is for each token, but the inputs have sequences of different "
            "lengths, so whose tokens they are cannot be told; pad all but one to a fixed length"
        )
    return Ragged.from_padded(slot, mask)
