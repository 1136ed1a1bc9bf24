"""`Scorer` turns a batch of text or token ids into a model's logits, laid out as the ids are."""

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
from raydata_feed.huggingface._running import Runner
from raydata_feed.huggingface._tokens import Tokens, is_text, tokens_of, wrong_inputs

_FOR_THE_TOKENIZER = {"cache_dir", "local_files_only", "revision", "subfolder", "token"}
_FOR_THE_TOKENIZER |= {"trust_remote_code"}


class Scorer:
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
        self._runner = Runner(model.eval(), name, is_causal)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        if is_text(batch):
            tokens = self._tokenized(batch)
        else:
            tokens = tokens_of(batch, self._runner.special, self._is_causal)
        is_token = tokens.is_token
        # Each row's tokens move to its start, so that their positions count from 0.
        order = np.argsort(~is_token, axis=1, kind="stable")
        ids = np.take_along_axis(tokens.ids, order, axis=1)
        types = None if tokens.types is None else np.take_along_axis(tokens.types, order, axis=1)
        logits = self._runner.logits(ids, types, is_token.sum(axis=1))
        if not self._is_causal:
            return {"logits": logits}
        if tokens.is_given is None:
            spread = _spread(logits, is_token.reshape(-1))
            return {"logits": spread.reshape(*is_token.shape, logits.shape[-1])}
        offsets = offsets_of(tokens.is_given.sum(axis=1))
        made = {"logits": Ragged(_spread(logits, is_token[tokens.is_given]), offsets)}
        if is_text(batch):
            made["token_ids"] = Ragged(tokens.ids[is_token].astype(np.int32), offsets)
        return made

    @cached_property
    def _tokenizer(self) -> Any:
        options = {n: value for n, value in self._options.items() if n in _FOR_THE_TOKENIZER}
        return transformers.AutoTokenizer.from_pretrained(self._name, **options)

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


def _spread(logits: torch.Tensor, is_token: Array) -> torch.Tensor:
    """Put the tokens' logits at their places, with zeros on padding."""
    if is_token.all():
        return logits
    spread = logits.new_zeros((len(is_token), *logits.shape[1:]))
    spread[torch.from_numpy(is_token).to(logits.device)] = logits
    return spread
