"""A loader's thread that logs what a stalled feed waits for, and hands the figures to Ray."""

import logging
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from raydata_feed.loading.reading import Reading

STALL_SECONDS = 30.0
"""A wait is logged after this long, and again each time that it has doubled."""
TICK_SECONDS = 2.0
_log = logging.getLogger("raydata_feed")


def watch(reading: Reading, tags: dict[str, str]) -> None:
    """Until the reading is closed."""
    threading.Thread(
        target=_run, args=(reading, tags), name="raydata_feed watch", daemon=True
    ).start()


def _run(reading: Reading, tags: dict[str, str]) -> None:
    publish: Callable[[dict[str, Any]], None] | None = None
    stall, patience = None, STALL_SECONDS
    while not reading.closed.wait(TICK_SECONDS):
        if (since := reading.tally.waiting_since) != stall:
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
        if publish is None and _is_on_ray():
            from raydata_feed.runtime.metrics import Metrics

            publish = Metrics(tags).publish
        if publish:
            publish(reading.figures())


def _is_on_ray() -> bool:
    """Without importing it, which a loader with no readers never does."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
