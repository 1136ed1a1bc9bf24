"""The task of a phase that expands rows."""

from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_feed.worker.context import Context
from raydata_feed.worker.expansion import ExpandOperation, OpenRow, Piece
from raydata_feed.worker.operations import apply_all
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.tasks import Transform, summary_of
from raydata_feed.worker.worker import Summary, Worker

_MOST_OPEN = 4


@dataclass(frozen=True, eq=False)
class Expand(Transform):
    """It makes one piece of what becomes of a run's rows, and its summary tells how far it came.

    A worker keeps the iterator of an unfinished row open for the next task, but only as a cache.
    """

    given: int = 0
    """If it is not 0, the run has one row, of which earlier tasks have returned this many rows."""

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        run, context = self.gather.runs[0], worker.context(self.gather.probe, self.gather.epoch)
        selects, operation, cutoffs = worker.program.phases[self.phase].around_expansion()
        indices, input_bytes = np.arange(len(run)), 0
        places = run.places_of(indices)
        opened: OrderedDict[Any, OpenRow] = worker.cache.instances.setdefault(
            ("open rows", operation.schema_key), OrderedDict()
        )
        if row := opened.pop((run.window, places[0], self.given), None):
            piece = operation.next_piece(row, context)
        else:
            rows = Rows.of_run(self.gather.take(indices, worker, inputs), run, indices)
            input_bytes = rows.block.nbytes
            piece = self._piece(operation, apply_all(selects, rows, context), context)
        rows = apply_all(cutoffs, operation.rows_of(piece, places, context), context)
        if len(rows) < len(piece.samples):
            is_kept = np.isin(piece.draw_numbers, context.draw_numbers(rows))
            piece = piece.only(np.flatnonzero(is_kept))
            piece = piece if is_kept[-1] else replace(piece, open_row=None)
        summary = summary_of(rows.block, context, input_bytes=input_bytes, places=rows.places)
        summary.siblings, summary.draw_numbers = piece.siblings, piece.draw_numbers
        summary.sizes = np.stack([piece.siblings == 0, piece.sizes])
        summary.used, summary.ended = piece.used, piece.open_row is None
        if row := piece.open_row:
            opened[run.window, places[piece.used - 1], row.given] = row
            if len(opened) > _MOST_OPEN:
                opened.popitem(last=False)
        return rows.block, summary

    def _piece(self, operation: ExpandOperation, rows: Rows, context: Context) -> Piece:
        piece = operation.first_piece(rows, context)
        while self.given and piece.open_row and piece.open_row.given <= self.given:
            piece = operation.next_piece(piece.open_row, context)
        return piece.only(np.flatnonzero(piece.siblings >= self.given)) if self.given else piece
