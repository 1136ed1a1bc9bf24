"""Turning a feed's batches into the inputs of a `Trainer`'s model, as its data collator would."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.segments import PACK_FIELDS
from raydata_feed.errors import ArgumentError, SchemaError
from raydata_feed.huggingface._lm_inputs import lm_inputs
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.worker.probe import schema_before_remote_steps


@dataclass(frozen=True)
class Collate:
    """It makes a model's inputs of a batch. It may be sent to readers, so it holds no trainer."""

    collator: Callable[[list[dict[str, Any]]], Any]
    used: frozenset[str]
    """These are the fields that the model takes."""
    removes_unused: bool
    has_packed_rows: bool
    before_teacher: frozenset[str] | None
    """These fields are there before any teacher has run. It is None if there is no teacher."""
    takes_positions: bool
    masks: tuple[str, ...] = ()
    """Those of these fields that packed rows have mark the tokens to learn."""

    @property
    def is_default(self) -> bool:
        return self._is_stock and getattr(self.collator, "__name__", "") == "default_data_collator"

    @property
    def _is_stock(self) -> bool:
        return getattr(self.collator, "__module__", "").startswith(("transformers.", "trl."))

    @property
    def stays_in_trainer(self) -> bool:
        """Tell whether it only handles whole columns, or would take a model to the readers."""
        held = getattr(self.collator, "__dict__", {}).values()
        is_vectorised = self.is_default or (self._is_stock and self.has_packed_rows)
        return is_vectorised or any(isinstance(value, torch.nn.Module) for value in held)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        # Stored rows have no other mark of packing, and BERT's token types have only the first.
        marks = "segment_ids" in batch, "positions" in batch
        is_packed = any(marks) if self.has_packed_rows else all(marks)
        knowledge = self._knowledge(batch)
        own = {name: column for name, column in batch.items() if name not in knowledge}
        fields = {
            name: column
            for name, column in own.items()
            if not self.removes_unused or name in self.used or (is_packed and name in PACK_FIELDS)
        }
        if is_packed and self._is_stock:
            others = {n: c for n, c in fields.items() if n not in (*PACK_FIELDS, "attention_mask")}
            inputs = others | self._of_packed(own)
        else:
            inputs = self._collated(fields, batch)
        if is_packed and knowledge and "segment_ids" in batch:
            knowledge["segment_ids"] = batch["segment_ids"]  # The losses find the padding by it.
        return inputs | knowledge

    def _knowledge(self, batch: Batch) -> dict[str, Any]:
        """Return the teachers' fields, which no collator knows how to pad."""
        if self.before_teacher is None:
            return {}
        others = {*self.before_teacher, *self.used, *PACK_FIELDS, "input_ids", "labels"}
        return {name: column for name, column in batch.items() if name not in others}

    def _of_packed(self, fields: dict[str, Any]) -> dict[str, Any]:
        if not self.takes_positions or getattr(self.collator, "mlm", False):
            raise ArgumentError(
                "packed rows need a causal model that takes position_ids, or its tokens would see "
                "other documents; leave out the packing, or pass a data_collator of your own"
            )
        masks = [name for name in self.masks if name in fields and "labels" not in fields]
        flatten = getattr(self.collator, "padding_free", False)
        return dict(lm_inputs(fields, mask=masks or None, flatten=flatten))

    def _collated(self, fields: dict[str, Any], batch: Batch) -> dict[str, Any]:
        if not fields:
            raise SchemaError(
                f"the model takes none of the feed's fields {list(batch)}; rename them in a map, "
                "or set remove_unused_columns=False for a data_collator that reads them"
            )
        fields = {name: _widened(column) for name, column in fields.items()}
        if self.is_default and all(map(torch.is_tensor, fields.values())):
            return {"labels" if n in ("label", "label_ids") else n: c for n, c in fields.items()}
        inputs = self.collator(samples_of(fields))
        if not isinstance(inputs, Mapping):
            raise SchemaError(f"the data_collator returned a {type(inputs).__name__}, not a dict")
        return dict(inputs)


def fields_before_teacher(recipe: Recipe) -> frozenset[str] | None:
    """Return the fields that reach the feed's teachers, or None if it has none. None is loaded."""
    taught = [part for part in recipe.family() if any(s.mode == "remote" for s in part.steps)]
    schemas = (schema_before_remote_steps(replace(part, batching=None)) for part in taught)
    return frozenset().union(*schemas) if taught else None


def samples_of(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    rows = zip(*map(_values, fields.values()), strict=True)
    return [dict(zip(fields, row, strict=True)) for row in rows]


def _widened(column: Any) -> Any:
    """Give numbers the types that torch gives Python's, which is what a `Dataset` would hold."""
    if not torch.is_tensor(column):
        return column
    if column.dtype == torch.float64:
        return column.float()
    is_integer = not (
        column.is_floating_point() or column.is_complex() or column.dtype is torch.bool
    )
    return column.long() if is_integer and column.ndim <= 2 else column


def _values(column: Any) -> list[Any]:
    """Return a value for each row. Large arrays stay tensors, since lists of them are slow."""
    if torch.is_tensor(column):
        is_plain = column.ndim == 1 or (column.ndim == 2 and not column.is_floating_point())
        return list(column.tolist() if is_plain else column)
    return list(column.to_list() if hasattr(column, "to_list") else column)
