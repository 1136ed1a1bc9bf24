"""A loader's samplers, which run on the trainer's thread a little ahead of the readers."""

import copy
import zlib
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler

from raydata_feed.dataloader.draws import LIBRARIES, OwnGenerator, PrivateStream
from raydata_feed.errors import StateError
from raydata_feed.plan.position import Position
from raydata_feed.sources.value_sample import sample_of_value


class RankShare:
    """One rank's batches of a sampler, as Accelerate divides them."""

    def __init__(self, sampler: Any, rank: int, ranks: int, splits: bool, is_even: bool) -> None:
        from accelerate.data_loader import BatchSamplerShard

        self.sampler, self.rank, self.num_replicas = sampler, rank, ranks
        size = getattr(sampler, "batch_size", None)
        self.batch_size = size // ranks if size and splits else size
        self.drop_last = getattr(sampler, "drop_last", False)
        # With one rank, Accelerate's class would fill the last batch up.
        self._own = BatchSamplerShard(sampler, ranks, rank, splits, is_even) if ranks > 1 else None

    def __iter__(self) -> Iterator[Any]:
        yield from self.sampler if self._own is None else self._own

    def __len__(self) -> int:
        return len(self.sampler if self._own is None else self._own)


class Samplers:
    """The sampler that gives a loader's indices, and those that it wraps."""

    def __init__(self, outermost: Any) -> None:
        self.outermost, self._all = outermost, [outermost]
        for sampler in self._all:
            inner = [held for name, held in _attributes(sampler).items() if "sampler" in name]
            # Lightning's DistributedSamplerWrapper keeps the user's sampler here.
            inner.append(_attributes(getattr(sampler, "dataset", None)).get("_sampler"))
            known = set(map(id, self._all))
            self._all += [one for one in inner if hasattr(one, "__iter__") and id(one) not in known]

    @property
    def are_standard(self) -> bool:
        """Whether they are torch's own or plain lists, so that it is known what they read."""
        return all(
            type(sampler).__module__.startswith("torch.")
            or isinstance(sampler, list | tuple | range | np.ndarray | RankShare)
            for sampler in self._all
        )

    @property
    def libraries(self) -> tuple[str, ...]:
        """The libraries from whose global generators they may draw."""
        if not self.are_standard:
            return LIBRARIES
        return ("torch",) * any(getattr(each, "generator", True) is None for each in self._all)

    @property
    def replicas(self) -> int:
        """The number of ranks among which they are seen to divide the rows."""
        counts = (getattr(sampler, "num_replicas", 1) for sampler in self._all)
        return max((count for count in counts if isinstance(count, int)), default=1)

    @property
    def rank(self) -> int | None:
        ranks = (getattr(sampler, "rank", None) for sampler in self._all)
        return next((rank for rank in ranks if isinstance(rank, int)), None)

    def names(self) -> str:
        kinds = (type(sampler) for sampler in self._all)
        return ", ".join(kind.__name__ for kind in kinds if kind is not BatchSampler)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._all:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def generators(self) -> dict[str, OwnGenerator]:
        """Return each generator that they hold once, by a name that is equal in every run."""
        held = {
            id(value): (f"{number}.{name}", generator)
            for number, sampler in enumerate(self._all)
            for name, value in _attributes(sampler).items()
            if (generator := OwnGenerator.of(value))
        }
        return dict(held.values())

    def epochs(self) -> dict[str, int]:
        """Return the epoch of each sampler that has one, by the sampler's number."""
        return {
            str(number): int(epoch)
            for number, sampler in enumerate(self._all)
            if isinstance(epoch := getattr(sampler, "epoch", None), int | np.integer)
        }

    def restore(self, epochs: dict[str, int], generators: dict[str, str]) -> None:
        for number, epoch in epochs.items():
            if hasattr(sampler := self._all[int(number)], "set_epoch"):
                sampler.set_epoch(epoch)
            else:
                sampler.epoch = epoch
        for name, generator in self.generators().items():
            if name in generators:
                generator.load_text(generators[name])


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


class Sampled(NamedTuple):
    """What the sampler gave for one step."""

    indices: Any
    checksum: int
    """It covers the indices of the epoch up to here."""


class SampledSteps:
    """The steps of one epoch that the sampler has given and the trainer has not yet taken.

    Only the trainer's thread changes it. The planner reads `steps`, `stop` and `has_ended`.
    """

    def __init__(self, sampler: Any, stream: PrivateStream, start: Position, checks: bool) -> None:
        """With `checks`, the indices before `start` must have the checksum in its `place`."""
        self.steps: dict[int, Sampled] = {}
        self.stop, self.has_ended = 0, False
        self.error: Exception | None = None
        """The sampler raised it after `stop` steps."""
        self._stream, self._start, self._checks = stream, start, checks
        self._sampled = _sampled(sampler)

    def read_to(self, stop: int) -> None:
        """Take the steps before `stop` from the sampler, unless it ends earlier."""
        if self.has_ended or self.stop >= stop:
            return
        with self._stream.in_use():
            if self.stop < self._start.step:
                self._skip()
            try:
                for step in islice(self._sampled, max(stop - self.stop, 0)):
                    self.steps[self.stop] = step
                    self.stop += 1
            except Exception as error:
                self.error = error
            except BaseException as interruption:  # It has ended the sampler's iterator.
                self.error = StateError(f"{interruption!r} ended this loop's sampler; loop again")
                raise
            finally:
                self.has_ended = self.stop < stop

    def _skip(self) -> None:
        start = self._start
        last = next(islice(self._sampled, start.step - 1, None), None)
        if last is None or (self._checks and last.checksum != start.place):
            raise StateError(
                f"the sampler gives other indices for the first {start.step} steps of epoch "
                f"{start.epoch} than when the state was saved. Its order may depend only on its "
                "attribute epoch, on generators that it holds and on the global ones. To go on "
                "from the start of an epoch, call set_epoch instead"
            )
        self.stop = start.step


def _sampled(sampler: Any) -> Iterator[Sampled]:
    checksum = 0
    for given in sampler:
        # A sampler may fill the same list again.
        indices = list(given) if isinstance(given, list | Iterator) else copy.copy(given)
        checksum = zlib.crc32(_as_bytes(indices), checksum)
        yield Sampled(indices, checksum)


def _as_bytes(indices: Any) -> Any:
    if getattr(indices, "dtype", None) == np.int64:
        return indices.tobytes()
    plain = indices.tolist() if hasattr(indices, "tolist") else indices
    try:
        return array("q", plain if isinstance(plain, list | tuple) else [plain])
    except (TypeError, OverflowError):
        return ascii(sample_of_value(indices)).encode()
