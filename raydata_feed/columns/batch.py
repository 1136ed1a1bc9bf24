"""`Batch`, what a training loop gets, and `BatchInfo`, its attributes."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import exported, exported_field, with_nat
from raydata_feed.columns.column import type_of
from raydata_feed.columns.fit import (
    as_columns,
    fit_inferred,
)


class BatchInfo:
    """Which rows a batch holds, and where it stands in the run."""

    row_ids: Any
    """Each row's place in storage order, as int64; -1 on a padding row."""
    epoch: int
    step: int
    global_rows: int
    """The valid rows of this step over all ranks."""
    loss_scale: float
    """Times this batch's mean loss, it makes DDP's average the mean over the global batch."""
    global_weight: int
    """The weight of this step's valid rows over all ranks. Without `weight=`, each weighs 1."""
    weight_scale: float
    """As `loss_scale`, for a loss that is a mean over this batch's weight, such as its tokens."""

    @property
    def num_rows(self) -> int:
        return len(self.row_ids)

    @property
    def valid(self) -> Any:
        """False on a padding row, which copies a real row so that every rank has work."""
        return self.row_ids >= 0


class Batch(BatchInfo, dict[str, Any]):
    """A dict of field name to column. It belongs to its consumer, who may write into it."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Defaults would pass padding rows for real ones, and scale losses wrongly."""
            if name in BatchInfo.__annotations__ or name in ("num_rows", "valid"):
                raise AttributeError(
                    f"this batch has no {name}, since it was built from columns alone, as DDP and "
                    "Lightning rebuild the dicts that pass through them; read it before that, or "
                    f'make it a field with collate=lambda b: {{**b, "{name}": b.{name}}}'
                )
            return super().__getattribute__(name)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {_outline(column)}" for name, column in self.items())
        if not hasattr(self, "row_ids"):
            return f"Batch({fields})"
        return f"Batch(epoch {self.epoch}, step {self.step}, {self.num_rows} rows; {fields})"

    def copy(self) -> "Batch":
        """A batch with the same attributes and the same columns."""
        return copy.copy(self)

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch with the same attributes, and its numbers as torch tensors on `device`."""
        import torch

        def moved(column: Any) -> Any:
            if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
                column = torch.as_tensor(column)
            can_move = hasattr(column, "to")
            return column.to(device, non_blocking=non_blocking) if can_move else column

        batch = self.copy()
        batch.update({name: moved(column) for name, column in self.items()})
        if hasattr(self, "row_ids"):
            batch.row_ids = moved(self.row_ids)
        return batch

    def to_arrow(self) -> Any:
        """The columns as a `pyarrow.Table`, which `rf.from_arrays` reads back."""
        given = {n: with_nat(c) if isinstance(c, pa.Array) else c for n, c in self.items()}
        columns = fit_inferred(as_columns(given, "the batch"), "the batch", "row {}".format)
        schema = pa.schema([exported_field(n, type_of(column)) for n, column in columns.items()])
        return pa.Table.from_arrays(list(map(exported, columns, columns.values())), schema=schema)


def _outline(column: Any) -> str:
    if hasattr(column, "dtype"):
        return f"{column.dtype} {tuple(column.shape)}"
    return str(getattr(column, "type", type(column).__name__))
