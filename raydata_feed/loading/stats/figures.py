"""The figures of `stats()`, as plain data."""

import math
from dataclasses import dataclass, replace
from typing import Any

from raydata_feed.loading.stats.counters import LoaderStats
from raydata_feed.loading.stats.verdict import judge_loader, judge_pools
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.worker.context import NOT_CACHEABLE

_RETRIES = ("reader_deaths", "replica_deaths", "storage_retries")
_CACHES = {
    "knowledge": ("cached_rows", "uncached_rows"),
    "blocks": ("cached_blocks", "uncached_blocks"),
}


@dataclass(frozen=True)
class StatsSnapshot:
    """A loader's totals at some time."""

    steps: int
    waits: dict[str, float]
    train_seconds: float
    report: StatsReport

    @classmethod
    def of(cls, counters: LoaderStats, report: StatsReport) -> "StatsSnapshot":
        return cls(counters.steps, counters.waits(), counters.train_seconds, report)

    def since(self, earlier: "StatsSnapshot") -> "StatsSnapshot":
        """Return the times and steps since an earlier snapshot. The other counts stay totals."""
        new, old = self.report, earlier.report
        report = replace(
            new,
            seconds=_less(new.seconds, old.seconds),
            teachers={
                name: (seconds - old.teachers.get(name, (0.0, 0))[0], replicas)
                for name, (seconds, replicas) in new.teachers.items()
            },
            active_seconds=new.active_seconds - old.active_seconds,
        )
        trained = self.train_seconds - earlier.train_seconds
        return StatsSnapshot(
            self.steps - earlier.steps, _less(self.waits, earlier.waits), trained, report
        )


def loader_figures(
    counters: LoaderStats, report: StatsReport, last_epoch: int, first_epoch: StatsSnapshot | None
) -> dict[str, Any]:
    """Return a loader's figures and verdict. Rows skipped after `last_epoch` do not count yet."""
    now = StatsSnapshot.of(counters, report)
    figures = _figures(counters, now, last_epoch)
    stage, text = judge_loader(figures | _for_advice(report), report.active_seconds)
    if first_epoch and any(figures["cache_hit_share"].values()):
        later = now.since(first_epoch)
        judged = {
            **_figures(counters, later, last_epoch),
            "start_seconds": 0.0,
            **_for_advice(report),
        }
        if (verdict := judge_loader(judged, later.report.active_seconds))[0]:
            stage, text = verdict[0], f"{verdict[1]} That is since the first epoch."
    return {**figures, "bottleneck": stage, "verdict": text}


def _figures(counters: LoaderStats, snapshot: StatsSnapshot, last_epoch: int) -> dict[str, Any]:
    waited = sum(snapshot.waits.values())
    seconds = waited + snapshot.train_seconds
    # The first step's rows were made before the clock started.
    rate = (
        counters.rows * (counters.steps - 1) / counters.steps / seconds
        if seconds and counters.steps
        else 0.0
    )
    return {
        "steps": snapshot.steps,
        "rows": counters.rows,
        "start_seconds": counters.start_seconds,
        "seconds": seconds,
        "rows_per_second": rate,
        "bytes_per_second": rate * counters.fetched_bytes / max(counters.fetched_rows, 1),
        "wait_seconds": waited,
        "wait_share": waited / seconds if seconds else 0.0,
        "trainer_seconds": _largest_first(snapshot.waits),
        "lost_blocks": counters.lost_blocks,
        **_pool_figures(snapshot.report, last_epoch),
    }


def service_figures(report: StatsReport) -> dict[str, Any]:
    """Return the figures and the verdict of a service, which has readers but no trainer."""
    figures = {"loaders": report.loaders, **_pool_figures(report, math.inf)}
    figures["bottleneck"], figures["verdict"] = judge_pools(figures | _for_advice(report))
    return figures


def _for_advice(report: StatsReport) -> dict[str, Any]:
    names = (name for name in report.counts if name.startswith(NOT_CACHEABLE))
    return {"not_cacheable": {name.removeprefix(NOT_CACHEABLE) for name in names}}


def _pool_figures(report: StatsReport, last_epoch: float) -> dict[str, Any]:
    counts = report.counts
    busy = sum(report.seconds.values()) / max(report.readers, report.threads, 1)
    fields = [name.removeprefix("items of ") for name in counts if name.startswith("items of ")]
    return {
        "readers": report.readers,
        "threads": report.threads,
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
            name: counts[f"padding of {name}"] / max(counts[f"items of {name}"], 1)
            for name in fields
        },
        "bytes_ahead": report.bytes_ahead,
        "skipped_rows": sum(rows for epoch, rows in report.skipped.items() if epoch <= last_epoch),
        **{name: counts.get(name, 0) for name in _RETRIES},
    }


def _less(seconds: dict[str, float], earlier: dict[str, float]) -> dict[str, float]:
    return {name: left for name in seconds if (left := seconds[name] - earlier.get(name, 0)) > 0}


def _largest_first(seconds: dict[str, float]) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda pair: -pair[1]))
