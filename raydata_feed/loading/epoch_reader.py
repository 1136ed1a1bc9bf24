"""One consumer's side of a scheduler: it asks for blocks, fetches them and counts the wait."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any

from raydata_feed.errors import FeedError, FeedTimeoutError, ResourceError
from raydata_feed.loading.batch_prefetcher import BatchPrefetcher, NextBlock
from raydata_feed.loading.loaded_steps import BatchForm, Group, LoadedStep, groups_of
from raydata_feed.loading.stats.counters import BLOCKS, CUTTING, DEVICE, LoaderStats
from raydata_feed.loading.stats.figures import StatsSnapshot, loader_figures
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.timing import TRANSFER
from raydata_feed.scheduler.client import SchedulerClient
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.scheduler.retry import BlockLostError, retrying_lost_blocks
from raydata_feed.scheduler.stats import Notifier, StatsReport
from raydata_feed.worker.collate import CollateFunction

if TYPE_CHECKING:
    from raydata_feed.loading.device import DeviceCopier

_HELD_UP_SECONDS = 2.0
_POLL_FETCH_SECONDS = 0.02
"""A longer transfer is left to the trainer's thread, where it is timed and can be interrupted."""


class EpochReader:
    """It reads one consumer's epochs from a host, which it starts at first use."""

    def __init__(
        self,
        start_host: Callable[[], SchedulerClient],
        share: Share,
        name_row: Callable[[int], str],
        form: BatchForm | None = None,
        copier: "DeviceCopier | None" = None,
        timeout: float | None = None,
        collate: CollateFunction | None = None,
    ) -> None:
        self._start_host, self._share, self._form = start_host, share, form or BatchForm()
        self._copier, self._timeout, self._collate = copier, timeout, collate
        self._name_row = name_row
        self._host: SchedulerClient | None = None
        self._readers: int | None = None
        """This is the size that `resize` has set, which also holds after a restart."""
        self._pid = os.getpid()
        """This is the id of the process that started the host."""
        self._first_epoch: StatsSnapshot | None = None
        """These are the totals at the end of the first whole epoch, which fills any cache."""
        self._consumer = -1
        self._resting_at: Position | None = None
        """This is the consumer's position while it is between epochs."""
        self._epoch = -1
        self._is_fetching = False
        self._prefetcher = BatchPrefetcher(self._held_up)
        self.counters, self.report, self.closed = LoaderStats(), StatsReport(), threading.Event()
        self._notifier = Notifier("counted in stats()", stacklevel=4)
        self.stop: int | None = None
        """This is the row id at which the feed's `take` ends, once that is known."""

    def host(self) -> SchedulerClient:
        if self._host is not None and self._host.is_threaded and self._pid != os.getpid():
            # A fork has the data but not the threads, and their locks may be held for good.
            self._host, self._consumer, self._resting_at = None, -1, None
            self._prefetcher = BatchPrefetcher(self._held_up)
        if self._host is None:
            self._host, self._pid = self._start_host(), os.getpid()
            self._host.gather_into(self._form.memory)
            if self._readers is not None:
                self._host.resize(self._readers)
        elif self._pid != os.getpid() and not self._host.is_inline:
            raise ResourceError(
                "this process is a fork of the one that started the loader's readers, and cannot "
                'reach them; start it with multiprocessing\'s "spawn" method, and give it the feed'
            )
        return self._host

    def resize(self, readers: int) -> None:
        self.host().resize(readers)
        self._readers = readers

    def restart(self) -> None:
        """Stop the host, so that the next use starts a new one."""
        if self._host is not None:
            self.host().close()
        self._host, self._consumer, self._resting_at, self._first_epoch = None, -1, None, None

    def replace_host(
        self, start_host: Callable[[], SchedulerClient], name_row: Callable[[int], str]
    ) -> None:
        """Make the next use start a host of the same feed, whose row ids may be others."""
        self.restart()
        self._start_host, self._name_row, self.stop = start_host, name_row, None

    def set_rank(self, rank: int, world_size: int) -> None:
        """Make the next call of `epoch` give that rank's rows."""
        if (share := replace(self._share, rank=rank, world_size=world_size)) != self._share:
            self._share, self._resting_at = share, None

    def epoch(self, start: Position, repeats: bool, first_step: int = 0) -> Iterator[LoadedStep]:
        """Yield the rest of an epoch. With `repeats`, the readers work ahead into the next one."""
        if self._copier:
            self._copier.choose_gpus()
        host, position, self._epoch = self.host(), start, start.epoch
        goes_on, self._resting_at, told = self._resting_at == start, None, None
        is_stale = host.refresh(self._collate)
        consumer = self._consumer if goes_on and not is_stale else self._open(start, first_step)

        def attempt() -> Iterator[LoadedStep]:
            return self._steps(host, consumer, start.epoch + repeats)

        def recover(losses: int) -> None:
            nonlocal consumer, host
            self.counters.lost_blocks += host is self.host()
            host = self.host()
            host.forget_results(losses)
            consumer = self._open(position, first_step)

        try:
            for step in retrying_lost_blocks(attempt, recover):
                if self.report is not told:
                    self._notifier.pass_on(told := self.report)
                position = step.position
                yield step
            self._notifier.pass_on(self.report)
        except BaseException:  # This is an error, or else the loop was left early.
            host.leave(consumer)
            raise
        self._resting_at = position.start_of(start.epoch + 1)
        if self._first_epoch is None and not start.step:
            self._first_epoch = StatsSnapshot.of(self.counters, self.report)

    def ask(self, start: Position) -> ReadyBlock | EpochEnd:
        """Return the first answer to a new consumer, which ends the one that was under way."""
        host, self._resting_at = self.host(), None
        host.refresh(self._collate)
        host.leave(self._consumer)
        consumer = host.open(start, Share(), 0, self.stop, collate=None)
        try:
            return host.next(consumer, start.epoch, self._timeout)
        finally:
            host.leave(consumer)

    def figures(self, fresh: bool = False) -> dict[str, Any]:
        """Return the figures of `stats()`. Any thread may call it, even during a wait."""
        since = self.counters.waiting_since
        # With no readers, a consumer holds the scheduler for as long as it waits.
        if fresh and self._host and not (self._host.is_inline and since):
            is_fork = self._host.is_threaded and self._pid != os.getpid()
            self.report = self.report if is_fork else self._host.report(fresh=True)
        figures = loader_figures(self.counters, self.report, self._epoch, self._first_epoch)
        waited = perf_counter() - since if since else 0.0
        # A task is counted when it ends, so the stages' times do not show one that is stuck.
        if waited > max(_HELD_UP_SECONDS, figures["wait_seconds"] / 2):
            figures["bottleneck"] = figures["bottleneck"] and (self.counters.part or CUTTING)
            figures["verdict"] = f"This batch has taken {waited:.0f} s so far: {self.activity()}."
        return figures

    def activity(self) -> str:
        """Return a phrase that says what the consumer is waiting for."""
        if self._host is None:
            return "Ray is starting, or the service is not there yet"
        if self.counters.part == DEVICE:
            return "it is being copied to the device"
        if self._is_fetching:
            return "a finished block is on its way to this process"
        who = (
            "this process is"
            if self._host.is_inline or self._host.is_threaded
            else "the readers are"
        )
        try:
            return f"{who} {self._host.activity()}"
        except FeedError as error:
            return str(error).rstrip(".")

    def close(self) -> None:
        self.closed.set()
        self._prefetcher.close()
        if self._host is not None:
            self._host.close()
        self._form.memory.clear()

    def _open(self, start: Position, first_step: int) -> int:
        (host := self.host()).leave(self._consumer)
        self._consumer = host.open(start, self._share, first_step, self.stop, collate=self._collate)
        return self._consumer

    def _steps(self, host: SchedulerClient, consumer: int, last_epoch: int) -> Iterator[LoadedStep]:
        unfetched: list[ReadyBlock | EpochEnd] = []
        timeout = self._timeout

        def wait_for_block() -> Iterator[Group] | None:
            self._require_host(host)
            with self.counters.timed(BLOCKS):
                item = unfetched.pop() if unfetched else host.next(consumer, last_epoch, timeout)
                self._update_report(host)
            if isinstance(item, EpochEnd):
                # Otherwise a late `poll_block` would take the next epoch's first block.
                unfetched.append(item)
                return None
            with self.counters.timed(TRANSFER):
                return self._fetch(host, item, timeout)

        def poll_block() -> Iterator[Group] | None:
            if unfetched or (item := host.ready(consumer)) is None:
                return None
            self._update_report(host)
            if not isinstance(item, EpochEnd):
                with suppress(FeedTimeoutError):
                    return self._fetch(host, item, _POLL_FETCH_SECONDS)
            unfetched.append(item)
            return None

        if self._copier:
            groups = chain.from_iterable(iter(wait_for_block, None))
            return self._copier.steps(groups, self.counters)
        # Taking a block early would let the readers run further ahead than `prefetch_steps`.
        is_held_back = host.is_inline or self._share.most_ahead < Share.most_ahead
        return self._prefetcher.steps(
            _flat(wait_for_block), None if is_held_back else _flat(poll_block)
        )

    def _require_host(self, host: SchedulerClient | None) -> None:
        if self.host() is not host:
            raise BlockLostError("the loader's threads are not in this fork")

    def _held_up(self) -> AbstractContextManager[None]:
        self._require_host(self._host)
        return self.counters.timed(TRANSFER) if self._is_fetching else nullcontext()

    def _update_report(self, host: SchedulerClient) -> None:
        self.report = host.report()
        self.stop = self.report.stop

    def _fetch(
        self, host: SchedulerClient, ready: ReadyBlock, timeout: float | None
    ) -> Iterator[Group]:
        self._is_fetching = True
        try:
            result = host.fetch(ready.handle, timeout)
        finally:
            self._is_fetching = False
        self.counters.fetched_rows += len(result.ids)
        self.counters.fetched_bytes += ready.nbytes
        is_remote = not (host.is_inline or host.is_threaded)
        return groups_of(ready, result, self._form, self._name_row, is_remote)


def _flat(next_block: Callable[[], Iterator[Group] | None]) -> NextBlock:
    """Return a function that gives the steps of the next block's groups."""
    return lambda: None if (groups := next_block()) is None else chain.from_iterable(groups)
