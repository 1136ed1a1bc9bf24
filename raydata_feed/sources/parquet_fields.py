"""The fields of several Parquet files, which need not all have each field or know its type."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import (
    all_leaves,
    field_type,
    is_list_of_objects,
    is_untyped,
    type_with_json_as_text,
)
from raydata_feed.columns.fit import Declared, schema_of_columns, wanted_fields, with_null_items
from raydata_feed.columns.frames import PANDAS_INDEX
from raydata_feed.columns.infer import NoFieldType, unify, wider_numbers
from raydata_feed.columns.types import FieldType, Json, Schema, Sequence
from raydata_feed.errors import SchemaError
from raydata_feed.sources.parquet_footer import Footer


class StoredFields:
    """It collects the fields of the files' footers, which are added in order."""

    def __init__(self, columns: tuple[str, ...] | None, declared: Declared) -> None:
        self._columns, self._declared = columns, declared
        self._asked = None if columns is None else set(columns)
        self._asked_parents = {parent for name in columns or () for parent in _parents_of(name)}
        self.first_holders: dict[str, int] = {}
        """For each field, wanted or not, this is the number of the first file that has it."""
        self.stored_as: list[dict[str, str]] = []
        """For each file, this has the column to ask pyarrow for, by wanted field."""
        self.blank_parents: dict[str, str] = {}
        """For a member, this has the column that stands in where all its structs are missing."""
        self._types: Schema = {}
        self._origins: dict[str, str] = {}
        self._arrow_types: dict[str, Any] = {}
        self._with_null_items: set[str] = set()

    def leaves(self, name: str, array: Any) -> Iterator[tuple[str, Any]]:
        return self._declared.leaves(name, array, self._columns)

    def wanted_in(self, footer: Footer) -> dict[str, str]:
        """Return the column to ask pyarrow for, for each wanted field that the file has."""
        return {n: c for n, c in footer.stored_as.items() if self._is_wanted(n, footer.fields)}

    def add(self, footer: Footer, stored_as: dict[str, str]) -> None:
        for name in footer.fields:
            self.first_holders.setdefault(name, len(self.stored_as))
        is_as_before = bool(self.stored_as) and self.stored_as[-1] == stored_as
        self.stored_as.append(self.stored_as[-1] if is_as_before else stored_as)
        arrays, path = {name: footer.fields[name] for name in stored_as}, footer.file.path
        for name, kind in schema_of_columns(arrays, self._declared, path).items():
            arrow_type = arrays[name].type
            if name not in self._declared.types and is_untyped(arrow_type):
                if self._arrow_types.get(name, pa.null()) == pa.null():
                    self._arrow_types[name] = arrow_type
                continue
            if name not in self._types:
                self._types[name], self._origins[name] = kind, path
                self._arrow_types[name] = arrow_type
            elif self._types[name] != kind:
                if (wider := wider_numbers(self._types[name], kind)) is None:
                    raise self._conflict(name, kind, path)
                self._types[name] = wider
            is_open = name not in self._declared.types and name not in self._declared.fills
            if is_open and getattr(kind, "shape", None) and footer.has_null_items(name):
                self._with_null_items.add(name)

    def agreeing(self) -> "StoredFields | None":
        """Return a new collection if a list of objects is JSON in some files and flat in others.

        The new one keeps that list whole in all files.
        """
        both = (self._parents() & self._types.keys()) - self._declared.types.keys()
        whole = {name: Json() for name in both if is_list_of_objects(self._arrow_types[name])}
        declared = replace(self._declared, types=self._declared.types | whole)
        return StoredFields(self._columns, declared) if whole else None

    def schema(self, partitions: Mapping[str, Any], holder: str) -> Schema:
        """Return the wanted fields, once all files have been added."""
        # Where a file has only nulls or empty lists, the members of a struct may have no columns.
        blanks = (self._parents() & self._arrow_types.keys()) - self._types.keys()
        fields = [name for name in {**self.first_holders, **partitions} if name not in blanks]
        names = wanted_fields(self._columns, fields, holder)
        self._declared.require_in(fields, holder)
        self.blank_parents = {n: p for n in names for p in _parents_of(n) if p in blanks}
        for stored_as in {id(each): each for each in self.stored_as}.values():
            stored_as |= {n: stored_as[p] for n, p in self.blank_parents.items() if p in stored_as}
        others = {
            name: partitions[name] if name in partitions else pa.nulls(0, self._arrow_types[name])
            for name in names
            if name in partitions or name not in self._types
        }
        types = self._types | schema_of_columns(others, self._declared, "the partitions")
        types |= {name: with_null_items(types[name]) for name in self._with_null_items}
        return {name: types[name] for name in names}

    def may_be_upgrade(self, name: str) -> bool:
        """Tell whether declaring a field only keeps what state version 1 had without that."""
        stored = self._arrow_types.get(name)
        if stored is None or (kind := type_with_json_as_text(stored)) != self._declared.types[name]:
            return False
        return kind != field_type(stored) or ("." in name and isinstance(kind, Sequence))

    def new_json_fields(self) -> Schema:
        """Return what to declare so that the JSON fields are as in state version 1."""
        declarations: Schema = {}
        for name, stored in self._arrow_types.items():
            if name in self._declared.types or name not in self._types:
                continue
            if is_list_of_objects(stored):
                leaves = all_leaves(name, pa.nulls(0, stored))
                typed = [(n, a.type) for n, a in leaves if not is_untyped(a.type)]
                for number, (member, arrow_type) in enumerate(typed):
                    kind = type_with_json_as_text(arrow_type)
                    if not number or kind != field_type(arrow_type):
                        declarations[member] = kind or Json()
            elif (kind := type_with_json_as_text(stored)) and kind != field_type(stored):
                declarations[name] = kind
        return declarations

    def _is_wanted(self, name: str, fields: Mapping[str, Any]) -> bool:
        if self._asked is None:
            return not name.startswith(PANDAS_INDEX)
        if name in self._asked_parents and is_untyped(fields[name].type):
            return True
        return name in self._asked or any(
            parent in self._asked and parent not in fields for parent in _parents_of(name)
        )

    def _parents(self) -> set[str]:
        return {parent for name in self.first_holders for parent in _parents_of(name)}

    def _conflict(self, name: str, kind: FieldType, path: str) -> SchemaError:
        known = self._types[name]
        try:
            both = unify(known.as_candidate(), kind.as_candidate())
        except NoFieldType:
            both = None
        fix = (
            f"declare a type that holds both, as in {declaration(name, both.resolve())}, or "
            if both
            else ""
        )
        return SchemaError(
            f"field {name!r} is {known!r} in {self._origins[name]} but {kind!r} in {path}; "
            f"{fix}leave it out with columns="
        )


def _parents_of(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."] if "." in name else []
