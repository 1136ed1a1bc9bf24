"""These functions join feeds to Hugging Face's trainers and models.

`with_feeds` lets a `Trainer` take feeds, and needs `pip install "raydata-feed[trainer]"`.
`lm_inputs` turns a batch into the arguments of a causal language model.

`classifier` and `causal_lm` make a model the `load` of an `rf.Teacher`, and need the extra
`huggingface`. The teacher's inputs are one or two texts, which the model's own tokenizer cuts into
tokens, or they are token ids, perhaps with their attention mask and `token_type_ids`. Each row, and
each segment of a packed row, scores as it does alone. The model runs on a GPU if its process has
one.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from raydata_feed.columns.batch import Batch
from raydata_feed.huggingface._lm_inputs import lm_inputs
from raydata_feed.huggingface._loading import Load
from raydata_feed.huggingface._vocabulary import require_one_vocabulary
from raydata_feed.huggingface._with_feeds import with_feeds

__all__ = ["causal_lm", "classifier", "lm_inputs", "with_feeds"]


def classifier(
    model: str | os.PathLike[str], *, max_length: int | None = None, **options: Any
) -> Callable[[], Callable[[Batch], dict[str, Any]]]:
    """Return a `load` function for `rf.Teacher` that runs a Hugging Face sequence classifier.

    The teacher's inputs are one text, a pair of texts, or token ids, perhaps with their attention
    mask and `token_type_ids`. Nothing is downloaded or loaded until the teacher first runs.

    Args:
        model: The model's name on the Hugging Face hub, or its folder.
        max_length: Text is cut to this many tokens. By default it is cut to as many as the model
            takes.
        **options: Further arguments for `from_pretrained`, such as `revision` or `dtype`.

    Returns:
        A function that loads the model. Its output `logits` has a number for each label.

    Raises:
        ResourceError: torch or transformers is not installed.
        SchemaError: When the teacher runs, the model has no trained classifier, or the inputs do
            not fit it.

    Example:
        >>> load = rf.huggingface.classifier("distilbert-base-uncased-finetuned-sst-2-english")
        >>> teacher = rf.Teacher(load, inputs=["text"], version=1)
        >>> rf.from_arrays({"text": ["a fine film"]}).distill(teacher).num_rows
        1
    """
    return Load(os.fspath(model), False, max_length, options)


def causal_lm(
    model: str | os.PathLike[str],
    *,
    max_length: int | None = None,
    student: Any = None,
    **options: Any,
) -> Callable[[], Callable[[Batch], dict[str, Any]]]:
    """Return a `load` function for `rf.Teacher` that runs a Hugging Face causal language model.

    The teacher's inputs are one or two texts, or token ids, perhaps with their attention mask and
    `token_type_ids`. Logits are large, so give them the form `rf.TopK`, `rf.Sampled` or
    `rf.NextToken`, which are computed in pieces. The model is not downloaded or loaded until the
    teacher first runs.

    Args:
        model: The model's name on the Hugging Face hub, or its folder.
        max_length: Text is cut to this many tokens. By default it is cut to as many as the model
            takes.
        student: The student's tokenizer, or its model's name or folder. It is compared with the
            teacher's at once, which tells apart even two vocabularies of one size.
        **options: Further arguments for `from_pretrained`, such as `revision` or `dtype`.

    Returns:
        A function that loads the model. Its output `logits` is not shifted: position t holds the
        prediction made at token t. For text there is also the output `token_ids`, which the
        teacher's `outputs` must name to keep it. If `outputs` names `hidden`, that has each token's
        last hidden state, which is the input of the output layer.

    Raises:
        ResourceError: torch or transformers is not installed.
        ArgumentError: `student` is no tokenizer, name or folder.
        SchemaError: The student has another vocabulary. When the teacher runs, the model lacks
            weights or sees later tokens, or the inputs do not fit it.

    Example:
        >>> load = rf.huggingface.causal_lm("distilgpt2")
        >>> teacher = rf.Teacher(load, ["ids"], version=1, outputs={"logits": rf.TopK(16)})
        >>> rf.from_arrays({"ids": [[464, 2646]]}).distill(teacher).num_rows
        1
    """
    load = Load(os.fspath(model), True, max_length, options)
    if student is not None:
        require_one_vocabulary(load.name, options, student)
    return load
