"""`Loader`: the rules of epochs, positions and saved state."""

import importlib.util
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from raydata_feed.arguments import amount, one_of, pool_settings, whole_number
from raydata_feed.columns.output import FRAMEWORKS
from raydata_feed.engine.chunks import check_shuffle
from raydata_feed.engine.compiler import compile_recipe
from raydata_feed.engine.counting import StepCounter
from raydata_feed.engine.recipe import Recipe
from raydata_feed.errors import (
    ArgumentError,
    FeedWarning,
    PicklingError,
    ReaderError,
    ResourceError,
)
from raydata_feed.loading.ranks import find_rank
from raydata_feed.loading.reading import Reading
from raydata_feed.loading.state import load_state, save_state
from raydata_feed.loading.steps import Step
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.runtime.starting import host_starter
from raydata_feed.usercode import UserCode


class Loader:
    """One rank's batches of a feed, epoch after epoch. `Feed.loader` makes one.

    Readers start with the first batch, and stop when the loader is closed, leaves its `with`
    block or is no longer referenced.
    """

    rank: int
    world_size: int
    last: Any
    """The attributes (`row_ids`, `loss_scale`, ...) of the latest step's batch or batches."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        num_workers: int | None,
        framework: str,
        device: Any,
        rank: int | None,
        world_size: int | None,
        group: Any,
        collate: Callable[..., Any] | None,
        micro_batch_size: int | None,
        prefetch_bytes: int,
        reader_cpus: float | None,
        timeout: float | None,
    ) -> None:
        if one_of("framework", framework, FRAMEWORKS) == "torch" and not importlib.util.find_spec(
            "torch"
        ):
            raise ResourceError('framework="torch" needs torch; install it with pip install torch')
        num_workers, reader_cpus = pool_settings(num_workers, "reader_cpus", reader_cpus)
        if micro_batch_size is not None:
            micro_batch_size = whole_number("micro_batch_size", micro_batch_size, 1)
        timeout = amount("timeout", timeout)
        self.rank, self.world_size = find_rank(rank, world_size, group)
        by_device = isinstance(device, list | tuple)
        self._to_device = _device_copier(device, framework, by_device, micro_batch_size is not None)
        if warning := check_shuffle(recipe):
            warnings.warn(warning, FeedWarning, stacklevel=3)
        code = None if collate is None else UserCode(collate, "collate")
        budget = whole_number("prefetch_bytes", prefetch_bytes, 1)
        start = host_starter(
            compile_recipe(recipe, framework, code), num_workers, reader_cpus, budget
        )
        share = Share(self.rank, self.world_size, len(device) if by_device else 1, micro_batch_size)
        self._reading = Reading(start, share, framework, by_device, timeout or None)
        self._close = weakref.finalize(self, self._reading.close)
        self._counter, self._fingerprint = StepCounter(recipe), recipe.fingerprint()
        self._position = Position()
        self._is_begun = False
        """Whether a `for` has started at, or come through, this position's epoch."""
        self._is_restored = self._is_cycling = False
        self._iterator = 0
        """The number of the only iterator that may still yield."""
        self._epochs_begun = self._steps = 0
        self.last = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the readers. The position can still be read and saved."""
        self._close()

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
        return self._counter.steps(self.epoch)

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
            self._position, self._is_begun, self._is_restored = Position(epoch), False, False

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest step, as plain JSON data that is equal on all ranks."""
        return save_state(self._position, self._fingerprint, self._reading.stop)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from there, with any number of readers and ranks. A loop under way jumps there."""
        self._position, stop = load_state(state, self._fingerprint)
        self._is_begun, self._is_restored = False, True
        if self._reading.stop is None:
            self._reading.stop = stop

    def stats(self) -> dict[str, Any]:
        """Totals (`steps`, `wait_seconds`, `skipped_rows`, `reader_deaths`) and `bytes_ahead`."""
        return {"steps": self._steps, **self._reading.figures()}

    def _iterate(self, iterator: int, endless: bool) -> Iterator[Any]:
        if iterator == self._iterator and self._is_begun:
            self._position = Position(self.epoch + 1)
        while iterator == self._iterator:
            start = self._position
            for value, self.last, self._position in self._begin(endless):  # noqa: B020
                self._steps += 1
                yield value
                if iterator != self._iterator or not self._is_begun or not self._close.alive:
                    break
            else:
                if endless and not self.step:
                    raise ArgumentError(
                        f"cycle() cannot go on, since epoch {start.epoch} has no batch"
                    )
                self._position, self._is_begun = Position(start.epoch + 1), False
                if not endless:
                    return

    def _begin(self, endless: bool) -> Iterator[Step]:
        if not self._close.alive:
            raise ReaderError("the loader is closed; make a new one with feed.loader()")
        self._is_begun, self._is_restored, self._is_cycling = True, False, endless
        self._epochs_begun += 1
        # A loader that is read once, as for a test set, must not start on a second epoch.
        return self._to_device(
            self._reading.epoch(self._position, endless or self._epochs_begun > 1)
        )


def _device_copier(
    device: Any, framework: str, by_device: bool, by_micro_batch: bool
) -> Callable[[Iterator[Step]], Iterator[Step]]:
    if device is None:
        return iter
    if framework != "torch":
        raise ArgumentError(
            f'device={device!r} needs framework="torch", which has the CUDA support'
        )
    if by_device and not device:
        raise ArgumentError("device=[] names no device")
    from raydata_feed.loading.device import DeviceCopier, find_device

    devices = list(map(find_device, device if by_device else [device]))
    return DeviceCopier(devices, by_device, by_micro_batch).ahead_of
