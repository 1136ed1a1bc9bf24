"""`Batches`, which stands where a `Trainer` expects a DataLoader."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.errors import UnknownLengthError
from raydata_feed.feed import Feed
from raydata_feed.huggingface._collating import Collate


def before_batching(feed: Feed, change: Callable[[Feed], Feed]) -> Feed:
    """Return the changed feed, which ends in the same `batch` if it has one."""
    recipe = feed._recipe
    changed = change(Feed(replace(recipe, batching=None, weigher=None)))._recipe
    return Feed(replace(changed, batching=recipe.batching, weigher=recipe.weigher))


class Inputs(dict[str, Any]):
    """The model's inputs for one forward pass, with the attributes of their batch."""

    info: BatchInfo
    weight: float = 1.0
    """A mean loss is multiplied by this, so that each row of the optimizer step counts alike."""
    teachers: dict[str, str]
    row_ids: Any
    """By these two, a loss's error names the teacher and the row."""

    @property
    def is_padding(self) -> bool:
        return not self.info.loss_scale


class Batches:
    """It yields one rank's inputs for each forward pass of an epoch.

    A feed that is not batched gets batches of `passes` forward passes on all ranks, which is one
    optimizer step. So its saved state does not depend on how a step is divided.
    """

    def __init__(
        self,
        feed: Feed,
        collate: Collate,
        args: Any,
        *,
        size: int,
        passes: int,
        replicas: int,
        drop_last: bool,
    ) -> None:
        ranks: int = args.world_size // replicas
        self.feed, self._ranks = feed, ranks
        self._teachers = feed._recipe.teacher_labels()
        self._size = None if feed._recipe.batching else size
        self.passes = passes if self._size else 1
        """This is the number of forward passes in a full step of the loader."""
        if self._size:
            feed = feed.batch(size * passes * ranks, drop_last=drop_last)
        batching = feed._recipe.batching
        self.has_equal_epochs = feed.num_rows is not None and bool(batching and batching.size)
        """If this is False, it takes a pass over the rows' sizes to count an epoch's steps."""
        self._rows = None if drop_last else feed.num_rows
        readers = args.dataloader_num_workers * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if collate.before_teacher is not None and args.world_size > 1:
            readers = max(readers, 1)  # Otherwise each rank would load the teacher.
        self._collate = collate if collate.stays_in_trainer else None
        self.loader = feed.loader(
            readers,
            framework="torch",
            device=args.device if args.device.type == "cuda" and not self._collate else None,
            rank=args.process_index // replicas,
            world_size=ranks,
            collate=None if self._collate else collate,
            micro_batch_size=self._size,
            shared=readers > 0,
        )

    def __len__(self) -> int:
        if self._size and self._rows is not None:
            return -(-self._rows // (self._size * self._ranks))
        return len(self.loader) * self.passes

    def __iter__(self) -> Iterator[Inputs]:
        for step in self.loader:
            last = self.loader.last
            for value, info in zip(step, last, strict=True) if self._size else [(step, last)]:
                inputs = Inputs(self._collate(value) if self._collate else value)
                inputs.info, inputs.row_ids, inputs.teachers = info, info.row_ids, self._teachers
                yield inputs

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def steps_in(self, epoch: int) -> int | None:
        """Return the loader's steps in that epoch, or None if only reading can tell."""
        try:
            return self.loader._steps_of(epoch)
        except UnknownLengthError:
            return None
