"""Paddle's reader decorators. A reader takes no argument and returns a fresh iterator."""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from typing import Any

import cloudpickle

import raydata_feed as rf
from raydata_feed.compat._ahead import ReadAhead
from raydata_feed.compat._passes import first_pass, start_at
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import whole_number

__all__ = ["batch", "buffered", "multiprocess_reader", "shuffle"]

_Reader = Callable[[], Iterable[Any]]
_Made = Callable[[], Iterator[Any]]

_SAMPLES_AT_ONCE = 32
_BYTES_AHEAD = 16 * 2**20


class _ChildError(rf.FeedError, ValueError):
    """A reader of `multiprocess_reader` failed. Its own exception is the cause."""


def batch(reader: _Reader, batch_size: float, drop_last: bool = False) -> _Made:
    """Lists of `batch_size` samples."""
    _require_reader(reader)
    size = _count("batch_size", batch_size, 1)

    def batches() -> Iterator[list[Any]]:
        samples = iter(reader())
        while len(some := list(islice(samples, size))) >= (size if drop_last else 1):
            yield some

    return batches


def shuffle(reader: _Reader, buf_size: int, seed: int | None = None) -> _Made:
    """Shuffles each stretch of `buf_size` samples, anew in each pass.

    With no `seed` it draws from the global generator of `random`.
    """
    stretches, passes = batch(reader, _count("buf_size", buf_size, 1)), count()
    seed = None if seed is None else whole_number("seed", seed, bits=64)

    def shuffled() -> Iterator[Any]:
        number = first_pass() + next(passes)
        draws = random if seed is None else random.Random(number << 64 | seed)
        for stretch in stretches():
            draws.shuffle(stretch)
            yield from stretch

    return shuffled


def buffered(reader: _Reader, size: int) -> _Made:
    """A thread reads up to `size` items ahead, or with 0, any number."""
    _require_reader(reader)
    size = _count("size", size, 0) or sys.maxsize

    def items() -> Iterator[Any]:
        yield from ReadAhead(reader, size)

    return items


def multiprocess_reader(
    readers: Sequence[_Reader], use_pipe: bool = True, queue_size: int = 1000
) -> _Made:
    """Each reader runs in an actor of its own, and they give a sample each in turn.

    `use_pipe` and `queue_size` change nothing: each reader runs up to 16 MiB ahead.
    """
    if not isinstance(readers, list | tuple) or not readers:
        raise ArgumentTypeError(f"readers must be a list of one or more, not {repr(readers)[:80]}")
    whole_number("queue_size", queue_size)
    for reader in readers:
        _require_reader(reader)
    readers, passes, schema = list(readers), count(), {"sample": rf.binary()}

    def samples() -> Iterator[Any]:
        # The actors get copies of the readers, so the originals never count a pass.
        start = first_pass() + next(passes)
        with ExitStack() as loaders:
            turns: deque[Iterator[Any]] = deque()
            for number, reader in enumerate(readers):
                made = partial(_pickled, reader, start)
                feed = rf.from_generator(made, names="sample", schema=schema)
                loader = feed.batch(_SAMPLES_AT_ONCE).loader(
                    1, rank=0, world_size=1, reader_cpus=0, prefetch_bytes=_BYTES_AHEAD
                )
                # The epoch keys the actor's global generators, which so follow the caller's.
                loaders.enter_context(loader).set_epoch(random.getrandbits(31))
                turns.append(_samples_of(loader, number))
            while turns:
                for sample in islice(turn := turns.popleft(), 1):
                    turns.append(turn)
                    yield sample

    return samples


def _pickled(reader: _Reader, start: int) -> Iterator[bytes]:
    """A sample may be any object. It goes through the object store to the program that made it."""
    start_at(start)
    return map(cloudpickle.dumps, reader())


def _samples_of(loader: rf.Loader, number: int) -> Iterator[Any]:
    try:
        for some in loader:
            yield from map(pickle.loads, some["sample"])
    except Exception as error:
        raise _ChildError(f"reader {number} failed with {type(error).__name__}: {error}") from error


def _count(name: str, value: float, least: int) -> int:
    """Old code has such as 1e4, and what `/` gave as an int in Python 2."""
    is_whole = isinstance(value, float) and value.is_integer()
    return whole_number(name, int(value) if is_whole else value, least)


def _require_reader(reader: Any) -> None:
    if not callable(reader):
        raise ArgumentTypeError(
            f"a reader is a function that returns the samples, not a {type(reader).__name__}; "
            "leave out the parentheses of the last call"
        )
