"""The unpacking of packed rows into segments for a teacher, and the packing of its knowledge.

A segment's knowledge then depends on that segment alone. So it is right, and a cache can serve it
in every epoch, whichever other segments share its row in that epoch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Column, Columns, Nested, concat, offsets_of, take
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.teachers.packing_signs import SAY_WHICH, SIGNS, Verdict, verdict_on
from raydata_feed.teachers.spec import Spec

WHOLE_ROWS = 'To get whole packed rows, name "segment_ids" among the teacher\'s inputs'
_EITHER_WAY = Verdict("whole", is_certain=True)
"""It is for a teacher that gets the same rows whether or not they are packed."""
_TOKEN, _SEGMENT, _ROW = "token", "segment", "row"


@dataclass(frozen=True)
class PackedLayout:
    """How a teacher's inputs lie in a packed row."""

    units: dict[str, str]
    """It says whether each input has a value for each token, each segment or the whole row."""
    arrays: tuple[str, ...]
    """These inputs have a value for each token, and are arrays in a packed row."""


def layout_of(
    block: Block, spec: Spec, holder: str, recipe: Recipe | None, told: bool | None
) -> tuple[PackedLayout | None, Verdict]:
    """Return how to unpack rows like these, and the verdict that later rows must agree with.

    The layout is None if the teacher gets the rows as they are. `recipe` is the feed of which these
    are the first rows, and `told` is the user's argument `packed=`.
    """
    inputs, numbers = spec.sees(block, holder).columns, _numbers_in(block)
    if spec.is_ready_made:
        inputs = {name: column for name, column in inputs.items() if name not in PACK_FIELDS}
    elif set(SIGNS).intersection(spec.inputs or ()):
        return None, _EITHER_WAY
    if not any(map(_has_items, inputs.values())):
        return None, _EITHER_WAY
    verdict = verdict_on(block, recipe, told)
    if verdict.kind == "whole":
        return None, verdict
    if verdict.kind == "unclear":
        raise SchemaError(
            f"{spec} cannot tell whether the rows of {holder} are packed, since their "
            f"'segment_ids' and 'positions' are only in part like those of pack; {SAY_WHICH}"
        )
    units = {name: _unit_of(column, numbers) for name, column in inputs.items()}
    for name, column in inputs.items():
        if units[name] == _ROW and _has_items(column):
            fix = "keep it through each select and map after pack, and in columns="
            if numbers is not None:
                fix = f"cut or pad it in the same way as {name!r}"
            elif "segment_ids" in block.columns:
                fix = f"pad it and {name!r} to one length in all rows"
            raise SchemaError(
                f"{spec} scores each segment of a packed row alone, but {holder} has no "
                f"'segment_ids' with an item for each of {name!r}; {fix}, or distill before pack. "
                "If each row is one sequence, pass packed=False beside the teacher"
                + f". {WHOLE_ROWS}"
                * (not spec.is_ready_made)
            )
    # A user's own model can tell the segments apart in a sequence with a value for each of them, so
    # it needs no unpacking.
    if _TOKEN not in units.values() and not (spec.is_ready_made and _SEGMENT in units.values()):
        return None, _EITHER_WAY
    arrays = (n for n, column in inputs.items() if units[n] == _TOKEN and not _is_sequence(column))
    return PackedLayout(units, tuple(arrays)), verdict


def _numbers_in(block: Block) -> Array | None:
    """Return `segment_ids` as an array, also if a file has stored it as lists of one length."""
    numbers = block.columns.get("segment_ids")
    if isinstance(numbers, Nested) and numbers.kind == "sequence" and len(numbers):
        if np.ptp(np.diff(numbers.offsets)) or getattr(numbers.items, "ndim", 0) != 1:
            return None
        numbers = np.reshape(numbers.items, (len(numbers), numbers.offsets[1]))  # type: ignore[arg-type]
    if isinstance(numbers, np.ndarray) and numbers.ndim == 2 and numbers.dtype.kind in "iuf":
        return numbers
    return None


def _has_items(column: Column) -> bool:
    return _is_sequence(column) or getattr(column, "ndim", 0) > 1


def _is_sequence(column: Column) -> bool:
    return isinstance(column, Nested) and column.kind == "sequence"


def _unit_of(column: Any, numbers: Any) -> str:
    if numbers is None:
        return _ROW
    if isinstance(column, np.ndarray):
        return _TOKEN if column.shape[:2] == numbers.shape else _ROW
    if not _is_sequence(column):
        return _ROW
    lengths = np.diff(column.offsets)
    if (lengths == _starts_of(numbers).sum(axis=1)).all():
        return _SEGMENT
    return _TOKEN if (lengths == numbers.shape[1]).all() else _ROW


def _starts_of(numbers: Array) -> Array:
    is_start: Array = numbers != 0
    is_start[:, 1:] &= numbers[:, 1:] != numbers[:, :-1]
    return is_start


class Segments:
    """The segments of a block of packed rows, in order."""

    def __init__(self, block: Block, layout: PackedLayout, spec: Spec) -> None:
        if (numbers := _numbers_in(block)) is None:
            raise SchemaError(
                f"the first rows for {spec} were packed, but later ones have 'segment_ids' of "
                "several lengths; pad them to one length, or pass packed=False beside the teacher "
                "if each row is one sequence"
            )
        self._block, self._layout, self._spec, self._width = block, layout, spec, numbers.shape[1]
        is_start = _starts_of(numbers)
        self._token_indices = np.flatnonzero(numbers)
        """These are the tokens' indices in the flattened rows, which leaves out the padding."""
        self._token_offsets = np.append(
            np.flatnonzero(is_start.reshape(-1)[self._token_indices]), len(self._token_indices)
        )
        self._offsets = offsets_of(is_start.sum(axis=1))

    @cached_property
    def owners(self) -> Array:
        """The index of the packed row that holds each segment."""
        return np.arange(len(self._block)).repeat(np.diff(self._offsets))

    def rows(self) -> Block:
        """Return the teacher's inputs with a row for each segment, under its packed row's id."""
        columns = {name: self._unpacked(name, unit) for name, unit in self._layout.units.items()}
        return Block(columns, self._block.ids[self.owners])

    def _unpacked(self, name: str, unit: str) -> Column:
        column: Any = self._block.columns[name]
        if unit == _ROW:
            return take(column, self.owners)
        if isinstance(column, np.ndarray):
            items: Column = column.reshape(len(column) * self._width, *column.shape[2:])
        else:
            wanted = self._offsets if unit == _SEGMENT else np.arange(len(column) + 1) * self._width
            self._require(f"input {name!r}", column.offsets, wanted, self._block.ids, unit)
            items = column.items
        if unit == _SEGMENT:
            return items
        tokens: Any = take(items, self._token_indices)
        # A segment's number depends on the packing, and its cache key must not.
        if name == "segment_ids":
            tokens = np.ones_like(tokens)
        return Nested("sequence", self._token_offsets, tokens)

    def per_token(self, knowledge: Columns) -> frozenset[str]:
        """Name the outputs that have an item for each token of these segments."""
        return frozenset(
            name
            for name, column in knowledge.items()
            if isinstance(column, Nested)
            and column.kind == "sequence"
            and np.array_equal(column.offsets, self._token_offsets)
        )

    def packed(self, knowledge: Columns, per_token: frozenset[str]) -> Columns:
        """Return the segments' knowledge as `pack` would have laid it out, had it come first."""
        return {
            name: self._padded(name, column)
            if name in per_token
            else self._of_rows(column)
            if name in self._spec.details
            else Nested("sequence", self._offsets, column)
            for name, column in knowledge.items()
        }

    def _of_rows(self, column: Any) -> Array:
        """Return one value for each packed row, from a column whose segments all have the same."""
        values = np.zeros(len(self._block), column.dtype)
        values[self.owners] = column
        return values

    def _padded(self, name: str, column: Any) -> Column:
        ids, rows = self._block.ids[self.owners], len(self._block)
        self._require(f"output {name!r}", column.offsets, self._token_offsets, ids, _TOKEN)
        if isinstance(tokens := column.items, np.ndarray):
            padded = np.zeros((rows * self._width, *tokens.shape[1:]), tokens.dtype)
            padded[self._token_indices] = tokens
            return padded.reshape(rows, self._width, *tokens.shape[1:])
        kind, index = type_of(tokens), np.zeros(rows * self._width, np.int64)
        index[self._token_indices] = np.arange(1, len(tokens) + 1)
        pad = build([kind.blank], kind)
        items = take(concat([pad, tokens]), index)
        return Nested("sequence", np.arange(rows + 1) * self._width, items)

    def _require(self, what: str, offsets: Array, wanted: Array, ids: Array, unit: str) -> None:
        if (wrong := np.flatnonzero(offsets != wanted)).size:
            at = int(wrong[0]) - 1
            raise SchemaError(
                f"{what} of {self._spec} has {offsets[at + 1] - offsets[at]} items for "
                f"{wanted[at + 1] - wanted[at]} {unit}s in packed row {ids[at]}, but the first "
                f"rows had one for each {unit}; give it one for each, or distill before pack"
            )
