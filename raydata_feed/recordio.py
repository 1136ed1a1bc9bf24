"""RecordIO files record by record, with no Ray: Fluid, the Go dialect and MXNet.

For rows and batches, use `read_recordio` and `Feed.write_recordio`.
"""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.formats import files, fluid, mxnet, tensors
from raydata_feed.formats.mxnet import ImageRecord
from raydata_feed.primitives.arguments import one_of, whole_number
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import PathLike, naming_failures, one_file

__all__ = [
    "ImageRecord",
    "Writer",
    "decode_image_record",
    "decode_tensors",
    "encode_tensors",
    "read_index",
    "read_record_at",
    "read_records",
]


def read_records(path: PathLike, *, filesystem: Any = None) -> Iterator[bytes]:
    """The records of a file of any dialect. Damage is an error once reading reaches it."""
    return map(bytes, files.each_record(one_file(path, filesystem)))


class Writer:
    """Writes a Fluid file. It appears when the writer closes, and not at all after an exception."""

    def __init__(
        self,
        path: PathLike,
        compressor: str = "snappy",
        max_num_records: int = 1000,
        *,
        filesystem: Any = None,
    ) -> None:
        self._compressor = one_of("compressor", compressor, fluid.COMPRESSORS)
        self._most = min(whole_number("max_num_records", max_num_records, 1), fluid.MOST_RECORDS)
        folder, name = Folder.around(path, filesystem)
        self._path = folder / name
        self._records: list[bytes] = []
        self._size = 0
        self._stack = contextlib.ExitStack()
        self._stream = self._stack.enter_context(folder.create(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self.close()
        else:
            self._stream = None
            self._stack.__exit__(*error)

    def write(self, record: bytes | bytearray | memoryview) -> None:
        if self._stream is None:
            raise ArgumentError(f"the writer of {self._path} is closed")
        view = _view("record", record)
        if (size := 4 + view.nbytes) > fluid.LARGEST_BODY:
            raise ArgumentError(f"a record must be under {fluid.LARGEST_BODY:,} bytes")
        if self._size + size > fluid.LARGEST_BODY:
            self._end_chunk()
        self._records.append(view.tobytes())
        self._size += size
        if len(self._records) == self._most:
            self._end_chunk()

    def close(self) -> None:
        if self._records and self._stream is not None:
            self._end_chunk()
        self._stream = None
        self._stack.close()

    def _end_chunk(self) -> None:
        records, self._records, self._size = self._records, [], 0
        try:
            with naming_failures(self._path, "written"):
                self._stream.writelines(
                    fluid.encode_chunk([[r] for r in records], self._compressor)
                )
        except BaseException as error:  # A caller that goes on must not get a file with a gap.
            self.__exit__(type(error), error, error.__traceback__)
            raise


def encode_tensors(pairs: Iterable[tuple[Any, Sequence[Sequence[int]] | None]]) -> bytes:
    """A record of `(array, lod)` pairs. `lod` has the offsets of each level, outermost first."""
    return b"".join(tensors.record_parts([_tensor(*numbered) for numbered in enumerate(pairs)]))


def decode_tensors(record: bytes) -> list[tuple[Array, list[list[int]]]]:
    """The `(array, lod)` pairs of a tensor record."""
    parsed = tensors.parse_record(_view("record", record).cast("B"))
    return [(array.copy(), [level.tolist() for level in lod]) for array, lod in parsed]


def read_index(path: PathLike, *, filesystem: Any = None) -> dict[str, int]:
    """An MXNet `.idx` file: the offset of each key's record, in the order of writing."""
    file = one_file(path, filesystem)
    return dict(mxnet.parse_index(file.read(), file.path))


def read_record_at(path: PathLike, offset: int, *, filesystem: Any = None) -> bytes:
    """The record of an MXNet file at an offset that its index gives."""
    file = one_file(path, filesystem)
    with file.open() as handle:
        return bytes(files.mxnet_record(file, handle, whole_number("offset", offset)))


def decode_image_record(record: bytes) -> ImageRecord:
    """The IRHeader and the payload of a record that MXNet's `pack` or `im2rec` made."""
    return mxnet.parse_image(_view("record", record).cast("B"))


def _view(name: str, data: Any) -> memoryview:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"{name} must be bytes, not {type(data).__name__}")
    return memoryview(data)


def _tensor(number: int, pair: Any) -> tensors.Tensor:
    try:
        values, levels = pair if isinstance(pair, tuple | list) else ()
        array = np.asarray(as_array(values))
        levels = () if levels is None else levels
        lod = [np.array(list(map(operator.index, level)), np.int64) for level in levels]
    except (TypeError, ValueError, OverflowError):
        raise ArgumentTypeError(
            f"tensor {number} must be a pair of an array and a list of offsets for each level"
        ) from None
    if (dtype := array.dtype.newbyteorder("<")) not in tensors.CODES:
        known = ", ".join(map(str, tensors.CODES))
        raise ArgumentTypeError(f"tensor {number} is {array.dtype}, but Fluid has only {known}")
    if array.ndim > tensors.MOST_DIMS or len(lod) > tensors.MOST_LEVELS:
        raise ArgumentError(f"tensor {number} has over {tensors.MOST_DIMS} dims or levels")
    if fault := tensors.lod_fault(array, lod):
        raise ArgumentError(f"in tensor {number}, {fault}")
    return tensors.Tensor(array.astype(dtype, copy=False), lod)
