"""How a task gets the rows of its runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from raydata_feed.columns.block import Block, by_part, gather, join
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.engine.context import Facts
from raydata_feed.engine.operations import apply_all
from raydata_feed.plan.runs import Run, coalesced
from raydata_feed.sources.protocol import Indexed

if TYPE_CHECKING:
    from raydata_feed.engine.tasks import Worker

Taker = Callable[[Array], Block]


@dataclass(frozen=True)
class Gather:
    """The runs that a task takes its rows from. Their blocks are the task's inputs, in order."""

    facts: Facts
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, facts: Facts, runs: Sequence[Run]) -> "Gather":
        bare = (replace(r, blocks=(None,) * len(r.blocks), sizes=None) for r in coalesced(runs))
        return cls(facts, tuple(bare))

    @property
    def epoch(self) -> int:
        return self.runs[0].window.epoch

    @property
    def num_inputs(self) -> int:
        return sum(len(run.blocks) for run in self.runs)

    def places_of(self, rows: Array) -> Array:
        return np.concatenate([run.places_of(np.arange(len(run))) for run in self.runs])[rows]

    def take(self, rows: Array, worker: "Worker", inputs: Sequence[Block]) -> Block:
        sizes = [np.diff(run.offsets) for run in self.runs if run.offsets is not None]
        if len(sizes) < max(len(self.runs), 2) or not len(rows):
            return self._joined(list(self._takers(worker, inputs)), rows)
        # From all blocks at once, which copies each row once in whatever order they are wanted.
        places, parts = by_part(offsets_of(list(map(len, self.runs))), rows)
        firsts, sources = offsets_of([own.sum() for own in sizes]), np.empty_like(rows)
        sources[places] = np.concatenate(
            [firsts[n] + self.runs[n].sources_of(own) for n, own in parts]
        )
        return gather(inputs, offsets_of(np.concatenate(sizes)), sources)

    def finish(self, rows: Array, worker: "Worker", inputs: Sequence[Block]) -> Block:
        """Those rows after all steps of the worker's program. The runs may be of several epochs."""
        if not worker.program.assemble:
            return self.take(rows, worker, inputs)

        def finished(run: Run, take: Taker, rows: Array) -> Block:
            context = worker.context(self.facts, run.window.epoch)
            return apply_all(worker.program.assemble, take(rows), run.places_of(rows), context)[0]

        pairs = zip(self.runs, self._takers(worker, inputs), strict=True)
        return self._joined([partial(finished, *pair) for pair in pairs], rows)

    def pieces(self, at_once: int, worker: "Worker", inputs: Sequence[Block]) -> Iterator[Block]:
        """All rows in order, at most `at_once` at a time."""
        for run, take in zip(self.runs, self._takers(worker, inputs), strict=True):
            for start in range(0, len(run), at_once):
                yield take(np.arange(start, min(start + at_once, len(run))))

    def _joined(self, takers: list[Taker], rows: Array) -> Block:
        if len(takers) == 1:
            return takers[0](rows)
        places, parts = by_part(offsets_of(list(map(len, self.runs))), rows)
        joined = join([takers[number](part) for number, part in parts])
        return joined if (np.diff(places) > 0).all() else joined.take(np.argsort(places))

    def _takers(self, worker: "Worker", inputs: Sequence[Block]) -> Iterator[Taker]:
        first = 0
        for run in self.runs:
            yield partial(_from_run, run, inputs[first : first + len(run.blocks)], worker)
            first += len(run.blocks)


def _from_run(run: Run, blocks: Sequence[Block], worker: "Worker", rows: Array) -> Block:
    if run.maker is not None:
        return run.maker.take(run.sources_of(rows), worker, blocks)  # type: ignore[no-any-return]
    if run.offsets is not None:
        return gather(blocks, run.offsets, run.sources_of(rows))
    recipe = worker.program.recipe
    assert isinstance(recipe.source, Indexed)
    return recipe.source.take(recipe.selection.at(run.sources_of(rows)))
