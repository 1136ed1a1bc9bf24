"""Dividing records that Python has parsed into columns. It takes all that pyarrow does not."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.column import Column, Nested, offsets_of, with_nulls
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Json, Schema
from raydata_feed.errors import SchemaError
from raydata_feed.sources.json_fields import OTHER_KEYS, Fields, in_lists, parents_of, type_of_shape
from raydata_feed.sources.json_shapes import Shape
from raydata_feed.sources.json_syntax import Record
from raydata_feed.sources.json_values import Misfit, fitted, needs_digits
from raydata_feed.sources.text import BadLine

Numbered = list[tuple[int, Record]]
_MOST_ADVISED = 16
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Divider:
    """It finds the fields of `schema` in records by their names, and lets no wanted key go by."""

    def __init__(
        self, fields: Fields, schema: Schema, columns: tuple[str, ...] | None, declared: Declared
    ) -> None:
        self._schema, self._declared = schema, declared
        self._columns = None if columns is None else set(columns)
        self._undivided = fields.undivided
        self._has_other_keys = fields.has_other_keys
        self._known = {*fields.types, *fields.objects}
        self._below: dict[str, list[str]] = defaultdict(list)
        for name in schema:
            for parent in fields.objects.intersection(parents_of(name)):
                self._below[parent].append(name)

    def columns(self, numbered: Numbered, exactly: Callable[[], Numbered]) -> dict[str, Any]:
        """Return a list or a column for each field, or raise `BadLine`.

        `exactly` parses the records again with all their digits, for a field that needs those.
        """
        lacking: Schema = {}
        found = self._divided(numbered, lacking)
        if lacking:
            raise self._lacks(numbered, lacking)
        columns: dict[str, Any] = {}
        exact = None
        for name, kind in self._schema.items():
            values = found.get(name) or [None] * len(numbered)
            if isinstance(kind, Json):
                columns[name] = values if name in self._declared.fills else json_column(values)
                continue
            is_declared = name in self._declared.types
            if has_digits := needs_digits(values, kind):
                exact = exact or self._divided(exactly(), {})
                values = exact[name]
            try:
                columns[name] = fitted(values, kind, is_declared, has_digits)
            except Misfit as misfit:
                line = numbered[misfit.row][0]
                raise BadLine(line, misfit.problem(name, kind), SchemaError) from None
        return columns

    def _divided(self, numbered: Numbered, lacking: Schema) -> dict[str, list[Any]]:
        """Return the values of the fields that occur. `lacking` gets the declarations it needs."""
        records = [record for _, record in numbered]
        if not self._has_other_keys:
            return self._members("", records, 0, self._columns is None, lacking)
        known = self._known - {OTHER_KEYS}
        own = [{k: v for k, v in record.items() if k in known} for record in records]
        found = self._members("", own, 0, self._columns is None, lacking)
        found[OTHER_KEYS] = [{k: v for k, v in r.items() if k not in known} for r in records]
        return found

    def _members(
        self, prefix: str, objects: list[Any], lists: int, is_whole: bool, lacking: Schema
    ) -> dict[str, list[Any]]:
        """Divide dicts and Nones. With `is_whole`, all their keys are wanted."""
        found: dict[str, list[Any]] = {}
        keys = dict.fromkeys(chain.from_iterable(filter(None, objects)))
        late = [key for key in keys if is_whole and prefix + key not in self._known]
        if len(late) > _MOST_ADVISED:
            lacking[prefix[:-1] or OTHER_KEYS] = Json()
            return found
        for key in keys:
            name = prefix + key
            if name not in self._schema and name not in self._below and key not in late:
                continue
            values = [each.get(key) if each else None for each in objects]
            if key in late:
                (shape := Shape(name, ())).add(values)
                lacking[name] = in_lists(type_of_shape(shape), lists)
            parts = {name: values} if name in self._schema else {}
            if name in self._below and isinstance(self._schema.get(name, Json()), Json):
                is_wanted = is_whole or name in (self._columns or ())
                parts |= self._inside(name, values, lists, is_wanted, lacking)
            if both := found.keys() & parts.keys():
                lacking[next(parents_of(both.pop()))] = Json()
            found |= parts
        return found

    def _inside(
        self, name: str, values: list[Any], lists: int, is_whole: bool, lacking: Schema
    ) -> dict[str, list[Any]]:
        """Divide the objects among the values, also inside lists."""
        classes = set(map(type, values)) - {type(None)}
        if name in self._undivided or name in self._schema:
            is_whole = False
        elif classes - {dict} and classes != {list}:
            lacking[name] = Json()
        found = {}
        if dict in classes:
            objects = [value if type(value) is dict else None for value in values]
            found = self._members(f"{name}.", objects, lists, is_whole, lacking)
        if list not in classes:
            return found
        rows = [value if type(value) is list else () for value in values]
        items = list(chain.from_iterable(rows))
        inner = self._inside(name, items, lists + 1, is_whole, lacking)
        bounds = list(pairwise(accumulate(map(len, rows), initial=0)))
        for field in inner if name in self._schema else self._below[name]:
            held, others = inner.get(field) or [None] * len(items), found.get(field)
            found[field] = [
                held[start:stop] if type(value) is list else others and others[row]
                for row, (value, (start, stop)) in enumerate(zip(values, bounds, strict=True))
            ]
        return found

    def _lacks(self, numbered: Numbered, lacking: Schema) -> BadLine:
        """Return the error for the first line that does not fit, with a fix for all of them."""

        def misfits() -> Iterator[tuple[int, str]]:
            for each in numbered:
                own: Schema = {}
                self._divided([each], own)
                yield from ((each[0], name) for name in own)

        line, name = next(misfits(), (numbered[0][0], next(iter(lacking))))
        found = f"has the key {name!r}, which"
        if name in self._known or name == OTHER_KEYS:
            found = f"has values for {name!r} of a form that"
        types = (f"{json.dumps(n, ensure_ascii=False)}: {kind!r}" for n, kind in lacking.items())
        problem = (
            f"{found} the lines that gave the types lack; declare it with "
            f"schema={{{', '.join(types)}}}, or pick other fields with columns="
        )
        return BadLine(line, problem, SchemaError)


def json_column(values: list[Any]) -> Column:
    """Return the JSON column of values that come from a parser, and so need no check."""
    encoded = [_encode(value).encode() for value in values if value is not None]
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    column = Nested("json", offsets, np.frombuffer(b"".join(encoded), np.uint8))
    if len(encoded) == len(values):
        return column
    return with_nulls(np.array([value is not None for value in values]), column)
