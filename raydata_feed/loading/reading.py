"""One consumer's side of a scheduler: it asks for blocks, fetches them and counts the wait."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.hosts import Host, Notices
from raydata_feed.engine.jobs import MOST_LOSSES, BlockLostError
from raydata_feed.loading.steps import Step, steps_of
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position


class Reading:
    def __init__(
        self,
        start_host: Callable[[], Host],
        share: Share,
        framework: str = "numpy",
        by_device: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._start_host, self._share, self._framework = start_host, share, framework
        self._by_device, self._timeout = by_device, timeout
        self._host: Host | None = None
        self._consumer = -1
        self._resting_at: Position | None = None
        """Where that consumer stands, while it is between epochs."""
        self._epoch, self._waited = -1, 0.0
        self._notices = Notices("counted in stats()", stacklevel=5)
        self.stop: int | None = None
        """Where the feed's `take` ends, once that is known."""

    def epoch(self, start: Position, repeats: bool, first_step: int = 0) -> Iterator[Step]:
        """The rest of an epoch. With `repeats`, the readers go on into the next one meanwhile."""
        if self._host is None:
            self._host = self._start_host()
        host, position, losses, self._epoch = self._host, start, 0, start.epoch
        consumer = self._consumer if self._resting_at == start else self._open(start, first_step)
        self._resting_at = None
        try:
            while True:
                try:
                    steps = self._next_block(host, consumer, start.epoch + repeats)
                except BlockLostError:
                    if (losses := losses + 1) > MOST_LOSSES:
                        raise
                    host.forget_results()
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
        report = self._host.report() if self._host else None
        skipped = report.skipped.items() if report else ()
        return {
            "wait_seconds": self._waited,
            "skipped_rows": sum(rows for epoch, rows in skipped if epoch <= self._epoch),
            "reader_deaths": report.deaths if report else 0,
            "bytes_ahead": self._host.bytes_ahead() if self._host else 0,
            **(report.counts if report else {}),
        }

    def close(self) -> None:
        if self._host is not None:
            self._host.close()

    def _open(self, start: Position, first_step: int) -> int:
        assert self._host is not None
        self._host.leave(self._consumer)
        self._consumer = self._host.open(start, self._share, first_step, self.stop)
        return self._consumer

    def _next_block(self, host: Host, consumer: int, last_epoch: int) -> Iterator[Step] | None:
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
