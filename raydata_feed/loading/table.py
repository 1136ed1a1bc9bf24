"""The figures of `stats()`, as a short table."""

from collections.abc import Iterator, Mapping
from typing import Any

_RETRIES = ("reader_deaths", "replica_deaths", "storage_retries", "lost_blocks")
_LEAST_SHARE = 0.005


def table_of(figures: Mapping[str, Any]) -> str:
    return "\n".join([*_rates(figures), *_stages(figures), *_others(figures), figures["verdict"]])


def _rates(figures: Mapping[str, Any]) -> Iterator[str]:
    if "steps" in figures:
        yield (
            f"{figures['steps']:,} steps in {figures['seconds']:,.2f} s, after "
            f"{figures['start_seconds']:,.2f} s to start: "
            f"{figures['rows_per_second']:,.0f} rows/s, "
            f"{figures['bytes_per_second'] / 1e6:,.1f} MB/s. The trainer waited "
            f"{figures['wait_share']:.1%} of the time."
        )


def _stages(figures: Mapping[str, Any]) -> Iterator[str]:
    """Each stage's share is of its own place's time."""
    readers, own = figures["readers"], figures["reader_seconds"]
    trainer = figures.get("trainer_seconds", {})
    if trainer:
        trainer = {"training": figures["seconds"] - figures["wait_seconds"], **trainer}
    places = [("trainer", trainer), (f"{readers} reader(s)" if readers else "making blocks", own)]
    places += [
        (f"{figures['replicas'][name]} replica(s)", {name: seconds})
        for name, seconds in figures["teacher_seconds"].items()
    ]
    rows = [("where", "stage", "seconds", "share")]
    for place, stages in places:
        for stage, seconds in stages.items():
            if seconds and (share := seconds / sum(stages.values())) >= _LEAST_SHARE:
                rows.append((place, stage, f"{seconds:,.2f}", f"{share:.0%}"))
                place = ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if len(rows) > 1 else ():
        cells = zip(row, "<<>>", widths, strict=True)
        yield "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)


def _others(figures: Mapping[str, Any]) -> Iterator[str]:
    for title, shares in (("Cache hits", "cache_hit_share"), ("Padding", "padding_share")):
        if figures[shares]:
            each = (f"{share:.0%} of {name}" for name, share in figures[shares].items())
            yield f"{title}: {', '.join(each)}."
    retries = [f"{figures[n]:,} {n.replace('_', ' ')}" for n in _RETRIES if figures.get(n)]
    skipped = f" Skipped rows: {figures['skipped_rows']:,}." * bool(figures["skipped_rows"])
    yield (
        f"In flight: {figures['bytes_ahead'] / 1e6:,.1f} MB. "
        f"Retries: {', '.join(retries) or 'none'}.{skipped}"
    )
