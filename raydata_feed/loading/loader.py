"""`Loader`: the rules of epochs, positions and saved state."""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NoReturn, Self

from raydata_feed.errors import (
    ArgumentError,
    PicklingError,
    ReaderError,
)
from raydata_feed.loading.config import LoaderConfig
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.lightning import LookAhead, begin_epoch_anew
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.loading.monitor import watch
from raydata_feed.loading.options import BatchOptions
from raydata_feed.loading.ranks import RankFinder
from raydata_feed.loading.state import load_state, save_state
from raydata_feed.loading.stats.table import table_of
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.arguments import whole_number

_numbers = itertools.count()


class Loader:
    """One rank's batches of a feed, epoch after epoch. `Feed.loader` and `connect` make one.

    Readers start with the first batch, and stop when the loader is closed, leaves its `with`
    block or is no longer referenced.
    """

    last: Any
    """The attributes (`row_ids`, `loss_scale`, ...) of the latest step's batch or batches."""

    batch_sampler = None
    """Lightning reads it from whatever has a `sampler`."""

    def __init__(self, config: LoaderConfig, ranks: RankFinder, options: BatchOptions) -> None:
        self._ranks = ranks
        self._to_device = options.to_device
        share = Share(0, 1, options.devices or 1, options.micro_batch_size, options.most_ahead)
        self._epoch_reader = EpochReader(
            config.start,
            share,
            options.framework,
            bool(options.devices),
            options.timeout,
            options.collate,
        )
        self._close = weakref.finalize(self, self._epoch_reader.close)
        if config.is_started:
            self._epoch_reader.host()
        self._steps_of, self._fingerprint = config.steps, config.fingerprint
        self._is_at_step = config.is_at_step
        self._position = Position()
        self._is_begun = False
        """Whether a `for` has started at, or come through, this position's epoch."""
        self._is_restored = self._is_cycling = False
        self._iterator = 0
        """The number of the only iterator that may still yield."""
        self._look_ahead: LookAhead | None = None
        self._has_run = False
        self._runs_on = config.runs_on and not options.collate
        self._tags = {"feed": config.name, "loader": str(next(_numbers))}
        self.last = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the readers. The position can still be read and saved."""
        self._close()

    @property
    def rank(self) -> int:
        """The rank that was given, or else that of `torch.distributed`."""
        return self._ranks.find()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks that share each global batch."""
        return self._ranks.find()[1]

    @property
    def epoch(self) -> int:
        """The epoch under way; between epochs, the next one."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """How many steps of that epoch have been yielded."""
        return self._position.step

    def __len__(self) -> int:
        """The steps of `epoch`. With a budget or `pack`, epochs may differ."""
        return self._steps_of(self.epoch)

    def __reduce__(self) -> NoReturn:
        raise PicklingError("a loader cannot be pickled; pass on its feed and its state_dict()")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """The next epoch, also after a `break`; or the rest of an epoch just restored."""
        self._iterator += 1
        return self._iterate(self._iterator, endless=False)

    def cycle(self) -> Iterator[Any]:
        """Epoch after epoch, without end."""
        self._iterator += 1
        return self._iterate(self._iterator, endless=True)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` yield that epoch. A position just restored in it is kept."""
        epoch = whole_number("epoch", epoch)
        if not (self._is_restored and epoch == self.epoch):
            self._iterator += self._is_begun and not self._is_cycling
            self._position = self._position.start_of(epoch)
            self._is_begun, self._is_restored, self._look_ahead = False, False, None

    @property
    def sampler(self) -> "_Sampler":
        """Where Lightning, and loops that were written for a DataLoader, call `set_epoch`."""
        return _Sampler(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest step, as plain JSON data that is equal on all ranks."""
        position = self._look_ahead.trained if self._look_ahead else self._position
        return save_state(position, self._fingerprint, self._epoch_reader.stop)

    def load_state_dict(self, state: dict[str, Any], *, same_feed: bool = False) -> None:
        """Go on from there, with any number of readers and ranks. A loop under way jumps there.

        Args:
            state: What `state_dict` returned. State of another feed is a `StateError`.
            same_feed: Says that this feed has the same rows as the state's, although the sample of
                its data or its functions' bound values differ. All else is still checked.
        """
        self._position, stop = load_state(state, self._fingerprint, same_feed, self._is_at_step)
        self._is_begun, self._is_restored, self._look_ahead = False, True, None
        if self._epoch_reader.stop is None:
            self._epoch_reader.stop = stop

    def resize(self, num_workers: int) -> None:
        """Add or remove readers, also in mid-epoch. No batch changes."""
        self._require_open()
        self._epoch_reader.host().resize(whole_number("num_workers", num_workers, 1))

    def stats(self, *, show: bool = True) -> dict[str, Any]:
        """Where the time has gone, and which stage limits the feed. It prints a table too."""
        figures = self._epoch_reader.figures(fresh=True)
        if show:
            print(table_of(figures))
        return figures

    def _iterate(self, iterator: int, endless: bool) -> Iterator[Any]:
        if iterator == self._iterator:
            self._start_loop()
        counters = self._epoch_reader.counters
        asked = counters.waiting_since = perf_counter()
        try:
            while iterator == self._iterator:
                start = self._position
                for value, last, position, rows in self._begin(endless):
                    given, counters.waiting_since = perf_counter(), None
                    if counters.steps:
                        counters.wait_seconds += given - asked
                    else:
                        counters.start_seconds = given - asked
                    counters.steps += 1
                    counters.rows += rows
                    if self._look_ahead:
                        self._look_ahead.advance(position)
                    # With no call between this and the yield, Ctrl-C cannot skip a batch.
                    self.last, self._position = last, position
                    yield value
                    asked = counters.waiting_since = perf_counter()
                    counters.train_seconds += asked - given
                    if iterator != self._iterator or not self._is_begun or not self._close.alive:
                        break
                else:
                    self._end_epoch(start, endless)
                    if not endless:
                        return
        finally:
            if counters.waiting_since == asked:  # Not if the loop was left, or another has begun.
                counters.wait_seconds += (perf_counter() - asked) * bool(counters.steps)
                counters.waiting_since = None

    def _start_loop(self) -> None:
        earlier = self._look_ahead
        if earlier and earlier.is_unused:
            self._position = earlier.start
        elif self._is_begun:
            self._position = self._position.start_of(self.epoch + 1)
        self._look_ahead = LookAhead.of_caller(self._position)

    def _end_epoch(self, start: Position, endless: bool) -> None:
        if self._look_ahead:
            self._look_ahead.advance(self._position)
        if endless and not self.step:
            raise ArgumentError(f"cycle() cannot go on, since epoch {start.epoch} has no batch")
        self._position, self._is_begun = self._position.start_of(start.epoch + 1), False

    def _require_open(self) -> None:
        if not self._close.alive:
            raise ReaderError("the loader is closed; make a new one")

    def _begin(self, endless: bool) -> Iterator[LoadedStep]:
        self._require_open()
        self._epoch_reader.set_rank(*self._ranks.find())
        self._is_begun, self._is_restored, self._is_cycling = True, False, endless
        if not self._has_run:
            watch(self._epoch_reader, {**self._tags, "rank": str(self.rank)})
        # A loader that is read once, as for a test set, must not start on a second epoch.
        steps = self._epoch_reader.epoch(self._position, endless or self._has_run or self._runs_on)
        self._has_run = True
        return self._to_device(steps, self._epoch_reader.counters)


@dataclass(frozen=True)
class _Sampler:
    loader: Loader

    def set_epoch(self, epoch: int) -> None:
        """A loop under way goes on, or jumps there: Lightning may have begun it by now."""
        loader, ahead = self.loader, self.loader._look_ahead
        if ahead and ahead.is_unused:
            # On a resume it has taken a batch before it says which epoch it wants.
            if epoch != ahead.start.epoch:
                begin_epoch_anew()
                loader.set_epoch(epoch)
                ahead.fetch_again()
        elif epoch != loader.epoch:
            begin_epoch_anew()
            iterator = loader._iterator
            loader.set_epoch(epoch)
            loader._iterator = iterator
