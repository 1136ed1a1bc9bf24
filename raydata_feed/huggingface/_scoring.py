"""`Scorer` turns a batch of text or token ids into a model's logits, laid out as the ids are."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.huggingface._output_layer import OutputLayer
from raydata_feed.huggingface._running import Runner
from raydata_feed.huggingface._vocabulary import tokenizer_of
from raydata_feed.teachers.logits import Logits
from raydata_feed.teachers.spec import ReadyModel
from raydata_feed.teachers.tokens import Tokens, is_text, row_ids_of, tokens_of, wrong_inputs


class Scorer(ReadyModel):
    def __init__(
        self, name: str, is_causal: bool, max_length: int | None, options: dict[str, Any]
    ) -> None:
        self._name, self._is_causal = name, is_causal
        self._max_length, self._options = max_length, options
        kind = "AutoModelForCausalLM" if is_causal else "AutoModelForSequenceClassification"
        load = getattr(transformers, kind).from_pretrained
        model, report = load(name, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise SchemaError(
                f"{name} has no weights for {', '.join(missing[:4])}, so it would teach "
                f"random numbers; choose a model that was trained as a {type(model).__name__}"
            )
        if options.get("device_map") is None and torch.cuda.is_available():
            model = model.to("cuda")
        self._runner = Runner(model.eval().requires_grad_(False), name, is_causal)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        made = self.outputs((), batch)
        return made | {"logits": made["logits"].whole()} if self._is_causal else made

    def outputs(self, names: Collection[str], batch: Batch) -> dict[str, Any]:
        if is_text(batch):
            tokens = self._tokenized(batch)
        else:
            tokens = tokens_of(batch, self._runner.special, self._is_causal)
        is_token, layer = tokens.is_token, self._output_layer(names)
        # Each row's tokens move to its start, so that their positions count from 0.
        order = np.argsort(~is_token, axis=1, kind="stable")
        ids = np.take_along_axis(tokens.ids, order, axis=1)
        types = None if tokens.types is None else np.take_along_axis(tokens.types, order, axis=1)
        row_ids = row_ids_of(batch, len(ids))
        states = self._runner.run(ids, types, is_token.sum(axis=1), row_ids, layer is not None)
        if not self._is_causal:
            return {"logits": states}
        layout = tokens.layout()
        made = {"logits": Logits(states, layout, layer, tokens.ids[is_token])}
        if is_text(batch):
            made["token_ids"] = layout.arranged(tokens.ids[is_token].astype(np.int32))
        return made | {"hidden": layout.arranged(states)} if "hidden" in names else made

    def _output_layer(self, names: Collection[str]) -> OutputLayer | None:
        """Return the layer that makes the logits in pieces, or None if the model makes them."""
        layer = self._runner.output_layer if self._is_causal and names else None
        if not isinstance(layer, str):
            return layer
        if "hidden" in names:
            raise SchemaError(f"{self._name} has no output 'hidden', since {layer}")
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_of(self._name, self._options)

    def _tokenized(self, batch: Batch) -> Tokens:
        if len(batch) > 2:
            raise wrong_inputs(batch)
        most = self._max_length or min(self._tokenizer.model_max_length, self._runner.most_tokens)
        encoded = self._tokenizer(*batch.values(), truncation=True, max_length=most)
        ids, is_token = _padded(encoded["input_ids"])
        types = _padded(encoded["token_type_ids"])[0] if "token_type_ids" in encoded else None
        return Tokens(ids, types, is_token, is_token)


def _padded(rows: list[list[int]]) -> tuple[Array, Array]:
    values = np.array([item for row in rows for item in row], np.int64)
    return Ragged(values, offsets_of(list(map(len, rows)))).pad()
