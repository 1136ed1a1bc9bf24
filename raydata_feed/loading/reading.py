"""One consumer's side of a scheduler: it asks for blocks, fetches them and counts the wait."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.hosts import Host, InlineHost, ThreadHost
from raydata_feed.engine.jobs import BlockLostError
from raydata_feed.errors import FeedWarning
from raydata_feed.loading.steps import Step, steps_of
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.shipping import Shipment
from raydata_feed.steps.protocol import READERS

_MOST_LOSSES = 3
_log = logging.getLogger("raydata_feed")


def host_starter(
    program: Program, readers: int | None, reader_cpus: float | None, budget: int
) -> Callable[[], Host]:
    """What cannot be pickled fails here. Ray is imported and started only by the result."""
    if readers == 0:
        return lambda: InlineHost(program, budget)
    shipment = Shipment.of(program, f"the feed of {program.recipe.source}")

    def start() -> Host:
        from raydata_feed.runtime.pool import ActorPool

        def pools(wake: Callable[[], None]) -> dict[str, ActorPool]:
            return {READERS: ActorPool(shipment, readers, reader_cpus, wake)}

        return ThreadHost(program, pools, budget)

    return start


class Reading:
    def __init__(
        self, start_host: Callable[[], Host], share: Share, by_device: bool, timeout: float | None
    ) -> None:
        self._start_host, self._share = start_host, share
        self._by_device, self._timeout = by_device, timeout
        self._host: Host | None = None
        self._cursor: Cursor | None = None
        self._resting_at: Position | None = None
        """Where the open cursor stands, while it is between epochs."""
        self._epoch, self._has_logged_skip = -1, False
        self._waited = 0.0
        self.stop: int | None = None
        """Where the feed's `take` ends, once that is known."""

    def epoch(self, start: Position, repeats: bool, first_step: int = 0) -> Iterator[Step]:
        """The rest of an epoch. With `repeats`, the readers go on into the next one meanwhile."""
        if self._host is None:
            self._host = self._start_host()
        host, position, losses, self._epoch = self._host, start, 0, start.epoch
        cursor = self._cursor
        if cursor is None or cursor.closed or self._resting_at != start:
            cursor = self._open(host, start, first_step)
        self._resting_at, is_whole = None, False
        try:
            while not is_whole:
                cursor.last_epoch = start.epoch + repeats
                try:
                    steps = self._next_block(host, cursor)
                except BlockLostError:
                    if (losses := losses + 1) > _MOST_LOSSES:
                        raise
                    with host.lock:
                        host.scheduler.board.forget_results()
                    cursor = self._open(host, position, first_step)
                    continue
                is_whole = steps is None
                for step in steps or ():
                    position, losses = step[2], 0
                    yield step
            self._resting_at = Position(start.epoch + 1)
        finally:
            cursor.closed = cursor.closed or not is_whole

    def figures(self) -> dict[str, Any]:
        figures = {
            "wait_seconds": self._waited,
            "skipped_rows": 0,
            "reader_deaths": 0,
            "bytes_ahead": 0,
        }
        if self._host is not None:
            with self._host.lock:
                scheduler = self._host.scheduler
                skipped = scheduler.board.skipped.items()
                figures["skipped_rows"] = sum(
                    rows for epoch, rows in skipped if epoch <= self._epoch
                )
                figures["reader_deaths"] = scheduler.board.deaths
                figures["bytes_ahead"] = scheduler.nbytes
        return figures

    def close(self) -> None:
        if self._host is not None:
            self._host.close()

    def _open(self, host: Host, start: Position, first_step: int) -> Cursor:
        with host.lock:
            if self._cursor is not None:
                self._cursor.closed = True
            if host.scheduler.common.stop is None:
                host.scheduler.common.stop = self.stop
            self._cursor = host.scheduler.open(start, self._share, first_step)
            return self._cursor

    def _next_block(self, host: Host, cursor: Cursor) -> Iterator[Step] | None:
        began, scheduler = time.perf_counter(), host.scheduler
        try:
            delivery = host.next(cursor, self._timeout)
            self._report(host)
            if isinstance(delivery, EpochEnd):
                return None
            result = scheduler.board.pools[READERS].fetch(delivery.handle)
        finally:
            self._waited += time.perf_counter() - began
        return steps_of(delivery, result, scheduler.common.program.framework, self._by_device)

    def _report(self, host: Host) -> None:
        """Pass on, from the consumer's own thread, what the scheduler has learnt."""
        common = host.scheduler.common
        self.stop = common.stop if common.program.recipe.limits else None
        for text, was_told in list(common.warnings.items()):
            if not was_told:
                common.warnings[text] = True
                warnings.warn(text, FeedWarning, stacklevel=5)
        if common.board.first_skip and not self._has_logged_skip:
            self._has_logged_skip = True
            _log.warning(
                "%s. Such rows are skipped, and counted in stats().", common.board.first_skip
            )
