"""The sources whose rows are in Python objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names
from raydata_feed.primitives.interfaces import SupportsArrowStream, SupportsLenAndGetItem
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.arrays import Arrays, RowNumbers
from raydata_feed.sources.generator import Generated
from raydata_feed.sources.hf_table import require_one_split
from raydata_feed.steps.fetch import Fetch, Items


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
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        SchemaError: The columns differ in length, a value does not fit its type, or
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

    `items[i]` runs in the reader processes, and may run more than once for a row. A data set's
    `__getitems__` is used in its place where that gives the same rows. A Hugging Face `Dataset`
    with no transform and nothing to decode is read straight from its Arrow data.

    Args:
        items: Anything with `len(items)` and `items[i]`. An item is a dict of field name to value,
            a tuple, or a PyG `Data` object.
        names: The field names of a tuple's parts, if the items are tuples.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types
            are inferred from the first rows.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: `items` cannot be indexed or is a table, or another argument has the wrong
            type or value.
        SchemaError: On reading, an item is a tuple with no `names` or does not fit the
            types.

    Example:
        >>> feed = rf.from_items([("good", 1), ("bad", 0)], names=["text", "label"])
        >>> feed.batch(2).batch_at(0)["text"]
        ['good', 'bad']
    """
    require_one_split(items, "from_items")
    is_table = isinstance(items, Mapping) or hasattr(items, "__arrow_c_stream__")
    if (
        is_table
        or isinstance(items, str)
        or not all(hasattr(items, a) for a in ("__len__", "__getitem__"))
    ):
        raise ArgumentTypeError(
            f"from_items needs len() and [i], and a {type(items).__name__} gives no rows by them; "
            "use from_arrays for columns, from_huggingface for an IterableDataset of Hugging Face, "
            "and from_generator for any other iterable"
        )
    declared = Declared.of(schema, fill_null)
    fetch = Fetch(data=Items(items), names=optional_names("names", names), declared=declared)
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
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: `fn` is a generator and not its function, or an argument has the wrong type
            or value. On reading, it means that `fn` returned nothing to loop over, or the same
            iterator twice.
        SchemaError: On reading, a sample is a tuple with no `names` or does not fit the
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
    return Feed(Recipe(Generated(fn, shards, optional_names("names", names), batched, declared)))
