"""These functions are the sources, each of which starts a feed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.feed import Feed
from raydata_feed.primitives.arguments import field_names, whole_number
from raydata_feed.primitives.interfaces import SupportsArrowStream, SupportsLenAndGetItem
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.arrays import Arrays, RowNumbers
from raydata_feed.sources.csv import Csv
from raydata_feed.sources.csv_dialect import AUTO, Dialect
from raydata_feed.sources.files import WholeFiles, chosen_files
from raydata_feed.sources.generator import Generated
from raydata_feed.sources.jsonl import JsonLines
from raydata_feed.sources.parquet import Parquet
from raydata_feed.sources.protocol import Source
from raydata_feed.sources.text import text_source
from raydata_feed.steps.fetch import Fetch, Items
from raydata_feed.storage.changes import watch
from raydata_feed.storage.clutter import CLUTTER
from raydata_feed.storage.listing import PathLike, list_files

if TYPE_CHECKING:
    from pyarrow.compute import Expression
    from pyarrow.fs import FileSystem


def from_arrays(
    columns: Mapping[str, Any] | SupportsArrowStream,
    *,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
) -> Feed:
    """Return a feed of the rows of columns that are in memory.

    Arrays are not copied, so leave them unchanged while the feed is in use.

    Args:
        columns: A dict of field name to an array, a tensor, a list, or a column such as `Ragged`,
            each with one entry for each row. An Arrow table or a data frame works too.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that may have one, as in
            `{"label": -1}`. Any other null is an error.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        SchemaError: The columns differ in length, a value is null or does not fit its type, or
            `schema` or `fill_null` names no column.

    Example:
        >>> feed = rf.from_arrays({"x": np.zeros((3, 2), "float32"), "label": [0, 1, 0]})
        >>> feed.batch(2).batch_at(0)
        Batch(epoch 0, step 0, 2 rows; x: float32 (2, 2), label: int64 (2,))
    """
    return Feed(Recipe(Arrays(columns, Declared.of(schema, fill_null))))


def from_items(
    items: SupportsLenAndGetItem,
    names: str | Iterable[str] | None = None,
    *,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
) -> Feed:
    """Return a feed with a row for each item of a list, or of a data set such as PyTorch's.

    `items[i]` runs in the reader processes, and may run more than once for a row.

    Args:
        items: Anything with `len(items)` and `items[i]`. An item is a dict of field name to value,
            a tuple, or a PyG `Data` object.
        names: The field names of a tuple's parts, if the items are tuples.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types
            are inferred from the first rows.
        fill_null: The value that replaces a null, for each field that may have one, as in
            `{"label": -1}`. Any other null is an error.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: `items` cannot be indexed or is a table, or another argument has the wrong
            type or value.
        SchemaError: On reading, an item is a tuple with no `names`, has a null or does not fit the
            types.

    Example:
        >>> feed = rf.from_items([("good", 1), ("bad", 0)], names=["text", "label"])
        >>> feed.batch(2).batch_at(0)["text"]
        ['good', 'bad']
    """
    is_table = isinstance(items, Mapping) or hasattr(items, "__arrow_c_stream__")
    if (
        is_table
        or isinstance(items, str)
        or not all(hasattr(items, a) for a in ("__len__", "__getitem__"))
    ):
        raise ArgumentTypeError(
            f"from_items needs len() and [i], and a {type(items).__name__} gives no rows by them; "
            "use from_arrays for columns, and from_generator for an iterable"
        )
    declared = Declared.of(schema, fill_null)
    fetch = Fetch(data=Items(items), names=_names("names", names), declared=declared)
    return Feed(Recipe(RowNumbers(len(items)), (fetch,)))


def from_generator(
    fn: Callable[..., Iterable[Any]],
    shards: Iterable[Any] | None = None,
    names: str | Iterable[str] | None = None,
    *,
    batched: bool = False,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
) -> Feed:
    """Return a feed of the samples that a generator function yields.

    Each call must yield the same rows, since the function is called again in each epoch, to resume
    and after a crash. One reader process works on a shard at a time, so give a slow generator many
    shards.

    Args:
        fn: The function, which is called as `fn()`, or as `fn(shard)` for each shard. It yields
            dicts of field name to value, or tuples.
        shards: The parts of the data, such as file names, in a fixed order.
        names: The field names of a tuple's parts, if `fn` yields tuples.
        batched: Whether `fn` yields many rows at a time, as dicts of columns or Arrow tables.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types
            are inferred from the first rows.
        fill_null: The value that replaces a null, for each field that may have one, as in
            `{"label": -1}`. Any other null is an error.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: `fn` is a generator and not its function, or an argument has the wrong type
            or value. On reading, it means that `fn` returned nothing to loop over, or the same
            iterator twice.
        SchemaError: On reading, a sample is a tuple with no `names`, has a null or does not fit the
            types.
        DataError: On reading, `fn` begins with other values when it is called again.

    Example:
        >>> def count(start):
        ...     for n in range(start, start + 2):
        ...         yield {"n": n}
        >>> rf.from_generator(count, shards=[10, 20]).batch(4).batch_at(0)["n"]
        array([10, 11, 20, 21])
    """
    declared = Declared.of(schema, fill_null)
    return Feed(Recipe(Generated(fn, shards, _names("names", names), batched, declared)))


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
    filesystem: FileSystem | None = None,
) -> Feed:
    """Return a feed of the rows of Parquet files.

    The files' footers are read now, and their row groups when the feed is read. A folder named
    `key=value` adds the field `key`, and the members of a struct are the fields `struct.member`.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        filters: The rows to keep, as in pyarrow: a list such as `[("label", "==", 1)]`, a list of
            such lists of which any may match, or a `pyarrow.compute` expression.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that may have one, as in
            `{"label": -1}`. Any other null is an error.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that knows its length, unless `filters` tests a column that is stored in the files.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or the files differ in their fields or types. On
            reading, it means that a value is null or does not fit its type.
        DataError: A file is cut or is not Parquet. On reading, it means that a row group is
            damaged, or that a file has changed since this call.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [1, None, 3], "label": [1, 1, 0]}), "a.parquet")
        >>> feed = rf.read_parquet("*.parquet", filters=[("label", "==", 1)], fill_null={"x": -1})
        >>> feed.batch(8).batch_at(0)["x"]
        array([ 1, -1])
    """
    files, declared = list_files(paths, filesystem), Declared.of(schema, fill_null)
    return _watched(Parquet(files, _names("columns", columns), filters, declared))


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
    encoding: str = "utf-8",
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    filesystem: FileSystem | None = None,
) -> Feed:
    r"""Return a feed of the rows of CSV or TSV files, which may be compressed.

    The first MiB is read now, to infer the format and the types. A fault further on is raised only
    on reading. In a column of numbers, an empty value or one such as `NA` is a null.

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
        encoding: The name of the text encoding.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that may have one, as in
            `{"label": -1}`. Any other null is an error.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, the files differ in their fields, or a value does
            not fit its type. On reading, it also means that a value is null.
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
    form = Csv(
        dialect, _names("names", names), _names("columns", columns), bool(header), decimal, declared
    )
    return _watched(text_source(list_files(paths, filesystem), form, declared, encoding))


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
        fill_null: The value that replaces a null, for each field that may have one, as in
            `{"label": -1}`. Any other null is an error.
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
    form = JsonLines(_names("columns", columns), declared)
    return _watched(text_source(list_files(paths, filesystem), form, declared, encoding))


def read_recordio(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    names: str | Iterable[str] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    records: Literal["tensors", "bytes", "images"] | None = None,
    filesystem: FileSystem | None = None,
) -> Feed:
    """Return a feed of a data set that `Feed.write_recordio` made, or of other RecordIO files.

    A data set is a folder whose manifest gives its fields, counts and checksums. The files of
    Paddle (in the Fluid or the Go dialect) and of MXNet have no manifest, and so need `names`.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        names: The field names, for files with no manifest: one for each tensor of a record, a
            single one for records of plain bytes, or `["label", "data"]` for MXNet images. By
            default they are the names in `schema`.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        records: What the records of files with no manifest hold: "tensors", "bytes" or "images". By
            default the first record and the names decide.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that knows its length if the files have a manifest, or an MXNet `.idx` file.

    Raises:
        ArgumentError: `names` is missing for files with no manifest, is given for files that have
            one, or does not match the records; or an argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or data sets differ in their fields or types. On
            reading, it means that a value does not fit its type.
        DataError: A file is not RecordIO, the manifest is damaged, or a file that it lists is
            missing or cut. On reading, it means that a checksum is wrong or a file has changed.

    Example:
        >>> written = rf.from_arrays({"x": [1, 2, 3]}).write_recordio("numbers", num_workers=0)
        >>> rf.read_recordio("numbers").batch(3).batch_at(0)["x"]
        array([1, 2, 3])
    """
    from raydata_feed.sources.recordio import RecordIO
    from raydata_feed.sources.recordio_catalog import find_recordio
    from raydata_feed.sources.recordio_foreign import Foreign

    foreign = Foreign.of(names, schema, records)
    return Feed(
        Recipe(RecordIO(find_recordio(paths, filesystem), _names("columns", columns), foreign))
    )


def read_files(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    label: bool | Literal["name"] | Sequence[str] | None = None,
    extensions: str | Iterable[str] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    filesystem: FileSystem | None = None,
) -> Feed:
    """Return a feed with a row for each file, such as the images in a tree of folders.

    The field `path` is the file's path below the folder that was given, and `data` is its bytes.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to keep, out of `path`, `data` and `label`. By default all are kept.
        label: How to make the field `label` from the name of each file's folder. True gives the
            name's index among all such names, sorted, which `Feed.label_names` lists. A list of
            names gives its index in that list, and "name" gives the name itself. By default there
            is no label.
        extensions: The extensions of the files to read, as in `["jpg", "png"]`. Any case and any
            usual spelling matches, so `jpg` also takes `.JPEG`. By default all files are read.
        schema: The types of some or all fields, as in `{"data": rf.text(), "label": "uint8"}`.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: The folders do not give each file a label, or an argument has the wrong type
            or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist. On reading, it means that a file does not fit the
            declared type.
        DataError: A file has over 1 GiB. On reading, it also means that a file has changed since
            this call.

    Example:
        >>> from pathlib import Path
        >>> for name in ("cat", "dog"):
        ...     Path("pets", name).mkdir(parents=True)
        ...     size = Path("pets", name, "1.jpg").write_bytes(b"pixels")
        >>> feed = rf.read_files("pets", label=True, extensions=["jpg"])
        >>> batch = feed.batch(2).batch_at(0)
        >>> batch["path"], batch["label"], feed.label_names
        (['cat/1.jpg', 'dog/1.jpg'], array([0, 1]), ['cat', 'dog'])
    """
    files = chosen_files(list_files(paths, filesystem, CLUTTER), _names("extensions", extensions))
    return Feed(Recipe(WholeFiles(files, _names("columns", columns), label, Declared.of(schema))))


def read_webdataset(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    key_until: Literal["first dot", "last dot"] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    filesystem: FileSystem | None = None,
) -> Feed:
    """Return a feed of the samples in WebDataset tar archives, which may be compressed.

    The neighbouring members `a.jpg` and `a.cls` are the fields `jpg` and `cls` of one row, whose
    field `__key__` is `a`. A member with no extension is the field `data`. Fields are bytes, except
    for the usual extensions of integers (such as `cls`) and of text (such as `txt` and `json`). The
    first row is read now and decides the fields. A later fault is raised only on reading.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        rename: A dict of extension to field name, which can put several extensions into one field,
            as in `{"jpeg": "jpg", "png": "jpg"}`.
        key_until: Where the key ends in a name such as `cat.1.jpg`. "last dot" makes it the field
            `jpg` of the row `cat.1`, and "first dot" the field `1.jpg` of the row `cat`. By default
            the key ends at the first dot, and names that leave a doubt are an error.
        schema: The types of some or all fields, as in `{"cls": "uint8", "caption": rf.text()}`.
        fill_null: The value that replaces a missing member, for each field that may lack one, as in
            `{"cls": -1}`. Any other missing member is an error.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, the names are ambiguous, a row has other members
            than the first, or a member does not fit its type.
        DataError: An archive is cut or damaged, holds a link, or has a row's members apart. On
            reading, it also means that a file has changed since this call.

    Example:
        >>> import io, tarfile
        >>> with tarfile.open("pets.tar", "w") as archive:
        ...     for name, data in [("a.jpg", b"pixels"), ("a.cls", b"7")]:
        ...         member = tarfile.TarInfo(name)
        ...         member.size = len(data)
        ...         archive.addfile(member, io.BytesIO(data))
        >>> batch = rf.read_webdataset("pets.tar").batch(1).batch_at(0)
        >>> batch["__key__"], batch["jpg"], batch["cls"]
        (['a'], [b'pixels'], array([7]))
    """
    from raydata_feed.sources.webdataset import WebDataset

    files, declared = list_files(paths, filesystem), Declared.of(schema, fill_null)
    return _watched(WebDataset(files, _names("columns", columns), rename, key_until, declared))


def read_graphs(
    paths: PathLike | Sequence[PathLike],
    *,
    self_loops: bool = False,
    one_hot: Literal["tags", "degrees"] | None = None,
    renumber: bool = True,
    encoding: str = "utf-8-sig",
    whole: bool = False,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    filesystem: FileSystem | None = None,
) -> Feed:
    r"""Return a feed with the fields `graph` and `label`, from GIN text files or TU data sets.

    All the graphs are read now, and held in memory. Nodes have the features `tag` and `attr`, and
    edges `edge_label` and `edge_attr`, where the files give them.

    Args:
        paths: A file in the GIN text format, the folder of a TU data set, a glob, a URL such as
            `s3://bucket/folder`, or a list of these.
        self_loops: Whether to add an edge from each node to itself, where it has none.
        one_hot: Whether to add the node feature `x`, with a one-hot encoding of the nodes' "tags"
            or of their "degrees". Added self-loops do not count in a degree.
        renumber: Whether to number labels, tags and edge labels from 0, in the order of their
            values.
        encoding: The name of the text encoding.
        whole: True confirms that a list of edges is complete, although its end looks cut.
        schema: The types of some or all fields, as in `{"label": "uint8"}`.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: The graphs cannot be given the `one_hot` feature, or an argument has the
            wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: The files differ in their features, or do not fit `schema`.
        DataError: A file is cut or malformed, or has over 2 GiB of text.

    Example:
        The file has one graph, of two nodes that are each other's only neighbour.

        >>> with open("graphs.txt", "w") as file:
        ...     print("1", "2 0", "0 1 1", "0 1 0", sep="\n", file=file)
        >>> graphs = rf.read_graphs("graphs.txt").batch(1).batch_at(0)["graph"]
        >>> graphs.edges.tolist()
        [[0, 1], [1, 0]]
    """
    from raydata_feed.sources.graphs import GraphFiles, GraphOptions

    options = GraphOptions.of(self_loops, one_hot, renumber, encoding, whole)
    return Feed(Recipe(GraphFiles(paths, filesystem, options, Declared.of(schema))))


def _watched(source: Source) -> Feed:
    """Return a feed that fails if one of the source's files changes from now on."""
    watch(source.files)
    return Feed(Recipe(source))


def _names(argument: str, names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else field_names(argument, names)
