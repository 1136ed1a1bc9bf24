"""The figures of `stats()`, as a short table."""

from collections.abc import Iterator, Mapping
from typing import Any

_RETRIES = {
    "storage_retries": "of storage",
    "reader_deaths": "after a reader died",
    "replica_deaths": "after a replica died",
    "lost_blocks": "after a block was lost",
}
_LEAST_SHARE = 0.005


def table_of(figures: Mapping[str, Any]) -> str:
    return "\n".join(
        [
            *_rates(figures),
            *_stages(figures),
            *_feeds(figures),
            *_others(figures),
            figures["verdict"],
        ]
    )


def _rates(figures: Mapping[str, Any]) -> Iterator[str]:
    if figures.get("steps"):
        yield (
            f"{_counted(figures['steps'], 'step')} in {figures['seconds']:,.2f} s, after "
            f"{figures['start_seconds']:,.2f} s to start: "
            f"{figures['rows_per_second']:,.0f} rows/s, "
            f"{_size(figures['bytes_per_second'])}/s. The trainer waited "
            f"{figures['wait_share']:.1%} of the time."
        )


def _stages(figures: Mapping[str, Any]) -> Iterator[str]:
    """Return a line for each stage, with its share of the time of the processes that run it."""
    readers, own = figures["readers"], figures["reader_seconds"]
    trainer = figures.get("trainer_seconds", {})
    if trainer:
        trainer = {"training": figures["seconds"] - figures["wait_seconds"], **trainer}
    groups = [
        ("trainer", trainer),
        (_counted(readers, "reader") if readers else "making blocks", own),
    ]
    groups += [
        (_counted(figures["replicas"][name], "replica"), {name: seconds})
        for name, seconds in figures["teacher_seconds"].items()
    ]
    rows = [("where", "stage", "seconds", "share")]
    for where, stages in groups:
        for stage, seconds in stages.items():
            if seconds and (share := seconds / sum(stages.values())) >= _LEAST_SHARE:
                rows.append((where, stage, f"{seconds:,.2f}", f"{share:.0%}"))
                where = ""
    return _aligned(rows, "<<>>")


def _feeds(figures: Mapping[str, Any]) -> Iterator[str]:
    rows = [("feed", "rows", "tokens", "passes")]
    for name, own in figures.get("feeds", {}).items():
        tokens = "" if own["tokens"] is None else f"{own['tokens']:,}"
        rows.append((name, f"{own['rows']:,}", tokens, f"{own['passes']:,.2f}"))
    return _aligned(rows, "<>>>")


def _aligned(rows: list[tuple[str, str, str, str]], sides: str) -> Iterator[str]:
    """Yield the lines of a table, or none if it has only its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if len(rows) > 1 else ():
        cells = zip(row, sides, widths, strict=True)
        yield "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)


def _others(figures: Mapping[str, Any]) -> Iterator[str]:
    # The blocks of small files are cached unasked, and a hit rate of 0% would puzzle a user who
    # asked for no cache.
    hits = {n: share for n, share in figures["cache_hit_share"].items() if share or n != "blocks"}
    for title, shares in (("Cache hits", hits), ("Padding", figures["padding_share"])):
        if shares:
            each = (f"{share:.0%} of {name}" for name, share in shares.items())
            yield f"{title}: {', '.join(each)}."
    retries = [f"{figures[n]:,} {words}" for n, words in _RETRIES.items() if figures.get(n)]
    skipped = f" Skipped rows: {figures['skipped_rows']:,}." * bool(figures["skipped_rows"])
    yield (
        f"In flight: {_size(figures['bytes_ahead'])}. "
        f"Retries: {', '.join(retries) or 'none'}.{skipped}"
    )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _size(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:,.1f} kB"
