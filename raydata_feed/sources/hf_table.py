"""The Arrow table behind a Hugging Face `Dataset`, in a form that readers can gather rows from.

`datasets` maps its files and then replays changes such as `rename_column` and `cast_column` on
them. Nothing is replayed here: each buffer of the final table either lies in one of the mappings,
and the readers map that file again, or it is in memory, and travels through Ray's object store.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata_feed.columns.column import checksums
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentTypeError, DataError, FeedError
from raydata_feed.sources.arrow_layout import Layout
from raydata_feed.sources.arrow_memory import MappedFile, MemoryBuilder, OutOfBounds
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import one_file
from raydata_feed.storage.sampling import spread
from raydata_feed.usercode.objects import is_instance
from raydata_feed.usercode.pickling import dumps

_COMPARED_RANGES, _COMPARED_BYTES = 8, 4096


def is_dataset(value: Any) -> bool:
    return is_instance(value, "datasets.arrow_dataset.Dataset")


def require_one_split(value: Any, function: str) -> None:
    """Raise for a `DatasetDict` or an `IterableDatasetDict`."""
    names = "DatasetDict", "IterableDatasetDict"
    if any(is_instance(value, f"datasets.dataset_dict.{name}") for name in names):
        splits = list(map(str, value))
        raise ArgumentTypeError(
            f"{function} needs one split, but this {type(value).__name__} has the splits {splits}; "
            f"pass one of them, as in dataset[{next(iter(splits), 'train')!r}]"
        )


def reads_its_table(dataset: Any) -> bool:
    """Tell whether a `Dataset` gives its stored rows, with no transform or subclass between."""
    original = next(c for c in type(dataset).__mro__ if c.__module__ == "datasets.arrow_dataset")
    return dataset.format["type"] != "custom" and all(
        getattr(type(dataset), name) is getattr(original, name)
        for name in ("__getitem__", "_getitem", "__len__")
    )


def shown_columns(dataset: Any) -> list[str]:
    """Return the columns that the data set's format puts in a row, in their order there."""
    chosen, stored = set(dataset.format["columns"]), dataset.column_names
    others = [name for name in stored if name not in chosen] * dataset.format["output_all_columns"]
    return [*(name for name in stored if name in chosen), *others]


class DatasetTable:
    """Some columns of a `Dataset`, in the order of its indices. It needs no `datasets` to load."""

    def __init__(self, dataset: Any, names: Iterable[str]) -> None:
        table, indices = dataset.data.table, dataset._indices
        mappings = {
            whole.address: (file, whole)
            for held in (dataset.data, indices)
            for file, whole in _mappings(held)
        }
        builder = MemoryBuilder(list(mappings.values()))

        def layout(column: Any) -> Layout:
            return Layout(column.chunks, column.type, builder.address_of)

        self.num_rows = len(dataset)
        self.files = [file for file, _ in mappings.values()]
        self._columns = {name: layout(table.column(name)) for name in names}
        self._indices = None if indices is None else layout(indices.table.column(0))
        self._memory = builder.finish()

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def only(self, names: Iterable[str]) -> Self:
        narrow = copy.copy(self)
        narrow._columns = {name: self._columns[name] for name in names}
        return narrow

    def take(self, rows: Array) -> dict[str, Any]:
        """Return an Arrow array of these rows for each column."""
        return self._gathered(Layout.take, rows)

    def has_lengths(self, name: str) -> bool:
        return self._columns[name].has_lengths

    def lengths(self, rows: Array) -> dict[str, Array]:
        """Return the lengths of these rows for each column, all of which must have them."""
        return self._gathered(Layout.lengths, rows)

    def pieces(self, rows: Array, starts: Array, lengths: Array) -> dict[str, Any]:
        """Return a piece of each of these rows for each column, all of which must be flat lists."""
        return self._gathered(partial(Layout.pieces, starts=starts, lengths=lengths), rows)

    def _gathered(self, gather: Callable[[Layout, Array, Any], Any], rows: Array) -> dict[str, Any]:
        try:
            if self._indices is not None:
                rows = self._indices.take(rows, self._memory).to_numpy().astype(np.int64)
            return {name: gather(each, rows, self._memory) for name, each in self._columns.items()}
        except (OutOfBounds, pa.ArrowInvalid):
            paths = ", ".join(file.path for file in self.files[:3]) or "memory"
            raise DataError(
                f"the Arrow data of the data set in {paths}{' and others' * (len(self.files) > 3)} "
                "is damaged: an offset points outside its buffer"
            ) from None

    def checksums(self) -> list[list[int]]:
        """Return checksums of all that decides its rows, apart from the files' bytes."""
        layouts = np.frombuffer(dumps((self._columns, self._indices), "a layout"), np.uint8)
        held = [each for each in self._memory.regions if not isinstance(each, MappedFile)]
        return list(map(checksums, [layouts, *held]))


def _mappings(table: Any) -> Iterator[tuple[File, Any]]:
    """Yield the files that a table of `datasets` has mapped, and the buffer of each.

    A file that has since been deleted or replaced is left out, so its rows count as in memory.
    """
    for row in getattr(table, "blocks", ()):
        for block in row:
            yield from _mappings(block)
    if not (path := getattr(table, "path", None)):
        return
    chunks = (column.chunk(0) for column in table.table.columns if column.num_chunks)
    wholes = (_outermost(buffer) for chunk in chunks for buffer in chunk.buffers() if buffer)
    with suppress(FeedError):
        file = one_file(os.fspath(path), None)
        for whole in {each.address: each for each in wholes}.values():
            if whole.size == file.size and _has_bytes_of(file, whole):
                yield file, whole


def _outermost(buffer: Any) -> Any:
    while (parent := buffer.parent) is not None:
        buffer = parent
    return buffer


def _has_bytes_of(file: File, whole: Any) -> bool:
    size = min(_COMPARED_BYTES, file.size)
    with file.open() as handle:
        return all(
            handle.read_at(size, offset) == whole.slice(offset, size).to_pybytes()
            for offset in spread(file.size - size + 1, _COMPARED_RANGES)
        )
