"""A consumer's steps, cut from the blocks that the scheduler delivers."""

from collections.abc import Iterator
from itertools import groupby
from operator import add, attrgetter
from typing import Any

import numpy as np

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.columns.block import Block
from raydata_feed.columns.output import batch_cutter
from raydata_feed.engine.collating import Collated
from raydata_feed.engine.cutting import Delivery
from raydata_feed.plan.position import Position

Step = tuple[Any, Any, Position, int]
"""What the loop gets, its batches' attributes in that shape, the position after it, its rows."""


def steps_of(
    delivery: Delivery, result: Block | Collated, framework: str, by_device: bool
) -> Iterator[Step]:
    """With micro-batches a step is a list, and with `by_device` each batch is a list in turn."""
    share, stamps = delivery.batches.share, delivery.batches.stamps()
    layout = delivery.batches.layout
    rows = np.bincount(layout.steps, layout.valid_rows).astype(np.int64).tolist()
    ends = zip(delivery.positions(), rows, strict=True)
    batches: Iterator[tuple[Any, Any]]
    if isinstance(result, Collated):
        infos = map(batch_cutter(Block({}, result.ids), framework, BatchInfo), stamps)
        batches = zip(map(result.value, range(len(stamps))), infos, strict=True)
    else:
        batches = ((batch, batch) for batch in map(batch_cutter(result, framework), stamps))
    if not by_device and share.micro_batch_size is None:
        yield from map(add, batches, ends)
        return

    def nested(flat: list[Any]) -> Any:
        if by_device:
            flat = [flat[at : at + share.devices] for at in range(0, len(flat), share.devices)]
        return flat if share.micro_batch_size else flat[0]

    for (_, group), end in zip(groupby(stamps, attrgetter("step")), ends, strict=True):
        pairs = [next(batches) for _ in group]
        yield nested([value for value, _ in pairs]), nested([info for _, info in pairs]), *end
