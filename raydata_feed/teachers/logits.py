"""A model's logits as its teacher sees them: a list of positions, which can be read in pieces.

A position is whatever has one set of logits, such as a row or a token.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.ragged import Ragged, unchecked
from raydata_feed.columns.types import Array

_LOGITS_AT_ONCE = 2**24
_MORE_ON_A_DEVICE = 4
"""An accelerator takes pieces that are this many times as large, since each launch costs time."""


@dataclass(frozen=True)
class Layout:
    """It says where the positions lie in an output's rows."""

    shape: tuple[int, ...]
    """This is the shape of the array, or of a `Ragged`'s values, without the axis of classes."""
    offsets: Sequence[Array] = ()
    """These are the offsets of a `Ragged`."""
    is_position: Array | None = None
    """If some of the array's cells are padding, this is flat, and False at those."""

    @cached_property
    def bounds(self) -> Array:
        """Row i has the positions from `bounds[i]` to `bounds[i + 1]`."""
        bounds = np.arange(len(self.offsets[0]) if self.offsets else self.shape[0] + 1)
        for level in self.offsets:
            bounds = level[bounds]
        bounds = bounds * math.prod(self.shape[1:])
        return bounds if self.is_position is None else offsets_of(self.is_position)[bounds]

    def row_of(self, position: int) -> int:
        return int(self.bounds.searchsorted(position, "right")) - 1

    def arranged(self, values: Any) -> Any:
        """Return an array or tensor with a value for each position as rows, with 0 on padding."""
        item = tuple(values.shape[1:])
        if self.is_position is not None and not self.is_position.all():
            shape = (len(self.is_position), *item)
            spread = values.new_zeros(shape) if is_tensor(values) else np.zeros(shape, values.dtype)
            spread[on_device_of(values, np.flatnonzero(self.is_position))] = values
            values = spread
        values = values.reshape(*self.shape, *item)
        return unchecked(values, list(self.offsets)) if self.offsets else values


@dataclass(frozen=True)
class Logits:
    """The logits of one call. Given a `layer`, only one piece of them exists at a time."""

    states: Any
    """This array or tensor has a row for each position: its logits, or the layer's input."""
    layout: Layout
    layer: Callable[[Any], Any] | None = None
    token_ids: Array | None = None
    """These are the tokens at the positions, if the model has said which they are."""

    @classmethod
    def of(cls, values: Any) -> "Logits | None":
        """Return an output as logits, or None if it is not numbers with an axis of classes."""
        offsets = list(map(as_array, values.offsets)) if isinstance(values, Ragged) else []
        array = values.values if offsets else values
        array = array if is_tensor(array) else np.asarray(array)
        is_numbers = is_tensor(array) or array.dtype.kind in "iuf"
        if not is_numbers or array.ndim < 2 or not array.shape[-1]:
            return None
        *shape, classes = array.shape
        return cls(array.reshape(math.prod(shape), classes), Layout(tuple(shape), offsets))

    @cached_property
    def classes(self) -> int:
        return int(self._piece(slice(1)).shape[1])

    def whole(self) -> Any:
        return self.layout.arranged(self._piece(slice(None)))

    def pieces(self) -> Iterator[tuple[slice, Any]]:
        """Yield ranges of positions, at least one, and their logits, which must not be changed."""
        most = _LOGITS_AT_ONCE * (1 if getattr(self.states, "is_cpu", True) else _MORE_ON_A_DEVICE)
        step = max(most // self.classes, 1)
        for start in range(0, max(len(self.states), 1), step):
            positions = slice(start, start + step)
            yield positions, self._piece(positions)

    def _piece(self, positions: slice) -> Any:
        states = self.states[positions]
        states = states.detach() if is_tensor(states) else states
        return self.layer(states) if self.layer else states


@dataclass(frozen=True)
class Reduced:
    """A model returns this for logits that it has reduced itself, as a server does."""

    fields: Mapping[Any, Sequence[Any]]
    """For each form that was asked for, this has a column for each of the form's suffixes."""
    classes: int = 0
    """This is the number of classes, or 0 if it is not known."""


def is_tensor(values: Any) -> bool:
    return hasattr(values, "topk")


def on_device_of(like: Any, array: Array) -> Any:
    """Return the array as a tensor beside `like`, if that is one."""
    if not is_tensor(like):
        return array
    import torch

    return torch.from_numpy(array).to(like.device, non_blocking=like.is_cuda)


def scaled(logits: Any, temperature: float) -> Any:
    """Return a copy of the logits in 32 bits or more, divided by the temperature."""
    if is_tensor(logits):
        import torch

        copy = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    else:
        copy = logits.astype(np.result_type(logits.dtype, np.float32))
    if temperature != 1:
        copy /= temperature
    return copy


def largest(logits: Any) -> Any:
    """Return each position's largest logit, which is NaN if any is."""
    return logits.amax(1) if is_tensor(logits) else logits.max(1)


def log_sum_exp(logits: Any) -> Any:
    """Return it for each position. This overwrites the logits, to spare a copy of them."""
    shift = largest(logits)
    if is_tensor(logits):
        shift.nan_to_num_(0, 0, 0)
        return logits.sub_(shift[:, None]).exp_().sum(1).log_() + shift
    logits -= np.nan_to_num(shift, False, 0, 0, 0)[:, None]
    with np.errstate(divide="ignore"):
        return np.log(np.exp(logits, out=logits).sum(1)) + shift
