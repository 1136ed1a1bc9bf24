"""`Batch`, what a training loop gets, and `BatchInfo`, its attributes."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import to_arrow
from raydata_feed.columns.fit import Declared, as_columns, fit_columns, schema_of_columns


class BatchInfo:
    """Which rows a batch holds, and where it stands in the run."""

    row_ids: Any
    """Each row's place in storage order, as int64; -1 on a padding row."""
    epoch: int = 0
    step: int = 0
    global_rows: int
    """The valid rows of this step over all ranks."""
    loss_scale: float = 1.0
    """Times this batch's mean loss, it makes DDP's average the mean over the global batch."""
    global_weight: int
    """The weight of this step's valid rows over all ranks. Without `weight=`, each weighs 1."""
    weight_scale: float = 1.0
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

    def __init__(self, columns: Mapping[str, Any] | None = None) -> None:
        super().__init__(columns or {})
        self.global_rows = self.global_weight = len(next(iter(self.values()), ()))
        self.row_ids = np.arange(self.global_rows)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {_outline(column)}" for name, column in self.items())
        return f"Batch(epoch {self.epoch}, step {self.step}, {self.num_rows} rows; {fields})"

    def copy(self) -> "Batch":
        """A batch with the same attributes and the same columns."""
        return copy.copy(self)

    def to_arrow(self) -> Any:
        """The columns as a `pyarrow.Table`, which `rf.from_arrays` reads back."""
        given = as_columns(self, "the batch")
        schema = schema_of_columns(given, Declared(), "the batch")
        columns = fit_columns(given, schema, Declared(), "row {}".format)
        return pa.Table.from_arrays(list(map(to_arrow, columns.values())), list(columns))


def _outline(column: Any) -> str:
    if hasattr(column, "dtype"):
        return f"{column.dtype} {tuple(column.shape)}"
    return str(getattr(column, "type", type(column).__name__))
