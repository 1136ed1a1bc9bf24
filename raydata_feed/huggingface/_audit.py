"""Tell which entries of a Hugging Face model are right, in a cache that records no model.

The code that wrote such a cache padded every model's rows on the right, took any second input for a
mask, and counted positions from the start of the padding. Only the config is read here, so a run
whose entries are all sound still loads no weights.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.huggingface._architectures import DECODERS, NO_LIMIT, ignores_padding, short_rows
from raydata_feed.teachers.tokens import SpecialIds, is_text, tokens_of


@dataclass(frozen=True)
class ConfigAudit:
    name: str
    is_causal: bool
    options: dict[str, Any]

    @cached_property
    def _special(self) -> SpecialIds | None:
        """Return the model's special ids if it is of a known type, and else None."""
        from transformers import AutoConfig

        try:
            options = self.options | {"trust_remote_code": False}
            config = AutoConfig.from_pretrained(self.name, **options)
        except (OSError, ValueError):
            return None
        sees_ahead = getattr(config, "use_bidirectional_attention", False)
        is_decoder = config.model_type in DECODERS and not sees_ahead
        is_known = ignores_padding(config) and (is_decoder or not self.is_causal)
        return SpecialIds.of(config) if is_known and short_rows(config) == NO_LIMIT else None

    @property
    def is_sound(self) -> bool:
        return self._special is not None

    def sound_rows(self, rows: Block) -> Array:
        batch, special = batch_slicer(rows, "numpy")(BatchSlice.alone(0, len(rows))), self._special
        if special is None or is_text(batch):
            return np.full(len(rows), special is not None)
        try:
            tokens = tokens_of(batch, special, self.is_causal)
        except SchemaError:
            return np.zeros(len(rows), bool)
        first, *others = batch.values()
        if tokens.types is not None or not np.array_equal(_array(first), tokens.ids):
            return np.zeros(len(rows), bool)
        if tokens.is_given is not None:
            seen = tokens.is_given
        elif others:
            seen = _array(others[0]) != 0
        else:
            seen = tokens.ids != (None if self.is_causal else special.pad)
        lengths = tokens.is_token.sum(axis=1, keepdims=True)
        is_prefix = tokens.is_token == (np.arange(seen.shape[1]) < lengths)
        sound: Array = (is_prefix & (seen == tokens.is_token)).all(axis=1)
        sound &= self.is_causal | (lengths[:, 0] > 0)
        return sound


def _array(column: Any) -> Any:
    return column.pad()[0] if hasattr(column, "pad") else column
