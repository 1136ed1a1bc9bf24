"""The verdict of `stats()`: which stage limits the feed, and which setting to change."""

from collections.abc import Mapping
from typing import Any

from raydata_feed.columns.padding import PACKED
from raydata_feed.loading.stats.counters import BLOCKS, CUTTING, DEVICE
from raydata_feed.primitives.timing import DECODING, GATHERING, STORAGE, TRANSFER

Figures = Mapping[str, Any]
Verdict = tuple[str | None, str]
"""A verdict is the limiting stage, if that is known, and some sentences of advice."""

_KEEPS_UP = 0.05
"""A feed keeps up if the trainer waits for less than this share of its time."""
_IDLE = 0.6
"""If the readers are busy for less than this share of the time, more of them would not help."""
_MUCH_PADDING = 0.5
_PER_ROW = "make it cheaper, or work on columns with map_batches"
_ADVICE = {
    STORAGE: "read fewer fields with columns=, or keep the data on a local disk or in cache()",
    DECODING: "read fewer fields with columns=, or decode the data once with cache()",
    GATHERING: "drop unused fields with select, or store narrower types",
    TRANSFER: "send fewer bytes, with select or narrower types, and raise prefetch_steps or "
    "prefetch_bytes if you have lowered them. Rows that need little work may come faster with "
    "num_workers=0",
    CUTTING: "raise the batch size, or drop unused fields with select; text and bytes cost most",
    DEVICE: "drop the fields that the model does not use with select, or send narrower types",
    "map": _PER_ROW,
    "filter": "make it cheaper, or put it before slower steps",
    "random_map": "make it cheaper, or move what does not draw into a map with cache() after it",
    "map_batches": "make it cheaper, or raise its rows=",
    "from_items": "pass arrays to from_arrays",
    "from_generator": "yield batches with batched=True",
    "dataset": "make its samples cheaper, or look a whole batch up at once in __getitems__",
    "collate_fn": "make it cheaper",
    "worker_init_fn": "call it only once, with persistent_workers=True",
    "weight": "name a field as the weight",
    "collate": "make it cheaper, or move its work on rows into a map",
    "distill": "keep the knowledge cache on a fast disk, or store less with outputs=",
}
_CACHEABLE = ("map", "filter", "map_batches", "from_items", "from_generator")


def judge_loader(figures: Figures, active_seconds: float) -> Verdict:
    """Return a loader's verdict. `active_seconds` is the time in which blocks were being made."""
    if figures["steps"] < 2:
        return None, "There are too few steps for a verdict."
    stage, text = _judge_waits(figures, active_seconds)
    if figures["seconds"] < figures["start_seconds"]:
        text += " The start took longer than the steps, so a longer run may tell otherwise."
    return stage, text


def _judge_waits(figures: Figures, active_seconds: float) -> Verdict:
    """Judge by the trainer's waits.

    Time spent on blocks before the first step counts too, since small data is all read by then.
    """
    if figures["wait_share"] < _KEEPS_UP:
        advice = _advice_on_padding(figures["padding_share"])
        return "trainer", f"The feed keeps up, and the trainer sets the pace. {advice}."
    waits, stages = dict(figures["trainer_seconds"]), figures["reader_seconds"]
    if figures["readers"] or figures.get("threads"):
        early = min(max(active_seconds - figures["seconds"], 0), figures["start_seconds"])
        waits[BLOCKS] = waits.get(BLOCKS, 0) + early
    else:
        # The trainer does the readers' work too, so each of their stages counts as one of its own.
        waits[BLOCKS] = max(stages.values(), default=0)
    if (stage := max(waits, key=waits.__getitem__)) == BLOCKS:
        return judge_pools(figures)
    return stage, f"The limit is {stage}, in the trainer's process: {_ADVICE[stage]}."


def _advice_on_padding(padding: Mapping[str, float]) -> str:
    for name, share in padding.items():
        if share > _MUCH_PADDING and name != PACKED:
            return (
                f"If it pads {name}, {share:.0%} of what it works on is padding: use "
                f"batch(weight={name!r}, bucket=True), or pack"
            )
    return "Change nothing"


def judge_pools(figures: Figures) -> Verdict:
    """Return a verdict on the largest stage of the pool whose workers were the busiest."""
    stages, readers = figures["reader_seconds"], figures["readers"]
    if not stages:
        return None, "The readers have not finished any work yet."
    teachers = {n: s / figures["replicas"][n] for n, s in figures["teacher_seconds"].items()}
    if teachers and max(teachers.values()) > sum(stages.values()) / max(readers, 1):
        teacher = max(teachers, key=teachers.__getitem__)
        first = f"raise its replicas (now {figures['replicas'][teacher]})"
        return teacher, _advice_on_teacher(teacher, first, figures)
    stage = max(stages, key=stages.__getitem__)
    if stage.startswith("teacher "):
        first = "raise its replicas" if readers else "set num_workers, so that it runs on replicas"
        return stage, _advice_on_teacher(stage, first, figures)
    advice = _ADVICE.get(kind := stage.partition("(")[0], _PER_ROW)
    if kind in _CACHEABLE and stage not in figures.get("not_cacheable", ()):
        advice += ", or run it once with cache() after it"
    if stage == TRANSFER:
        return stage, f"The limit is {stage}, of blocks between processes: {advice}."
    return stage, f"The limit is {stage}: {_advice_on_readers(stage, figures)}. Or {advice}."


def _advice_on_teacher(teacher: str, first: str, figures: Figures) -> str:
    has_cache = "knowledge" in figures["cache_hit_share"]
    once = "" if has_cache else ", or score each row once with distill(cache=)"
    return f"The limit is {teacher}: {first}. Or raise its batch_size{once}."


def _advice_on_readers(stage: str, figures: Figures) -> str:
    readers, busy = figures["readers"], figures["reader_busy_share"]
    if threads := figures.get("threads"):
        return f"add threads with loader.resize (now {threads}) if cores are free"
    if not readers:
        return "set num_workers, so that readers do it while the trainer works"
    if busy < _IDLE and readers > 1:
        fix = "raise prefetch_bytes or prefetch_steps"
        if stage.startswith("from_generator"):
            fix = "give it more shards="
        elif stage in (STORAGE, DECODING):
            fix = "split the data into more files or row groups, or raise window_bytes"
        return f"{fix}, since the readers were busy only {busy:.0%} of the time"
    cores = "" if stage == STORAGE else " if cores are free"
    shards = ", with as many shards=" * stage.startswith("from_generator")
    return f"raise num_workers (now {readers}){cores}{shards}"
