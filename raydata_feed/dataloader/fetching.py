"""The tasks that look samples up and collate them, as torch's workers do."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker

from raydata_feed.dataloader.changes import checksum_of
from raydata_feed.dataloader.draws import GlobalStates, OwnGenerator, PrivateStream, Seeds
from raydata_feed.dataloader.held import held_generators
from raydata_feed.dataloader.sending import SentValue
from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.primitives.timing import TRANSFER, meter
from raydata_feed.sources.value_sample import sample_of_value
from raydata_feed.usercode.function import blame
from raydata_feed.usercode.pickling import CarriedError, PickledValue
from raydata_feed.usercode.seeding import seed_all
from raydata_feed.usercode.threads import own_turn
from raydata_feed.worker.context import ProbeResult
from raydata_feed.worker.worker import Summary, Task, Worker


@dataclass(frozen=True)
class Fetching:
    """The user's code, and how its samples are grouped into batches."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], Any] | None
    is_batched: bool
    batch_size: int | None
    drop_last: bool

    def __str__(self) -> str:
        return f"dataset({type(self.dataset).__name__})"


@dataclass(frozen=True)
class EpochSetup:
    """What all tasks of one loop have in common."""

    epoch: int
    seeds: Seeds
    num_workers: int
    is_persistent: bool
    loop: int
    """No other loop of this process has that number."""
    version: int
    """This number changes when the trainer sends the data set again."""

    def worker_seed(self, worker: int) -> int:
        """Return the seed in `get_worker_info`. Data sets rely on it being a base plus the id."""
        return (key_of(KeyPurpose.BUILD, self.seeds.data, self.epoch) >> 2) + worker

    def stream_of(self, worker: int) -> PrivateStream:
        if not self.num_workers:
            return PrivateStream(self.seeds.order_keys(self.epoch))
        seed = self.worker_seed(worker)
        return PrivateStream({"random": seed, "numpy": key_of(seed), "torch": seed})


class Failure:
    """It stands for a batch whose code has raised. A loop may catch the error and go on."""

    __slots__ = ("_error",)

    def __init__(self, error: Exception | CarriedError) -> None:
        self._error = error

    def error(self) -> BaseException:
        return self._error.rebuild() if isinstance(self._error, CarriedError) else self._error


class Fetched(NamedTuple):
    """The result of one task."""

    batches: list[Any]
    """Each is a `Failure`, or else a `PickledValue` if it comes from a reader."""
    rows: list[int]
    first_batch: str = ""
    """If the task began to iterate over the data set, this is a digest of the first batch."""


@dataclass
class FetchSummary(Summary):
    """Its rows are batches."""

    fetching_seconds: float = 0.0
    """Unlike `seconds`, this leaves out the start of a worker."""


@dataclass
class _WorkerState:
    """What a worker keeps between tasks. It can always be made again."""

    fetching: Fetching
    setup: EpochSetup
    info: Any
    """This is the result of `get_worker_info`, which is None in the trainer's process."""
    stream: PrivateStream
    checksum: str | None = None
    """This is the checksum that `fetching` had when it was loaded, if that is needed."""
    batches: Iterator[tuple[Any, int]] | None = None
    made: int = 0
    """This many batches were taken from `batches`."""
    label: str = field(init=False)

    def __post_init__(self) -> None:
        self.label = str(self.fetching)

    @cached_property
    def held(self) -> dict[int, OwnGenerator]:
        """The generators of the user's code, as they are after `worker_init_fn`."""
        return held_generators(dataset=self.fetching.dataset, collate_fn=self.fetching.collate_fn)

    @cached_property
    def key(self) -> int:
        return key_of(KeyPurpose.CODE, self.setup.seeds.data)

    @contextmanager
    def seen_as(self, info: Any) -> Iterator[None]:
        outer, torch_worker._worker_info = torch_worker._worker_info, info
        try:
            yield
        finally:
            torch_worker._worker_info = outer

    def running(self) -> AbstractContextManager[None]:
        """Return a context in which `get_worker_info` describes this worker."""
        return self.seen_as(self.info) if self.info else nullcontext()

    def looked_up(self, indices: Any) -> Any:
        dataset = self.fetching.dataset
        if not self.fetching.is_batched:
            return dataset[indices]
        if many := getattr(dataset, "__getitems__", None):
            return many(indices)
        return [dataset[index] for index in indices]

    def collated(self, samples: Any) -> Any:
        """Return the batch, in the form in which it goes to the trainer."""
        collate = self.fetching.collate_fn
        is_default = collate is default_collate
        # In a worker, torch's function would stack into shared memory, which is of no use here.
        with meter().timed("collate_fn"), self.seen_as(None) if is_default else nullcontext():
            batch = collate(samples)
        if not self.info:
            return batch
        with meter().timed(TRANSFER):
            return PickledValue.of(batch, "a batch", may_change=not is_default)

    def failure(self, error: Exception, where: str) -> Failure:
        try:
            blame(error, f"{self.label} or collate_fn", f"{where} of epoch {self.setup.epoch}")
        except Exception as replaced:
            error = replaced
        return Failure(CarriedError.of(error) if self.info else error)


@dataclass(frozen=True)
class FetchTask(Task):
    """It makes `count` batches from number `first` on. Its input is the loader's `Fetching`."""

    setup: EpochSetup
    worker: int
    first: int
    count: int

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        # If Ctrl-C ends the task, the state is lost with it, and so is never half updated.
        state = worker.cache.instances.pop((FetchTask, self.worker), None)
        # Like a probe's, the time of a reader's first task is start-up, which stats() leaves out.
        probe = ProbeResult() if state is None and worker.is_remote else None
        if state is None or state.setup.loop != self.setup.loop or state.made > self.first:
            state = self._begin(inputs[0], state)
        began = perf_counter()
        with state.running(), meter().timed(state.label):
            fetched = self._fetch(state)
        worker.cache.instances[FetchTask, self.worker] = state
        nbytes = sum(len(batch) for batch in fetched.batches if isinstance(batch, PickledValue))
        return fetched, FetchSummary(
            len(fetched.batches), nbytes, probe=probe, fetching_seconds=perf_counter() - began
        )

    def _begin(self, given: Fetching | SentValue, earlier: _WorkerState | None) -> _WorkerState:
        """Return the state at the start of a loop, as a fork of the trainer would have it."""
        setup, stream = self.setup, self.setup.stream_of(self.worker)
        if isinstance(given, Fetching):
            return _WorkerState(given, setup, None, stream)
        if earlier and (earlier.setup.version != setup.version or earlier.setup.loop == setup.loop):
            earlier = None
        if earlier and earlier.setup.is_persistent and setup.is_persistent:
            return _WorkerState(earlier.fetching, setup, self._info(earlier.fetching), stream)
        with meter().timed(TRANSFER):
            # Loading may take seconds, so a copy that the last loop has not changed is used again.
            checksum = earlier and checksum_of(earlier.fetching, is_thorough=True)
            if earlier and checksum and checksum == earlier.checksum:
                fetching = earlier.fetching
            else:
                fetching = given.private_copy()
                checksum = None if setup.is_persistent else checksum_of(fetching, is_thorough=True)
        torch.set_num_threads(1)
        state = _WorkerState(fetching, setup, self._info(fetching), stream, checksum)
        if fetching.worker_init_fn is not None:
            with state.running(), stream.in_use(), meter().timed("worker_init_fn"):
                fetching.worker_init_fn(self.worker)
        return state

    def _info(self, fetching: Fetching) -> Any:
        return torch_worker.WorkerInfo(
            id=self.worker,
            num_workers=self.setup.num_workers,
            seed=self.setup.worker_seed(self.worker),
            dataset=fetching.dataset,
        )

    def _fetch(self, state: _WorkerState) -> Fetched:
        raise NotImplementedError


@dataclass(frozen=True)
class LookUp(FetchTask):
    """It makes batches of a map-style data set, each with draws that depend on no other batch."""

    steps: list[tuple[Any, int]] | bytes
    """It has the indices and the checksum of each step, and is pickled for a reader."""

    def __str__(self) -> str:
        last = self.first + self.count - 1
        return f"making steps {self.first} to {last} of epoch {self.setup.epoch}"

    def _fetch(self, state: _WorkerState) -> Fetched:
        steps = pickle.loads(self.steps) if isinstance(self.steps, bytes) else self.steps
        fetched = Fetched([], [])
        with own_turn():
            outside, held = GlobalStates(), [(each, each.get()) for each in state.held.values()]
            try:
                for step, (indices, checksum) in enumerate(steps, self.first):
                    # With the checksum, ranks draw alike only if they have the same rows.
                    seed_all(key := key_of(state.key, self.setup.epoch, step, checksum))
                    for way, generator in state.held.items():
                        generator.seed(key_of(key, way))
                    fetched.batches.append(self._batch(state, indices, step))
                    fetched.rows.append(len(indices) if state.fetching.is_batched else 1)
            finally:
                outside.restore()
                for generator, before in held:
                    generator.set(before)
        return fetched

    def _batch(self, state: _WorkerState, indices: Any, step: int) -> Any:
        try:
            return state.collated(state.looked_up(indices))
        except Exception as error:
            return state.failure(error, f"indices {repr(indices)[:400]}, at step {step}")


@dataclass(frozen=True)
class Iterate(FetchTask):
    """It makes one worker's batches of an iterable data set, and fewer of them at its end.

    A worker that does not stand at the first of them makes the earlier ones again.
    """

    def __str__(self) -> str:
        last = self.first + self.count - 1
        return f"making batches {self.first} to {last} of worker {self.worker}"

    def _fetch(self, state: _WorkerState) -> Fetched:
        batches, rows, first_batch = [], [], ""
        state.batches = state.batches or self._batches(state)
        with state.stream.in_use():
            for batch, size in islice(state.batches, self.first + self.count - state.made):
                if not state.made:
                    first_batch = _digest_of(batch)
                if state.made >= self.first:
                    batches.append(batch)
                    rows.append(size)
                state.made += 1
        return Fetched(batches, rows, first_batch)

    def _batches(self, state: _WorkerState) -> Iterator[tuple[Any, int]]:
        fetching, samples = state.fetching, iter(state.fetching.dataset)
        size, has_ended = fetching.batch_size or 1, False
        while not has_ended:
            group: list[Any] = []
            try:
                # Torch asks only for `__next__` of the iterator, and `islice` would need more.
                try:
                    while len(group) < size:
                        group.append(next(samples))
                except StopIteration:
                    has_ended = True
                    if not group or fetching.drop_last:
                        return
                batch = state.collated(group if fetching.is_batched else group[0])
            except Exception as error:
                batch = state.failure(error, f"batch {state.made} of worker {self.worker}")
            yield batch, len(group)


def _digest_of(batch: Any) -> str:
    sample = sample_of_value(batch.load() if isinstance(batch, PickledValue) else batch)
    return hashlib.sha256(ascii(sample).encode()).hexdigest()[:8]
