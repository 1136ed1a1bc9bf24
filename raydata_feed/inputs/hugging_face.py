"""The source that reads the data sets of Hugging Face."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names, watched_feed
from raydata_feed.inputs.objects import from_items
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.hf_dataset import StoredDataset
from raydata_feed.sources.hf_stream import StreamedDataset
from raydata_feed.sources.hf_table import is_dataset, reads_its_table, require_one_split
from raydata_feed.usercode.objects import is_instance


def from_huggingface(
    dataset: Any,
    columns: str | Iterable[str] | None = None,
    *,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
) -> Feed:
    """Return a feed of the rows of a Hugging Face `Dataset` or `IterableDataset`.

    The readers map a `Dataset`'s Arrow files again and gather rows from them in bulk, so a shuffle
    is uniform at any size. An `IterableDataset` is read by its shards. Images, audio and other
    files come as their bytes, and a list of objects, such as a chat, is a JSON field.

    Args:
        dataset: One split of a data set. If it has a transform, the rows are what that returns for
            one row at a time, as in `from_items`.
        columns: The fields to read. By default they are all that the data set's format shows.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The others keep
            their stored types.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`. Any other null is None in a sample.

    Returns:
        A feed, which knows its length for a `Dataset`.

    Raises:
        ArgumentError: `dataset` has several splits or is no data set. For an `IterableDataset`, it
            also means that it is shuffled with no seed, split by node, or not at its start.
        SchemaError: A named field does not exist. On reading, it means that a value does not fit
            its type.
        DataError: On reading, a file has changed since this call, or the file of an image cannot
            be read.

    Example:
        >>> import datasets
        >>> dataset = datasets.Dataset.from_dict({"ids": [[1, 2], [3], [4, 5, 6]]})
        >>> rf.from_huggingface(dataset.select([2, 0])).batch(8).batch_at(0)["ids"].to_list()
        [[4, 5, 6], [1, 2]]
    """
    require_one_split(dataset, "from_huggingface")
    names, declared = optional_names("columns", columns), Declared.of(schema, fill_null)
    if is_instance(dataset, "datasets.iterable_dataset.IterableDataset"):
        return Feed(Recipe(StreamedDataset(dataset, names, declared)))
    if not is_dataset(dataset):
        raise ArgumentTypeError(
            "from_huggingface needs a Dataset or an IterableDataset, as datasets.load_dataset "
            f"returns for one split, not {dataset!r:.60}"
        )
    if reads_its_table(dataset):
        return watched_feed(StoredDataset(dataset, names, declared))
    return from_items(dataset, names, schema=schema, fill_null=fill_null)
