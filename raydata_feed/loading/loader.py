"""This module holds `Loader`, with the rules of epochs, positions and saved state."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NoReturn, Self, TypeVar

from raydata_feed.errors import (
    ArgumentError,
    PicklingError,
    ReaderError,
    StateError,
)
from raydata_feed.loading.accelerate import Preparable
from raydata_feed.loading.config import LoaderConfig
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.lightning import LookAhead, begin_epoch_anew
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.loading.migration import start_in_version_1
from raydata_feed.loading.monitor import watch
from raydata_feed.loading.options import BatchOptions
from raydata_feed.loading.ranks import RankFinder
from raydata_feed.loading.skipping import epoch_start, require_since_change, skipped
from raydata_feed.loading.state import first_position, load_changed_state, load_state, save_state
from raydata_feed.loading.stats.feeds import feed_figures
from raydata_feed.loading.stats.table import table_of
from raydata_feed.plan.batches import Share
from raydata_feed.plan.ledger import ledger_of
from raydata_feed.plan.position import Position
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.primitives.constructors import private_constructor

T = TypeVar("T")

_numbers = itertools.count()


@private_constructor
class Loader(Preparable):
    """A loader yields one rank's batches of a feed, one epoch for each `for` loop.

    Get one from `Feed.loader` or `rf.connect`, and not by calling this class. Its readers, which
    are the processes that make the batches, start with the first batch. They stop when the loader
    is closed, leaves its `with` block or is no longer referenced.

    Attributes:
        last: The attributes of the latest step's batch, such as `row_ids` and `loss_scale`, which
            is useful with `collate`. It is a list if a step is one, and None before the first step.
        batch_sampler: This is always None. Lightning reads it from any loader that has a `sampler`.

    Example:
        >>> with rf.from_arrays({"x": np.arange(4)}).batch(2).loader(num_workers=0) as loader:
        ...     for epoch in range(2):
        ...         for batch in loader:
        ...             print(batch.epoch, batch.step, batch["x"])
        0 0 [0 1]
        0 1 [2 3]
        1 0 [0 1]
        1 1 [2 3]
    """

    last: Any
    batch_sampler = None
    _skipped_to: Position | None = None

    def __init__(self, config: LoaderConfig, ranks: RankFinder, options: BatchOptions) -> None:
        self._ranks = ranks
        share = Share(0, 1, options.devices or 1, options.micro_batch_size, options.most_ahead)
        self._epoch_reader = EpochReader(
            config.start,
            share,
            config.name_row,
            options.form,
            options.copier,
            options.timeout,
            options.collate,
        )
        self._close = weakref.finalize(self, self._epoch_reader.close)
        if config.is_started:
            self._epoch_reader.host()
        self._fingerprint, self._is_outdated = config.fingerprint, config.is_outdated
        self._config, self._other_config = config, config.with_former_chunks
        self._position = first_position(config.fingerprint)
        self._is_begun = False
        """This is True once a loop has begun to read the epoch of the current position."""
        self._is_restored = self._is_cycling = False
        self._iterator = 0
        """Iterators are numbered, and only the one with this number may still yield."""
        self._look_ahead: LookAhead | None = None
        self._has_run = False
        self._prefetches_next_epoch = config.prefetches_next_epoch and not options.collate
        self._tags = {"feed": config.name, "loader": str(next(_numbers))}
        self.last = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop this loader's readers, after which its position can still be read and saved."""
        self._close()

    @property
    def rank(self) -> int:
        """Return the rank that was given, or else that of `torch.distributed`, or else 0.

        Raises:
            ArgumentError: A launcher such as `torchrun` has started several processes, but there is
                no process group and no rank was given.
        """
        return self._ranks.find()[0]

    @property
    def world_size(self) -> int:
        """Return the number of ranks that divide each global batch.

        Raises:
            ArgumentError: A launcher such as `torchrun` has started several processes, but there is
                no process group and no rank was given.
        """
        return self._ranks.find()[1]

    @property
    def epoch(self) -> int:
        """Return the number of the epoch under way, or of the next one once a loop has ended."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """Return how many steps of the current epoch have been yielded."""
        return self._position.step

    def __len__(self) -> int:
        """Return the number of steps in the current epoch.

        With a `budget` or `pack`, epochs may differ, and the first call may read the files.

        Returns:
            The number of steps, which is the same on all ranks.

        Raises:
            TypeError: Only running the feed can tell, as after a `filter` or for a CSV file.
        """
        return self._steps_of(self.epoch)

    def _steps_of(self, epoch: int) -> int:
        if self._position.is_migrated and epoch == self.epoch:
            return self._config.steps(start_in_version_1(epoch, self._fingerprint.nesting))
        return self._config.steps(epoch_start(self._position, epoch))

    def __reduce__(self) -> NoReturn:
        raise PicklingError("a loader cannot be pickled; pass on its feed and its state_dict()")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Return an iterator over the next epoch, or over the rest of an epoch just restored.

        A loop that was left with `break` is not continued, and any older iterator ends. The errors
        below come from the iterator, and so does any exception of one of the feed's functions.

        Returns:
            An iterator that yields a `Batch` for each step, or what `collate` made of it. With
            `micro_batch_size` or a list of devices, each step is a list.

        Raises:
            ArgumentError: The rank cannot be found, or the rows show that the feed's steps are in
                an order that is refused.
            SchemaError: A row does not fit the feed's types.
            DataError: A file is damaged or has changed.
            StorageError: A file cannot be read.
            StateError: The source ends before the position that was restored.
            ResourceError: Ray cannot start, or has no room for the readers or a teacher.
            ReaderError: The loader is closed, readers keep dying, or the cluster has failed.
            TeacherError: A teacher keeps dying or is gone.
            TimeoutError: The `timeout` of the loader or of a teacher has passed.
        """
        self._iterator += 1
        return self._iterate(self._iterator, endless=False)

    def cycle(self) -> Iterator[Any]:
        """Return an iterator that goes on from epoch to epoch without end.

        It starts where a `for` over the loader would, and raises the same errors.

        Returns:
            An endless iterator of the loader's steps.

        Raises:
            ArgumentError: On reading, an epoch has no batch.

        Example:
            >>> batches = rf.from_arrays({"x": [1, 2]}).batch(2).loader(num_workers=0).cycle()
            >>> [next(batches).epoch for step in range(3)]
            [0, 1, 2]
        """
        self._iterator += 1
        return self._iterate(self._iterator, endless=True)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `for` loop yields.

        It starts at its first step, unless `load_state_dict` has just restored a position in it.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ArgumentError: `epoch` is no whole number from 0 up, or is earlier than the epoch in
                which the run was last changed.

        Example:
            >>> loader = rf.from_arrays({"x": [1, 2]}).batch(2).loader(num_workers=0)
            >>> loader.set_epoch(5)
            >>> [batch.epoch for batch in loader]
            [5]
        """
        epoch = whole_number("epoch", epoch)
        require_since_change(self._position, epoch)
        if not ((self._is_restored or self._has_just_skipped) and epoch == self.epoch):
            self._iterator += self._is_begun and not self._is_cycling
            self._position = self._position.start_of(epoch)
            self._is_begun, self._is_restored, self._look_ahead = False, False, None

    def skip(self, n: int) -> None:
        """Pass over the next `n` steps, so that later batches are those of an unbroken run.

        It goes on into later epochs if it must. A loop that is under way jumps there at its next
        step, but a `for` loop ends if that is in another epoch. The next `for` loop then starts
        there. Every rank must skip the same steps. If the feed knows its length, nothing is read.
        Otherwise it runs only the steps that decide where batches end.

        Args:
            n: The number of steps.

        Raises:
            ArgumentError: `n` is no whole number from 0 up, or an epoch has no batch.
            ReaderError: The loader is closed.

        Example:
            >>> loader = rf.from_arrays({"x": np.arange(6)}).batch(2).loader(num_workers=0)
            >>> loader.skip(4)
            >>> [(batch.epoch, batch["x"].tolist()) for batch in loader]
            [(1, [2, 3]), (1, [4, 5])]
        """
        self._require_open()
        if n := whole_number("n", n, bits=48):
            if self._is_outdated():
                self._epoch_reader.restart()
            # A loop that is under way must begin anew even if this fails, as its consumer is gone.
            self._is_begun, self._is_restored = False, True
            self._position = skipped(self._trained, n, self._epoch_reader.ask)
            self._look_ahead = None
        self._skipped_to = self._position

    @property
    def _has_just_skipped(self) -> bool:
        return self._position is self._skipped_to

    @property
    def _trained(self) -> Position:
        return self._look_ahead.trained if self._look_ahead else self._position

    @property
    def sampler(self) -> "_Sampler":
        """Return an object with `set_epoch`, for Lightning and for loops made for a DataLoader."""
        return _Sampler(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest step, to be saved with a checkpoint.

        Returns:
            A small dict of plain JSON data, which is equal on all ranks. It holds a fingerprint of
            the feed too, which `load_state_dict` checks.

        Example:
            >>> import json
            >>> loader = rf.from_arrays({"x": np.arange(6)}).batch(2).loader(num_workers=0)
            >>> first = next(iter(loader))
            >>> saved = json.dumps(loader.state_dict())
            >>> loader.load_state_dict(json.loads(saved))
            >>> loader.epoch, loader.step
            (0, 1)
        """
        return save_state(self._trained, self._fingerprint, self._epoch_reader.stop)

    def load_state_dict(
        self, state: dict[str, Any], *, same_feed: bool = False, allow_changes: bool = False
    ) -> list[str] | None:
        """Restore a saved position, so that the next `for` loop yields the rest of that epoch.

        The numbers of readers and ranks may differ from those that saved it. A loop that is under
        way jumps there at its next step.

        Args:
            state: What `state_dict` returned.
            same_feed: True says that this feed has the same rows as the saved one, although a
                sample of its data differs, or the values that its functions hold (in a closure, in
                defaults or through `functools.partial`). Everything else is still checked.
            allow_changes: True accepts the state of a feed with another batch size or budget,
                other weights, `rows` or feeds in a mix, or other functions or teachers. Each feed
                goes on where it stood, so no row is repeated or lost.

        Returns:
            With `allow_changes`, a sentence for each change, which is logged too. Otherwise None.

        Raises:
            StateError: The state is of another feed or a later release, or has been edited, or a
                change cannot keep a feed's place, as with another seed or other files. On
                reading, it means that the source ends before the saved position.

        Example:
            >>> feed = rf.from_arrays({"x": np.arange(6)}).batch(2)
            >>> with feed.loader(num_workers=0) as loader:
            ...     first = next(iter(loader))
            ...     state = loader.state_dict()
            >>> with feed.loader(num_workers=0) as loader:
            ...     loader.load_state_dict(state)
            ...     [batch["x"].tolist() for batch in loader]
            [[2, 3], [4, 5]]
        """

        def load(config: LoaderConfig) -> tuple[Position, int | None, list[str]]:
            fingerprint = config.fingerprint
            if allow_changes and (change := load_changed_state(state, fingerprint, same_feed)):
                return change[0], None, change[1]
            return *load_state(state, fingerprint, same_feed, config.is_at_step), []

        try:
            self._position, stop, changes = load(self._config)
        except StateError as error:
            self._position, stop, changes = self._load_with_other_chunks(state, load, error)
        self._is_begun, self._is_restored, self._look_ahead = False, True, None
        if self._epoch_reader.stop is None:
            self._epoch_reader.stop = stop
        return changes if allow_changes else None

    def resize(self, num_workers: int) -> None:
        """Change the number of readers, which is allowed in mid-epoch and changes no batch.

        In a loader that gathers on threads, it changes the number of those.

        Args:
            num_workers: The new number of readers.

        Raises:
            ArgumentError: `num_workers` is no whole number from 1 up, or the loader was made with
                `num_workers=0`.
            ReaderError: The loader is closed.
        """
        self._require_open()
        self._epoch_reader.resize(whole_number("num_workers", num_workers, 1))

    def stats(self, *, show: bool = True) -> dict[str, Any]:
        """Return figures on where the time has gone, and on which stage limits the feed.

        Args:
            show: Whether to print the figures as a table too.

        Returns:
            A dict with figures such as `steps`, `rows`, `rows_per_second` and `skipped_rows`.
            `wait_share` is the share of its time that the loop waited for batches, `reader_seconds`
            has the readers' time by stage, and `bottleneck` names the slowest stage. For each feed
            of a mix, `feeds` has its `rows`, `tokens` and `passes` in the whole run, on all ranks.

        Example:
            >>> loader = rf.from_arrays({"x": np.arange(6)}).batch(2).loader(num_workers=0)
            >>> batches = list(loader)
            >>> figures = loader.stats(show=False)
            >>> figures["steps"], figures["rows"]
            (3, 6)
        """
        figures = self._epoch_reader.figures(fresh=True)
        if (outline := self._fingerprint.outline).has_mix:
            figures["feeds"] = feed_figures(outline, ledger_of(self._position))
        if show:
            print(table_of(figures))
        return figures

    def _load_with_other_chunks(
        self, state: dict[str, Any], load: Callable[[LoaderConfig], T], error: StateError
    ) -> T:
        """Go on with the chunks that the state's run began with, or else raise `error`."""
        if (config := self._other_config()) is None:
            raise error
        try:
            loaded = load(config)
        except StateError as other:
            is_of_version_1 = isinstance(state, dict) and state.get("version") == 1
            raise (other if is_of_version_1 else error) from None
        self._epoch_reader.replace_host(config.start, config.name_row)
        self._fingerprint, self._is_outdated = config.fingerprint, config.is_outdated
        self._config, left = config, self._config
        self._other_config = lambda: left
        return loaded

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
                if self._has_just_skipped and self.epoch != start.epoch and not endless:
                    return
        finally:
            # The two differ if the caller left the loop, or if a newer loop has begun.
            if counters.waiting_since == asked:
                counters.wait_seconds += (perf_counter() - asked) * bool(counters.steps)
                counters.waiting_since = None

    def _start_loop(self) -> None:
        earlier = self._look_ahead
        if earlier and earlier.is_unused:
            self._position = earlier.start
        elif self._is_begun and not self._has_just_skipped:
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
        if self._is_outdated():
            self._epoch_reader.restart()
        self._epoch_reader.set_rank(*self._ranks.for_loop())
        self._is_begun, self._is_restored, self._is_cycling = True, False, endless
        if not self._has_run:
            watch(self._epoch_reader, {**self._tags, "rank": str(self.rank)})
        # A loader that is read once, as for a test set, must not start on a second epoch.
        repeats = (self._has_run or self._prefetches_next_epoch) and not self._config.reads_in_place
        steps = self._epoch_reader.epoch(self._position, endless or repeats)
        self._has_run = True
        return steps


@dataclass(frozen=True)
class _Sampler:
    loader: Loader

    def set_epoch(self, epoch: int) -> None:
        """Choose the loader's epoch without ending a loop that Lightning may have begun."""
        loader, ahead = self.loader, self.loader._look_ahead
        if ahead and ahead.is_unused:
            # On a resume, Lightning takes a batch before it says which epoch it wants.
            if epoch != ahead.start.epoch:
                begin_epoch_anew()
                loader.set_epoch(epoch)
                ahead.fetch_again()
        elif epoch != loader.epoch:
            begin_epoch_anew()
            iterator = loader._iterator
            loader.set_epoch(epoch)
            loader._iterator = iterator
