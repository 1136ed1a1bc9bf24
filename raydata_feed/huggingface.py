"""Ready `load` functions for Hugging Face models. They need the extra "huggingface".

The teacher's inputs are text, which the model's own tokenizer cuts into tokens, or else token ids.
Ids are a sequence field, or padded on the right, with the model's padding id or with their
attention mask as a second field.
The model runs on a GPU if its process has one.
"""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.ragged import Ragged
from raydata_feed.errors import ResourceError, SchemaError

__all__ = ["causal_lm", "classifier"]

Score = Callable[[Batch], dict[str, Any]]


def classifier(
    model: str | os.PathLike[str], *, max_length: int | None = None, **options: Any
) -> Callable[[], Score]:
    """Gives `logits`, a number for each label. Two text inputs are a pair.

    Args:
        model: A name on the hub, or a folder.
        max_length: Text is cut to this many tokens; by default, to as many as the model takes.
        options: For `from_pretrained`, such as `revision` or `dtype="bfloat16"`.
    """
    return _Load(os.fspath(model), False, max_length, options)


def causal_lm(
    model: str | os.PathLike[str], *, max_length: int | None = None, **options: Any
) -> Callable[[], Score]:
    """Gives `logits` for each token, not shifted; and for text also its `token_ids`.

    The arguments are those of `classifier`. Logits are large, so give the teacher a `TopK`.
    """
    return _Load(os.fspath(model), True, max_length, options)


@dataclass
class _Load:
    name: str
    per_token: bool
    max_length: int | None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ResourceError(
                'this needs torch and transformers; pip install "raydata-feed[huggingface]"'
            )
        self.__name__ = self.name

    def __call__(self) -> Score:
        return _Scorer(self)


class _Scorer:
    def __init__(self, load: _Load) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

        kind = AutoModelForCausalLM if load.per_token else AutoModelForSequenceClassification
        model, report = kind.from_pretrained(load.name, output_loading_info=True, **load.options)
        if missing := sorted(report["missing_keys"]):
            raise SchemaError(
                f"{load.name} has no weights for {', '.join(missing[:4])}, so it would teach "
                f"random numbers; choose a model that was trained as a {type(model).__name__}"
            )
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._load, self._model, self._tokenizer = load, model.to(self._device).eval(), None
        self._positions = getattr(model.config, "max_position_embeddings", None) or 2**31

    def __call__(self, batch: Batch) -> dict[str, Any]:
        columns = list(batch.values())
        is_text = all(isinstance(column, list) for column in columns)
        if len(columns) > 2 or (not is_text and any(isinstance(c, list) for c in columns)):
            raise SchemaError(
                "the inputs must be one or two texts, or token ids and perhaps their mask, not "
                + str(list(batch))
            )
        inputs = self._tokenized(columns) if is_text else self._padded(*columns)
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        if not self._load.per_token:
            return {"logits": self._model(**inputs).logits}
        logits = self._model(**inputs, use_cache=False).logits
        if not is_text and not isinstance(columns[0], Ragged):
            return {"logits": logits}
        tokens = {"token_ids": Ragged.from_padded(ids.int(), mask)} if is_text else {}
        return {"logits": Ragged.from_padded(logits, mask), **tokens}

    def _tokenized(self, texts: list[Any]) -> dict[str, Any]:
        from transformers import AutoTokenizer

        load = self._load
        if (tokenizer := self._tokenizer) is None:
            shared = (
                "revision",
                "cache_dir",
                "token",
                "trust_remote_code",
                "local_files_only",
                "subfolder",
            )
            options = {name: load.options[name] for name in shared if name in load.options}
            tokenizer = self._tokenizer = AutoTokenizer.from_pretrained(load.name, **options)
        most = load.max_length or min(tokenizer.model_max_length, self._positions)
        encoded = tokenizer(*texts, truncation=True, max_length=most)
        inputs = self._padded(_ragged(encoded["input_ids"]))
        if "token_type_ids" in encoded:
            types = _ragged(encoded["token_type_ids"])
            inputs["token_type_ids"] = types.pad(length=inputs["input_ids"].shape[1])[0]
        return inputs

    def _padded(self, ids: Any, mask: Any = None) -> dict[str, Any]:
        import torch

        filler = getattr(self._model.config, "pad_token_id", None)
        if isinstance(ids, Ragged):
            # Models cannot run on no position at all, which a call of empty rows would have.
            width = max([1, *ids.lengths.tolist()])
            padded, is_token = map(torch.as_tensor, ids.pad(length=width))
            # Classifiers on top of a language model find the last token by this id.
            ids, mask = padded.long().masked_fill(~is_token, max(filler or 0, 0)), is_token
        ids = torch.as_tensor(ids)
        # A language model needs no mask for padding on the right, and its id is often a token too.
        is_guessed = mask is None and filler is not None and not self._load.per_token
        if mask is None:
            mask = ids != filler if is_guessed else torch.ones_like(ids)
        mask = torch.as_tensor(mask)
        if ids.ndim != 2 or ids.is_floating_point() or mask.shape != ids.shape:
            raise SchemaError(
                "token ids must be whole numbers, a row of them for each row, as their mask is"
            )
        if is_guessed and filler and not ids[:, -1:].all():
            raise SchemaError(
                f"the token ids seem padded with 0, but the model pads with {filler}; send their "
                "attention mask as a second input"
            )
        ids, known = ids.long(), self._model.get_input_embeddings().num_embeddings
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < known:
            raise SchemaError(
                f"the token ids run from {int(ids.min())} to {int(ids.max())}, but the model has a "
                f"vocabulary of {known}; use its own tokenizer"
            )
        if ids.shape[1] > self._positions:
            raise SchemaError(
                f"a row has {ids.shape[1]} tokens, but the model takes {self._positions}; cut "
                "it in a map"
            )
        return {"input_ids": ids, "attention_mask": mask.long()}


def _ragged(rows: list[list[int]]) -> Ragged:
    import torch

    values = torch.tensor([item for row in rows for item in row], dtype=torch.long)
    return Ragged(values, torch.tensor([0, *map(len, rows)]).cumsum(0))
