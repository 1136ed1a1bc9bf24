"""The source of `from_huggingface` for an `IterableDataset`."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from raydata_feed.columns.fit import Declared, schema_of_columns, wanted_fields
from raydata_feed.columns.samples import as_sample, detached, size_of
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.sources.arrow_fields import ArrowFields, read_any_path
from raydata_feed.sources.hf_pipeline import Pipeline, encoded
from raydata_feed.sources.protocol import Streamed
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.function import UserCode

_MOST_ROWS, _MOST_BYTES = 1024, 2**20
_MOST_FILES = 32
"""A group has at most this many rows if it may have to read a file for each."""
_log = logging.getLogger("raydata_feed")


class StreamedDataset(Streamed):
    """A source that reads the shards of an `IterableDataset`.

    If the data set knows its features, its rows come as Arrow and have the fields that a `Dataset`
    would have. Otherwise they are samples, as from a generator.
    """

    code: UserCode

    def __init__(self, dataset: Any, columns: tuple[str, ...] | None, declared: Declared) -> None:
        pipeline = Pipeline(dataset)
        self.code = UserCode(pipeline.examples, "from_huggingface", Purpose.SOURCE)
        self._features, self._columns, self.declared = dataset.features, columns, declared
        self.num_shards, self.batched = pipeline.num_shards, bool(self._features)
        self._most_rows = _MOST_ROWS
        if self.batched:
            stored, holder = self._features.arrow_schema, "the data set"
            self._fields = ArrowFields(self._features.to_dict(), declared, columns, read_any_path)
            fields = self._fields.empty(stored, holder)
            declared.require_in(fields, holder)
            names = wanted_fields(columns, fields, holder)
            self.schema = schema_of_columns({n: fields[n][1] for n in names}, declared, holder)
            self._stored_as = {name: fields[name][0] for name in names}
            self.label_names = self._fields.label_names(names)
            if self._fields.holds_files(stored, self._stored_as.values()):
                self._most_rows = _MOST_FILES
        self._identity = self.num_shards, repr(self.schema), columns, repr(declared)
        self._sample = ascii(pipeline.description())
        if self.num_shards < pipeline.stored_shards:
            _log.warning(
                "One reader at a time reads the %d shards of the IterableDataset, since a step of "
                "it, such as shuffle, take or a batched map, sees them all. Move that step to the "
                "feed to read them side by side.",
                pipeline.stored_shards,
            )

    def __str__(self) -> str:
        return "from_huggingface"

    @property
    def label(self) -> str:
        return str(self)

    def identity(self) -> object:
        return self._identity

    def sampled_content(self) -> object:
        return self._sample

    def held_data(self) -> list[Any]:
        return [None]

    def name_row(self, row_id: int) -> str:
        shard, row = divmod(row_id, 2**INDEX_BITS)
        return f"row {row}" + f" of shard {shard}" * (self.num_shards > 1)

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        if self.schema is None:
            for example in self.code.fn(shard):
                names = example.keys() & set(self._columns or example)
                sample = {n: _with_bytes(encoded(v)) for n, v in example.items() if n in names}
                yield as_sample(sample, self._columns, str(self))
            return
        first, columns = shard << INDEX_BITS, {self._stored_as[name] for name in self.schema}

        def name_row(row: int) -> str:
            return self.name_row(first + row)

        for table in self._tables(shard):
            yield self._fields.of({name: table[name] for name in columns}, self.schema, name_row)
            first += len(table)

    def _tables(self, shard: int) -> Iterator[Any]:
        pipeline: Pipeline = self.code.fn.__self__
        if not pipeline.gives_arrow:
            examples = (detached(encoded(example)) for example in pipeline.examples(shard))
            return map(self._table_of, self._groups(examples, lambda each: (1, size_of(each))))
        pieces = (
            table.slice(start, self._most_rows)
            for table in pipeline.tables(shard, self._features)
            for start in range(0, len(table), self._most_rows)
        )
        groups = self._groups(pieces, lambda each: (len(each), each.nbytes))
        return (pa.concat_tables(group).combine_chunks() for group in groups)

    def _groups(
        self, items: Iterator[Any], size: Callable[[Any], tuple[int, int]]
    ) -> Iterator[list[Any]]:
        """Yield lists of items. `size` gives an item's rows and bytes."""
        group, rows, nbytes = [], 0, 0
        try:
            for item in items:
                group.append(item)
                more_rows, more_bytes = size(item)
                rows, nbytes = rows + more_rows, nbytes + more_bytes
                if rows >= self._most_rows or nbytes >= _MOST_BYTES:
                    yield group
                    group, rows, nbytes = [], 0, 0
        except Exception:
            if group:  # The error then names the row on which it was raised.
                yield group
            raise
        if group:
            yield group

    def _table_of(self, examples: list[dict[str, Any]]) -> Any:
        from datasets import Dataset

        if unknown := {name for each in examples for name in each} - self._features.keys():
            raise SchemaError(
                f"the data set has the column {min(unknown)!r}, which its features lack; add it "
                "to features=, or remove it"
            )
        columns = {name: [each.get(name) for each in examples] for name in self._features}
        return Dataset.from_dict(columns, self._features).data.table


def _with_bytes(value: Any) -> Any:
    """Return the value with the bytes of each stored image or recording in its place."""
    if isinstance(value, list) and {dict, list} & set(map(type, value)):
        return list(map(_with_bytes, value))
    if not isinstance(value, dict):
        return value
    data, path = value.get("bytes"), value.get("path")
    if value.keys() != {"bytes", "path"} or not isinstance(data, bytes | None):
        return {name: _with_bytes(member) for name, member in value.items()}
    if data is not None or path is None:
        return data
    try:
        return read_any_path(path)
    except (OSError, ValueError) as error:
        raise DataError(
            f"the data set names {path!r:.300}, which cannot be read: {error}"
        ) from error
