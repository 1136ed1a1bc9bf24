"""One loop over a `DataLoader`, and the workers that its loops take turns with."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, Self

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from raydata_feed.dataloader.epochs import Epoch, Epochs, samplers_of
from raydata_feed.dataloader.fetching import Fetching
from raydata_feed.dataloader.turns import Loop
from raydata_feed.dataloader.workers import InProcess, Readers, Workers
from raydata_feed.errors import ReaderError
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.loading.ranks import global_rank


class WorkerSets:
    """A loader's sets of workers. As in torch, loops that overlap each have a set of their own."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._users: dict[Workers, weakref.ref[BatchIterator] | None] = {}
        self._closed: list[Workers] = []
        weakref.finalize(self, _close_all, self._users)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerSets, (self.device,)

    def figures(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Return the figures of the set that has made the most steps, even if it is closed."""
        known = list(self._users) or self._closed or [self._add(loader)]
        return max(known, key=lambda workers: workers.counters.steps).figures(fresh=True)

    def take(self, loader: DataLoader[Any], user: "BatchIterator") -> Workers:
        for workers in [each for each, ref in self._users.items() if not (ref and ref())]:
            if workers.size == loader.num_workers:
                break
            workers.close()
            del self._users[workers]
        else:
            workers = self._add(loader)
        self._users[workers] = weakref.ref(user)
        return workers

    def give_back(self, workers: Workers) -> None:
        if workers in self._users:
            self._users[workers] = None

    def close(self) -> None:
        self._closed = list(self._users) or self._closed
        _close_all(self._users)

    def _add(self, loader: DataLoader[Any]) -> Workers:
        tags = {"feed": type(loader.dataset).__name__, "rank": str(global_rank()[0])}
        kind = Readers if loader.num_workers else InProcess
        self._users[workers := kind(loader.num_workers, tags, self.device)] = None
        return workers


def _close_all(users: dict[Workers, Any]) -> None:
    while users:
        users.popitem()[0].close()


class BatchIterator:
    """It begins an epoch at its first step. After an exception it can go on, like torch's."""

    def __init__(self, loader: DataLoader[Any], epochs: Epochs, worker_sets: WorkerSets) -> None:
        self._loader, self._epochs, self._worker_sets = loader, epochs, worker_sets
        self._epoch: Epoch | None = None
        self._workers: Workers | None = None
        self._steps: Iterator[LoadedStep] | None = None
        self._failed: LoadedStep | None = None
        self._given, self._loads, self._has_ended = 0.0, 0, False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        asked = perf_counter()
        epoch, workers = self._epoch, self._workers
        if epoch is None or workers is None or self._loads != self._epochs.loads:
            epoch, workers = self._begin()
        if workers.closed.is_set():
            raise ReaderError("the loader was closed during this loop; begin a new loop")
        if self._failed:  # Until now, saved state would have tried that batch again.
            self._advance(epoch, self._failed)
        counters = workers.counters
        counters.train_seconds += self._given and asked - self._given
        counters.waiting_since = asked
        try:
            self._steps = self._steps or workers.steps(epoch.position)
            step = next(self._steps, None)
        except BaseException:
            self._steps = None
            raise
        finally:
            self._given, counters.waiting_since = perf_counter(), None
            if counters.steps:
                counters.wait_seconds += self._given - asked
            else:
                counters.start_seconds += self._given - asked
        if step is None:
            raise self._end(epoch, workers)
        if step.info:
            self._failed = step
            raise step.info.error()
        counters.steps += 1
        counters.rows += step.rows
        self._advance(epoch, step)
        return step.value

    def is_at_end(self) -> bool:
        """Tell whether the latest batch of a map-style data set was the last of its epoch."""
        assert self._epoch and self._epoch.sampled
        self._epoch.sampled.read_to(self._epoch.position.step + 1)
        return self._epoch.sampled.stop <= self._epoch.position.step

    def _begin(self) -> tuple[Epoch, Workers]:
        loader, epochs = self._loader, self._epochs
        self._steps = self._failed = None
        if self._workers is not None:
            self._worker_sets.give_back(self._workers)
        if self._epoch is None or self._loads != epochs.loads:
            self._workers, self._epoch = None, epochs.begin(loader)
            self._loads = epochs.loads
        fetching = Fetching(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            loader.batch_sampler is not None,
            loader.batch_size,
            loader.drop_last,
        )
        assert epochs.seeds is not None
        loop = Loop(
            fetching,
            epochs.seeds,
            self._epoch.sampled,
            samplers_of(loader).are_standard,
            self._epoch.first_batches,
            loader.persistent_workers,
            loader.prefetch_factor or 1,
            loader.timeout or None,
            _pinner() if loader.pin_memory and self._worker_sets.device is None else None,
        )
        workers = self._worker_sets.take(loader, self)
        try:
            workers.begin(loop, self._epoch.position.epoch)
        except BaseException:
            self._worker_sets.give_back(workers)
            raise
        self._workers = workers
        return self._epoch, workers

    def _advance(self, epoch: Epoch, step: LoadedStep) -> None:
        if epoch.look_ahead:
            epoch.look_ahead.advance(step.position)
        self._failed, self._epochs.current, epoch.position = None, epoch, step.position
        if epoch.sampled:
            del epoch.sampled.steps[step.position.step - 1]

    def _end(self, epoch: Epoch, workers: Workers) -> BaseException:
        self._has_ended, self._steps = True, None
        self._worker_sets.give_back(workers)
        if epoch.sampled and epoch.sampled.error:
            return epoch.sampled.error
        self._epochs.end(epoch)
        return StopIteration()


def _pinner() -> Callable[[Any], Any] | None:
    if torch.cuda.is_available():
        return partial(_pinned, torch.cuda.current_device())
    warnings.warn("pin_memory=True has no effect, since there is no CUDA device", stacklevel=4)
    return None


def _pinned(device: int, batch: Any) -> Any:
    # Another thread may run this, and would otherwise make a context on the first device.
    with torch.cuda.device(device):
        return pin_memory(batch)  # type: ignore[no-untyped-call]
