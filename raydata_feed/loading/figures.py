"""The figures of `stats()`, as plain data."""

import math
from typing import Any

from raydata_feed.engine.ledger import Report
from raydata_feed.loading.tally import Tally
from raydata_feed.loading.verdict import judge_loader, judge_pools

_RETRIES = ("reader_deaths", "replica_deaths", "storage_retries")
_CACHES = {
    "knowledge": ("cached_rows", "uncached_rows"),
    "blocks": ("cached_blocks", "uncached_blocks"),
}


def loader_figures(tally: Tally, report: Report, last_epoch: int) -> dict[str, Any]:
    """Rows that the readers have skipped in later epochs do not count yet."""
    waits = tally.waits()
    waited = sum(waits.values())
    seconds = waited + tally.train_seconds
    # The first step's rows were made before the clock started.
    rate = (
        tally.rows * (tally.steps - 1) / tally.steps / seconds if seconds and tally.steps else 0.0
    )
    figures = {
        "steps": tally.steps,
        "rows": tally.rows,
        "start_seconds": tally.start_seconds,
        "seconds": seconds,
        "rows_per_second": rate,
        "bytes_per_second": rate * tally.fetched_bytes / max(tally.fetched_rows, 1),
        "wait_seconds": waited,
        "wait_share": waited / seconds if seconds else 0.0,
        "trainer_seconds": _largest_first(waits),
        "lost_blocks": tally.lost_blocks,
        **_pool_figures(report, last_epoch),
    }
    figures["bottleneck"], figures["verdict"] = judge_loader(figures, report.active_seconds)
    return figures


def service_figures(report: Report) -> dict[str, Any]:
    figures = {"loaders": report.loaders, **_pool_figures(report, math.inf)}
    figures["bottleneck"], figures["verdict"] = judge_pools(figures)
    return figures


def _pool_figures(report: Report, last_epoch: float) -> dict[str, Any]:
    counts = report.counts
    busy = sum(report.seconds.values()) / max(report.readers, 1)
    fields = [name.removeprefix("places of ") for name in counts if name.startswith("places of ")]
    return {
        "readers": report.readers,
        "reader_seconds": _largest_first(report.seconds),
        "reader_busy_share": min(busy / report.active_seconds, 1.0)
        if report.active_seconds
        else 0.0,
        "teacher_seconds": _largest_first({name: s for name, (s, _) in report.teachers.items()}),
        "replicas": {name: replicas for name, (_, replicas) in report.teachers.items()},
        "scored_rows": counts.get("scored_rows", 0),
        "cached_rows": counts.get("cached_rows", 0),
        "cache_hit_share": {
            name: counts.get(hits, 0) / asked
            for name, (hits, misses) in _CACHES.items()
            if (asked := counts.get(hits, 0) + counts.get(misses, 0))
        },
        "padding_share": {
            name: counts[f"padding of {name}"] / max(counts[f"places of {name}"], 1)
            for name in fields
        },
        "bytes_ahead": report.bytes_ahead,
        "skipped_rows": sum(rows for epoch, rows in report.skipped.items() if epoch <= last_epoch),
        **{name: counts.get(name, 0) for name in _RETRIES},
    }


def _largest_first(seconds: dict[str, float]) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda pair: -pair[1]))
