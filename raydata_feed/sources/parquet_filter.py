"""`filters=` of `read_parquet`. It needs `pyarrow.dataset`, which is slow to import."""

import functools
import hashlib
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from raydata_feed.arguments import require_fields
from raydata_feed.errors import ArgumentError
from raydata_feed.storage.file import File


class RowFilter:
    def __init__(self, filters: Any, types: Mapping[str, Any]) -> None:
        """`types` has the Arrow type of each column, those of the partitions included."""
        import pyarrow.parquet as pq

        try:
            self.expression = pq.filters_to_expression(filters)
        except (TypeError, ValueError, IndexError, pa.ArrowException) as error:
            raise ArgumentError(
                'filters must be a list such as [("label", "==", 1)], a list of such lists, or a '
                f"pyarrow.compute expression: {error}"
            ) from error
        if isinstance(filters, list | tuple):
            terms = [t for item in filters for t in ([item] if isinstance(item[0], str) else item)]
            named = [term[0] for term in terms if isinstance(term[0], str)]
            require_fields(named, types, "filters=", "the files")
        if problem := self._problem(types):
            raise ArgumentError(f"filters= does not fit the files' columns: {problem}")
        # An expression does not tell its columns, but it fails to bind without one of them.
        self.columns = [
            name for name in types if self._problem({n: t for n, t in types.items() if n != name})
        ]
        self.identity = _identity(filters)

    def _problem(self, types: Mapping[str, Any]) -> str | None:
        try:
            pa.table({name: pa.nulls(0, kind) for name, kind in types.items()}).filter(
                self.expression
            )
        except (TypeError, pa.ArrowException) as error:
            return str(error).partition("\n")[0]
        return None

    def row_groups(self, file: File, schema: Any, partition: Mapping[str, Any]) -> list[int]:
        """Those that may hold a match, by the file's folders and its statistics."""
        import pyarrow.dataset as ds

        known = [
            ds.field(key) == value if value.is_valid else ds.field(key).is_null()
            for key, value in partition.items()
        ]
        fragment = ds.ParquetFileFormat().make_fragment(
            file.path, file.filesystem, functools.reduce(operator.and_, known, ds.scalar(True))
        )
        for key, value in partition.items():
            schema = schema.append(pa.field(key, value.type))
        return [group.id for group in fragment.subset(self.expression, schema).row_groups]


def _identity(filters: Any) -> object:
    """Not from `str`, which leaves out the middle of a long array, also inside an expression."""
    if isinstance(filters, set | frozenset):  # Its order differs between processes.
        return sorted(map(repr, filters))
    if type(filters).__name__ == "Expression":
        return hashlib.sha256(filters.__reduce__()[1][0]).hexdigest()
    if isinstance(filters, str | bytes) or not isinstance(filters, Iterable):
        return str(filters)
    return list(map(_identity, filters))
