"""One consumer's side of a scheduler: it asks for blocks, fetches them and counts the wait."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from raydata_feed.engine.collating import Collation
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.hosts import Notices, Supplier
from raydata_feed.engine.jobs import MOST_LOSSES, BlockLostError
from raydata_feed.loading.steps import Step, steps_of
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position


class Reading:
    def __init__(
        self,
        start_host: Callable[[], Supplier],
        share: Share,
        framework: str = "numpy",
        by_device: bool = False,
        timeout: float | None = None,
        collation: Collation | None = None,
    ) -> None:
        self._start_host, self._share, self._framework = start_host, share, framework
        self._by_device, self._timeout, self._collation = by_device, timeout, collation
        self._host: Supplier | None = None
        self._consumer = -1
        self._resting_at: Position | None = None
        """Where that consumer stands, while it is between epochs."""
        self._epoch, self._waited = -1, 0.0
        self._notices = Notices("counted in stats()", stacklevel=5)
        self.stop: int | None = None
        """Where the feed's `take` ends, once that is known."""

    def host(self) -> Supplier:
        if self._host is None:
            self._host = self._start_host()
        return self._host

    def epoch(self, start: Position, repeats: bool, first_step: int = 0) -> Iterator[Step]:
        """The rest of an epoch. With `repeats`, the readers go on into the next one meanwhile."""
        host, position, losses, self._epoch = self.host(), start, 0, start.epoch
        consumer = self._consumer if self._resting_at == start else self._open(start, first_step)
        self._resting_at = None
        try:
            while True:
                try:
                    steps = self._next_block(host, consumer, start.epoch + repeats)
                except BlockLostError:
                    if (losses := losses + 1) > MOST_LOSSES:
                        raise
                    host.forget_results(losses)
                    consumer = self._open(position, first_step)
                    continue
                if steps is None:
                    break
                for step in steps:
                    position, losses = step[2], 0
                    yield step
        except BaseException:  # An error, or a loop that was left early.
            host.leave(consumer)
            raise
        self._resting_at = Position(start.epoch + 1)

    def figures(self) -> dict[str, Any]:
        return {"wait_seconds": self._waited, **figures_of(self._host, self._epoch)}

    def close(self) -> None:
        if self._host is not None:
            self._host.close()

    def _open(self, start: Position, first_step: int) -> int:
        (host := self.host()).leave(self._consumer)
        self._consumer = host.open(
            start, self._share, first_step, self.stop, collation=self._collation
        )
        return self._consumer

    def _next_block(self, host: Supplier, consumer: int, last_epoch: int) -> Iterator[Step] | None:
        began = time.perf_counter()
        try:
            delivery = host.next(consumer, last_epoch, self._timeout)
            report = host.report()
            self.stop = report.stop
            self._notices.pass_on(report)
            if isinstance(delivery, EpochEnd):
                return None
            result = host.fetch(delivery.handle, self._timeout)
        finally:
            self._waited += time.perf_counter() - began
        return steps_of(delivery, result, self._framework, self._by_device)


def figures_of(host: Supplier | None, last_epoch: float = math.inf) -> dict[str, Any]:
    if host is None:
        return dict.fromkeys(("skipped_rows", "reader_deaths", "bytes_ahead", "readers"), 0)
    now, report = host.figures(), host.report()
    skipped = sum(rows for epoch, rows in report.skipped.items() if epoch <= last_epoch)
    return {"skipped_rows": skipped, "reader_deaths": report.deaths, **now, **report.counts}
