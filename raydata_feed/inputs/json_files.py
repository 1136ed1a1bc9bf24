"""The sources that read JSON."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names, watched_feed
from raydata_feed.inputs.descriptions import table_files
from raydata_feed.primitives.arguments import one_of
from raydata_feed.sources import json_documents
from raydata_feed.sources.json_format import JsonFormat
from raydata_feed.sources.json_source import json_source
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import PathLike

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def read_jsonl(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    encoding: str = "utf-8",
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of files that have a JSON object on each line, and may be compressed.

    Up to 20 MiB are read now, to infer the fields and their types. A missing key is None, and the
    members of a nested object are the fields `key.member`. A list of objects, such as the messages
    of a chat, and any value with no single type, is of the type `rf.json()`.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        encoding: The name of the text encoding.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.
        on_error: With "skip", a record that is not one valid JSON object is left out, and counted
            in `stats()`. A valid record that does not fit the types is still an error.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist. On reading, a value does not fit its type, or a
            record has a key that the sample lacked.
        DataError: A line is not a JSON object, or the text has another encoding. On reading, it
            also means that a file has changed since this call.

    Example:
        >>> with open("posts.jsonl", "w") as file:
        ...     print('{"user": {"age": 30}, "chat": [{"role": "user"}]}', file=file)
        >>> batch = rf.read_jsonl("posts.jsonl").batch(1).batch_at(0)
        >>> batch["user.age"], batch["chat"]
        (array([30]), [[{'role': 'user'}]])
    """
    files = table_files(paths, filesystem, ChunkCache.of(cache_dir, cache_bytes))
    return _feed("read_jsonl", files, columns, encoding, Declared.of(schema, fill_null), on_error)


def read_json(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    encoding: str = "utf-8",
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of JSON files, each of which is one array of objects. They may be compressed.

    A file may also hold JSON Lines, or one or more objects that take several lines, each of which
    is a row. The items of an array of other values, such as strings, are the field `text`. Fields
    and types are found as in `read_jsonl`. No file is held in memory whole, but an uncompressed
    array is scanned now, to find where its chunks start.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        encoding: The name of the text encoding.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.
        on_error: With "skip", a record that is not one valid JSON object is left out, and counted
            in `stats()`. A valid record that does not fit the types is still an error.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist. On reading, a value does not fit its type, or a
            record has a key that the sample lacked.
        DataError: A file is cut or is not JSON, or the text has another encoding. On reading, it
            also means that a file has changed since this call.

    Example:
        >>> with open("pairs.json", "w") as file:
        ...     print('[{"ask": "2 + 2?", "reply": "4"}, {"ask": "Why?"}]', file=file)
        >>> rf.read_json("pairs.json").batch(2).batch_at(0)["reply"]
        ['4', None]
    """
    files = table_files(paths, filesystem, ChunkCache.of(cache_dir, cache_bytes))
    return _feed("read_json", files, columns, encoding, Declared.of(schema, fill_null), on_error)


def holds_an_array(file: File) -> bool:
    """Tell whether an uncompressed file opens a JSON array, and so is not JSON Lines."""
    with file.open() as handle:
        start = handle.read(2**16).removeprefix(codecs.BOM_UTF8)
    header = start[: json_documents.header_size(start)]
    return json_documents.is_array(header) and not json_documents.may_be_a_broken_line(start)


def _feed(
    name: str,
    files: list[File],
    columns: str | Iterable[str] | None,
    encoding: str,
    declared: Declared,
    on_error: str,
) -> Feed:
    skips = one_of("on_error", on_error, ("raise", "skip")) == "skip"
    form = JsonFormat(name, optional_names("columns", columns), declared, skips)
    return watched_feed(json_source(files, form, declared, encoding))
