"""Read and write RecordIO files one record at a time, with no Ray.

The readers take Paddle's files, in the Fluid or the Go dialect, and MXNet's. The writer makes Fluid
files. For rows and batches, use `rf.read_recordio` and `Feed.write_recordio`.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydata_feed.columns.arrays import as_array
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.formats import files, fluid, mxnet, tensors
from raydata_feed.formats.mxnet import ImageRecord
from raydata_feed.primitives.arguments import one_of, whole_number
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import PathLike, naming_failures, one_file

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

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


def read_records(path: PathLike, *, filesystem: FileSystem | None = None) -> Iterator[bytes]:
    """Return an iterator over the records of a Fluid, Go or MXNet file.

    Args:
        path: The path or URL of the file.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        An iterator that yields the bytes of each record, in order.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: The file does not exist. On reading, it means that the file cannot be read.
        DataError: On reading, the file is not RecordIO, or the iterator has reached damage.

    Example:
        >>> with rf.recordio.Writer("a.recordio") as writer:
        ...     writer.write(b"first")
        ...     writer.write(b"second")
        >>> list(rf.recordio.read_records("a.recordio"))
        [b'first', b'second']
    """
    return map(bytes, files.each_record(one_file(path, filesystem)))


class Writer:
    """A writer stores records in a RecordIO file of Paddle's Fluid dialect.

    The file appears when the writer closes, and replaces any file at that path. If the writer's
    `with` block ends in an exception, nothing appears.

    Args:
        path: The path or URL of the file. A local file's folder must exist.
        compressor: Whether the records are compressed with "snappy", or with "none".
        max_num_records: The most records in a chunk, which is compressed and checksummed as one.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: The file cannot be created.

    Example:
        >>> with rf.recordio.Writer("a.recordio", compressor="none") as writer:
        ...     writer.write(b"a record")
        >>> list(rf.recordio.read_records("a.recordio"))
        [b'a record']
    """

    def __init__(
        self,
        path: PathLike,
        compressor: Literal["snappy", "none"] = "snappy",
        max_num_records: int = 1000,
        *,
        filesystem: FileSystem | None = None,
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
        """Add one record to the file.

        Args:
            record: The record's bytes, which are copied.

        Raises:
            ArgumentError: The writer is closed, or `record` is not bytes or has about 2 GiB or
                more.
            StorageError: The file cannot be written. The writer is then closed, and leaves no file.
        """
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
        """Write the remaining records, and make the file appear at its path.

        Raises:
            StorageError: The file cannot be written.
        """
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


def encode_tensors(pairs: Iterable[tuple[ArrayLike, Sequence[Sequence[int]] | None]]) -> bytes:
    """Return one record that holds tensors in Paddle's Fluid format.

    Args:
        pairs: An `(array, lod)` pair for each tensor. The LoD (level of detail) divides the array's
            first axis into sequences, with a list of offsets for each level, outermost first. It is
            empty or None for a plain array.

    Returns:
        The record's bytes, for `Writer.write`.

    Raises:
        ArgumentError: An entry is no such pair, Fluid lacks the array's dtype, there are too many
            dimensions or levels, or the offsets do not fit the array.

    Example:
        >>> two_sequences = np.array([7, 8, 9]), [[0, 1, 3]]
        >>> record = rf.recordio.encode_tensors([two_sequences])
        >>> rf.recordio.decode_tensors(record)
        [(array([7, 8, 9]), [[0, 1, 3]])]
    """
    return b"".join(tensors.record_parts([_tensor(*numbered) for numbered in enumerate(pairs)]))


def decode_tensors(record: bytes) -> list[tuple[NDArray[Any], list[list[int]]]]:
    """Return the tensors of a record in Paddle's Fluid format.

    Args:
        record: The record's bytes, as `read_records` yields them.

    Returns:
        An `(array, lod)` pair for each tensor. The LoD (level of detail) divides the array's first
        axis into sequences, with a list of offsets for each level, outermost first.

    Raises:
        ArgumentError: `record` is not bytes.
        DataError: The record does not hold tensors, or is damaged.

    Example:
        >>> record = rf.recordio.encode_tensors([(np.array([0.5, 1.5]), None)])
        >>> rf.recordio.decode_tensors(record)
        [(array([0.5, 1.5]), [])]
    """
    parsed = tensors.parse_record(_view("record", record).cast("B"))
    return [(array.copy(), [level.tolist() for level in lod]) for array, lod in parsed]


def read_index(path: PathLike, *, filesystem: FileSystem | None = None) -> dict[str, int]:
    r"""Return the offsets of the records that an MXNet `.idx` file lists.

    Args:
        path: The path or URL of the `.idx` file.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A dict of each record's key, as text, to its offset for `read_record_at`. It is in the order
        in which the records were written.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: The file does not exist or cannot be read.
        DataError: A line is not a key, a tab and an offset.

    Example:
        >>> with open("train.idx", "w") as file:
        ...     print("0\t0", "1\t40", sep="\n", file=file)
        >>> rf.recordio.read_index("train.idx")
        {'0': 0, '1': 40}
    """
    file = one_file(path, filesystem)
    return dict(mxnet.parse_index(file.read(), file.path))


def read_record_at(path: PathLike, offset: int, *, filesystem: FileSystem | None = None) -> bytes:
    """Return the record that starts at an offset of an MXNet file.

    Args:
        path: The path or URL of the `.rec` file.
        offset: The record's position in bytes, as `read_index` gives it.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        The record's bytes.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: The file does not exist or cannot be read.
        DataError: No MXNet record starts at that offset, or the record is cut.

    Example:
        >>> import struct
        >>> with open("train.rec", "wb") as file:  # A record is a marker, its size and its bytes.
        ...     size = file.write(struct.pack("<II4s", 0xCED7230A, 4, b"data"))
        >>> rf.recordio.read_record_at("train.rec", 0)
        b'data'
    """
    file = one_file(path, filesystem)
    with file.open() as handle:
        return bytes(files.mxnet_record(file, handle, whole_number("offset", offset)))


def decode_image_record(record: bytes) -> ImageRecord:
    """Return the header and the image of a record that MXNet's `pack` or `im2rec` made.

    Args:
        record: The record's bytes, as `read_records` or `read_record_at` gives them.

    Returns:
        An `ImageRecord` with the header's `flag`, `label`, `id` and `id2`, and the encoded image as
        `data`.

    Raises:
        ArgumentError: `record` is not bytes.
        DataError: The record is too short for its header or its labels.

    Example:
        >>> import struct
        >>> record = struct.pack("<IfQQ", 0, 3.0, 17, 0) + b"pixels"
        >>> image = rf.recordio.decode_image_record(record)
        >>> float(image.label), image.id, image.data
        (3.0, 17, b'pixels')
    """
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
