"""The records of `read_csv`: CSV and TSV, parsed by pyarrow with the types of the first piece."""

import codecs
import re
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import from_arrow, to_arrow
from raydata_feed.columns.cast import empty
from raydata_feed.columns.fit import Declared, declaration, schema_of_columns, wanted_fields
from raydata_feed.columns.infer import infer
from raydata_feed.columns.types import Array, Dense, FieldType, Schema, Text
from raydata_feed.errors import SchemaError
from raydata_feed.sources.csv_dialect import Dialect
from raydata_feed.sources.text import BadLine
from raydata_feed.storage.file import File

# Those of pyarrow, less the spellings of NaN, which is a float like any other.
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "#NA", "NULL", "null", "None"]
# Codes that parsing as a number would change: a leading zero, hexadecimal, or beyond int64.
_CODE = r"^\s*(0\d+|0[xX]\w+)\s*$"
_WHOLE = r"^\s*-?\d+\s*$"
_NUMBER = r"^\s*[-+]?\d*\.?\d+([eE][-+]?\d+)?\s*$"
_DECIMAL_COMMA = r"^\s*[-+]?[\d. ]+,[\d.,]+\s*$"
_UNNAMED = "unnamed column "
_OTHER_HEADER = (
    "if a title stands above the header pass skip_rows=; else pick columns with columns=, or name "
    "them with names= and skip_rows=1"
)


class Csv:
    name = "read_csv"

    def __init__(
        self,
        dialect: Dialect,
        names: tuple[str, ...] | None,
        columns: tuple[str, ...] | None,
        decimal: str,
        declared: Declared,
    ) -> None:
        self._dialect, self._names, self._columns = dialect, names, columns
        self._decimal, self._declared = decimal, declared
        self._types: dict[str, Any] = {}
        self._first = ""

    @property
    def multiline(self) -> bool:
        return bool(self._dialect.multiline)

    def identity(self) -> object:
        return repr(self._dialect), self._names, list(self._types), self._decimal

    def header_size(self, start: bytes, file: File) -> int:
        if not self._first:
            self._dialect = self._dialect.settled(start, file.path, self._names)
        return self._dialect.header_size(start, has_names=self._names is None)

    def whole_records(self, data: bytes) -> int:
        return self._dialect.whole_records(data)

    def line_of(self, piece: bytes, row: int) -> int:
        return self._dialect.line_of(piece, row)

    def learn(self, header: bytes, piece: bytes, file: File) -> Schema:
        self._first = file.path
        names = self._header_names(header)
        if not names:
            return dict(self._declared.types)
        wanted = wanted_fields(self._columns, _named(names), file.path)
        self._declared.require_in(_named(names), file.path)
        texts = self._read(names, piece, dict.fromkeys(wanted, pa.string()))
        inferred = self._read(names, piece, dict.fromkeys(wanted))
        self._types = {n: self._type(n, inferred[n], texts[n], piece) for n in wanted}
        arrays = {name: pa.nulls(0, kind) for name, kind in self._types.items()}
        return schema_of_columns(arrays, self._declared, file.path)

    def parse(self, header: bytes, piece: bytes, file: File) -> dict[str, Any]:
        names = self._header_names(header)
        for name in [*self._types, *(_named(names) if self._columns is None else [])]:
            if (name in names) != (name in self._types):
                has, lacks = (file.path, self._first) if name in names else (self._first, file.path)
                raise SchemaError(
                    f"field {name!r} is in {has} but not in {lacks}; read the fields that all "
                    "files have with columns="
                )
        return self._read(names, piece, self._types)

    def _header_names(self, header: bytes) -> list[str]:
        if self._names is not None:
            return list(self._names)
        names = self._dialect.names(header.removeprefix(codecs.BOM_UTF8))
        if names and not names[0] and all(names[1:]):
            names[0] = "index"  # As pandas and R write it.
        shown = [name for name in names if name and name in (self._columns or names)]
        if len(set(shown)) < len(shown):
            raise BadLine(-1, f"has a repeated column name: {names}; {_OTHER_HEADER}", SchemaError)
        return [name or f"{_UNNAMED}{number}" for number, name in enumerate(names)]

    def _type(self, name: str, inferred: Any, texts: Any, piece: bytes) -> Any:
        """The Arrow type to parse a column as."""
        kind, declared = inferred.type, self._declared.types.get(name)
        if declared is None and pa.types.is_null(kind):
            declared = infer([], self._declared.fills.get(name, ""))
        if declared is not None:
            return _parsed_as(declared, kind)
        is_null = _matches(texts, "^(" + "|".join(_NULLS) + ")$")
        if pa.types.is_string(kind):
            self._refuse_spoilt_numbers(name, texts, is_null, piece)
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            too_large = pa.types.is_floating(kind) and (_matches(texts, _WHOLE) | is_null).all()
            if too_large or _matches(texts, _CODE).any():
                return pa.string()
        return kind

    def _refuse_spoilt_numbers(self, name: str, texts: Any, is_null: Array, piece: bytes) -> None:
        """A column of numbers must not turn into text for a decimal comma or a few stray cells."""
        is_number = _matches(texts, _NUMBER)
        is_other = ~is_number & ~is_null
        if not is_other.any():
            return
        if (_matches(texts, _DECIMAL_COMMA) | ~is_other).all():
            fix = 'pass decimal="," if that is a decimal comma'
        elif is_number.sum() > 2 * is_other.sum():
            fix = "mend it if the column is numbers"
        else:
            return
        row = int(is_other.argmax())
        raise BadLine(
            self.line_of(piece, row),
            f"has {texts[row].as_py()[:60]!r} in field {name!r}; {fix}, or read the column as text "
            f"with {declaration(name, Text())}",
            SchemaError,
        )

    def _read(self, names: list[str], piece: bytes, types: dict[str, Any]) -> dict[str, Any]:
        from pyarrow import csv

        piece = self._dialect.without_blank_rows(piece)
        if not piece.strip():
            return {name: pa.nulls(0, kind or pa.null()) for name, kind in types.items()}
        self._dialect.check_quotes(piece)
        # A delimiter at the end of each line makes a column with no name, which must be empty.
        unnamed = [n for n in names if n.startswith(_UNNAMED)] if self._columns is None else []
        types = types | dict.fromkeys(unnamed, pa.string())
        convert = csv.ConvertOptions(
            column_types={name: kind for name, kind in types.items() if kind is not None},
            include_columns=list(types),
            null_values=_NULLS,
            decimal_point=self._decimal,
            check_utf8=False,
        )
        read = csv.ReadOptions(column_names=names, use_threads=False, block_size=len(piece) + 1)
        try:
            table = csv.read_csv(pa.BufferReader(piece), read, self._dialect.options(), convert)
        except pa.ArrowInvalid as error:
            raise self._explained(str(error), names, piece) from None
        for name in unnamed:
            if (filled := _matches(table[name], r"\S")).any():
                problem = f"has a value in a column with no name in the header; {_OTHER_HEADER}"
                raise BadLine(self.line_of(piece, int(filled.argmax())), problem, SchemaError)
        return dict(zip(table.schema.names, table.columns, strict=True))

    def _explained(self, message: str, names: list[str], piece: bytes) -> BadLine:
        row = re.search(r"Row #(\d+)", message)
        line = self.line_of(piece, int(row[1]) - 1) if row else 0
        if counts := re.search(r"Expected (\d+) columns, got (\d+)", message):
            return BadLine(
                line,
                f"has {counts[2]} values, but the header has {counts[1]}: {names}; if a title "
                f"stands above the header pass skip_rows=, and check {self._dialect}",
            )
        if value := re.search(r"column #(\d+).*?'(.*)'", message, re.DOTALL):
            name = names[int(value[1])]
            is_number = re.fullmatch(_NUMBER, value[2])
            wider = Dense(np.dtype(np.float64)) if is_number else Text()
            return BadLine(
                line,
                f"has {value[2][:60]!r} in field {name!r}, which is read as {self._types[name]}; "
                f"declare it with {declaration(name, wider)}",
                SchemaError,
            )
        return BadLine(line, f"cannot be read: {message}")


def _named(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(_UNNAMED)]


def _matches(texts: Any, pattern: str) -> Array:
    import pyarrow.compute as pc

    return np.asarray(from_arrow(pc.match_substring_regex(texts, pattern)))


def _parsed_as(declared: FieldType, inferred: Any) -> Any:
    """The widest type of the declared kind, so that the cast to it can name what does not fit."""
    if not isinstance(declared, Dense):
        return pa.string()
    if declared.dtype.kind in "fc" or (declared.dtype.kind in "iu" and inferred == pa.float64()):
        return pa.uint64() if declared.dtype == np.uint64 else pa.float64()
    if declared.dtype.kind in "iu":
        return pa.uint64() if declared.dtype == np.uint64 else pa.int64()
    if pa.types.is_temporal(inferred) and declared.dtype.kind in "mM":
        return inferred
    return to_arrow(empty(Dense(declared.dtype))).type
