"""The log probability that a student gives to the token that really follows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raydata_feed.columns.device_checks import is_found
from raydata_feed.columns.ragged import Ragged
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.losses._layers import layer_of
from raydata_feed.losses._pieces import Logits, in_pieces
from raydata_feed.losses._targets import Targets, with_values
from raydata_feed.primitives.arguments import require_fields


def of_next_tokens(
    student: Any, ids: Any, name: Any, mask: Any, segment_ids: Any, output_layer: Any
) -> Tensor | Ragged:
    if isinstance(ids, Mapping) != isinstance(name, str):
        raise ArgumentTypeError(
            "next_token_logprobs takes the token ids, or else a batch and the name of their field"
        )
    batch, name = (ids, name) if name else ({"ids": ids}, "ids")
    require_fields([name], batch, "next_token_logprobs", "the batch")
    targets = Targets(student, batch, name, mask, _with_last_axis(batch[name], student, name))
    logits = Logits(targets.student, layer_of(output_layer, "output_layer"), "the student's")
    counted, is_token, segments = targets.mask(), targets.real(), targets.segments(segment_ids)
    if segment_ids is not None and segments is not None:
        is_token = segments != 0 if is_token is None else is_token & (segments != 0)
    # Where nothing else tells the end of a row, the mask must.
    counted = counted & _following(counted if is_token is None else is_token)
    for numbers in (targets.sequences(), segments):
        counted = counted if numbers is None else counted & (numbers == _following(numbers))
    following = _following(targets.field(name)[..., 0].long()).masked_fill(~counted, 0)
    is_unknown = (following < 0) | (following >= logits.classes)
    if is_found(is_unknown, "a token id is none of the student's classes"):
        raise SchemaError(
            f"the student has {logits.classes} classes, but {name!r} has the token "
            f"{int(following[is_unknown][0])}; pass the model's input ids, and their padding mask"
        )
    chosen, counted = following.reshape(-1, 1), counted.reshape(-1)
    result = in_pieces(_formula, [logits], [chosen], counted, is_summed=False)
    return with_values(student, result.reshape(logits.places))  # type: ignore[no-any-return]


def _formula(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, ids)[:, 0]


def _with_last_axis(ids: Any, student: Any, name: str) -> Any:
    """Return the ids with an axis where the logits have their classes."""
    values = ids.values if isinstance(ids, Ragged) else torch.as_tensor(ids)
    if "int" not in str(values.dtype) or not values.ndim:
        raise ArgumentTypeError(f"{name!r} must be sequences of token ids, which are integers")
    return with_values(ids if isinstance(ids, Ragged) else student, values[..., None])


def _following(values: Tensor) -> Tensor:
    """Return at each place the value of the next one, and 0 at the last."""
    return torch.cat([values[..., 1:], torch.zeros_like(values[..., :1])], -1)
