"""Support for exact resumption under Lightning, which tells a loader nothing of its own state.

Lightning takes each batch of a loader with no `len` one step before it trains on it, to learn which
batch is an epoch's last. So the loader looks for Lightning's objects among its callers.
"""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from raydata_feed.plan.position import Position

_PACKAGES = ("lightning.", "pytorch_lightning.")
_MOST_CALLERS = 12


@dataclass
class LookAhead:
    """The progress of one loop in which Lightning fetches each batch a step ahead."""

    fetcher: "weakref.ref[Any]"
    start: Position
    before: Position
    """This is the position before the latest batch, or after it once the epoch has ended."""
    latest: Position

    @classmethod
    def of_caller(cls, start: Position) -> "LookAhead | None":
        """Return a new record if a Lightning fetcher that looks ahead is calling, or else None."""
        for caller in _callers():
            if getattr(caller, "prefetch_batches", 0) and caller.length is None:
                return cls(weakref.ref(caller), start, start, start)
        return None

    @property
    def trained(self) -> Position:
        """The position after the last batch that Lightning has passed on to the model."""
        return self.latest if getattr(self.fetcher(), "done", False) else self.before

    @property
    def is_unused(self) -> bool:
        return self.trained == self.start

    def advance(self, position: Position) -> None:
        self.before, self.latest = self.latest, position

    def fetch_again(self) -> None:
        """Make Lightning drop the batch that it holds, and begin a new loop."""
        if (fetcher := self.fetcher()) is not None:
            iter(fetcher)


def begin_epoch_anew() -> None:
    """Clear Lightning's count of this epoch's batches, if it is still that of the epoch before.

    With `max_steps`, a run that resumes at an epoch's end keeps that count. It would then take the
    next epoch for finished, and leave its rows out.
    """
    for caller in _callers():
        loop: Any = getattr(caller, "epoch_loop", None)
        if getattr(loop, "restarted_on_last", False):
            loop.batch_progress.reset_on_run()
            return


def _callers() -> Iterator[Any]:
    """Yield the objects of Lightning's whose methods are calling the loader."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MOST_CALLERS):
        if frame is None:
            return
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            yield frame.f_locals.get("self")
        frame = frame.f_back
