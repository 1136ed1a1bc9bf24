"""The sources that read JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names, watched_feed
from raydata_feed.sources.jsonl import JsonLines
from raydata_feed.sources.text import text_source
from raydata_feed.storage.listing import PathLike, list_files

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def read_jsonl(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    encoding: str = "utf-8",
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    filesystem: FileSystem | None = None,
) -> Feed:
    """Return a feed of files that have a JSON object on each line, and may be compressed.

    The first MiB is read now, to infer the fields and their types. A fault further on is raised
    only on reading. A missing key is a null, and the members of a nested object are the fields
    `key.member`.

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
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or a value does not fit its type. On reading, it
            also means that a value is null, or that a new key appears after the first MiB.
        DataError: A line is not a JSON object, or the text has another encoding. On reading, it
            also means that a file has changed since this call.

    Example:
        >>> with open("posts.jsonl", "w") as file:
        ...     print('{"text": "hi", "user": {"age": 30}}', file=file)
        >>> rf.read_jsonl("posts.jsonl").batch(1).batch_at(0)["user.age"]
        array([30])
    """
    declared = Declared.of(schema, fill_null)
    form = JsonLines(optional_names("columns", columns), declared)
    return watched_feed(text_source(list_files(paths, filesystem), form, declared, encoding))
