"""The functions that start a feed.

All take `schema=`, with the types of some or all fields, and `fill_null=`, with a value for each
field that may have nulls. The `read_*` functions take a file, a folder, a glob, a URL that
`pyarrow.fs` opens, or a list of them; and `filesystem=` for one that needs settings.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raydata_feed.arguments import field_names, whole_number
from raydata_feed.columns.fit import Declared
from raydata_feed.engine.recipe import Recipe
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.feed import Declaration, Feed
from raydata_feed.sources.arrays import Arrays, RowNumbers
from raydata_feed.sources.csv import Csv
from raydata_feed.sources.csv_dialect import AUTO, Dialect
from raydata_feed.sources.generator import Generated
from raydata_feed.sources.jsonl import JsonLines
from raydata_feed.sources.parquet import Parquet
from raydata_feed.sources.text import text_source
from raydata_feed.steps.fetch import Fetch, Items
from raydata_feed.storage import Paths, list_files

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
    return Feed(Recipe(Parquet(files, _names("columns", columns), filters, declared)))


def read_csv(
    paths: Paths,
    columns: Names = None,
    *,
    delimiter: str | None = None,
    quote: str | None = AUTO,
    names: Names = None,
    skip_rows: int = 0,
    multiline: bool | None = None,
    decimal: str = ".",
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
        skip_rows: Lines to pass over at the start of each file.
        multiline: Whether values hold line breaks; by default, whether those of the first MiB do.
            Such files are scanned once when the feed is built, to find where records start.
    """
    for name, mark in (("delimiter", delimiter), ("quote", quote), ("decimal", decimal)):
        is_mark = isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in "\r\n"
        if not is_mark and (name, mark) not in (
            ("delimiter", None),
            ("quote", None),
            ("quote", AUTO),
        ):
            raise ArgumentError(f"{name} must be one ASCII character, not {mark!r}")
    dialect = Dialect(delimiter, quote, whole_number("skip_rows", skip_rows), multiline)
    declared = Declared.of(schema, fill_null)
    form = Csv(dialect, _names("names", names), _names("columns", columns), decimal, declared)
    return Feed(Recipe(text_source(list_files(paths, filesystem), form, declared, encoding)))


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
    return Feed(Recipe(text_source(list_files(paths, filesystem), form, declared, encoding)))


def _names(argument: str, names: Names) -> tuple[str, ...] | None:
    return None if names is None else field_names(argument, names)
