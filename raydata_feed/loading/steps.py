"""A consumer's steps, cut from the blocks that the scheduler delivers."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.columns.block import Block
from raydata_feed.columns.output import batch_cutter
from raydata_feed.engine.collating import Collated
from raydata_feed.engine.cutting import Delivery
from raydata_feed.plan.position import Position

Step = tuple[Any, Any, Position]
"""What the loop gets, the attributes of its batches in that shape, and the position after it."""


def steps_of(
    delivery: Delivery, result: Block | Collated, framework: str, by_device: bool
) -> Iterator[Step]:
    """With micro-batches a step is a list, and with `by_device` each batch is a list in turn."""
    share, stamps = delivery.batches.share, delivery.batches.stamps()
    positions = delivery.positions()
    batches: Iterator[tuple[Any, Any]]
    if isinstance(result, Collated):
        infos = map(batch_cutter(Block({}, result.ids), framework, BatchInfo), stamps)
        batches = zip(map(result.value, range(len(stamps))), infos, strict=True)
    else:
        batches = ((batch, batch) for batch in map(batch_cutter(result, framework), stamps))
    if not by_device and share.micro_batch_size is None:
        for (value, info), position in zip(batches, positions, strict=True):
            yield value, info, position
        return

    def nested(flat: list[Any]) -> Any:
        if by_device:
            flat = [flat[at : at + share.devices] for at in range(0, len(flat), share.devices)]
        return flat if share.micro_batch_size else flat[0]

    for (_, group), position in zip(groupby(stamps, attrgetter("step")), positions, strict=True):
        pairs = [next(batches) for _ in group]
        yield nested([value for value, _ in pairs]), nested([info for _, info in pairs]), position
