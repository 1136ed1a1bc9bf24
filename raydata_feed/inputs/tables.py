"""The sources that read tables in Parquet and CSV files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.errors import ArgumentError
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names, watched_feed
from raydata_feed.inputs.descriptions import table_files
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.sources.csv import Csv
from raydata_feed.sources.csv_dates import date_formats
from raydata_feed.sources.csv_dialect import AUTO, Dialect
from raydata_feed.sources.csv_files import CsvFiles
from raydata_feed.sources.csv_wide import csv_source
from raydata_feed.sources.parquet import Parquet
from raydata_feed.sources.text import codec_name
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.listing import PathLike

if TYPE_CHECKING:
    from pyarrow.compute import Expression
    from pyarrow.fs import FileSystem


def read_parquet(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    filters: list[tuple[str, str, Any]]
    | list[list[tuple[str, str, Any]]]
    | Expression
    | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    split_row_groups: bool = True,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of the rows of Parquet files.

    The files' footers are read now, and their row groups when the feed is read. A folder named
    `key=value` adds the field `key`, and the members of a struct are the fields `struct.member`.
    A list of objects is one JSON field, unless one of its members is named. A field that a file
    lacks is null in its rows.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        filters: The rows to keep, as in pyarrow: a list such as `[("label", "==", 1)]`, a list of
            such lists of which any may match, or a `pyarrow.compute` expression.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.
        split_row_groups: Whether a row group of over 128 MiB is read in pieces. False makes one
            reader decode it whole, which takes about four times its size in memory.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that knows its length, unless `filters` tests a column that is stored in the files.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or the files differ in a field's type. On
            reading, it means that a value does not fit its type.
        DataError: A file is cut or is not Parquet. On reading, it means that a row group is
            damaged, or that a file has changed since this call.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [1, None, 3], "label": [1, 1, 0]}), "a.parquet")
        >>> feed = rf.read_parquet("*.parquet", filters=[("label", "==", 1)], fill_null={"x": -1})
        >>> feed.batch(8).batch_at(0)["x"]
        array([ 1, -1])
    """
    files = table_files(paths, filesystem, ChunkCache.of(cache_dir, cache_bytes))
    declared = Declared.of(schema, fill_null)
    names = optional_names("columns", columns)
    return watched_feed(Parquet(files, names, filters, declared, bool(split_row_groups)))


def read_csv(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    delimiter: str | None = None,
    quote: Literal["auto"] | str | None = AUTO,
    names: str | Iterable[str] | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    multiline: bool | None = None,
    decimal: str | None = None,
    date_format: str | Iterable[str] | None = None,
    encoding: str = "utf-8",
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    r"""Return a feed of the rows of CSV or TSV files, which may be compressed.

    The first MiB is read now, to infer the format and the types. A fault further on is raised only
    on reading. In a column of numbers, an empty value or one such as `NA` is a null. So is every
    value of a column that its file lacks.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        delimiter: The character between values. By default it is the comma, tab, semicolon or bar
            that the header has.
        quote: The quote character, or None if quotes are plain text. The default, "auto", takes the
            double quote, except in TSV that is not evidently quoted.
        names: The columns' names, for files that have no header.
        header: True confirms that the first row is a header although its names are numbers, such as
            years.
        skip_rows: The number of lines to pass over at the start of each file.
        multiline: Whether values may hold line breaks. By default they may if those of the first
            MiB do. Such files are scanned now, to find where their records start.
        decimal: The decimal mark. By default it is a point, and a file that leaves a doubt is an
            error.
        date_format: The `strptime` format of times, such as "%d/%m/%Y", or a list of formats to try
            in turn. Times in ISO form are read too.
        encoding: The name of the text encoding.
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
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or a value does not fit its type.
        DataError: A line is malformed, the format is ambiguous, or the text has another encoding.
            On reading, it also means that a file has changed since this call.

    Example:
        >>> with open("reviews.csv", "w") as file:
        ...     print("text,stars", "fine,4", "dull,", sep="\n", file=file)
        >>> feed = rf.read_csv("reviews.csv", schema={"stars": "int8"}, fill_null={"stars": 0})
        >>> feed.batch(2).batch_at(0)["stars"]
        array([4, 0], dtype=int8)
    """
    for name, mark in (("delimiter", delimiter), ("quote", quote), ("decimal", decimal)):
        is_mark = isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in "\r\n"
        if not is_mark and (name, mark) not in (
            ("delimiter", None),
            ("quote", None),
            ("quote", AUTO),
            ("decimal", None),
        ):
            raise ArgumentError(f"{name} must be one ASCII character, not {mark!r}")
    if header is not None and header is not (names is None):
        raise ArgumentError(
            "header may only be True, to confirm one; for a file with none pass names=, and to "
            "replace one pass names= and skip_rows=1"
        )
    dialect = Dialect(delimiter, quote, whole_number("skip_rows", skip_rows), multiline)
    declared = Declared.of(schema, fill_null)
    files = table_files(paths, filesystem, ChunkCache.of(cache_dir, cache_bytes))
    form = Csv(
        dialect,
        optional_names("names", names),
        optional_names("columns", columns),
        bool(header),
        decimal,
        date_formats(date_format),
        declared,
        CsvFiles(files, codec_name(encoding)),
    )
    return watched_feed(csv_source(files, form, declared, encoding))
