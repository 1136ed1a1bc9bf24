"""A loader's thread that logs what a stalled feed waits for, and hands the figures to Ray."""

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


def watch(reading: EpochReader, tags: dict[str, str]) -> None:
    """Until the reading is closed."""
    start_thread("watch", _run, reading, tags)


def _run(reading: EpochReader, tags: dict[str, str]) -> None:
    session = None
    stall, patience = None, STALL_SECONDS
    while not reading.closed.wait(TICK_SECONDS):
        if (since := reading.counters.waiting_since) != stall:
            stall, patience = since, STALL_SECONDS
        if since is not None and (waited := perf_counter() - since) > patience:
            patience = 2 * waited
            _log.warning(
                "Rank %s has waited %.0f s for a batch of %s: %s.",
                tags["rank"],
                waited,
                tags["feed"],
                reading.activity(),
            )
        if session := _session():
            session.submit("publish", tags, reading.figures())
    if session and session.is_alive:
        session.submit("publish", tags, None)


def _session() -> Any:
    """Return the current one. A program whose loaders have no readers may never have any."""
    if "ray" not in sys.modules and "raydata_feed.runtime.session" not in sys.modules:
        return None
    from raydata_feed.runtime.session import current

    return current()
