"""The functions that start a feed.

All take `schema=`, with the types of some or all fields. Those that can meet a null take
`fill_null=`, with a value for each such field.

The `read_*` functions take a file, a folder, a glob, a URL that
`pyarrow.fs` opens, or a list of them; and `filesystem=` for one that needs settings.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from raydata_feed.columns.fit import Declared
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.feed import Declaration, Feed
from raydata_feed.primitives.arguments import field_names, whole_number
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
from raydata_feed.storage.listing import Paths, list_files

Names = str | Iterable[str] | None


def from_arrays(columns: Any, *, schema: Declaration = None, fill_null: Declaration = None) -> Feed:
    """Rows in memory: a dict of arrays, tensors, lists or `Ragged`; an Arrow table; a data frame.

    Arrays are not copied, so leave them unchanged while the feed is in use.
    """
    return Feed(Recipe(Arrays(columns, Declared.of(schema, fill_null))))


def from_items(
    items: Any, names: Names = None, *, schema: Declaration = None, fill_null: Declaration = None
) -> Feed:
    """A row for each `items[i]`, of a list or of a data set. Tuples need `names`."""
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
    names: Names = None,
    *,
    batched: bool = False,
    schema: Declaration = None,
    fill_null: Declaration = None,
) -> Feed:
    """The samples that `fn()` yields, or `fn(shard)` for each shard; with `batched`, the batches.

    Each call must yield the same rows, since a shard is read again to resume and after a crash.
    Readers work on different shards side by side.
    """
    declared = Declared.of(schema, fill_null)
    return Feed(Recipe(Generated(fn, shards, _names("names", names), batched, declared)))


def read_parquet(
    paths: Paths,
    columns: Names = None,
    *,
    filters: Any = None,
    schema: Declaration = None,
    fill_null: Declaration = None,
    filesystem: Any = None,
) -> Feed:
    """Parquet files, read by row group. Folders named `key=value` add a field.

    `filters` is as in pyarrow: `[("label", "==", 1)]`, a list of such lists, or an expression.
    The members of a struct are the fields `struct.member`.
    """
    files, declared = list_files(paths, filesystem), Declared.of(schema, fill_null)
    return _watched(Parquet(files, _names("columns", columns), filters, declared))


def read_csv(
    paths: Paths,
    columns: Names = None,
    *,
    delimiter: str | None = None,
    quote: str | None = AUTO,
    names: Names = None,
    header: bool | None = None,
    skip_rows: int = 0,
    multiline: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    schema: Declaration = None,
    fill_null: Declaration = None,
    filesystem: Any = None,
) -> Feed:
    """CSV or TSV files, plain or compressed. Types come from the first MiB.

    Args:
        delimiter: By default the comma, tab, semicolon or bar that the header has.
        quote: The quote character, or None if quotes are plain text. By default it is `"`, except
            in TSV that is not evidently quoted.
        names: The columns' names, for files with no header.
        header: True if the first row is one although its names are numbers, such as years.
        skip_rows: Lines to pass over at the start of each file.
        multiline: Whether values hold line breaks; by default, whether those of the first MiB do.
            Such files are scanned once when the feed is built, to find where records start.
        decimal: The decimal mark. By default it is a point, and a file that leaves a doubt is an
            error.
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
    paths: Paths,
    columns: Names = None,
    *,
    encoding: str = "utf-8",
    schema: Declaration = None,
    fill_null: Declaration = None,
    filesystem: Any = None,
) -> Feed:
    """Files with a JSON object on each line, plain or compressed. Types come from the first MiB.

    A missing key is a null, and the members of a nested object are the fields `key.member`.
    """
    declared = Declared.of(schema, fill_null)
    form = JsonLines(_names("columns", columns), declared)
    return _watched(text_source(list_files(paths, filesystem), form, declared, encoding))


def read_recordio(
    paths: Paths,
    columns: Names = None,
    *,
    names: Names = None,
    schema: Declaration = None,
    records: str | None = None,
    filesystem: Any = None,
) -> Feed:
    """Data sets that `write_recordio` made, or Fluid, Go or MXNet files, read by chunk.

    Args:
        names: For files with no manifest: a name for each tensor of a record; one name for records
            of plain bytes; or `["label", "data"]` for MXNet images. By default the schema's names.
        records: "tensors", "bytes" or "images", where the first record and the names would mislead.
    """
    from raydata_feed.sources.recordio import RecordIO
    from raydata_feed.sources.recordio_catalog import find_recordio
    from raydata_feed.sources.recordio_foreign import Foreign

    foreign = Foreign.of(names, schema, records)
    return Feed(
        Recipe(RecordIO(find_recordio(paths, filesystem), _names("columns", columns), foreign))
    )


def read_files(
    paths: Paths,
    columns: Names = None,
    *,
    label: bool | str | Sequence[str] | None = None,
    extensions: Names = None,
    schema: Declaration = None,
    filesystem: Any = None,
) -> Feed:
    """A row for each file, with its `path` below the folder that is given and its bytes as `data`.

    Args:
        label: Adds `label` from the name of each file's folder. True gives its place among all
            such names, sorted; a list of names gives its place there; "name" gives the name.
        extensions: Only files that end so, as in `["jpg", "png"]`, in any case and any usual
            spelling: "jpg" also takes `.JPEG`.
    """
    files = chosen_files(list_files(paths, filesystem, CLUTTER), _names("extensions", extensions))
    return Feed(Recipe(WholeFiles(files, _names("columns", columns), label, Declared.of(schema))))


def read_webdataset(
    paths: Paths,
    columns: Names = None,
    *,
    rename: Mapping[str, str] | None = None,
    key_until: str | None = None,
    schema: Declaration = None,
    fill_null: Declaration = None,
    filesystem: Any = None,
) -> Feed:
    """Tar archives, in which `a.jpg` and `a.cls` are the fields `jpg` and `cls` of the row `a`.

    `__key__` is that name, and a member with no extension is the field `data`.

    Args:
        rename: Puts extensions into one field, as in `{"jpeg": "jpg", "png": "jpg"}`.
        key_until: "last dot" makes `cat.1.jpg` the field `jpg` of the row `cat.1`, and "first dot"
            the field `1.jpg` of the row `cat`. By default it is the first dot, and names that
            leave a doubt are an error.
    """
    from raydata_feed.sources.webdataset import WebDataset

    files, declared = list_files(paths, filesystem), Declared.of(schema, fill_null)
    return _watched(WebDataset(files, _names("columns", columns), rename, key_until, declared))


def read_graphs(
    paths: Paths,
    *,
    self_loops: bool = False,
    one_hot: str | None = None,
    renumber: bool = True,
    encoding: str = "utf-8-sig",
    whole: bool = False,
    schema: Declaration = None,
    filesystem: Any = None,
) -> Feed:
    """The fields `graph` and `label`, from GIN text files or TU data sets. They are read at once.

    Nodes have the features `tag` and `attr`, and edges `edge_label` and `edge_attr`, where the
    files give them.

    Args:
        self_loops: Add an edge from each node to itself, where it has none.
        one_hot: "tags" or "degrees" adds the node feature `x`. Added self-loops do not count.
        renumber: Number labels, tags and edge labels from 0, in the order of their values.
        whole: True confirms that a list of edges is complete, although its end looks cut.
    """
    from raydata_feed.sources.graphs import GraphFiles, GraphOptions

    options = GraphOptions.of(self_loops, one_hot, renumber, encoding, whole)
    return Feed(Recipe(GraphFiles(paths, filesystem, options, Declared.of(schema))))


def _watched(source: Source) -> Feed:
    """Return a feed that fails if one of the source's files changes from now on."""
    watch(source.files)
    return Feed(Recipe(source))


def _names(argument: str, names: Names) -> tuple[str, ...] | None:
    return None if names is None else field_names(argument, names)
