"""The one loop over rows, which calls users' per-row functions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, count, repeat
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from raydata_feed.columns.fit import Sample
from raydata_feed.columns.samples import detached, detached_sample
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.plan.keys import keys_of
from raydata_feed.primitives.timing import Spent, meter
from raydata_feed.steps.protocol import RowCall, RowStep
from raydata_feed.usercode.draw_detector import DrawDetector
from raydata_feed.usercode.function import blame
from raydata_feed.usercode.seeding import Seed
from raydata_feed.usercode.threads import own_turn
from raydata_feed.worker.column_writer import ColumnWriter
from raydata_feed.worker.context import Context
from raydata_feed.worker.placed_rows import Rows

T = TypeVar("T")
_Call = tuple[RowStep, RowCall, list[int]]

_AT_ONCE = 512
"""More samples would not stay in the CPU's cache until they are columns again."""
_CACHED_BYTES = 2**19
"""About this much for each column is copied out for the functions at a time."""
_CHEAP_SECONDS, _CLOCKED_ONE_IN = 25e-6, 64


class RowLoop:
    """A loop over one block, in which each row passes all the steps before the next one starts."""

    def __init__(
        self,
        steps: Sequence[tuple[int, RowStep]],
        rows: Rows,
        context: Context,
        writer: ColumnWriter | None = None,
    ) -> None:
        """`steps` has each step with its code index. Only the last may expand rows.

        Each sample that comes out is added to the `writer`.
        """
        self._writer = writer
        self._block, self._ids, self._context = rows.block, rows.block.ids.tolist(), context
        room = _CACHED_BYTES * max(len(rows.block.columns), 1)
        nbytes = sum(column.nbytes for column in rows.block.columns.values())
        self._inputs_at_once = max(room * len(rows) // (nbytes + rows.block.ids.nbytes + 1), 1)
        self._code_indices = [index for index, _ in steps]
        numbers = context.draw_numbers(rows)
        self._calls: list[_Call] = [
            (
                step,
                step.bind_for(context.function(step.code, index), self._ids),
                keys_of(context.key(index, step.seed), numbers).tolist(),
            )
            for index, step in steps
        ]
        # A function may return the same dict or array each time, filled anew.
        self._may_reuse = any(step.rewrites and step.code for _, step in steps)
        self._expands = steps[-1][1].expands
        self._skipped: list[str] = []

    def run(self, site: int, label: str, finish: Callable[[list[Sample], Array], T]) -> list[T]:
        """Run the loop, and return what `finish` makes of each few hundred samples.

        `finish` also gets the row of the block from which each sample was made. `site` tells this
        chain of steps from the program's others.
        """
        context, rows = self._context, len(self._ids)
        seeder, history = context.seeder(site, eager=False), context.cache.row_seconds
        # Clocks would slow cheap functions down, so for those a sample divides the time.
        is_cheap = history.get(site, 1.0) < _CHEAP_SECONDS * len(self._calls)
        clocked_rows = (rows // _CLOCKED_ONE_IN + 1 if is_cheap else rows) * (len(self._calls) > 1)

        def work(seed: Seed) -> list[T]:
            self._skipped = []
            if self._writer:
                self._writer.restart()
            plans = chain(repeat(clocked, clocked_rows), repeat(self._calls))
            finished = []
            for start in range(0, max(rows, 1), _AT_ONCE):
                some = range(start, min(start + _AT_ONCE, rows))
                if seeder.is_seeding:
                    made = self._seeded(some, plans, seed)
                else:
                    made = self._some(some, plans, None)
                finished.append(finish(*(_flattened(*made) if self._expands else made)))
                del made  # The next samples then reuse this memory, which is in the CPU's cache.
            return finished

        began = perf_counter()
        with own_turn(), meter().split(label) as spent:
            clocked = [(s, _clocked(call, s.label, spent), keys) for s, call, keys in self._calls]
            finished = seeder.run(work)
        history[site] = (perf_counter() - began) / max(rows, 1)
        context.skipped += self._skipped
        for index, (step, _, _) in zip(self._code_indices, self._calls, strict=True):
            context.count_call(index, step.label)
        return finished

    def _seeded(self, some: range, plans: Any, seed: Seed) -> tuple[list[Sample], Array]:
        """Run `_some` for code that uses a global generator, and find out which step draws."""
        context, forbidden = self._context, self._context.rules.forbidden
        detector = DrawDetector(seed, sum(map(context.calls_to_check, self._code_indices)))
        made, rows = self._some(some, plans, detector if detector.is_needed else seed)
        if not (notes := detector.notes()):
            return made, rows
        by_row, skipped = dict(zip(rows.tolist(), made, strict=True)), list(self._skipped)
        who = " or ".join(str(step) for step, _, _ in self._calls)
        for row in some:
            pairs = zip(self._code_indices, self._calls, strict=True)
            indices = {keys[row]: index for index, (*_, keys) in pairs}
            own = {key: notes[key] for key in indices if key in notes}
            result, again = by_row.get(row), partial(self._one, row)
            if own and (not detector.is_alone or any(indices[key] in forbidden for key in own)):
                own = detector.confirm(own, result, again, who)
            for key, states in own.items():
                if (index := indices[key]) in forbidden:
                    use = detector.use_of_seed({key: states}, result, again)
                    if context.is_harmless(index, use, detector):
                        continue
                context.note_draw(index)
        self._skipped = skipped
        return made, rows

    def _one(self, row: int, seed: Seed) -> Sample | None:
        writer, self._writer = self._writer, self._writer and self._writer.spare()
        try:
            return next(iter(self._some(range(row, row + 1), [self._calls], seed)[0]), None)
        finally:
            self._writer = writer

    def _inputs(self, start: int, stop: int) -> Iterator[Sample]:
        """Return the samples of these rows. Large ones are made just before they are used."""
        block, at_once = self._block, self._inputs_at_once
        parts = (block.cut(at, min(at + at_once, stop)) for at in range(start, stop, at_once))
        return chain.from_iterable(part.samples() for part in parts)

    def _some(self, some: range, plans: Any, seed: Seed | None) -> tuple[list[Sample], Array]:
        ids, may_reuse, made, dropped = self._ids, self._may_reuse, [], []
        start, stop = some.start, some.stop
        copy: Callable[[Any], Any] = detached if self._expands else detached_sample
        if self._writer:
            copy, may_reuse = self._writer.add_sample, True
        sample: Any
        for row, sample, plan in zip(count(start), self._inputs(start, stop), plans):
            for step, call, keys in plan:
                if seed:
                    seed(keys[row])
                try:
                    sample = call(sample, ids[row], keys[row])
                except Exception as error:
                    if not step.skips_errors or isinstance(error, SchemaError):
                        blame(error, step, self._context.source.name_row(ids[row]))
                        raise
                    self._skipped.append(f"{step} raised {repr(error)[:200]} on row {ids[row]}")
                    sample = None
                if sample is None:
                    dropped.append(row - start)
                    break
            else:
                made.append(copy(sample) if may_reuse else sample)
        rows = np.arange(start, stop)
        return made, np.delete(rows, dropped) if dropped else rows


def _flattened(lists: list[Any], rows: Array) -> tuple[list[Sample], Array]:
    """Return the samples in these lists, and the row of each, given the row of each list."""
    return list(chain.from_iterable(lists)), rows.repeat(list(map(len, lists)))


def _clocked(call: RowCall, label: str, spent: Spent) -> RowCall:
    def clocked(sample: Sample, row_id: int, key: int) -> Any:
        began = perf_counter()
        try:
            return call(sample, row_id, key)
        finally:
            spent.seconds[label] += perf_counter() - began

    return clocked
