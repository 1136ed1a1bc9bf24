"""`Runner` calls a loaded model so that each row scores as it does alone.

Architectures differ in what padding and neighbours do to a row, and their configs do not say. So an
unknown one is tried on a few made-up rows, and then run in the quickest way that is right.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, SchemaError
from raydata_feed.huggingface._architectures import (
    ignores_padding,
    most_tokens,
    short_rows,
    vocabulary_size,
)
from raydata_feed.huggingface._output_layer import OutputLayer, output_layer_of
from raydata_feed.teachers.logits import on_device_of
from raydata_feed.teachers.tokens import SpecialIds

Grouping = Callable[[Array], Array]
"""A grouping maps the rows' lengths to group numbers. The rows of a group share a forward pass."""

_TRIAL_LENGTHS = (16, 11, 11, 6)
_TOLERANCE = 3e-5
"""This share of the largest logit is above the rounding error of 32-bit floats."""


def _padded(lengths: Array) -> Array:
    return np.zeros_like(lengths)


def _by_length(lengths: Array) -> Array:
    return lengths


def _alone(lengths: Array) -> Array:
    return np.arange(len(lengths))


class Runner:
    def __init__(self, model: Any, name: str, is_causal: bool) -> None:
        self._model, self._is_causal = model, is_causal
        self.special, self.most_tokens = SpecialIds.of(model.config), most_tokens(model)
        self._short = short_rows(model.config)
        self._vocabulary = vocabulary_size(model)
        self._attention = getattr(model.config, "attention_type", None)
        arguments = inspect.getfullargspec(inspect.unwrap(model.forward))
        self._takes_mask = "attention_mask" in arguments.args or bool(arguments.varkw)
        self._tolerance = max(_TOLERANCE, 8 * torch.finfo(model.dtype).eps)
        with torch.no_grad():
            if is_causal:
                self._require_causal(name)
            self._grouping = self._quickest_grouping()

    @cached_property
    def output_layer(self) -> OutputLayer | str:
        """A causal model's output layer, or the reason why its logits cannot be made in pieces."""
        try:
            return output_layer_of(self._model)
        except ArgumentError as error:
            return str(error)

    def run(
        self, ids: Array, types: Array | None, lengths: Array, row_ids: Array, hidden: bool
    ) -> torch.Tensor:
        """Return the logits of each row, or a causal model's for all tokens in order.

        `ids` and `types` have the shape (rows, width), with each row's tokens at its start. With
        `hidden`, it returns the inputs of the output layer instead, and makes no logits.
        """
        is_token = np.arange(ids.shape[1]) < lengths[:, None]
        if (unknown := np.argwhere(is_token & ((ids < 0) | (ids >= self._vocabulary)))).size:
            raise SchemaError(
                f"row {row_ids[unknown[0, 0]]} has the token id {ids[*unknown[0]]}, but the model "
                f"has a vocabulary of {self._vocabulary}; use its own tokenizer"
            )
        if lengths.max(initial=0) > self.most_tokens:
            raise SchemaError(
                f"row {row_ids[lengths.argmax()]} has {lengths.max()} tokens, but the model takes "
                f"{self.most_tokens}; cut it in a map"
            )
        return self._in_groups(ids, types, lengths, self._grouping, hidden)

    def _in_groups(
        self,
        ids: Array,
        types: Array | None,
        lengths: Array,
        grouping: Grouping,
        hidden: bool = False,
    ) -> torch.Tensor:
        is_token = np.arange(ids.shape[1]) < lengths[:, None]
        traits = [grouping(lengths), lengths > self._short]
        if self._model.config.is_encoder_decoder:  # These refuse rows with unequal numbers of ends.
            traits.append((np.isin(ids, list(self.special.end)) & is_token).sum(axis=1))
        groups = np.unique(traits, axis=1, return_inverse=True)[1].reshape(-1)
        parts = [
            self._forward(ids[rows], None if types is None else types[rows], lengths[rows], hidden)
            for rows in (groups == group for group in range(groups.max(initial=0) + 1))
        ]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(groups.repeat(lengths) if self._is_causal else groups, kind="stable")
        return torch.cat(parts)[np.argsort(order)]

    def _forward(
        self, ids: Array, types: Array | None, lengths: Array, hidden: bool = False
    ) -> torch.Tensor:
        # No model runs on nothing, so an empty row is scored as one token of padding.
        rows, width = max(len(ids), 1), int(lengths.max(initial=1))
        counts = np.pad(lengths, (0, rows - len(ids)))
        is_token = np.arange(width) < counts[:, None]
        given = np.arange(ids.shape[1]) < lengths[:, None]
        with self._filler(ids[given][lengths.cumsum()[lengths > 0] - 1], rows) as filler:
            mask = np.arange(width) < np.maximum(counts, 1)[:, None]
            inputs = {"attention_mask": mask} if self._takes_mask else {}
            for name, values, fill in (("input_ids", ids, filler), ("token_type_ids", types, 0)):
                if values is not None:
                    inputs[name] = np.full((rows, width), fill)
                    inputs[name][is_token] = values[given]
            tensors = {
                n: torch.from_numpy(a).long().to(self._model.device) for n, a in inputs.items()
            }
            if hasattr(base := self._model.base_model, "set_attention_type"):
                # BigBird switches to full attention for a short row, and does not switch back.
                base.set_attention_type(self._attention)
            made = self._hidden_states(tensors) if hidden else self._logits(tensors)
        if not self._is_causal:
            return made[: len(ids)]
        if is_token.all():
            return made.flatten(0, 1)
        return made.flatten(0, 1)[on_device_of(made, np.flatnonzero(is_token))]

    def _logits(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        options = {"use_cache": False} if self._is_causal else {}
        return self._model(**inputs, **options).logits  # type: ignore[no-any-return]

    def _hidden_states(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return what the output layer is given, and let it compute only one token's logits."""

        def keep(_: Any, given: tuple[torch.Tensor, ...]) -> torch.Tensor:
            kept.append(given[0])
            return given[0][:1, :1]

        kept: list[torch.Tensor] = []
        with self._model.get_output_embeddings().register_forward_pre_hook(keep):
            self._logits(inputs)
        return kept[0]

    @contextmanager
    def _filler(self, last_ids: Array, rows: int) -> Iterator[int]:
        """Yield the id to pad with, by which a language model's classifier finds a row's end.

        A model with no padding id gets one for this call, with which none of the rows ends.
        """
        config = self._model.config.get_text_config()
        own = getattr(config, "pad_token_id", None)
        if own is not None and 0 <= own < self._vocabulary:
            yield own
        elif self._is_causal or rows == 1:
            yield 0
        else:
            config.pad_token_id = int(np.setdiff1d(np.arange(rows + 1), last_ids)[0])
            try:
                yield config.pad_token_id
            finally:
                config.pad_token_id = own

    def _trial_rows(self) -> tuple[Array, Array]:
        lengths = np.minimum(_TRIAL_LENGTHS, self.most_tokens)
        special = {self.special.pad or 0, *self.special.start, *self.special.end}
        ordinary = np.setdiff1d(np.arange(min(self._vocabulary, 4096)), list(special))
        ids = np.random.default_rng(0).choice(ordinary, (len(lengths), lengths.max()))
        if self._model.config.is_encoder_decoder and self.special.end:
            ids[np.arange(len(ids)), lengths - 1] = min(self.special.end)
        return ids, lengths

    def _agree(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        one, other = (logits.float().nan_to_num(0, 0, 0) for logits in (one, other))
        return bool((one - other).abs().max() <= self._tolerance * one.abs().max())

    def _require_causal(self, name: str) -> None:
        ids, lengths = self._trial_rows()
        ids[1, 0], lengths = ids[0, 0], lengths[:1].repeat(2)
        first, second = self._forward(ids[:2], None, lengths).chunk(2)
        if not self._agree(first[0], second[0]):
            raise SchemaError(
                f"{name} is not a causal language model: its output at a token changes with the "
                "tokens that follow, as that of BERT does; choose a model that was trained to "
                "predict the next token, or score this one in a load function of your own"
            )

    def _quickest_grouping(self) -> Grouping:
        if ignores_padding(self._model.config):
            return _padded
        ids, lengths = self._trial_rows()
        # BigBird's sparse blocks follow the padded length, but only in rows longer than these.
        for grouping in (
            (_by_length,) if self._attention == "block_sparse" else (_padded, _by_length)
        ):
            with suppress(ValueError, RuntimeError, IndexError, AssertionError):
                alone = self._in_groups(ids, None, lengths, _alone)
                if self._agree(alone, self._in_groups(ids, None, lengths, grouping)):
                    return grouping
        return _alone
