"""Ready `load` functions for Hugging Face models. They need the extra "huggingface".

The teacher's inputs are one or two texts, which the model's own tokenizer cuts into tokens; or
token ids, perhaps with their attention mask and `token_type_ids`. Each row, and each segment of a
packed row, scores as it does alone. The model runs on a GPU if its process has one.
"""

import os
from collections.abc import Callable
from typing import Any

from raydata_feed.huggingface._loading import Load, Score

__all__ = ["causal_lm", "classifier"]


def classifier(
    model: str | os.PathLike[str], *, max_length: int | None = None, **options: Any
) -> Callable[[], Score]:
    """Gives `logits`, a number for each label. Two text inputs are a pair.

    Args:
        model: A name on the hub, or a folder.
        max_length: Text is cut to this many tokens; by default, to as many as the model takes.
        options: For `from_pretrained`, such as `revision` or `dtype="bfloat16"`.
    """
    return Load(os.fspath(model), False, max_length, options)


def causal_lm(
    model: str | os.PathLike[str], *, max_length: int | None = None, **options: Any
) -> Callable[[], Score]:
    """Gives `logits` for each token, not shifted; and for text also its `token_ids`.

    The arguments are those of `classifier`. Logits are large, so give the teacher a `TopK`.
    """
    return Load(os.fspath(model), True, max_length, options)
