"""A call of a teacher on a batch that comes from no feed, as `teacher(batch)` and `submit` make."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, take
from raydata_feed.columns.fit import as_columns, fit_inferred
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.errors import TeacherError
from raydata_feed.teachers.backend import Ask, TeacherBackend
from raydata_feed.teachers.calls import listed_rows
from raydata_feed.teachers.host_copies import HostCopies, is_on_cuda
from raydata_feed.teachers.knowledge import details_of, without_details
from raydata_feed.teachers.packed import Segments, layout_of
from raydata_feed.teachers.packing_signs import SIGNS, checked_packed


class DirectCall:
    """The fields of a batch that a teacher needs, and the way from them to its outputs."""

    def __init__(self, backend: TeacherBackend, batch: Any, packed: Any) -> None:
        self._backend, self._packed, spec = backend, checked_packed(packed), backend.spec
        self._ids, self._copies = getattr(batch, "row_ids", None), HostCopies()
        if not isinstance(batch, Mapping):
            batch = as_columns(batch, "the batch")
        spec.require_inputs(batch, "the batch")
        names = [*(spec.inputs or batch), *(name for name in SIGNS if name in batch)]
        self._given = {name: batch[name] for name in names}

    def copy_inputs(self) -> None:
        """Let go of the caller's values, so that the caller may change them before `run`."""
        given, self._given = self._given, {}
        for name, values in given.items():
            if is_on_cuda(values):
                self._given[name] = self._copies.of(values)
            else:
                columns = _columns_of({name: values})
                self._given |= {n: take(c, np.arange(len(c))) for n, c in columns.items()}
        self._ids = None if self._ids is None else self._copies.of(self._ids)
        self._copies.record()

    def run(self, ask: Ask | None = None) -> Batch:
        """Return the teacher's outputs. `ask` takes the place of the backend's own."""
        self._copies.wait()
        spec, columns, ids = self._backend.spec, _columns_of(self._given), self._ids
        rows = len(next(iter(columns.values())))
        ids = as_array(ids) if ids is not None and len(ids) == rows else np.arange(rows)
        try:
            knowledge = self._knowledge_of(Block(columns, ids), ask)
        except (TeacherError, TimeoutError) as error:
            error.add_note(f"{spec} was called on a batch with {listed_rows(ids)}.")
            raise
        outputs = Block(without_details(spec, knowledge), ids)
        made = batch_slicer(outputs, spec.framework)(BatchSlice.alone(0, rows))
        made.details = details_of(spec, knowledge, rows)
        made.teachers = spec.labels()
        return made  # type: ignore[no-any-return]

    def _knowledge_of(self, block: Block, ask: Ask | None) -> Columns:
        backend, spec = self._backend, self._backend.spec
        if layout := layout_of(block, spec, "the batch", None, self._packed)[0]:
            segments = Segments(block, layout, spec)
            scored = backend.score(segments.rows(), ask, arrays=layout.arrays)
            return segments.packed(scored.columns, segments.per_token(scored.columns))
        return backend.score(spec.sees(block, "the batch"), ask).columns


def _columns_of(given: Mapping[str, Any]) -> Columns:
    return fit_inferred(as_columns(given, "the batch"), "the batch", "row {}".format)
