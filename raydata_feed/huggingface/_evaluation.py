"""Counting each row once in a `Trainer`'s evaluation, though the ranks' batches differ in size."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.utils import recursively_apply

from raydata_feed.huggingface._batches import Batches, Inputs
from raydata_feed.huggingface._lm_inputs import IGNORED
from raydata_feed.huggingface._weighting import labels_in


class Evaluation:
    """One pass over a feed. It is the loop's DataLoader, and gathers the loop's results."""

    remainder = 0
    """Accelerate cuts no row from what it gathers if the active DataLoader says this."""

    def __init__(self, batches: Batches, trainer: Any) -> None:
        self._batches, self._accelerator = batches, trainer.accelerator
        self._predict: Callable[..., Any] = trainer.prediction_step
        self._shifts_labels: bool = trainer._loss_shifts_labels
        self._is_replica = trainer.args.process_index % trainer.get_tp_size() > 0
        self._sums = torch.zeros(2, dtype=torch.float64)
        """These are this rank's weighted sum of losses, and the sum of their weights."""
        self._is_loss_next = False
        self.rows = 0
        self.end_of_dataloader = False

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Inputs]:
        self._batches.set_epoch(0)  # Every evaluation sees the same draws.
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            # `batch_eval_metrics` must know the last batch when it gets it.
            for inputs, following in pairwise(chain(self._batches, [None])):
                assert inputs is not None
                self._inputs, self.end_of_dataloader = inputs, following is None
                self.rows += inputs.info.global_rows
                if inputs.is_padding and _has_token_labels(inputs):
                    # TRL gathers the accuracy of all labelled tokens itself.
                    inputs["labels"] = torch.full_like(inputs["labels"], IGNORED)
                yield inputs
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        """Run the trainer's own method, and add up the mean loss that it returns."""
        weight = self._weight()
        result = self._predict(*arguments, **options)
        self._is_loss_next = result[0] is not None
        if self._is_loss_next and weight:
            self._sums += torch.tensor([float(result[0]) * weight, weight], dtype=torch.float64)
        return result

    def gather(self, data: Any) -> Any:
        """Return the valid rows of all ranks, in the feed's order."""
        if self._is_loss_next:  # The loop has repeated it for each row of a full batch.
            data, self._is_loss_next = data[:1].repeat(self._inputs.info.num_rows), False
        return recursively_apply(self._gather_rows, data)

    def mean_loss(self) -> float:
        sums = self._sums.float().to(self._accelerator.device)
        total, weight = self._accelerator.reduce(sums, "sum")
        return float(total / weight)

    def _weight(self) -> int:
        """Return the number of labelled tokens, or else of rows, that the loss is a mean of."""
        inputs = self._inputs
        if inputs.is_padding:
            return 0
        if not _has_token_labels(inputs):
            return inputs.info.num_rows
        return labels_in(inputs, self._shifts_labels)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        own = tensor if tensor.ndim else tensor[None]
        if self._inputs.is_padding or self._is_replica:
            own = own[:0]
        if self._accelerator.num_processes == 1:
            return own
        counts = self._accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
        parts = self._accelerator.gather(padded).tensor_split(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _has_token_labels(inputs: Inputs) -> bool:
    labels = inputs.get("labels")
    return isinstance(labels, torch.Tensor) and labels.ndim == 2 and labels.dtype == torch.int64
