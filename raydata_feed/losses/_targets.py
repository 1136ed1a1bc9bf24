"""Lay out a teacher's fields as the student's logits are, and find the places that count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from raydata_feed.columns.batch import BatchInfo
from raydata_feed.columns.device_checks import is_found
from raydata_feed.columns.ragged import Ragged, unchecked
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import require_fields

FULL, TOP_K, SAMPLED = "", "_logprobs", "_counts"
"""A form of output goes by the suffix of a field that only it has."""
_LOSSES = {FULL: "kl_loss", TOP_K: "topk_kl_loss", SAMPLED: "sampled_kl_loss"}


def form_of(batch: Mapping[str, Any], name: Any, loss: str, forms: Sequence[str]) -> str:
    """Return the first of a loss's forms in which the batch has the output, or raise if none."""
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f'after a batch comes the name of an output, as in {loss}(student, batch, "logits")'
        )
    form = next((each for each in (*forms, *_LOSSES) if name + each in batch), forms[0])
    if form not in forms:
        raise SchemaError(f"the output {name!r} is not in the form for {loss}; use {_LOSSES[form]}")
    require_fields([name + form], batch, loss, "the batch")
    return form


def require_tensors(**given: Any) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            fix = "its .pad() with the mask" if hasattr(value, "pad") else "one"
            fix += ", or else the batch and the output's name"
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}, not a tensor; pass {fix}")


def with_values(layout: Any, values: Any) -> Any:
    """Return the values in the rows of `layout`, if that is a `Ragged`."""
    if not isinstance(layout, Ragged):
        return values
    ragged = unchecked(values, layout.offsets)
    ragged._host_offsets = layout._host_offsets  # With these, no device is waited for.
    return ragged


class Targets:
    """This aligns the teacher's fields in a batch with the student's logits.

    A place is whatever has one set of logits: a row, a token or a segment.
    """

    def __init__(
        self, student: Any, batch: Mapping[str, Any], field: str, mask: Any, column: Any = None
    ) -> None:
        """Take the teacher's layout from `field`, which must have the classes on its last axis.

        If `column` is given, it stands for that field.
        """
        self._batch, self._name = batch, field
        self._column = batch[field] if column is None else column
        self.student: Tensor = student.values if isinstance(student, Ragged) else student
        if not isinstance(self.student, Tensor):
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
        tokens = batch.get("attention_mask")
        if self._is_item is not None and tuple(getattr(tokens, "shape", ())) == self._places:
            # A collator may have padded on the left. A mask of other lengths is an encoder's.
            is_token = self._tensor(tokens).bool()
            fits = (is_token.sum(-1) == self._is_item.sum(-1)).all()
            self._follow(torch.where(fits, is_token, self._is_item), self._is_item)
        self._mask = None if mask is None else self._own_mask(mask)

    def field(self, name: str) -> Tensor:
        require_fields([name], self._batch, "the loss", "the batch")
        column = self._column if name == self._name else self._batch[name]
        values = column.values if self._is_ragged else column
        if str(values.dtype).endswith("uint16"):  # Torch can do little with these but convert them.
            values = values.long() if isinstance(values, Tensor) else values.astype("int64")
        return self._laid_out(values) if self._is_ragged else self._tensor(values)

    def origin(self, output: str) -> tuple[str, Any]:
        """Return what an error calls the output's teacher, and the rows' ids if they are known."""
        labels = getattr(self._batch, "teachers", {})
        # A teacher that names no outputs is listed under its prefix, which may be empty.
        prefixes = [name for name in labels if name[-1:] in "_" and output.startswith(name)]
        name = output if output in labels else max(prefixes, key=len, default=None)
        label = labels.get(name, f"the teacher of {output!r}")
        return label, getattr(self._batch, "row_ids", None)

    def rows(self) -> Tensor:
        """Return the index of each place's row."""
        return self._of_rows(torch.arange(len(self._column), device=self.student.device))

    def sequences(self) -> Tensor | None:
        """Return the index of each place's sequence, if the sequences lie end to end."""
        if not self._is_ragged or self._is_padded:
            return None
        offsets = self._column.offsets[-1]
        return self._repeated(torch.arange(len(offsets) - 1, device=self.student.device), [offsets])

    def segments(self, given: Any) -> Tensor | None:
        """Return each place's segment id, as the caller or else the batch has it."""
        if given is not None:
            return self._per_place(given, "segment_ids")
        return self._of_tokens("segment_ids")

    def classes(self, output: str) -> tuple[Tensor, Tensor] | None:
        """Return the teacher's number of classes for each row or segment, and each one's row.

        They stay where they are, since the host can name a fault in them and a device cannot.
        """
        column = self._detail(f"{output}_classes")
        sizes = column.values if isinstance(column, Ragged) else column
        if sizes is None or not len(sizes):
            return None
        sizes = torch.as_tensor(sizes)
        rows = torch.arange(len(sizes), device=sizes.device)
        if isinstance(column, Ragged):
            rows = torch.searchsorted(torch.as_tensor(column.offsets[0]), rows, right=True) - 1
        return sizes, rows

    def mask(self, logits: Tensor | None = None) -> Tensor:
        """Return the places that count. `logits` are the teacher's, whose padding is all zeros."""
        counted = self._of_rows(self._valid_rows())
        for mask in (self.real(logits), self._mask):
            counted = counted if mask is None else counted & mask
        return counted

    def real(self, logits: Tensor | None = None) -> Tensor | None:
        """Return the places that are no padding of a row, or None if the batch does not tell."""
        masks = [self._is_item]
        if self._is_ragged and not self._is_padded:
            masks += [torch.ones(self._places, dtype=torch.bool, device=self.student.device)]
        if self._is_ragged or len(self._places) > 1:
            is_item = self._of_tokens(f"{self._name}_mask")  # A loader's `pad=` adds this.
            masks += [is_item, self._of_tokens("attention_mask")]
            if (numbers := self._of_tokens("segment_ids")) is not None:
                # BERT's token types go by this name too, but they count from 0.
                masks.append((numbers != 0) | (self._first_of_row(numbers) == 0))
            # A separator that `pack` adds after `distill` lies in a segment, but has no targets.
            is_unmarked = numbers is not None or (is_item is None and not self._is_ragged)
            if logits is not None and is_unmarked:
                masks.append(logits.any(-1))
        known = [mask.bool() for mask in masks if mask is not None]
        return reduce(torch.logical_and, known) if known else None

    def temperature(self, output: str, given: float | None, form: str) -> Tensor | float:
        """Return each place's temperature, from a field that has one for each row or segment."""
        if (column := self._detail(name := f"{output}_temperature")) is None:
            if given is None:
                raise SchemaError(
                    f"the batch has no field {name!r}, which tells the {form}'s temperature; "
                    "keep it through each select and map, or pass that temperature as temperature="
                )
            return given
        values = torch.as_tensor(column.values if isinstance(column, Ragged) else column)
        if given is not None and is_found(
            values != torch.tensor(given, dtype=values.dtype),
            f"temperature= is not that of the {form}",
        ):
            own = ", ".join(f"{value:g}" for value in sorted(set(values.tolist())))
            raise ArgumentError(
                f"temperature={given!r} is not that of the {form}, which is {own}; leave it out, "
                f"or give the teacher rf.{form}(..., temperature={given!r})"
            )
        values = self._tensor(values)
        if not isinstance(column, Ragged):
            each = self._of_rows(values)
        elif self._is_ragged:
            each = self._laid_out(self._repeated(values, self._column.offsets[1:]))
        else:
            each = self._of_segments(values, self._tensor(column.offsets[0]), name)
        return each.masked_fill(each == 0, 1)

    def _detail(self, name: str) -> Any:
        """Return a field that describes an output. A teacher's result has it as an attribute."""
        return self._batch.get(name, getattr(self._batch, "details", {}).get(name))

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

    def _per_place(self, given: Any, name: str) -> Tensor:
        own = self._laid_out(given.values) if isinstance(given, Ragged) else self._tensor(given)
        if own.shape != self._places:
            raise SchemaError(
                f"the student has logits for places of shape {tuple(self._places)}, but {name} is "
                f"for {tuple(own.shape)}"
            )
        return own

    def _own_mask(self, mask: Any) -> Tensor:
        """Take the user's mask, which also tells where the tokens lie if it is a padding mask."""
        own = self._per_place(mask, "mask").bool()
        if self._is_item is not None and not isinstance(mask, Ragged):
            self._follow(own, self._is_item)
        return own

    def _follow(self, mask: Tensor, is_item: Tensor) -> None:
        """Move the items to where the mask is set, if it is set past their end but not everywhere.

        That is decided on the device, since a branch would make the host wait for it.
        """
        is_moved = (mask & ~is_item).any() & ~mask.all()
        text = "mask is set past the end of a row"
        if is_found(is_moved & (mask.sum(-1) != is_item.sum(-1)), text):
            raise SchemaError(
                f"{text} of {self._name!r}; pad the student's rows on the right and clear the mask "
                "there, or pass its logits and the mask as "
                "rf.Ragged.from_padded(padded, attention_mask)"
            )
        self._is_item = torch.where(is_moved, mask, is_item)
        self._sources = (self._is_item.cumsum(-1) - 1).clamp(min=0)

    def _tensor(self, values: Any) -> Tensor:
        tensor, device = torch.as_tensor(values), self.student.device
        if tensor.is_cpu and device.type == "cuda":  # Any other copy makes the host wait.
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    def _padded(self, values: Any) -> tuple[Any, Any]:
        ragged: Ragged = with_values(self._column, values)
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
        if not self._is_ragged:
            is_aligned = tuple(getattr(column, "shape", ())) == tuple(self._places[:2])
            return self._expanded(self._tensor(column)) if is_aligned else None
        # Files often hold rows that are padded or packed already as sequences.
        own = self._column
        if not isinstance(column, Ragged) or len(column) != len(own):
            return None
        is_nested = len(column.offsets) > 1 or len(own.offsets) > 1
        if is_nested or getattr(column.values, "shape", None) != own.values.shape[:-1]:
            return None
        fits = (self._tensor(column.offsets[0]) == self._tensor(own.offsets[0])).all()
        # A branch would make the host wait, and as a mask or a segment id, 1 changes nothing.
        return torch.where(fits, self._laid_out(column.values).long(), 1)

    def _first_of_row(self, values: Tensor) -> Tensor:
        if self._is_ragged and not self._is_padded:
            return values[self._of_rows(self._tensor(self._column.offsets[0][:-1]))]
        return values[:, :1]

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
        batch: Any = self._batch
        if isinstance(batch, BatchInfo) and (hasattr(batch, "row_ids") or "valid" not in batch):  # type: ignore[operator]
            return self._tensor(batch.valid)
        if "valid" in batch:
            return self._tensor(batch["valid"]).bool()
        return torch.ones(len(self._column), dtype=torch.bool, device=self.student.device)
