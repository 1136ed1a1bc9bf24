"""Find which of a teacher's inputs are token ids, and which of their positions are padding."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.teachers.logits import Layout

_TYPES = "token_type_ids"
ATTENTION_MASK = re.compile(r"(.*_)?(attention|attn|input)_mask|mask")
_NO_MASK = re.compile(r".*(loss|label|completion|assistant|prompt|special|position|segment|type).*")
_SEND_MASK = 'send their attention mask as a second input, named "attention_mask"'


@dataclass(frozen=True)
class SpecialIds:
    pad: int | None
    start: frozenset[int]
    end: frozenset[int]

    @classmethod
    def of(cls, config: Any) -> "SpecialIds":
        """Read the ids from a config. A model for text and images keeps them in its text config."""

        def ids(name: str) -> list[int]:
            values = (getattr(each, name, None) for each in (config.get_text_config(), config))
            found: Any = next((value for value in values if value is not None), [])
            return [found] if isinstance(found, int) else list(found)

        pad = next((value for value in ids("pad_token_id") if value >= 0), None)
        return cls(pad, frozenset(ids("bos_token_id")), frozenset(ids("eos_token_id")))


@dataclass(frozen=True)
class Tokens:
    """Each array has the shape (rows, width), with sequences filled up on the right."""

    ids: Array
    types: Array | None
    is_token: Array
    is_given: Array | None
    """If the ids are a sequence field, this is True at the positions that each row has."""

    def layout(self) -> Layout:
        """Return where the tokens lie in an output that is laid out as the ids are."""
        if self.is_given is None:
            return Layout(self.is_token.shape, (), self.is_token.reshape(-1))
        offsets = offsets_of(self.is_given.sum(axis=1))
        return Layout((int(offsets[-1]),), [offsets], self.is_token[self.is_given])


def is_text(batch: Mapping[str, Any]) -> bool:
    return all(isinstance(column, list) for column in batch.values())


def tokens_of(batch: Mapping[str, Any], special: SpecialIds, is_causal: bool) -> Tokens:
    names = sorted(
        (n for n in batch if n != _TYPES), key=lambda name: bool(ATTENTION_MASK.fullmatch(name))
    )
    if not 0 < len(names) < 3 or any(isinstance(column, list) for column in batch.values()):
        raise wrong_inputs(batch)
    ids, is_given = _padded(batch[names[0]])
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise SchemaError(
            f"the token ids in {names[0]!r} must be whole numbers, a row of them for each row"
        )
    present = np.ones(ids.shape, bool) if is_given is None else is_given
    types = _aligned(batch, _TYPES, names[0], present) if _TYPES in batch else None
    if len(names) == 2:
        is_token = _checked_mask(_aligned(batch, names[1], names[0], present), names, ids, present)
    elif is_given is None:
        is_token = _without_padding(batch, ids, special, is_causal)
    else:
        is_token = _refuse_padded_sequences(batch, ids, is_given, special, is_causal)
    return Tokens(ids.astype(np.int64), types, is_token, is_given)


def wrong_inputs(batch: Mapping[str, Any]) -> SchemaError:
    return SchemaError(
        "the inputs must be one or two texts, or token ids and perhaps their attention mask and "
        f"{_TYPES}, not {list(batch)}; name just those in inputs="
    )


def _padded(column: Any) -> tuple[Array, Array | None]:
    if not isinstance(column, Ragged):
        return np.asarray(as_array(column)), None
    values, is_given = column.pad()
    return as_array(values), as_array(is_given)


def _aligned(batch: Mapping[str, Any], name: str, ids_name: str, present: Array) -> Array:
    values, is_given = _padded(batch[name])
    is_given = np.ones(values.shape, bool) if is_given is None else is_given
    if values.shape != present.shape or not np.array_equal(is_given, present):
        raise _not_a_mask(name, ids_name, "it has not one number for each token")
    return values


def _checked_mask(mask: Array, names: list[str], ids: Array, present: Array) -> Array:
    ids_name, name = names
    is_token: Array = mask != 0
    if not np.isin(mask, (0, 1)).all():
        raise _not_a_mask(name, ids_name, "it has values other than 0 and 1")
    if not ATTENTION_MASK.fullmatch(name):
        fix = 'if it is one, name it "attention_mask"'
        if _NO_MASK.fullmatch(name):
            raise _not_a_mask(name, ids_name, f"its name says that it is something else ({fix})")
        if len(np.unique(ids[present & ~is_token])) > 1:
            raise _not_a_mask(name, ids_name, f"it leaves out tokens that are no padding ({fix})")
    return is_token


def _not_a_mask(name: str, ids_name: str, why: str) -> SchemaError:
    return SchemaError(
        f"input {name!r} does not go with the token ids in {ids_name!r} as their attention mask or "
        f'{_TYPES}, since {why}. Pass inputs=["{ids_name}"]; other ids need a teacher of their '
        "own, and packed rows need only have the field 'segment_ids' that pack made"
    )


def _without_padding(
    batch: Mapping[str, Any], ids: Array, special: SpecialIds, is_causal: bool
) -> Array:
    """Return where the tokens are, in an array that has no mask.

    Padding is a run of the model's own id for it at either end. Text may begin or end with other
    ids that people pad with, but not with two of them, so two show that a mask is needed.
    """
    pad, is_from_slots = special.pad, getattr(batch, "is_from_slots", False)
    is_token = np.ones(ids.shape, bool)
    if pad is not None and pad not in special.start | special.end:
        is_token &= np.logical_or.accumulate(ids != pad, axis=1)
    if pad is not None and not is_causal:  # What follows a token cannot change a causal model's.
        is_token &= np.logical_or.accumulate(ids[:, ::-1] != pad, axis=1)[:, ::-1]
    for filler in sorted({0, *special.end, *({pad} if pad in special.start else ())} - {None}):
        is_filler = (ids == filler) & is_token
        is_sure = filler == 0 and (is_from_slots or 0 in special.start - special.end)
        on_left = is_filler[:, :2].sum(axis=1) == 2
        on_right = is_filler[:, -1:].any(axis=1) if is_sure else is_filler[:, -2:].sum(axis=1) == 2
        is_padded = (on_left | (on_right & (not is_causal))) & ~is_filler.all(axis=1)
        if is_padded.any():
            own = "has no known id for padding" if pad is None else f"pads with {pad}"
            own = "also takes that id for a token" if filler == pad else own
            raise SchemaError(
                f"in {_first_row(batch, is_padded)}, the token ids seem padded with {filler}, but "
                f"the model {own}; {_SEND_MASK}"
            )
    return is_token


def _refuse_padded_sequences(
    batch: Mapping[str, Any], ids: Array, is_given: Array, special: SpecialIds, is_causal: bool
) -> Array:
    """Return `is_given`, since all items of a sequence are tokens, unless they plainly are not."""
    if special.pad is not None:
        is_pad = (ids == special.pad) & is_given
        is_padded = is_pad[:, :2].sum(axis=1) == 2
        if not is_causal:
            is_last_two = np.arange(ids.shape[1]) >= is_given.sum(axis=1, keepdims=True) - 2
            is_padded |= (is_pad & is_last_two).sum(axis=1) == 2
        if (is_padded := is_padded & (is_pad != is_given).any(axis=1)).any():
            raise SchemaError(
                f"in {_first_row(batch, is_padded)}, the sequences of token ids seem padded with "
                f"{special.pad}; take the padding off in a map, or {_SEND_MASK}"
            )
    return is_given


def row_ids_of(batch: Mapping[str, Any], rows: int) -> Array:
    """Return the ids that name a batch's rows. A user's code may pass a plain dict, with none."""
    ids = getattr(batch, "row_ids", None)
    return np.arange(rows) if ids is None else as_array(ids)


def _first_row(batch: Mapping[str, Any], is_chosen: Array) -> str:
    return f"row {row_ids_of(batch, len(is_chosen))[is_chosen.argmax()]}"
