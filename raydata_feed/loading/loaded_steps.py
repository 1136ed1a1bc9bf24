"""The slicing of the scheduler's blocks into a consumer's training steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.columns.block import Block
from raydata_feed.columns.output import BatchSlice, batch_slicer, batches_of
from raydata_feed.columns.padding import PadValues, padded_bytes
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.batch_memory import BatchMemory
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.worker.collate import Collated

_GROUP_BYTES, _GROUP_STEPS = 8 * 2**20, 512
"""A block from a reader is copied in parts of this size, each within about a millisecond."""
_PADDED_BYTES = 6 * 2**20
"""Padding passes over its result twice, so that should fit the processor's cache."""


class LoadedStep(NamedTuple):
    """One training step, as the loader is about to yield it."""

    value: Any
    """This is what the loop gets."""
    info: Any
    """These are the attributes of its batches, nested as the batches are in `value`."""
    position: Position
    """This is the position after the step."""
    rows: int


Group = Iterator[LoadedStep]
"""These are steps of one block whose rows are copied, padded and sent to a device together.

The work begins when the first step is taken, and on the thread that takes it.
"""


@dataclass(frozen=True)
class BatchForm:
    """The form in which a consumer wants its batches, and the memory that they keep."""

    framework: str = "numpy"
    by_device: bool = False
    pad: PadValues = field(default_factory=dict)
    memory: BatchMemory = field(default_factory=BatchMemory)
    teachers: dict[str, str] = field(default_factory=dict)
    """If the feed has teachers, each batch gets this attribute, so that a loss can name them."""


def groups_of(
    ready: ReadyBlock,
    result: Block | Collated,
    form: BatchForm,
    name_row: Callable[[int], str],
    is_remote: bool,
) -> Iterator[Group]:
    """Yield the steps of one fetched block, in groups.

    With micro-batches, a step is a list of them. With `by_device`, each batch is in turn a list
    with an entry for each device.
    """
    share, slices = ready.batches.share, ready.batches.slices()
    layout, positions = ready.batches.layout, ready.positions()
    rows = np.bincount(layout.steps, layout.valid_rows).astype(np.int64).tolist()

    def group(steps: slice, batches: slice) -> Group:
        own = slices[batches]
        if isinstance(result, Collated):
            values = map(result.value, range(batches.start, batches.stop))
            infos = map(batch_slicer(Block({}, result.ids), form.framework, BatchInfo), own)
            pairs: Iterator[tuple[Any, Any]] = zip(values, infos, strict=True)
        else:
            made = batches_of(result, own, form.framework, name_row, form.pad, form.memory)
            if form.teachers:
                made = map(partial(_with_teachers, form.teachers), made)
            pairs = ((batch, batch) for batch in made)
        if form.by_device or share.micro_batch_size:
            pairs = _nested(pairs, own, share, form.by_device)
        ends = zip(positions[steps], rows[steps], strict=True)
        yield from map(partial(tuple.__new__, LoadedStep), map(tuple.__add__, pairs, ends))

    bounds = _group_bounds(ready, result, form.pad, is_remote)
    firsts = layout.steps.searchsorted(bounds).tolist()
    for steps, batches in zip(pairwise(bounds), pairwise(firsts), strict=True):
        yield group(slice(*steps), slice(*batches))


def _with_teachers(teachers: dict[str, str], batch: Any) -> Any:
    batch.teachers = teachers
    return batch


def _group_bounds(
    ready: ReadyBlock, result: Block | Collated, pad: PadValues, is_remote: bool
) -> list[int]:
    """Return the first step of each group, and then the number of steps."""
    layout = ready.batches.layout
    steps = len(layout.global_rows)
    if ready.batches.share.most_ahead < Share.most_ahead:
        return list(range(steps + 1))
    loads = np.full(steps, max(is_remote * ready.nbytes / steps / _GROUP_BYTES, 1 / _GROUP_STEPS))
    if pad and isinstance(result, Block):
        padded = np.bincount(layout.steps, padded_bytes(result, layout.offsets, pad))
        loads = np.maximum(loads, padded / _PADDED_BYTES)
    totals = loads.cumsum()
    groups = min(max(round(totals[-1]), 1), steps)
    inner = totals.searchsorted(np.arange(1, groups) * totals[-1] / groups) + 1
    return sorted({0, *inner.tolist(), steps})


def _nested(
    pairs: Iterator[tuple[Any, Any]], slices: list[BatchSlice], share: Share, by_device: bool
) -> Iterator[tuple[Any, Any]]:
    """Turn the value and the info of each batch into those of each step."""

    def nested(flat: list[Any]) -> Any:
        if by_device:
            flat = [flat[at : at + share.devices] for at in range(0, len(flat), share.devices)]
        return flat if share.micro_batch_size else flat[0]

    for _, of_step in groupby(slices, attrgetter("step")):
        values, infos = zip(*[next(pairs) for _ in of_step], strict=True)
        yield nested(list(values)), nested(list(infos))
