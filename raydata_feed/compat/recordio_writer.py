"""Fluid's RecordIO writer: a record for each batch, with a tensor for each variable."""

import enum
import os
import secrets
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, count, islice, takewhile
from typing import Any, Literal

import numpy as np

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.compat.fluid import DataFeeder
from raydata_feed.errors import ArgumentTypeError, PathExistsError
from raydata_feed.primitives.arguments import require_fields, whole_number
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import PathLike, like_given

__all__ = [
    "Compressor",
    "convert_reader_to_recordio_file",
    "convert_reader_to_recordio_files",
    "create_recordio_writer",
]

_ReaderCreator = Callable[[], Iterable[Any]]
_RECORDS_WAITING = 16
_MOST_FILES_AT_ONCE = 8


class Compressor(enum.Enum):
    NoCompress = "none"
    Snappy = "snappy"


class _FileWriter:
    """One file, which a thread of its own encodes and writes. It appears whole or not at all."""

    def __init__(self, filename: PathLike, compressor: Compressor, max_num_records: int) -> None:
        self._writer = recordio.Writer(filename, _name_of(compressor), max_num_records)
        self._thread = ThreadPoolExecutor(1, "raydata_feed writer")
        self._pending: deque[Future[None]] = deque()
        self._tensors: list[tuple[Any, Any]] = []
        self._error: BaseException | None = None
        self._is_open = True

    def append_tensor(self, tensor: Any) -> None:
        """A `LoDTensor` or an array. It is copied, so the caller may fill it again."""
        self._tensors.append((np.array(tensor), tensor.lod() if hasattr(tensor, "lod") else None))

    def complete_append_tensor(self) -> None:
        tensors, self._tensors = self._tensors, []
        self._submit(lambda: self._writer.write(recordio.encode_tensors(tensors)))
        self._wait(_RECORDS_WAITING)

    def close(self) -> None:
        self._finish()
        self._wait(0)

    def _finish(self) -> None:
        if self._tensors:
            raise rf.ArgumentError("the last record lacks its complete_append_tensor()")
        if self._is_open:
            self._submit(self._writer.close)
            self._is_open = False
            self._thread.shutdown(wait=False)

    def _abandon(self, error: BaseException) -> None:
        """A file that was finished is whole, and stays."""
        self._thread.shutdown(cancel_futures=self._is_open)
        self._is_open = False
        self._writer.__exit__(type(error), error, error.__traceback__)

    def _submit(self, work: Callable[[], None]) -> None:
        def unless_failed() -> None:
            try:
                if self._error is None:
                    work()
            except BaseException as error:
                self._error = error

        if not self._is_open:
            raise rf.ArgumentError("the writer is closed")
        self._pending.append(self._thread.submit(unless_failed))

    def _wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            self._pending.popleft().result()
        if self._error is not None:
            raise self._error


@contextmanager
def create_recordio_writer(
    filename: PathLike, compressor: Compressor = Compressor.Snappy, max_num_records: int = 1000
) -> Iterator[_FileWriter]:
    """`append_tensor(t)` adds to a record, and `complete_append_tensor()` ends it."""
    writer = _FileWriter(filename, compressor, max_num_records)
    try:
        yield writer
        writer.close()
    except BaseException as error:
        writer._abandon(error)
        raise


def convert_reader_to_recordio_file(
    filename: PathLike,
    reader_creator: _ReaderCreator,
    feeder: DataFeeder,
    compressor: Compressor = Compressor.Snappy,
    max_num_records: int = 1000,
    feed_order: Sequence[str] | None = None,
) -> int:
    """Writes the reader's batches, and returns how many."""
    records = _records(reader_creator, feeder, feed_order)
    with create_recordio_writer(filename, compressor, max_num_records) as writer:
        written = _write(records, writer)
        _keep_if_empty(written, *Folder.around(filename, None))
    return written


def convert_reader_to_recordio_files(
    filename_suffix: PathLike | None = None,
    batch_per_file: int | None = None,
    reader_creator: _ReaderCreator | None = None,
    feeder: DataFeeder | None = None,
    compressor: Compressor = Compressor.Snappy,
    max_num_records: int = 1000,
    feed_order: Sequence[str] | None = None,
    *,
    filename: PathLike | None = None,
) -> int:
    """Writes `PREFIX-00000`, `PREFIX-00001` and so on, and returns the number of batches.

    The prefix is the first argument, under either of its names. "name.recordio" gives
    "name-00000.recordio". While one file is compressed, the next ones are filled. Files
    that replace an earlier run's all get their names at the end, so that the two never mix.
    """
    prefix = filename_suffix or filename
    if not prefix or (filename_suffix and filename) or reader_creator is None or feeder is None:
        raise ArgumentTypeError(
            "it needs one prefix, batch_per_file, a reader_creator and a feeder"
        )
    size = whole_number("batch_per_file", batch_per_file, 1)
    records = _records(reader_creator, feeder, feed_order)
    at_once = min(max(os.cpu_count() or 1, 2), _MOST_FILES_AT_ONCE)
    writers: deque[_FileWriter] = deque()
    first_path = _numbered(prefix, 0)
    folder, first_name = Folder.around(first_path, None)
    stem = "".join(first_name.rsplit("-00000", 1))
    names: list[str] = []
    written, run, is_replacing = 0, secrets.token_hex(4), bool(folder.find(first_name))

    def hidden(name: str) -> str:
        return f".{name}.{run}"

    try:
        for first in records:
            if len(writers) == at_once:
                writers[0].close()
                writers.popleft()
            names.append(_numbered(stem, len(names)))
            name = hidden(names[-1]) if is_replacing else names[-1]
            path = like_given(first_path, None, folder / name)
            writers.append(_FileWriter(path, compressor, max_num_records))
            written += _write(chain([first], islice(records, size - 1)), writers[-1])
            writers[-1]._finish()
        for writer in writers:
            writer.close()
    except BaseException as error:
        for writer in writers:
            writer._abandon(error)
        for name in names if is_replacing else ():
            with suppress(rf.StorageError):
                folder.delete(hidden(name))
        raise
    _keep_if_empty(written, folder, first_name)
    for name in names if is_replacing else ():
        folder.rename(hidden(name), name)
    stale = list(takewhile(folder.find, (_numbered(stem, n) for n in count(len(names)))))
    for name in reversed(stale):
        folder.rename(name, hidden(name))
    if names or stale:
        folder.sync([])
    if stale:
        warnings.warn(
            f"{folder / stale[0]} is of an earlier, longer run. So that it is not read as part of "
            f"this one, it and any after it now have hidden names, such as {hidden(stale[0])}",
            rf.FeedWarning,
            stacklevel=2,
        )
    return written


def _keep_if_empty(written: int, folder: Folder, name: str) -> None:
    if not written and (old := folder.find(name)) and old.size:
        raise PathExistsError(
            f"the reader gave no batch, so {old.path} was not replaced; if that is meant, delete "
            "the old file first"
        )


def _records(
    reader_creator: _ReaderCreator, feeder: DataFeeder, feed_order: Sequence[str] | None
) -> Iterator[list[Any]]:
    names = list(feeder.feed_names if feed_order is None else feed_order)
    require_fields(names, feeder.feed_names, "feed_order", "the feeder")
    return ([fed[name] for name in names] for fed in map(feeder.feed, reader_creator()))


def _write(records: Iterable[list[Any]], writer: _FileWriter) -> int:
    written = 0
    for tensors in records:
        for tensor in tensors:
            writer.append_tensor(tensor)
        writer.complete_append_tensor()
        written += 1
    return written


def _numbered(prefix: PathLike, number: int) -> str:
    stem = os.fspath(prefix).removesuffix(".recordio")
    return f"{stem}-{number:05d}{os.fspath(prefix)[len(stem) :]}"


def _name_of(compressor: Any) -> Literal["snappy", "none"]:
    if not isinstance(compressor, Compressor):
        raise ArgumentTypeError(
            f"compressor must be Compressor.Snappy or Compressor.NoCompress, not {compressor!r}"
        )
    return compressor.value
