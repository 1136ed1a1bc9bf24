"""`GraphDataloader`: a feed of the examples' numbers, whose collate fetches and joins them."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self

import cloudpickle
import numpy as np
import xxhash

import raydata_feed as rf
from raydata_feed.compat._passes import next_pass
from raydata_feed.compat.pgl._graphs import MultiGraph
from raydata_feed.primitives.arguments import whole_number


class GraphDataloader:
    """Each `for` is an epoch of `(MultiGraph, labels)`, the same for any `num_workers`.

    One worker is this process. More are reader actors, which start with the first batch and get a
    copy of the loader as it is then. They stop when it is closed or dropped, or a loop ends early,
    and start anew for an epoch if the loader or its data set has changed.
    """

    _loader: rf.Loader | None = None
    """The workers' between two epochs, and the settings that it was made for."""
    _settings: object = None
    _epoch = 0

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int | None = 0,
        num_workers: int = 1,
        buf_size: int = 1000,
        shuffle: bool = True,
    ) -> None:
        self.dataset, self.shuffle = dataset, shuffle
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.seed = whole_number("seed", seed or 0, bits=64)
        self.num_workers = whole_number("num_workers", num_workers)
        self.buf_size = whole_number("buf_size", buf_size, 1)

    def batch_fn(self, batch_examples: list[Any]) -> Any:
        """Makes a batch of a list of examples. A subclass may return anything."""
        labels = np.array([example[1] for example in batch_examples], np.int64)
        graphs = MultiGraph(example[0] for example in batch_examples)
        return graphs, labels.reshape(len(labels), -1)

    def __iter__(self) -> Iterator[Any]:
        settings = self._digest() if self.num_workers > 1 else None
        if settings != self._settings:
            self.close()
        # Taken out, so that a loop inside this one gets a loader of its own.
        loader, self._loader = self._new_loader() if self._loader is None else self._loader, None
        loader.set_epoch(self._epoch)
        self._epoch += 1
        try:
            yield from loader
        except BaseException:  # An error, or a loop that was left early.
            loader.close()
            raise
        if self.num_workers > 1:
            self._loader, self._settings = loader, settings

    def _digest(self) -> object:
        """Return a checksum of all that the workers get a copy of."""
        state = {k: v for k, v in vars(self).items() if k not in ("_loader", "_settings", "_epoch")}
        digest = xxhash.xxh3_128()
        try:
            cloudpickle.dump(state, SimpleNamespace(write=digest.update), protocol=4)
        except Exception:  # The new loader names what cannot be pickled.
            return object()
        return digest.digest()

    def _new_loader(self) -> rf.Loader:
        is_remote = self.num_workers > 1
        feed = _numbers(self.dataset, self.batch_size, self.seed if self.shuffle else None)
        return feed.loader(
            self.num_workers * is_remote,
            rank=0,
            world_size=1,
            # A loader that is kept must not hold its owner, or neither would be freed.
            collate=partial(_collate, copy.copy(self) if is_remote else self),
            prefetch_steps=self.buf_size,
            reader_cpus=0,
        )

    def __len__(self) -> int:
        """The number of examples, not of batches."""
        return len(self.dataset)

    def __getitem__(self, idx: int | Iterable[int]) -> Any:
        if isinstance(idx, Iterable):
            return [self.dataset[index] for index in idx]
        return self.dataset[idx]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def scan(self) -> Iterator[Any]:
        """The examples in order."""
        return (self.dataset[index] for index in range(len(self)))

    def close(self) -> None:
        """Stop the workers. The next epoch starts them again."""
        if self._loader is not None:
            self._loader.close()
        self._loader = None


def batch_iter(
    data: Any,
    batch_size: int,
    fid: int,
    num_workers: int,
    *,
    seed: int = 0,
    epoch: int | None = None,
) -> Iterator[list[Any]]:
    """Worker `fid`'s share of the shuffled batches, each a list of examples.

    `epoch` defaults to the number of earlier calls for the same worker, sizes and seed, in this
    process and in the workers that its parent forked before. So workers that are called equally
    often agree on an order, and each pass has another.
    """
    fid, num_workers = _worker(fid, num_workers)
    if epoch is None:
        key = len(data), whole_number("batch_size", batch_size, 1), fid, num_workers
        epoch = next_pass((*key, whole_number("seed", seed, bits=64)))
    return _share(data, _numbers(data, batch_size, seed), fid, num_workers, epoch)


def scan_batch_iter(data: Any, batch_size: int, fid: int, num_workers: int) -> Iterator[list[Any]]:
    """Worker `fid`'s share of the batches in order."""
    return _share(data, _numbers(data, batch_size, None), *_worker(fid, num_workers), 0)


def _numbers(data: Any, batch_size: int, seed: int | None) -> rf.Feed:
    feed = rf.from_arrays({"index": np.arange(len(data))})
    return (feed if seed is None else feed.shuffle(seed)).batch(batch_size)


def _collate(loader: GraphDataloader, batch: rf.Batch) -> Any:
    return loader.batch_fn([loader.dataset[index] for index in batch["index"].tolist()])


def _worker(fid: Any, num_workers: Any) -> tuple[int, int]:
    if whole_number("fid", fid) >= whole_number("num_workers", num_workers, 1):
        raise rf.ArgumentError(f"fid must be from 0 to {num_workers - 1}, not {fid}")
    return fid, num_workers


def _share(data: Any, feed: rf.Feed, fid: int, workers: int, epoch: int) -> Iterator[list[Any]]:
    with feed.loader(0, rank=0, world_size=1) as loader:
        loader.set_epoch(epoch)
        # PGL counts batches from 1, and gives batch k to worker k mod W.
        for batch in islice(loader, (fid - 1) % workers, None, workers):
            yield [data[index] for index in batch["index"].tolist()]
