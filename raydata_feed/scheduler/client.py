"""`SchedulerClient`, which is a loader's only view of a scheduler."""

from typing import Any, Protocol

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.batch_memory import BatchMemory
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.worker.collate import CollateFunction


class SchedulerClient(Protocol):
    """All that a loader asks of a scheduler, which may be in another process."""

    is_inline: bool = False
    """Whether the consumer's own thread runs the tasks."""
    is_threaded: bool = False
    """Whether other threads of the consumer's process run them."""

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        *,
        collate: CollateFunction | None,
    ) -> int:
        """Return a new consumer's number. `stop` is the end of `take`, if saved state has it."""

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> ReadyBlock | EpochEnd:
        """Wait for the consumer's next block. Work may run ahead as far as `last_epoch`."""

    def ready(self, consumer: int) -> ReadyBlock | EpochEnd | None:
        """Return what `next` would if that needs no wait, on any thread. It may always say None."""
        return None

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        """Bring a finished block to this process, or raise `BlockLostError`."""

    def gather_into(self, memory: BatchMemory) -> None:
        """Have tasks that run in this process put the rows of batches into that memory."""
        return None

    def leave(self, consumer: int) -> None:
        """End the consumer. It takes no lock, since a finaliser may call it from any thread."""

    def forget_results(self, losses: int) -> None:
        """Drop the results that may be lost too, after that many lost blocks in a row."""

    def resize(self, readers: int) -> None: ...

    def refresh(self, collate: CollateFunction | None) -> bool:
        """Let user code see the globals and variables that the program has changed.

        Return whether there were any. Open consumers then have stale blocks, and are closed.
        """
        return False

    def report(self, fresh: bool = False) -> StatsReport:
        """Return the totals. Unless `fresh`, they are cheap and as old as the latest block."""

    def activity(self) -> str:
        """Say what the readers are doing. Any thread may ask, also while the consumer waits."""

    def close(self) -> None: ...


def too_late(timeout: float | None, activity: str) -> FeedTimeoutError:
    """Return the error for a block that has not come within the loader's `timeout`."""
    return FeedTimeoutError(
        f"no batch came within timeout={timeout} seconds; the readers are {activity}"
    )
