"""One consumer's side of a scheduler: it asks for blocks, fetches them and counts the wait."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from raydata_feed.engine.collating import Collation
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.hosts import InlineHost, Supplier
from raydata_feed.engine.jobs import MOST_LOSSES, BlockLostError
from raydata_feed.engine.ledger import Notices, Report
from raydata_feed.loading.cutting import EarlyCutter
from raydata_feed.loading.figures import loader_figures
from raydata_feed.loading.steps import Step, steps_of
from raydata_feed.loading.tally import BLOCKS, Tally
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.timing import TRANSFER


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
        self._epoch = -1
        self._is_fetching = False
        self._cutter = EarlyCutter()
        self.tally, self.report, self.closed = Tally(), Report(), threading.Event()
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
                    self.tally.lost_blocks += 1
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

    def figures(self, fresh: bool = False) -> dict[str, Any]:
        """Unless they are `fresh`, any thread may ask."""
        if fresh and self._host:
            self.report = self._host.report(fresh=True)
        return loader_figures(self.tally, self.report, self._epoch)

    def activity(self) -> str:
        """What a consumer that waits is waiting for."""
        if self._host is None:
            return "Ray is starting, or the service is not there yet"
        if self._is_fetching:
            return "a finished block is on its way to this process"
        who = "this process is" if isinstance(self._host, InlineHost) else "the readers are"
        return f"{who} {self._host.activity()}"

    def close(self) -> None:
        self.closed.set()
        self._cutter.close()
        if self._host is not None:
            self._host.close()

    def _open(self, start: Position, first_step: int) -> int:
        (host := self.host()).leave(self._consumer)
        self._consumer = host.open(
            start, self._share, first_step, self.stop, collation=self._collation
        )
        return self._consumer

    def _next_block(self, host: Supplier, consumer: int, last_epoch: int) -> Iterator[Step] | None:
        tally = self.tally
        with tally.timed(BLOCKS):
            delivery = host.next(consumer, last_epoch, self._timeout)
            self.report = host.report()
        self.stop = self.report.stop
        self._notices.pass_on(self.report)
        if isinstance(delivery, EpochEnd):
            return None
        self._is_fetching = True
        try:
            with tally.timed(TRANSFER):
                result = host.fetch(delivery.handle, self._timeout)
        finally:
            self._is_fetching = False
        tally.fetched_rows += len(result.ids)
        tally.fetched_bytes += delivery.nbytes
        steps = steps_of(delivery, result, self._framework, self._by_device)
        return self._cutter.ahead_of(steps) if self.report.readers else steps
