"""The slicing of the scheduler's blocks into a consumer's training steps."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import add, attrgetter
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.columns.block import Block
from raydata_feed.columns.output import batch_slicer
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.worker.collate import Collated


class LoadedStep(NamedTuple):
    """One training step, as the loader is about to yield it."""

    value: Any
    """This is what the loop gets."""
    info: Any
    """These are the attributes of its batches, nested as the batches are in `value`."""
    position: Position
    """This is the position after the step."""
    rows: int


def steps_of(
    ready: ReadyBlock,
    result: Block | Collated,
    framework: str,
    by_device: bool,
    name_row: Callable[[int], str],
) -> Iterator[LoadedStep]:
    """Yield the steps of one fetched block.

    With micro-batches, a step is a list of them. With `by_device`, each batch is in turn a list
    with an entry for each device.
    """
    share, slices = ready.batches.share, ready.batches.slices()
    layout = ready.batches.layout
    rows = np.bincount(layout.steps, layout.valid_rows).astype(np.int64).tolist()
    ends = zip(ready.positions(), rows, strict=True)
    batches: Iterator[tuple[Any, Any]]
    if isinstance(result, Collated):
        infos = map(batch_slicer(Block({}, result.ids), framework, BatchInfo), slices)
        batches = zip(map(result.value, range(len(slices))), infos, strict=True)
    else:
        slicer = batch_slicer(result, framework, name_row=name_row)
        batches = ((batch, batch) for batch in map(slicer, slices))
    if not by_device and share.micro_batch_size is None:
        yield from map(partial(tuple.__new__, LoadedStep), map(add, batches, ends))
        return

    def nested(flat: list[Any]) -> Any:
        if by_device:
            flat = [flat[at : at + share.devices] for at in range(0, len(flat), share.devices)]
        return flat if share.micro_batch_size else flat[0]

    for (_, group), end in zip(groupby(slices, attrgetter("step")), ends, strict=True):
        pairs = [next(batches) for _ in group]
        value, info = (nested(list(flat)) for flat in zip(*pairs, strict=True))
        yield LoadedStep(value, info, *end)
