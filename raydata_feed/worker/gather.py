"""How a task gets the rows that its planner has chosen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from raydata_feed.columns.block import Block, by_part, gather, join
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.plan.runs import Run, coalesced, draw_numbers_of
from raydata_feed.sources.protocol import Indexed
from raydata_feed.worker.context import ProbeResult
from raydata_feed.worker.operations import Operation, RowOperation, apply_all
from raydata_feed.worker.picked_rows import large_fields, pick
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.worker import Worker

Taker = Callable[[Array], Block]
"""It returns the rows of one run that have these indices."""


@dataclass(frozen=True)
class Gather:
    """The runs from which a task takes its rows. Their blocks are the task's inputs, in order.

    The methods take `indices` into the rows of all its runs, joined.
    """

    probe: ProbeResult
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, probe: ProbeResult, runs: Sequence[Run]) -> "Gather":
        """Return a gather of these runs, without what only the scheduler needs of them."""
        bare = (replace(r, blocks=(None,) * len(r.blocks), sizes=None) for r in coalesced(runs))
        return cls(probe, tuple(bare))

    @property
    def epoch(self) -> int:
        return self.runs[0].window.epoch

    @property
    def num_inputs(self) -> int:
        return sum(len(run.blocks) for run in self.runs)

    def placed(self, block: Block, indices: Array) -> Rows:
        """Return the block that `take` gave for these indices, with the places of its rows."""
        places = np.concatenate([run.places_of(np.arange(len(run))) for run in self.runs])
        numbers = draw_numbers_of(self.runs)
        return Rows(block, places[indices], None if numbers is None else numbers[indices])

    def take(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        """Return those rows, in that order."""
        if len(self.runs) < 2 or not (self._is_loaded and len(indices)):
            return self._joined(list(self._takers(worker, inputs)), indices)
        # A gather from all blocks at once copies each row once, in whatever order they are wanted.
        return gather(inputs, *self._located(indices))

    def take_for(
        self, steps: Sequence[Operation], indices: Array, worker: Worker, inputs: Sequence[Block]
    ) -> Block:
        """Return those rows for these operations only. The result may be a `PickedBlock`."""
        first, recipe, run = next(iter(steps), None), worker.program.recipe, self.runs[0]
        if isinstance(first, RowOperation) and first.output != "input" and len(indices):
            if self._is_loaded:
                return pick(inputs[: self.num_inputs], *self._located(indices))
            columns = recipe.source.columns if recipe.source.only_copies else None
            is_direct = len(self.runs) == 1 and run.offsets is None and run.builder is None
            if is_direct and columns and large_fields([columns]):
                whole = Block(columns, np.arange(len(next(iter(columns.values())))))
                ids = recipe.selection.at(run.stored_indices(indices))
                return pick([whole], offsets_of([len(whole)]), ids)
        return self.take(indices, worker, inputs)

    @property
    def _is_loaded(self) -> bool:
        """Whether all rows lie in the inputs as they are."""
        return all(run.offsets is not None and run.builder is None for run in self.runs)

    def _located(self, indices: Array) -> tuple[Array, Array]:
        """Return the offsets of the inputs in their join, and where those rows are in it."""
        if len(self.runs) == 1:
            return cast(Array, self.runs[0].offsets), self.runs[0].stored_indices(indices)
        sizes = [np.diff(cast(Array, run.offsets)) for run in self.runs]
        return offsets_of(np.concatenate(sizes)), self.stored_indices(indices)

    def stored_indices(self, indices: Array) -> Array:
        """Return where those rows are in all the inputs joined, or among the selected rows."""
        runs, stored = self.runs, np.empty_like(indices)
        firsts = offsets_of([0 if run.offsets is None else run.offsets[-1] for run in runs])
        targets, parts = by_part(offsets_of(list(map(len, runs))), indices)
        stored[targets] = np.concatenate(
            [firsts[n] + runs[n].stored_indices(own) for n, own in parts]
        )
        return stored

    def finish(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        """Return those rows after the program's last step. The runs may be of several epochs."""
        if not worker.program.assemble:
            return self.take(indices, worker, inputs)

        def finished(run: Run, take: Taker, indices: Array) -> Block:
            context = worker.context(self.probe, run.window.epoch)
            rows = Rows.of_run(take(indices), run, indices)
            return apply_all(worker.program.assemble, rows, context).block

        pairs = zip(self.runs, self._takers(worker, inputs), strict=True)
        return self._joined([partial(finished, *pair) for pair in pairs], indices)

    def pieces(self, at_once: int, worker: Worker, inputs: Sequence[Block]) -> Iterator[Block]:
        """Yield all rows in order, at most `at_once` at a time."""
        for run, take in zip(self.runs, self._takers(worker, inputs), strict=True):
            for start in range(0, len(run), at_once):
                yield take(np.arange(start, min(start + at_once, len(run))))

    def _joined(self, takers: list[Taker], indices: Array) -> Block:
        if len(takers) == 1:
            return takers[0](indices)
        targets, parts = by_part(offsets_of(list(map(len, self.runs))), indices)
        joined = join([takers[number](part) for number, part in parts])
        return joined if (np.diff(targets) > 0).all() else joined.take(np.argsort(targets))

    def _takers(self, worker: Worker, inputs: Sequence[Block]) -> Iterator[Taker]:
        first = 0
        for run in self.runs:
            yield partial(_from_run, run, inputs[first : first + len(run.blocks)], worker)
            first += len(run.blocks)


def _from_run(run: Run, blocks: Sequence[Block], worker: Worker, indices: Array) -> Block:
    sources, recipe = run.stored_indices(indices), worker.program.recipe
    if run.builder is not None:
        return cast(Block, run.builder.take(sources, worker, blocks))
    if run.offsets is not None:
        return gather(blocks, run.offsets, sources)
    return cast(Indexed, recipe.source).take(recipe.selection.at(sources))
