"""The driver's side of writing: it runs the rows into a series of files, and sees only receipts."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from raydata_feed.engine.context import Facts
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.flow import Cutter, EpochEnd, Pending
from raydata_feed.engine.hosts import Host
from raydata_feed.engine.jobs import MOST_LOSSES, BlockLostError, Job
from raydata_feed.engine.ledger import Notices
from raydata_feed.engine.scheduler import Route
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.writing.cutting import FileCutter
from raydata_feed.writing.receipts import Receipt, Series
from raydata_feed.writing.tasks import Check, Filler


class Passes:
    def __init__(
        self, host: Host, on_file: Callable[[], None] = lambda: None, earlier: Collection[str] = ()
    ) -> None:
        """`on_file` runs after each file. `earlier` are the attempts whose files may be kept."""
        self._host, self._on_file, self._earlier = host, on_file, earlier
        self._notices = Notices("counted", stacklevel=7)

    def facts(self) -> Facts:
        (facts,) = self._results(Route(_probe, stop_stage=0, last=None), Position())
        return facts  # type: ignore[no-any-return]

    def finished(self, series: Series, basis: str) -> dict[int, Receipt]:
        """The sound files of earlier attempts, by number. The workers read them through."""
        receipts = [receipt for receipt in series.receipts(self._earlier) if receipt.basis == basis]
        route = Route(partial(_checks, series, receipts), stop_stage=0, last=None)
        is_sound = list(self._results(route, Position())) if receipts else []
        return {r.start.step: r for r, sound in zip(receipts, is_sound, strict=True) if sound}

    def write(
        self,
        route: Route,
        series: Series,
        fill: Filler,
        rows_per_file: int | None,
        basis: str,
        finished: dict[int, Receipt],
        make_bar: Callable[..., Any],
    ) -> list[Receipt]:
        """Reading starts after the finished files with which the series begins."""
        receipts: list[Receipt] = []
        start, losses = Position(), 0
        while (kept := finished.get(len(receipts))) and kept.start == start:
            receipts.append(kept)
            start = kept.end
        # Slow steps may take minutes to fill a file, so the bar follows them where there are any.
        is_staged = bool(
            self._host.scheduler.common.program.stages[route.first_stage : route.stop_stage]
        )
        with make_bar(initial=sum(receipt.shard.rows for receipt in receipts)) as bar:
            on_made = bar.update if is_staged else _ignore
            route = replace(
                route, last=FileCutter(series, fill, rows_per_file, basis, finished, on_made)
            )
            while True:
                try:
                    for result in self._results(route, start):
                        is_kept = isinstance(result, Receipt)
                        receipts.append(result if is_kept else self._host.fetch(result[0], None))
                        start, losses = receipts[-1].end, 0
                        self._on_file()
                        bar.update(0 if is_staged else receipts[-1].shard.rows)
                    return receipts
                except BlockLostError as error:
                    self._recover(error, losses := losses + 1)
                    bar.update(sum(receipt.shard.rows for receipt in receipts) - bar.n)

    def blocks(self) -> Iterator[Any]:
        """Those of a batched feed's first epoch, fetched."""
        start, losses = Position(), 0
        while True:
            try:
                for delivery in self._results(Route(), start):
                    block = self._host.fetch(delivery.handle, None)
                    start, losses = delivery.positions()[-1], 0
                    yield block
                return
            except BlockLostError as error:
                self._recover(error, losses := losses + 1)

    def _recover(self, error: BlockLostError, losses: int) -> None:
        if losses > MOST_LOSSES:
            raise error
        self._host.forget_results(losses)

    def _results(self, route: Route, start: Position) -> Iterator[Any]:
        consumer = self._host.open(start, Share(), 0, None, replace(route, rereads=False))
        try:
            while not isinstance(result := self._host.next(consumer, 0, None), EpochEnd):
                self._notices.pass_on(self._host.report())
                yield result
            self._notices.pass_on(self._host.report())
        finally:
            self._host.leave(consumer)


def _ignore(rows: int) -> None:
    pass


def _probe(cursor: Cursor) -> Cutter:
    yield from cursor.probe()
    yield Pending((), lambda: cursor.facts)
    yield EpochEnd(0)


def _checks(series: Series, receipts: list[Receipt], cursor: Cursor) -> Cutter:
    for receipt in receipts:
        job = cursor.post(
            Job(Check(series.folder, receipt.shard), priority=(0, receipt.start.step))
        )
        yield Pending((job,), partial(_is_sound, job))
    yield EpochEnd(0)


def _is_sound(job: Job) -> bool:
    return job.summary.rows > 0
