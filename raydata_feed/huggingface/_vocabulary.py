"""The check that a student's tokenizer gives each token the id that the teacher's gives it."""

import os
from typing import Any

from raydata_feed.errors import ArgumentTypeError, SchemaError

_FOR_THE_TOKENIZER = {"cache_dir", "local_files_only", "revision", "subfolder", "token"}
_FOR_THE_TOKENIZER |= {"trust_remote_code"}


def tokenizer_of(name: str, options: dict[str, Any]) -> Any:
    """Load a model's tokenizer, with those of the model's options that apply to it."""
    from transformers import AutoTokenizer

    own = {option: value for option, value in options.items() if option in _FOR_THE_TOKENIZER}
    return AutoTokenizer.from_pretrained(name, **own)


def require_one_vocabulary(name: str, options: dict[str, Any], student: Any) -> None:
    """Raise if the tokenizers differ in more than their added tokens, such as those for chat."""
    if isinstance(student, str | os.PathLike):
        student = tokenizer_of(os.fspath(student), {})
    if not hasattr(student, "get_added_vocab"):
        raise ArgumentTypeError(
            f"student must be a tokenizer, or a model's name or folder, not {repr(student)[:60]}"
        )
    both = tokenizer_of(name, options), student
    added = {number for each in both for number in each.get_added_vocab().values()}
    theirs, ours = ({number: token for token, number in each.get_vocab().items()} for each in both)
    for number in sorted((theirs.keys() | ours.keys()) - added):
        if theirs.get(number) != ours.get(number):
            raise SchemaError(
                f"token {number} is {theirs.get(number)!r} for teacher {name}, but "
                f"{ours.get(number)!r} for the student; they need one vocabulary"
            )
