"""The driver's side of writing. It has the workers write files, and sees only their receipts."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.hosts import Host
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.prefetch import EpochEnd, PendingResult, Planner
from raydata_feed.scheduler.retry import retrying_lost_blocks
from raydata_feed.scheduler.scheduler import PlannerChain
from raydata_feed.scheduler.stats import Notifier
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import ProbeResult
from raydata_feed.writing.planner import FilePlanner
from raydata_feed.writing.receipts import FileSeries, Receipt
from raydata_feed.writing.tasks import Check, Filler


class FileWriter:
    """It runs a program on a host, to write a series of files or to fetch the blocks."""

    def __init__(
        self,
        host: Host,
        program: Program,
        on_file: Callable[[], None] = lambda: None,
        earlier: Collection[str] = (),
    ) -> None:
        """Take a function to call after each file, and the attempts whose files may be kept."""
        self._host, self._on_file, self._earlier = host, on_file, earlier
        self._program = program
        self._notifier = Notifier("counted", stacklevel=9)

    def probe(self) -> ProbeResult:
        """Run the probe on a worker, and return its result."""
        (probe,) = self._results(PlannerChain(_probe, stop_phase=0, last=None), Position())
        return probe  # type: ignore[no-any-return]

    def finished(self, series: FileSeries, basis: str) -> dict[int, Receipt]:
        """Return the receipts of earlier attempts' undamaged files, by file number.

        The workers read each file in full to check it.
        """
        receipts = [receipt for receipt in series.receipts(self._earlier) if receipt.basis == basis]
        chain = PlannerChain(partial(_checks, series, receipts), stop_phase=0, last=None)
        is_sound = list(self._results(chain, Position())) if receipts else []
        return {r.number: r for r, sound in zip(receipts, is_sound, strict=True) if sound}

    def write(
        self,
        chain: PlannerChain,
        series: FileSeries,
        fill: Filler,
        rows_per_file: int | None,
        basis: str,
        finished: dict[int, Receipt],
        make_bar: Callable[..., Any],
    ) -> list[Receipt]:
        """Write the series, and return the receipts of all its files.

        Reading starts after the `finished` files with which the series begins.
        """
        receipts: list[Receipt] = []
        start = Position()
        while (kept := finished.get(len(receipts))) and kept.start == start:
            receipts.append(kept)
            start = kept.end
        # Slow steps may take minutes to fill a file, so the bar follows them where there are any.
        has_phases = bool(self._program.phases[chain.first_phase : chain.stop_phase])
        with make_bar(initial=sum(receipt.shard.rows for receipt in receipts)) as bar:
            on_made = bar.update if has_phases else _ignore
            chain = replace(
                chain, last=FilePlanner(series, fill, rows_per_file, basis, finished, on_made)
            )

            def attempt() -> Iterator[Receipt]:
                for result in self._results(chain, receipts[-1].end if receipts else Position()):
                    is_kept = isinstance(result, Receipt)
                    yield result if is_kept else self._host.fetch(result[0], None)

            def recover(losses: int) -> None:
                self._host.forget_results(losses)
                bar.update(sum(receipt.shard.rows for receipt in receipts) - bar.n)

            for receipt in retrying_lost_blocks(attempt, recover):
                receipts.append(receipt)
                self._on_file()
                bar.update(0 if has_phases else receipt.shard.rows)
        return receipts

    def blocks(self) -> Iterator[Any]:
        """Yield the blocks of a batched feed's first epoch, fetched to this process."""
        start = Position()

        def attempt() -> Iterator[Any]:
            nonlocal start
            for ready in self._results(PlannerChain(), start):
                block = self._host.fetch(ready.handle, None)
                start = ready.positions()[-1]
                yield block

        return retrying_lost_blocks(attempt, self._host.forget_results)

    def _results(self, chain: PlannerChain, start: Position) -> Iterator[Any]:
        consumer = self._host.open(start, Share(), 0, None, replace(chain, rereads=False))
        try:
            while not isinstance(result := self._host.next(consumer, 0, None), EpochEnd):
                self._notifier.pass_on(self._host.report())
                yield result
            self._notifier.pass_on(self._host.report())
        finally:
            self._host.leave(consumer)


def _ignore(rows: int) -> None:
    pass


def _probe(cursor: Cursor) -> Planner:
    yield from cursor.wait_for_probe()
    yield PendingResult((), lambda: cursor.probe)
    yield EpochEnd(0)


def _checks(series: FileSeries, receipts: list[Receipt], cursor: Cursor) -> Planner:
    for receipt in receipts:
        job = cursor.post(Job(Check(series.folder, receipt.shard), 0, (receipt.number,)))
        yield PendingResult((job,), partial(_is_sound, job))
    yield EpochEnd(0)


def _is_sound(job: Job) -> bool:
    return job.summary.rows > 0
