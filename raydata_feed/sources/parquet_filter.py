"""The `filters=` of `read_parquet`. They need `pyarrow.dataset`, which is slow to import."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from raydata_feed.errors import ArgumentError, SchemaError
from raydata_feed.primitives.arguments import require_fields


class RowFilter:
    """A checked filter: its Arrow expression, the columns that it tests, and its identity."""

    def __init__(self, filters: Any, types: Mapping[str, Any]) -> None:
        """Check the filters against `types`, the Arrow type of each column and partition."""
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
            raise ArgumentError(
                f"filters= does not fit the files' columns: {problem}; compare each column with "
                "values of its type, which for a partition can be declared with schema="
            )
        self.columns = self._needed(list(types), types)
        self.types = {name: types[name] for name in self.columns}
        self.identity = _identity(filters)

    def _needed(self, names: list[str], types: Mapping[str, Any]) -> list[str]:
        """Return those of the columns that it tests, by halving.

        An expression does not list its columns, but it fails to bind without one of them.
        """
        left_out = set(names)
        if not self._problem({name: kind for name, kind in types.items() if name not in left_out}):
            return []
        if (half := len(names) // 2) == 0:
            return names
        return self._needed(names[:half], types) + self._needed(names[half:], types)

    def _problem(self, types: Mapping[str, Any]) -> str | None:
        try:
            pa.table({name: pa.nulls(0, kind) for name, kind in types.items()}).filter(
                self.expression
            )
        except (TypeError, pa.ArrowException) as error:
            return str(error).partition("\n")[0]
        return None

    def rows(self, arrays: Mapping[str, Any], path: str) -> Any:
        """Return a table of the rows that match."""
        try:
            return pa.table(arrays).filter(self.expression)
        except pa.ArrowException as error:
            raise SchemaError(f"filters= does not fit {path}: {error}") from error


def _identity(filters: Any) -> object:
    """Return plain data for the filters. `str` would leave out the middle of a long array."""
    if isinstance(filters, set | frozenset):  # A set's order differs between processes.
        return sorted(map(repr, filters))
    if type(filters).__name__ == "Expression":
        return hashlib.sha256(filters.__reduce__()[1][0]).hexdigest()
    if isinstance(filters, str | bytes) or not isinstance(filters, Iterable):
        return str(filters)
    return list(map(_identity, filters))
