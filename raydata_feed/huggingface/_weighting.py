"""Weighting each forward pass's loss, so that a step's gradient is the same for any division."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from raydata_feed.huggingface._batches import Inputs
from raydata_feed.huggingface._lm_inputs import IGNORED


def weighted_loss(trainer: Any, model: Any, inputs: Inputs, items: Any) -> Callable[..., Any]:
    """Return the trainer's `compute_loss`, with its result weighted for these inputs.

    `model` is the bare one, and `items` counts the labels of the whole step, if the trainer has.
    """
    compute, changes = trainer.compute_loss, {}
    is_counted = trainer.model_accepts_loss_kwargs and items is not None
    is_share_of_step = trainer.loss_is_scaled_for_ga
    if is_share_of_step is None:
        is_share_of_step = is_counted or trainer.compute_loss_func is not None
    weight: Any = float(not inputs.is_padding) if is_share_of_step else inputs.weight
    is_models_own = (
        type(trainer).compute_loss is Trainer.compute_loss
        and trainer.compute_loss_func is None
        and trainer.label_smoother is None
    )
    if is_counted and is_share_of_step and is_models_own and _ignores_count(model.__class__):
        args, changes = trainer.args, {"num_items_in_batch": None}
        ranks = args.world_size // trainer.get_tp_size()
        parts = ranks if args.average_tokens_across_devices else 1 / max(args.n_gpu, 1)
        weight *= parts * labels_in(inputs, trainer._loss_shifts_labels) / items.max()

    def weighted(*arguments: Any, **options: Any) -> Any:
        loss = compute(*arguments, **options | changes)
        return (loss[0] * weight, *loss[1:]) if isinstance(loss, tuple) else loss * weight

    return weighted


def labels_in(inputs: Inputs, is_shifted: bool) -> int:
    return int(inputs["labels"][..., int(is_shifted) :].ne(IGNORED).sum())


def without_labels(inputs: Inputs) -> dict[str, Any]:
    """Return the inputs of a padding row as they are to be counted."""
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(inputs.get(name))]
    return inputs | {name: torch.full(inputs[name].shape, IGNORED) for name in names}


@functools.cache
def _ignores_count(model_class: Any) -> bool:
    """Tell whether a model of transformers takes `num_items_in_batch`, but returns a plain mean.

    BERT and T5 do. `Trainer` then adds up the means, so that its gradient grows with the number of
    passes. A wrong yes does no harm, since the model is then given no count, and returns a mean.
    """
    forward = inspect.unwrap(model_class.forward)
    if not forward.__module__.startswith("transformers."):
        return False
    source = inspect.getsource(forward)
    has_loss = re.search(r"Loss\(|loss_function\(", source)
    return bool(has_loss) and not re.search(r"loss_function\([^)]*\*\*|num_items_in_batch", source)
