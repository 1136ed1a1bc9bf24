"""A loader's thread that logs what a stalled feed waits for, and publishes its metrics to Ray."""

import logging
import sys
from time import perf_counter
from typing import Any

from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.primitives.waiting import start_thread

STALL_SECONDS = 30.0
"""A wait is logged after this long, and again each time that it has doubled."""
TICK_SECONDS = 2.0
_log = logging.getLogger("raydata_feed")


def watch(epoch_reader: EpochReader, tags: dict[str, str]) -> None:
    """Start the thread, which runs until the epoch reader is closed."""
    start_thread("watch", _run, epoch_reader, tags, TICK_SECONDS)


def _run(epoch_reader: EpochReader, tags: dict[str, str], tick_seconds: float) -> None:
    session = publishing = None
    stall, log_after = None, STALL_SECONDS
    while not epoch_reader.closed.wait(tick_seconds):
        if (since := epoch_reader.counters.waiting_since) != stall:
            stall, log_after = since, STALL_SECONDS
        if since is not None and (waited := perf_counter() - since) > log_after:
            log_after = 2 * waited
            _log.warning(
                "Rank %s has waited %.0f s for a batch of %s: %s.",
                tags["rank"],
                waited,
                tags["feed"],
                epoch_reader.activity(),
            )
        # Figures must not pile up in front of the blocks when the cluster is slow.
        if (session := _session()) and (publishing is None or publishing.done):
            publishing = session.submit("publish", tags, epoch_reader.figures())
    if session and session.is_alive:
        session.submit("publish", tags, None)


def _session() -> Any:
    """Return the current Ray session, if any. A program whose loaders have no readers has none."""
    if "ray" not in sys.modules and "raydata_feed.runtime.session" not in sys.modules:
        return None
    from raydata_feed.runtime.session import current

    return current()
