"""`DataLoader`, which has the arguments and attributes of torch's and the readers of a feed."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
import torch.utils.data
from torch.utils.data import IterDataPipe, MapDataPipe

from raydata_feed.dataloader.accelerate import Prepared, prepare
from raydata_feed.dataloader.epochs import Epochs, samplers_of
from raydata_feed.dataloader.iterator import BatchIterator, WorkerSets
from raydata_feed.dataloader.trainers import (
    EpochSetter,
    loop_that_sets_epoch,
    preparing,
    refuse_hugging_face_trainer,
    refuse_rebuilding,
)
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.loading.device import find_device
from raydata_feed.loading.stats.table import table_of
from raydata_feed.primitives.arguments import whole_number

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """A `DataLoader` takes the place of torch's, and is a subclass of it.

    Beyond torch's, it resumes from `state_dict`, survives the death of a worker and has `stats`. A
    map-style data set gives the same batches and random augmentations for any `num_workers`. Like
    torch's, it divides the rows among ranks only through a sampler such as `DistributedSampler`, or
    after `accelerator.prepare`.

    Args:
        dataset: A map-style data set, or a `torch.utils.data.IterableDataset`.
        batch_size: The number of samples in a batch of this rank. With None, each sample is a step.
        shuffle: Whether each epoch has a new random order.
        sampler: It gives the indices of the samples, in place of `shuffle`.
        batch_sampler: It gives the indices of each batch, in place of `batch_size`, `shuffle`,
            `sampler` and `drop_last`.
        num_workers: The number of reader processes. With 0, this process makes the batches. Readers
            get a pickled copy of the data set, as it is at the start of each loop.
        collate_fn: It makes a batch of a list of samples. The default is torch's.
        pin_memory: Whether to put tensors into pinned memory, for a quick copy to a CUDA device.
        drop_last: Whether to leave out a last batch that is too small.
        timeout: The seconds after which the wait for a block is a `TimeoutError`, or 0 for none.
        worker_init_fn: Each worker calls it with its id. Seeding generators there has no effect on
            a map-style data set, since they are seeded for each batch.
        multiprocessing_context: It is checked, and has no effect.
        generator: The seed and the order of `shuffle` are drawn from it.
        prefetch_factor: The number of blocks that each worker makes ahead, 2 by default. A block is
            one batch, or as many as fit into 32 MiB and half a second.
        persistent_workers: Whether workers keep their copy of an unchanged data set from loop to
            loop, and do not call `worker_init_fn` again. Their processes stay in either case.
        pin_memory_device: It has no effect, as in torch.
        in_order: It has no effect, since batches always come in order.
        seed: With the epoch's number, it decides the order of `shuffle` and all that samplers, the
            data set and `collate_fn` draw from the global generators of `random`, NumPy and torch.
            It also seeds the generators that a map-style data set or its `collate_fn` holds. With
            None, the first loop draws it from `generator` or from torch's global generator.
        device: A torch device to which each batch is copied, while the one before is in use.

    Raises:
        ValueError: Arguments conflict, or one has a value that torch refuses too.
        ArgumentError: `dataset` is a feed or a DataPipe, or `seed` or `device` cannot be used.
        ResourceError: The device is not there.

    Example:
        >>> pairs = [(np.float32(n), n % 2) for n in range(5)]
        >>> for x, y in rf.DataLoader(pairs, batch_size=3):
        ...     print(x, y)
        tensor([0., 1., 2.]) tensor([0, 1, 0])
        tensor([3., 4.]) tensor([1, 0])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        _require_data_set(dataset)
        if seed is not None and generator is not None:
            raise ArgumentError("seed and generator each decide the draws; pass only one of them")
        # Inside its hooks, Lightning wraps the constructors that it knows to note their arguments.
        # If this class is first imported there, it would note torch's, without seed and device.
        inspect.unwrap(torch.utils.data.DataLoader.__init__)(
            self,
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        # Lightning makes a loader anew from the attributes that are named like its arguments.
        self.in_order, self.seed, self.device = in_order, seed, device
        self.__epochs = Epochs(None if seed is None else whole_number("seed", seed))
        self.__worker_sets = WorkerSets(None if device is None else find_device(device))
        self.__prepared: Prepared | None = None

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            if name == "_is_accelerate_prepared" and (found := preparing(sys._getframe(1))):
                self.__prepared = prepare(self, self.__epochs, *found)
                return True  # Accelerate then returns this loader as it is.
            value = super().__getattribute__(name)
            if name == "sampler" and (loop := loop_that_sets_epoch(sys._getframe(1))):
                return EpochSetter(self, self.__epochs, loop)
            if name == "timeout":  # Accelerate reads it once whenever it copies a loader.
                refuse_rebuilding(sys._getframe(1))
            return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        refuse_hugging_face_trainer(sys._getframe(1))
        return super().__len__()

    def __iter__(self) -> Iterator[T_co]:  # type: ignore[override]
        """Return an iterator over the next epoch, or over the rest of an epoch just restored.

        An exception of the data set or of `collate_fn` comes from the iterator in place of that
        batch, with its own class. So do the errors below.

        Returns:
            An iterator that yields what `collate_fn` made of each batch's samples.

        Raises:
            ArgumentError: The caller is Hugging Face's `Trainer`, which needs a feed.
            TypeError: The data set or a batch cannot be pickled.
            StateError: The sampler does not repeat the indices of a restored epoch.
            DataError: An iterable data set begins otherwise when it has to be read again.
            ResourceError: Ray cannot start.
            ReaderError: Workers keep dying, or the cluster has failed.
            TimeoutError: The `timeout` has passed.
        """
        refuse_hugging_face_trainer(sys._getframe(1))
        batches = BatchIterator(self, self.__epochs, self.__worker_sets)
        if self.__prepared is None:
            return batches
        self.set_epoch(self.__epochs.upcoming)  # Scripts rely on Accelerate to tell the sampler.
        return self.__prepared.loop(batches)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next loop yields, and tell the samplers and the data set.

        It starts at its first step, unless `load_state_dict` has just restored a position in it.
        Without this call, each loop is the next epoch.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ArgumentError: `epoch` is no whole number from 0 up.
        """
        self.__epochs.choose(whole_number("epoch", epoch))
        samplers_of(self).set_epoch(epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest batch, to be saved with a checkpoint.

        Returns:
            A dict of plain JSON data, whose `epoch` and `step` tell where the loader stands. It has
            the seed too, and each sampler's `epoch` and the states of the generators that it holds.

        Example:
            >>> loader = rf.DataLoader(range(6), batch_size=2, shuffle=True)
            >>> batches = iter(loader)
            >>> first, state = next(batches), loader.state_dict()
            >>> resumed = rf.DataLoader(range(6), batch_size=2, shuffle=True)
            >>> resumed.load_state_dict(state)
            >>> [batch.tolist() for batch in resumed] == [batch.tolist() for batch in batches]
            True
        """
        return self.__epochs.save(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved position, so that the next loop yields the rest of that epoch.

        The sampler gives the earlier indices again, but no sample is looked up. An iterable data
        set is read again from its start, and needs the same `num_workers`. With a
        `DistributedSampler`, every rank may load the state of any rank, also on another number of
        ranks if a step has the same rows in all.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateError: The state is of another loader or a later release, or has been edited.

        Warns:
            FeedWarning: The state is of another rank, whose seeds this rank cannot take over.
        """
        self.__epochs.load(self, state)

    def stats(self, *, show: bool = True) -> dict[str, Any]:
        """Return figures on where the time has gone, and on which stage limits the loader.

        Args:
            show: Whether to print the figures as a table too.

        Returns:
            The figures of `Loader.stats`, such as `rows_per_second`, `wait_share` and `bottleneck`.
        """
        figures = self.__worker_sets.figures(self)
        if show:
            print(table_of(figures))
        return figures

    def close(self) -> None:
        """Stop the workers, as dropping the loader does too. A later loop starts new ones."""
        self.__worker_sets.close()


def _require_data_set(dataset: Any) -> None:
    if type(dataset).__module__.startswith("raydata_feed.") and not hasattr(dataset, "__getitem__"):
        raise ArgumentTypeError(
            f"a {type(dataset).__name__} is no data set; loop over "
            'feed.batch(size).loader(framework="torch") instead'
        )
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        raise ArgumentTypeError(
            "rf.DataLoader does not shard or seed DataPipes as torch's does; use torch's loader, "
            "or write an IterableDataset"
        )
