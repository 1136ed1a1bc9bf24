"""These functions check stored RecordIO files, and give those of other programs a manifest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from numpy.typing import DTypeLike

from raydata_feed.columns.types import FieldType
from raydata_feed.storage.listing import PathLike
from raydata_feed.writing.written import Written

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


@dataclass(frozen=True)
class Verified:
    """This is the report that `verify_recordio` returns.

    Attributes:
        files: The number of sound files.
        chunks: The number of chunks in those files. A chunk is a run of records that is read at
            once.
        nbytes: The size of those files in bytes.
        unchecked_files: How many of them have no checksums, so that only their structure was
            checked. These are MXNet files with no manifest.
        problems: A message for each damaged file. It is empty if all are sound.
    """

    files: int
    chunks: int
    nbytes: int
    unchecked_files: int
    problems: list[str]


def verify_recordio(
    paths: PathLike | Sequence[PathLike],
    *,
    filesystem: FileSystem | None = None,
    progress: bool | None = None,
) -> Verified:
    """Read every byte of RecordIO files in this process, and report any damage.

    Args:
        paths: The folder of a data set, a file, a glob, a URL such as `s3://bucket/folder`, or a
            list of these.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        progress: Whether to show a progress bar. By default one is shown if standard error is a
            terminal.

    Returns:
        A `Verified`. Damage raises no error, but is listed in its `problems`.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.

    Example:
        >>> written = rf.from_arrays({"x": [1, 2, 3]}).write_recordio("numbers", num_workers=0)
        >>> report = rf.verify_recordio("numbers")
        >>> report.files, report.problems
        (1, [])
    """
    from raydata_feed.writing.verify import verify

    return Verified(*verify(paths, filesystem, progress))


def index_recordio(
    paths: PathLike | Sequence[PathLike],
    *,
    names: str | Iterable[str] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    records: Literal["tensors", "bytes", "images"] | None = None,
    overwrite: bool = False,
    filesystem: FileSystem | None = None,
    progress: bool | None = None,
) -> Written:
    """Write a manifest beside Paddle's or MXNet's RecordIO files, which stay as they are.

    The manifest holds the fields, counts and checksums. With it, `read_recordio` needs no `names`,
    knows the length and opens the files without a scan.

    Args:
        paths: The files, as a folder, a file, a glob, a URL such as `s3://bucket/folder`, or a list
            of these. They must lie in or below one folder, which gets the manifest.
        names: The field names, for files with no manifest: one for each tensor of a record, a
            single one for records of plain bytes, or `["label", "data"]` for MXNet images. By
            default they are the names in `schema`.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        records: What the records of files with no manifest hold: "tensors", "bytes" or "images". By
            default the first record and the names decide.
        overwrite: Whether to replace a manifest that an earlier call wrote.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        progress: Whether to show a progress bar. By default one is shown if standard error is a
            terminal.

    Returns:
        A `Written`, with the number of rows and the paths of the indexed files.

    Raises:
        ArgumentError: `names` is missing or does not match the records, the files lie in several
            folders, or an argument has the wrong type or value.
        StorageError: A path does not exist, or cannot be read or written. It is also a
            `FileExistsError` if there is a manifest and `overwrite` is False, or if
            `write_recordio` or another program wrote that manifest.
        SchemaError: The records do not fit `schema`.
        DataError: A file is damaged or is not RecordIO.

    Example:
        >>> import os
        >>> os.mkdir("old")
        >>> with rf.recordio.Writer("old/a.recordio") as writer:
        ...     writer.write(b"one record")
        >>> rf.index_recordio("old", names="data").num_rows
        1
        >>> rf.read_recordio("old").batch(1).batch_at(0)["data"]
        [b'one record']
    """
    from raydata_feed.sources.recordio_foreign import Foreign
    from raydata_feed.writing.index import write_index

    return write_index(paths, filesystem, Foreign.of(names, schema, records), overwrite, progress)
