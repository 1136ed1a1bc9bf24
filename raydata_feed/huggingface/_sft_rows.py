"""Making the tokens and labels of one row for supervised fine-tuning, by the rules of TRL.

Readers import this module, so it imports neither TRL nor torch.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from raydata_feed.errors import SchemaError
from raydata_feed.huggingface._lm_inputs import IGNORED

_CHATML = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class Tokenize:
    """The `map` function that does to a feed what `SFTTrainer` does to a data set."""

    tokenizer: Any
    chat_template: str | None
    formatting_func: Callable[[dict[str, Any]], str] | None
    text_field: str
    assistant_only: bool
    masks: tuple[str, ...]
    max_length: int | None
    keeps_end: bool
    dropped: tuple[str, ...]
    """These fields are left out of the result."""

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        row = sample if "input_ids" in sample else sample | self._tokenized(sample)
        ids = np.asarray(row["input_ids"], np.int64)
        labels = np.array(row.get("labels", ids), np.int64)
        for name in () if "labels" in row else self.masks:
            if name in row:
                labels[~np.asarray(row[name], bool)] = IGNORED
        row = {name: value for name, value in sample.items() if name not in self.dropped}
        row |= {"input_ids": ids, "labels": labels}
        if self.max_length is None or len(ids) <= self.max_length:
            return row
        kept = slice(-self.max_length, None) if self.keeps_end else slice(self.max_length)
        for name, value in row.items():  # A teacher's output for each token is cut too.
            dimensions: int = getattr(value, "ndim", isinstance(value, list))
            if dimensions and len(value) == len(ids):
                row[name] = value[kept]
        return row

    def _tokenized(self, sample: dict[str, Any]) -> dict[str, Any]:
        if self.formatting_func:
            return self._encode(self._ended(self.formatting_func(sample)), sample)
        if "prompt" in sample and "completion" in sample:
            prompt, completion = sample["prompt"], sample["completion"]
            alone = self._encode(prompt, sample, is_prompt=True)["input_ids"]
            whole = self._encode(prompt + self._ended(completion), sample)
            # Tokens may merge where the two meet, so the prompt's own need not all be there.
            start = sum(takewhile(bool, map(eq, alone, whole["input_ids"])))
            return whole | {"completion_mask": np.arange(len(whole["input_ids"])) >= start}
        for name in ("messages", "conversations", self.text_field):
            if name in sample:
                return self._encode(self._ended(sample[name]), sample)
        raise SchemaError(
            f"SFTTrainer needs input_ids, messages, {self.text_field}, or prompt and completion, "
            f"but the feed has {list(sample)}; set dataset_text_field, or pass formatting_func"
        )

    def _ended(self, content: Any) -> Any:
        is_open = isinstance(content, str) and not content.endswith(self.tokenizer.eos_token)
        return content + self.tokenizer.eos_token if is_open else content

    def _encode(
        self, content: Any, sample: dict[str, Any], is_prompt: bool = False
    ) -> dict[str, Any]:
        if isinstance(content, str):
            return {"input_ids": self.tokenizer(text=content)["input_ids"]}
        tools = sample.get("tools")
        options = {
            "chat_template": self.chat_template,
            "tools": (json.loads(tools) if isinstance(tools, str) else tools) or None,
        }
        # A JSON object with fixed keys reaches a sample as a field for each member.
        prefix = "chat_template_kwargs."
        options |= sample.get(prefix[:-1]) or {
            name.removeprefix(prefix): value
            for name, value in sample.items()
            if name.startswith(prefix) and value is not None
        }
        is_masked = self.assistant_only and not is_prompt
        encoded = self.tokenizer.apply_chat_template(
            [{_CHATML.get(key, key): value for key, value in turn.items()} for turn in content],
            add_generation_prompt=is_prompt,
            return_assistant_tokens_mask=is_masked,
            tokenize=True,
            return_dict=True,
            **options,
        )
        if is_masked and not any(encoded["assistant_masks"]):
            raise SchemaError(
                "assistant_only_loss=True, but this chat has no token of the assistant's; it needs "
                "such a turn, and a chat template that marks it with {% generation %}"
            )
        return {name: encoded[name] for name in ("input_ids", "assistant_masks") if name in encoded}
