"""`Batch`, which a training loop gets, and `BatchInfo`, which holds its attributes."""

import copy
import dis
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import exported
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import (
    as_columns,
    fit_inferred,
)
from raydata_feed.columns.null_times import exported_field, with_nat
from raydata_feed.errors import ArgumentTypeError, UnknownFieldError

_UNPACKING = dis.opmap["UNPACK_SEQUENCE"], dis.opmap["UNPACK_EX"]


class BatchInfo:
    """A `BatchInfo` says which rows a batch holds, and where the batch stands in the run.

    Every `Batch` is a `BatchInfo` too, and so has these attributes.

    Attributes:
        row_ids: Each row's index in storage order, as int64. It is -1 for a padding row.
        epoch: The epoch that the batch belongs to, counted from 0.
        step: The number of the batch's step in its epoch, counted from 0.
        global_rows: The number of valid rows in this step, over all ranks.
        loss_scale: Multiply this batch's mean loss by it, and DDP's average over the ranks becomes
            the mean over the global batch.
        global_weight: The weight of this step's valid rows, over all ranks. Without `weight=`, each
            row weighs 1.
        weight_scale: Like `loss_scale`, for a loss that is a mean over this batch's weight, such as
            its tokens.
    """

    row_ids: Any
    epoch: int
    step: int
    global_rows: int
    loss_scale: float
    global_weight: int
    weight_scale: float

    @property
    def num_rows(self) -> int:
        """Return the number of rows in this batch, including padding rows."""
        return len(self.row_ids)

    @property
    def valid(self) -> Any:
        """Return a bool for each row, which is False for a padding row.

        A padding row is a copy of a real row, added so that every rank has work.
        """
        return self.row_ids >= 0


class Batch(BatchInfo, dict[str, Any]):
    """A `Batch` is a dict of field name to column, with the attributes of `BatchInfo`.

    A column is an array or a tensor for a dense field, a list for text and bytes, and otherwise a
    `Ragged`, a `Sparse` or a `GraphBatch`. With `framework="arrow"` each is an Arrow array. The
    batch belongs to its consumer, who may write into it.

    Example:
        >>> feed = rf.from_arrays({"x": np.arange(4)}).batch(2)
        >>> with feed.loader(num_workers=0) as loader:
        ...     [(batch.step, batch["x"].tolist()) for batch in loader]
        [(0, [0, 1]), (1, [2, 3])]
    """

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # A default would pass padding rows off as real ones, and would scale losses wrongly.
            if name in BatchInfo.__annotations__ or name in ("num_rows", "valid"):
                raise AttributeError(
                    f"this batch has no {name}, since it was built from columns alone, as DDP and "
                    "Lightning rebuild the dicts that pass through them; read it before that, or "
                    f'make it a field with collate=lambda b: {{**b, "{name}": b.{name}}}'
                )
            return super().__getattribute__(name)

    def __iter__(self) -> Iterator[str]:
        # Only the caller's instruction tells `x, y = batch` from `for name in batch`.
        caller = sys._getframe().f_back
        if caller and caller.f_code.co_code[caller.f_lasti] in _UNPACKING:
            columns = ", ".join(f"batch[{name!r}]" for name in self.keys())
            raise ArgumentTypeError(
                "a batch is a dict of columns, so unpacking it would give the fields' names. Write "
                f"`for batch in loader` and take {columns}, or pass the loader "
                f"collate=lambda batch: ({columns},)"
            )
        return super().__iter__()

    def __missing__(self, name: object) -> NoReturn:
        if not isinstance(name, int):
            raise KeyError(name)
        raise UnknownFieldError(
            f"a batch is a dict of the columns {list(self.keys())}, and has no item {name}. It is "
            'collated already, so pass framework="torch" in place of collate=default_collate. For '
            "a collate_fn that takes a list of samples, use rf.DataLoader"
        )

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {_outline(column)}" for name, column in self.items())
        if not hasattr(self, "row_ids"):
            return f"Batch({fields})"
        return f"Batch(epoch {self.epoch}, step {self.step}, {self.num_rows} rows; {fields})"

    def copy(self) -> "Batch":
        """Return a shallow copy of the batch.

        Returns:
            A new `Batch` with the same attributes and the same column objects.
        """
        return copy.copy(self)

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Return the batch with its numbers as torch tensors on a device.

        Args:
            device: A torch device, or its name.
            non_blocking: Whether the copy may be asynchronous, as in `torch.Tensor.to`.

        Returns:
            A new `Batch` with the same attributes. Lists of text, bytes or JSON stay as they are.
        """
        import torch

        def moved(column: Any) -> Any:
            if isinstance(column, list) and holds_pixels(column):
                return list(map(moved, column))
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
        """Return the columns as an Arrow table, which `rf.from_arrays` reads back.

        Returns:
            A `pyarrow.Table` with a column for each field.

        Raises:
            SchemaError: If the columns differ in length, or no field type holds one of them.

        Example:
            >>> rf.Batch(x=np.arange(2), name=["a", "b"]).to_arrow().to_pydict()
            {'x': [0, 1], 'name': ['a', 'b']}
        """
        given = {n: with_nat(c) if isinstance(c, pa.Array) else c for n, c in self.items()}
        columns = fit_inferred(as_columns(given, "the batch"), "the batch", "row {}".format)
        schema = pa.schema([exported_field(n, type_of(column)) for n, column in columns.items()])
        return pa.Table.from_arrays(list(map(exported, columns, columns.values())), schema=schema)


def holds_pixels(column: list[Any]) -> bool:
    """Tell whether a batch's list has arrays or tensors, and not text, bytes or JSON."""
    return bool(column) and hasattr(column[0], "dtype")


def _outline(column: Any) -> str:
    if hasattr(column, "dtype"):
        return f"{column.dtype} {tuple(column.shape)}"
    return str(getattr(column, "type", type(column).__name__))
