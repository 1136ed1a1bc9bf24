"""The types of the fields that a function passes on unchanged."""

from collections.abc import Hashable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.sparse import SparseRow
from raydata_feed.columns.types import FieldType, Schema


class KeptTypes:
    """Finds the results that equal a field of the input in every row so far.

    That is needed only where values can hide their type: a sequence's first rows may be equally
    long or empty, those of a JSON field may all be text, and those of any field may be null.
    """

    def __init__(self) -> None:
        self._candidates: dict[str, set[FieldType]] = {}

    def add(self, given: Block, families: Sequence[Sequence[Sample]]) -> None:
        """`families` has the samples that were made from each row of `given`."""
        kinds = {
            name: kind
            for name, kind in given.schema.items()
            if not kind.is_shown_by_values or has_nulls(given.columns[name])
        }
        if not kinds:
            self._candidates = {name: set() for made in families for each in made for name in each}
            return
        inputs = Block({name: given.columns[name] for name in kinds}, given.ids).samples()
        for before, made in zip(inputs, families, strict=True):
            keys = {name: _key(value) for name, value in before.items()}
            by_value: dict[Hashable, set[FieldType]] = {}
            for name, value in before.items():
                # A number or a text may equal a JSON value by chance, unlike a list or a dict.
                if not isinstance(value, str | int | float):
                    by_value.setdefault(keys[name], set()).add(kinds[name])
            for name, value in chain.from_iterable(after.items() for after in made):
                if self._candidates.get(name, True):
                    equal = by_value.get(key := _key(value), set())
                    if name in keys and keys[name] == key:
                        equal = {kinds[name]}
                    self._candidates[name] = self._candidates.get(name, equal) & equal

    def types(self) -> Schema:
        return {
            name: next(iter(kinds)) for name, kinds in self._candidates.items() if len(kinds) == 1
        }


def _key(value: Any) -> Hashable:
    """Return something that is equal for equal values of one type."""
    if isinstance(value, str | bytes | None):
        return value
    if type(value) in (bool, int, float, Decimal):
        return type(value).__name__, repr(value)
    if isinstance(value, dict):
        return "dict", *value, *map(_key, value.values())
    if isinstance(value, list):
        return "list", *map(_key, value)
    if isinstance(value, SparseRow):
        return value.kind
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    return object()
