"""The one loop over rows, which calls users' per-row functions."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count, repeat
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.samples import detached_sample
from raydata_feed.columns.types import Array
from raydata_feed.engine.context import Context
from raydata_feed.errors import SchemaError
from raydata_feed.plan.keys import keys_of
from raydata_feed.steps.draws import Seed
from raydata_feed.steps.protocol import RowCall, RowStep
from raydata_feed.steps.threads import own_turn
from raydata_feed.steps.witness import Witness
from raydata_feed.timing import Spent, meter
from raydata_feed.usercode import blame

T = TypeVar("T")
_Call = tuple[RowStep, RowCall, list[int]]

_AT_ONCE = 512
"""More samples would not stay in the CPU's cache until they are columns again."""
_CHEAP_SECONDS, _CLOCKED_ONE_IN = 25e-6, 64


class RowLoop:
    """Over one block. Each row goes through all the steps before the next one starts."""

    def __init__(
        self, steps: Sequence[tuple[int, RowStep]], block: Block, places: Array, context: Context
    ) -> None:
        self._block, self._ids, self._context = block, block.ids.tolist(), context
        self._places = [place for place, _ in steps]
        drawn_by = context.drawn_by(block.ids, places)
        self._calls: list[_Call] = [
            (
                step,
                step.bind(context.function(step.code, place)),
                keys_of(context.key(place, step.seed), drawn_by).tolist(),
            )
            for place, step in steps
        ]
        # A function may return the same dict or array each time, filled anew.
        self._may_reuse = any(step.rewrites and step.code for _, step in steps)
        self._skipped: list[str] = []

    def run(self, slot: int, label: str, finish: Callable[[list[Sample], Array], T]) -> list[T]:
        """`finish` gets some hundred samples at a time, and which of the block's rows they are."""
        context, rows = self._context, len(self._ids)
        draws, history = context.draws(slot, eager=False), context.memory.row_seconds
        # Clocks would slow cheap functions down, so for those a sample divides the time.
        is_cheap = history.get(slot, 1.0) < _CHEAP_SECONDS * len(self._calls)
        clocked_rows = (rows // _CLOCKED_ONE_IN + 1 if is_cheap else rows) * (len(self._calls) > 1)

        def work(seed: Seed) -> list[T]:
            self._skipped = []
            plans = chain(repeat(clocked, clocked_rows), repeat(self._calls))
            finished = []
            for start in range(0, max(rows, 1), _AT_ONCE):
                some = range(start, min(start + _AT_ONCE, rows))
                if draws.is_seeding:
                    finished.append(finish(*self._seeded(some, plans, seed)))
                else:
                    finished.append(finish(*self._some(some, plans, None)))
            return finished

        began = perf_counter()
        with own_turn(), meter().split(label) as spent:
            clocked = [(s, _clocked(call, s.label, spent), keys) for s, call, keys in self._calls]
            finished = draws.run(work)
        history[slot] = (perf_counter() - began) / max(rows, 1)
        context.skipped += self._skipped
        for place, (step, _, _) in zip(self._places, self._calls, strict=True):
            context.count_call(place, step.label)
        return finished

    def _seeded(self, some: range, plans: Any, seed: Seed) -> tuple[list[Sample], Array]:
        """Run `_some` for code that uses a global generator, and find out which step draws."""
        context = self._context
        witness = Witness(seed, sum(map(context.calls_to_note, self._places)))
        made, rows = self._some(some, plans, witness if witness.is_needed else seed)
        if not (notes := witness.notes()):
            return made, rows
        by_row, skipped = dict(zip(rows.tolist(), made, strict=True)), list(self._skipped)
        who = " or ".join(str(step) for step, _, _ in self._calls)
        for row in some:
            places = {keys[row]: p for p, (*_, keys) in zip(self._places, self._calls, strict=True)}
            own = {key: notes[key] for key in places if key in notes}
            if own and (not witness.is_alone or any(places[k] in context.refusals for k in own)):
                own = witness.confirm(own, by_row.get(row), partial(self._one, row), who)
            for key in own:
                context.drew(places[key])
        self._skipped = skipped
        return made, rows

    def _one(self, row: int, seed: Seed) -> Sample | None:
        return next(iter(self._some(range(row, row + 1), [self._calls], seed)[0]), None)

    def _some(self, some: range, plans: Any, seed: Seed | None) -> tuple[list[Sample], Array]:
        ids, may_reuse, made, dropped = self._ids, self._may_reuse, [], []
        start, stop = some.start, some.stop
        sample: Any
        for row, sample, plan in zip(count(start), self._block.cut(start, stop).samples(), plans):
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
                made.append(detached_sample(sample) if may_reuse else sample)
        rows = np.arange(start, stop)
        return made, np.delete(rows, dropped) if dropped else rows


def _clocked(call: RowCall, label: str, spent: Spent) -> RowCall:
    def clocked(sample: Sample, row_id: int, key: int) -> Sample | None:
        began = perf_counter()
        try:
            return call(sample, row_id, key)
        finally:
            spent.seconds[label] += perf_counter() - began

    return clocked
