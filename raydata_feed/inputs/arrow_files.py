"""The source that reads Arrow's own files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names, watched_feed
from raydata_feed.sources.arrow_files import ArrowFiles
from raydata_feed.sources.arrow_folders import data_files
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.listing import PathLike, list_files

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

_PICKS_FILES = re.compile(r"\*|\.arrow($|\?)")


def read_arrow(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of the rows of Arrow IPC files or streams, such as Feather files.

    It also reads the folders that `save_to_disk` of Hugging Face writes, with the fields that
    `from_huggingface` gives, and needs no `datasets` for that. A column that only some files have
    is None in the rows of the others.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths, and those of a saved data set in its own order.
        columns: The fields to read. By default all are read.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: An argument has the wrong type or value, or a folder holds several splits.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or the files differ in a field's type. On
            reading, it means that a value does not fit its type.
        DataError: A file is cut or is not Arrow. On reading, it means that a batch is damaged, or
            that a file has changed since this call.

    Example:
        >>> import pyarrow as pa
        >>> table = pa.table({"ids": [[1, 2], [3]], "label": [0, 1]})
        >>> with pa.ipc.new_file("a.arrow", table.schema) as writer:
        ...     writer.write_table(table)
        >>> rf.read_arrow("*.arrow").batch(8).batch_at(0)["ids"].to_list()
        [[1, 2], [3]]
    """
    listed = list_files(paths, filesystem, cache=ChunkCache.of(cache_dir, cache_bytes))
    declared = Declared.of(schema, fill_null)
    given: Any = paths if isinstance(paths, list | tuple) else [paths]
    files = data_files(listed, not any(_PICKS_FILES.search(os.fspath(path)) for path in given))
    return watched_feed(ArrowFiles(files, optional_names("columns", columns), declared))
