"""The signs by which rows are known to be packed where no `pack` comes before the teacher.

Files have no mark of packing, and other data has a field `segment_ids` too: BERT's token types, or
the speakers of a dialogue. So the first rows are judged by their values, and every later row is
held to that verdict.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, Nested
from raydata_feed.columns.fit import NameRow
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.recipe.recipe import Recipe

SIGNS = ("segment_ids", "positions")
SAY_WHICH = (
    "pass packed=True beside the teacher to score each run of one number alone, with 0 as padding, "
    "or packed=False to score whole rows"
)


@dataclass(frozen=True)
class Verdict:
    """Whether a feed's rows are packed, and what that demands of its later rows."""

    kind: Literal["packed", "whole", "unclear"]
    is_certain: bool = False
    """Whether it rests on something that no row can contradict, such as the user's word."""
    highest_label: int = 1
    """In whole rows, `segment_ids` up to this are known to be labels and not counts."""

    def require_of(self, block: Block, who: object, name_row: NameRow) -> None:
        """Raise if one of these rows contradicts the verdict."""
        if self.is_certain:
            return
        numbers, field = _rows_of(block.columns, "segment_ids"), "segment_ids"
        if numbers is not None and self.kind == "packed":
            is_odd = ~_counts_up(numbers)
        elif numbers is not None:
            is_odd = _counts_past(numbers, self.highest_label)
        elif (numbers := _rows_of(block.columns, field := "positions")) is not None:
            is_odd = _restarts(numbers)
        else:
            return
        if is_odd.any():
            row, is_packed = int(is_odd.argmax()), self.kind == "packed"
            raise SchemaError(
                f"the first rows for {who} were {'' if is_packed else 'not '}packed, but "
                f"{name_row(int(block.ids[row]))} has {field!r} that "
                f"{'pack does not give' if is_packed else 'look packed'}; distill packed rows and "
                f"others in separate feeds, or {SAY_WHICH}"
            )


def checked_packed(packed: Any) -> bool | None:
    """Check the argument `packed=`, and return it."""
    if not isinstance(packed, bool | None):
        raise ArgumentTypeError(f"packed must be True, False or None, not {packed!r}")
    return packed


def verdict_on(block: Block, recipe: Recipe | None, told: bool | None) -> Verdict:
    """Judge a feed by its first rows. `told` is the user's argument `packed=`."""
    origins = list(_origins(recipe)) if recipe else []
    if told is not None or (origins and all(each.source.access == "packed" for each in origins)):
        return Verdict("whole" if told is False else "packed", is_certain=True)
    verdict = _judged(block.columns, lambda: any(map(_seems_packed, origins)))
    if verdict.kind == "whole" and _rows_of(block.columns, "segment_ids") is None:
        return Verdict("packed") if any(map(_seems_packed, origins)) else verdict
    return verdict


def _origins(recipe: Recipe) -> Iterator[Recipe]:
    """Yield the feeds that a mix is made of at any depth, or else the feed itself."""
    if recipe.source.access == "mixed":
        for part in recipe.parts:
            yield from _origins(part)
    else:
        yield recipe


def _seems_packed(origin: Recipe) -> bool:
    """Tell whether a source has packed rows, whichever of its fields the feed has kept."""
    source = origin.source
    return source.access == "packed" or _judged(source.first_pack_fields(), bool).kind != "whole"


def _judged(columns: Columns, was_packed: Callable[[], bool]) -> Verdict:
    """Judge rows by their values. `was_packed` tells whether their source's rows seem packed."""
    numbers, positions = (_rows_of(columns, name) for name in SIGNS)
    if numbers is None:
        if positions is None or not _are_counted(positions).all():
            return Verdict("whole", is_certain=True)
        return Verdict("packed" if _restarts(positions).any() else "whole")
    if not numbers.any():
        return Verdict("whole")
    # At a segment's start, the positions of `pack` begin anew, and those of one text run on.
    is_start = (np.diff(numbers) != 0) & (numbers[:, 1:] != 0)
    prefetches_next_epoch = begins_anew = False
    if positions is not None and positions.shape == numbers.shape and is_start.any():
        prefetches_next_epoch = bool((np.diff(positions)[is_start] == 1).all())
        begins_anew = not prefetches_next_epoch
    if _counts_up(numbers).all():
        return Verdict("unclear" if prefetches_next_epoch else "packed")
    highest = int(numbers[~_has_single_runs(numbers)].max(initial=1))
    is_doubtful = begins_anew or _counts_past(numbers, highest).any()
    if is_doubtful or (not prefetches_next_epoch and was_packed()):
        return Verdict("unclear")
    return Verdict("whole", highest_label=highest)


def _rows_of(columns: Columns, name: str) -> Array | None:
    """Return a field with a number for each token as an array, filled up with zeros."""
    column: Any = columns.get(name)
    is_sequence = isinstance(column, Nested) and column.kind == "sequence"
    values = column.items if is_sequence else column
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf":
        return None
    if values.ndim != 2 - is_sequence:
        return None
    if is_sequence:
        lengths = np.diff(column.offsets)
        values = np.zeros((len(lengths), lengths.max(initial=0)), values.dtype)
        values[np.arange(values.shape[1]) < lengths[:, None]] = column.items
    signed: Array = values.astype(np.int64) if values.dtype.kind == "u" else values
    return signed


def _counts_up(numbers: Array) -> Array:
    """Tell for each row whether it has the form that `pack` gives, or is a slice of such a row."""
    steps, before, after = np.diff(numbers), numbers[:, :-1], numbers[:, 1:]
    is_fine = (steps == 0) | (after == 0) | ((steps == 1) & (before != 0))
    return np.asarray(is_fine.all(axis=1) & (numbers >= 0).all(axis=1))


def _has_single_runs(numbers: Array) -> Array:
    """Tell for each row whether it may be a packed row that was reversed or padded on the left."""
    steps = np.diff(numbers) * (numbers[:, 1:] != 0) * (numbers[:, :-1] != 0)
    is_ordered = np.isin(steps, (0, 1)).all(axis=1) | np.isin(steps, (0, -1)).all(axis=1)
    stretches = (np.diff((numbers != 0).astype(np.int8), prepend=0) == 1).sum(axis=1)
    return np.asarray(is_ordered & (stretches <= 1))


def _counts_past(numbers: Array, highest_label: int) -> Array:
    """Tell for each row whether it has several segments, and more than the labels account for."""
    highest = numbers.max(axis=1, initial=0, keepdims=True)
    has_several = ((numbers > 0) & (numbers < highest)).any(axis=1)
    return np.asarray(has_several & (highest[:, 0] > highest_label) & _has_single_runs(numbers))


def _are_counted(positions: Array) -> Array:
    """Tell for each row whether each of its positions is 0 or follows the one before."""
    return np.asarray(((np.diff(positions) == 1) | (positions[:, 1:] == 0)).all(axis=1))


def _restarts(positions: Array) -> Array:
    """Tell for each row whether its positions count up from 0 for several segments."""
    has_fallen = np.logical_or.accumulate(np.diff(positions) < 0, axis=1)
    return np.asarray(_are_counted(positions) & (has_fallen & (positions[:, 1:] > 0)).any(axis=1))
