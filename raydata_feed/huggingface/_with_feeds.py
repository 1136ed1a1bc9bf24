"""`with_feeds`, which imports transformers and TRL only when it is called."""

import sys
from typing import Any, TypeVar

from raydata_feed.errors import ArgumentTypeError, ResourceError

_Trainer = TypeVar("_Trainer")
_OLDEST = {"transformers": (5, 27), "trl": (1, 20)}
"""The subclasses override private methods, which earlier releases lack or call differently."""


def with_feeds(trainer_class: type[_Trainer]) -> type[_Trainer]:
    """Return a subclass of a Hugging Face trainer that takes feeds as its data sets.

    A feed may be the `train_dataset`, an `eval_dataset`, or the argument of `evaluate` or
    `predict`. Any other data set is treated as before. Each row goes to one process, the loader's
    position lies in each checkpoint, and evaluation counts each row once.

    The training arguments give the batch size and the number of readers. If the feed ends in
    `batch`, each of its batches is one forward pass of all processes. A feed with no `shuffle` gets
    one, unless it is a stream or `train_sampling_strategy` is "sequential". If only reading can
    tell the feed's length, set `max_steps`.

    A trainer's `feed_loader` is the `Loader` of its latest `train`. Set the trainer's `same_feed`
    or `allow_changes` to True to resume as `Loader.load_state_dict` does with that argument.

    Args:
        trainer_class: `Trainer`, `Seq2SeqTrainer`, TRL's `SFTTrainer`, or your own subclass of one.

    Returns:
        A subclass that takes the same arguments, and from which you may derive your own.

    Raises:
        ArgumentError: `trainer_class` is no such class.
        ResourceError: transformers or TRL is too old.

    Example:
        >>> from transformers import Trainer
        >>> FeedTrainer = rf.huggingface.with_feeds(Trainer)
        >>> issubclass(FeedTrainer, Trainer)
        True
    """
    bases = trainer_class.__mro__ if isinstance(trainer_class, type) else ()
    origins = {(base.__module__.partition(".")[0], base.__name__) for base in bases}
    packages, is_sft = {package for package, _ in origins}, ("trl", "SFTTrainer") in origins
    if ("transformers", "Trainer") not in origins or ("trl" in packages and not is_sft):
        raise ArgumentTypeError(
            "with_feeds takes the class Trainer, Seq2SeqTrainer or SFTTrainer, or a subclass of "
            f"one, as in with_feeds(Trainer)(model, args, ...); it got {repr(trainer_class)[:80]}"
        )
    for package in packages & _OLDEST.keys():
        version, oldest = sys.modules[package].__version__, _OLDEST[package]
        if tuple(map(int, version.split(".")[:2])) < oldest:
            raise ResourceError(
                f"with_feeds needs {package} {oldest[0]}.{oldest[1]} or later, but this is "
                f"{version}; run pip install --upgrade {package}"
            )
    from raydata_feed.huggingface._trainer import FeedTrainer

    if issubclass(trainer_class, FeedTrainer):
        return trainer_class
    overrides: Any = FeedTrainer
    if is_sft:
        from raydata_feed.huggingface._sft import SFTFeedTrainer as overrides
    members = {"__doc__": trainer_class.__doc__, "__module__": __name__}
    return type(trainer_class.__name__, (overrides, trainer_class), members)
