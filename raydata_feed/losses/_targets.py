"""Lay out a teacher's fields as the student's logits are, and find the places that count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.columns.device_checks import is_found
from raydata_feed.columns.ragged import Ragged, unchecked
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import require_fields

if TYPE_CHECKING:
    from torch import Tensor


def require_output(batch: Mapping[str, Any], name: Any, loss: str, forms: Mapping[str, str]) -> str:
    """Return the output's name, or raise if the batch lacks that output in the form for this loss.

    `forms` maps each loss to the suffix of a field that only its form of output has.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f'after a batch comes the name of an output, as in {loss}(student, batch, "logits")'
        )
    if name + forms[loss] not in batch:
        for other, suffix in forms.items():
            if name + suffix in batch:
                raise SchemaError(f"the output {name!r} is not in the form for {loss}; use {other}")
        require_fields([name + forms[loss]], batch, loss, "the batch")
    return name


class Targets:
    """This aligns the teacher's fields in a batch with the student's logits.

    A place is whatever has one set of logits: a row, a token or a segment.
    """

    def __init__(self, student: Any, batch: Mapping[str, Any], field: str, mask: Any) -> None:
        """Take the teacher's layout from `field`, which must have the classes on its last axis."""
        self._batch, self._name, self._column = batch, field, batch[field]
        self.student: Tensor = student.values if isinstance(student, Ragged) else student
        if not hasattr(self.student, "log_softmax"):
            raise ArgumentTypeError(
                f"student_logits is a {type(self.student).__name__}, not a tensor; pass one"
            )
        self._is_ragged = isinstance(self._column, Ragged)
        self._is_padded = self._is_ragged and self.student.ndim > self._column.values.ndim
        self._is_item: Tensor | None = None
        """This is True where the padded rows of a sequence field have their items."""
        self._sources: Tensor | None = None
        """Given a mask, this has the index in its row of the item at each place."""
        self._places = self.student.shape[:-1]
        self._require_places(student)
        self._mask = None if mask is None else self._own_mask(mask)

    def field(self, name: str) -> Tensor:
        require_fields([name], self._batch, "the loss", "the batch")
        column = self._batch[name]
        return self._laid_out(column.values) if self._is_ragged else self._tensor(column)

    def mask(self, logits: Tensor | None = None) -> Tensor:
        """Return the places that count. `logits` are the teacher's, whose padding is all zeros."""
        counted = self._of_rows(self._valid_rows())
        masks = [self._is_item, self._mask]
        if not self._is_ragged and len(self._places) > 1:
            is_item = self._of_tokens(f"{self._name}_mask")  # A loader's `pad=` adds this.
            masks += [is_item, self._of_tokens("attention_mask")]
            if (numbers := self._of_tokens("segment_ids")) is not None:
                # BERT's token types go by this name too, but they count from 0.
                masks.append((numbers != 0) | (numbers[:, :1] == 0))
            elif logits is not None and is_item is None:
                masks.append(logits.any(-1))
        for mask in masks:
            counted = counted if mask is None else counted & mask.bool()
        return counted

    def temperature(self, name: str, given: float | None) -> Tensor | float:
        """Return each place's temperature, from a field that has one for each row or segment.

        The result of calling a teacher has no such field, but has the attribute `details`.
        """
        import torch

        if (column := self._batch.get(name, getattr(self._batch, "details", {}).get(name))) is None:
            if given is None:
                raise SchemaError(
                    f"the batch has no field {name!r}, which tells the temperature of the TopK; "
                    "keep it through each select and map, or pass that temperature as temperature="
                )
            return given
        values = torch.as_tensor(column.values if isinstance(column, Ragged) else column)
        if given is not None and is_found(
            values != torch.tensor(given, dtype=values.dtype),
            "temperature= is not that of the TopK",
        ):
            own = ", ".join(f"{value:g}" for value in sorted(set(values.tolist())))
            raise ArgumentError(
                f"temperature={given!r} is not that of the TopK, which is {own}; leave it out, or "
                f"give the teacher rf.TopK(k, temperature={given!r})"
            )
        values = self._tensor(values)
        if not isinstance(column, Ragged):
            each = self._of_rows(values)
        elif self._is_ragged:
            each = self._laid_out(self._repeated(values, self._column.offsets[1:]))
        else:
            each = self._of_segments(values, self._tensor(column.offsets[0]), name)
        return each.masked_fill(each == 0, 1)

    def _require_places(self, student: Any) -> None:
        column = self._column
        if self._is_padded and column.values.ndim == 2:
            try:
                self._is_item = self._tensor(self._padded(column.values[:, :0])[1])
            except ArgumentError:
                raise SchemaError(
                    f"the student has logits for {self._places[-1]} places of each row, but "
                    f"{self._name!r} has rows of more; give both the same tokens"
                ) from None
        theirs = column.values if self._is_ragged else column
        places = theirs.shape[:-1] if self._is_item is None else self._is_item.shape
        if tuple(places) != tuple(self._places):
            raise SchemaError(
                f"the student has logits for places of shape {tuple(self._places)}, but "
                f"{self._name!r} is for {tuple(places)}"
            )
        if isinstance(student, Ragged) and self._is_ragged:
            own, other = (self._tensor(each.offsets[-1]) for each in (student, column))
            text = "the student's rows have other lengths than the teacher's"
            if own.shape != other.shape or is_found(own != other, text):
                raise SchemaError(
                    f"the student's rows have other lengths than those of {self._name!r}; give "
                    "both the same tokens"
                )

    def _own_mask(self, mask: Any) -> Tensor:
        """Take the user's mask, which also tells where the tokens lie if it is a padding mask."""
        own = self._laid_out(mask.values) if isinstance(mask, Ragged) else self._tensor(mask)
        if own.shape != self._places:
            raise SchemaError(
                f"the student has logits for places of shape {tuple(self._places)}, but mask is "
                f"for {tuple(own.shape)}"
            )
        own = own.bool()
        if self._is_item is not None:
            self._follow(own, self._is_item)
        return own

    def _follow(self, mask: Tensor, is_item: Tensor) -> None:
        """Move the items to where the mask is set, if it is set past their end but not everywhere.

        That is decided on the device, since a branch would make the host wait for it.
        """
        import torch

        is_moved = (mask & ~is_item).any() & ~mask.all()
        text = "mask is set past the end of a row"
        if is_found(is_moved & (mask.sum(-1) != is_item.sum(-1)), text):
            raise SchemaError(
                f"{text} of {self._name!r}; pad the student's rows on the right and clear the mask "
                "there, or pass its logits and the mask as "
                "rf.Ragged.from_padded(padded, attention_mask)"
            )
        self._is_item = torch.where(is_moved, mask, is_item)
        self._sources = ((mask | ~is_moved).cumsum(-1) - 1).clamp(min=0)

    def _tensor(self, values: Any) -> Tensor:
        import torch

        tensor, device = torch.as_tensor(values), self.student.device
        if tensor.is_cpu and device.type == "cuda":  # Any other copy makes the host wait.
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    def _padded(self, values: Any) -> tuple[Any, Any]:
        # A copy keeps the lengths that the column holds on the host, so no device is waited for.
        ragged = unchecked(values, self._column.offsets)
        ragged._host_offsets = self._column._host_offsets
        return ragged.pad(length=self._places[-1])

    def _laid_out(self, values: Any) -> Tensor:
        """Lay out a value for each item of the sequence field as the student's logits are."""
        if not self._is_padded:
            return self._tensor(values)
        padded = self._tensor(self._padded(values)[0])
        if self._sources is None:
            return padded
        sources = self._sources.reshape(*self._places, *[1] * (padded.ndim - len(self._places)))
        return padded.gather(len(self._places) - 1, sources.expand(padded.shape))

    def _repeated(self, values: Tensor, levels: list[Any]) -> Tensor:
        sizes = [*(len(level) - 1 for level in levels[1:]), len(self._column.values)]
        for level, size in zip(levels, sizes, strict=False):
            values = values.repeat_interleave(self._tensor(level).diff(), output_size=size)
        return values

    def _of_rows(self, values: Tensor) -> Tensor:
        """Give each place its row's value."""
        if self._is_ragged and not self._is_padded:
            values = self._repeated(values, self._column.offsets)
        return self._expanded(values)

    def _expanded(self, values: Tensor) -> Tensor:
        more = [1] * (len(self._places) - values.ndim)
        return values.reshape(*values.shape, *more).expand(self._places)

    def _of_tokens(self, name: str) -> Tensor | None:
        """Return the field of that name, if it has a value for each place of the rows."""
        column: Any = self._batch.get(name)
        is_aligned = tuple(getattr(column, "shape", ())) == tuple(self._places[:2])
        return self._expanded(self._tensor(column)) if is_aligned else None

    def _of_segments(self, values: Tensor, offsets: Tensor, name: str) -> Tensor:
        """Give each place of packed rows its segment's value."""
        if (numbers := self._of_tokens("segment_ids")) is not None:
            return values[self._expanded(offsets[:-1]) + (numbers - 1).clamp(min=0)]
        if is_found(values != values[:1], "temperatures differ, but the batch has no segment_ids"):
            raise SchemaError(
                f"{name!r} differs between segments, so the batch needs its 'segment_ids'; keep "
                "them through each select and map"
            )
        return values[0].expand(self._places)

    def _valid_rows(self) -> Tensor:
        """Return which rows are real. A padding row only copies one so that every rank has work."""
        import torch

        batch: Any = self._batch
        if isinstance(batch, BatchInfo) and (hasattr(batch, "row_ids") or "valid" not in batch):  # type: ignore[operator]
            return self._tensor(batch.valid)
        if "valid" in batch:
            return self._tensor(batch["valid"]).bool()
        return torch.ones(len(self._column), dtype=torch.bool, device=self.student.device)
