"""The methods of a `Trainer` that change when its data set is a feed.

`Trainer` takes all epochs to be equally long, and resumes by skipping batches. Here it is told that
an epoch is longer than the whole run, and the loader says where each one ends and where to resume.
"""

import inspect
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from raydata_feed.columns.ragged import Ragged
from raydata_feed.errors import ArgumentError, ArgumentTypeError, StateError
from raydata_feed.feed import Feed
from raydata_feed.huggingface._batches import Batches, Inputs, before_batching
from raydata_feed.huggingface._collating import Collate, fields_before_teacher
from raydata_feed.huggingface._evaluation import Evaluation
from raydata_feed.huggingface._weighting import weighted_loss, without_labels
from raydata_feed.loading.loader import Loader

_log = logging.getLogger("raydata_feed")
_KEY = "raydata_feed"
"""Under this name the loader's state lies among the callbacks' in `trainer_state.json`."""


class FeedTrainer(Trainer):  # type: ignore[misc]
    """It comes before the user's class, to which it leaves every data set that is no feed."""

    same_feed = allow_changes = False
    feed_loader: Loader | None = None
    _feed_batches: Batches | None = None
    _kept_batches: list[Batches] | None = None
    """During training, these evaluation feeds keep their readers."""
    _saved_position: Any = None

    def _held_out(self) -> list[Any]:
        held_out = self.eval_dataset
        return list(held_out.values()) if isinstance(held_out, dict) else [held_out]

    def _validate_args(self) -> None:
        for dataset in (self.train_dataset, *self._held_out()):
            refuse_loader(dataset)
        # A feed's length is checked when training starts, since it follows from the batch size.
        train_dataset = None if isinstance(self.train_dataset, Feed) else self.train_dataset
        with _replaced(self, train_dataset=train_dataset):
            super()._validate_args()

    def get_train_dataloader(self) -> Any:
        if not isinstance(feed := self.train_dataset, Feed):
            return super().get_train_dataloader()
        if self.args.train_sampling_strategy != "sequential":
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            feed = _shuffled(feed, seed)
        passes, drop_last = self.args.gradient_accumulation_steps, self.args.dataloader_drop_last
        return self._batches_of(feed, self._train_batch_size, passes, drop_last)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        feed = self.eval_dataset if eval_dataset is None else eval_dataset
        feed = self.eval_dataset[feed] if isinstance(feed, str) else feed
        if not isinstance(feed, Feed):
            return super().get_eval_dataloader(refuse_loader(eval_dataset))
        if self._kept_batches is None or not any(each is feed for each in self._held_out()):
            return self._batches_of(feed, self.args.eval_batch_size)
        if not any(batches.feed is feed for batches in self._kept_batches):
            self._kept_batches.append(self._batches_of(feed, self.args.eval_batch_size))
        return next(batches for batches in self._kept_batches if batches.feed is feed)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Feed):
            return super().get_test_dataloader(refuse_loader(test_dataset))
        return self._batches_of(test_dataset, self.args.eval_batch_size)

    def _batches_of(
        self, feed: Feed, size: int, passes: int = 1, drop_last: bool = False
    ) -> Batches:
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise ArgumentError(
                "with_feeds supports neither context nor sequence parallelism; use a loop of your "
                "own, with feed.loader(group=) of the data parallel ranks"
            )
        self._set_signature_columns_if_needed()
        collate = Collate(
            self.data_collator,
            frozenset(self._signature_columns),
            self.args.remove_unused_columns,
            feed._recipe.has_packed_rows,
            fields_before_teacher(feed._recipe),
            "position_ids" in inspect.signature(self._bare_model().forward).parameters,
            self._mask_fields(),
        )
        replicas = self.get_tp_size()
        return Batches(
            feed,
            collate,
            self.args,
            size=size,
            passes=passes,
            replicas=replicas,
            drop_last=drop_last,
        )

    def _bare_model(self) -> Any:
        """Return the model without the wrappers of DDP, FSDP, `torch.compile` and PEFT."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _mask_fields(self) -> tuple[str, ...]:
        """Return the names of the fields that mark the tokens to learn, if a feed has them."""
        return ()

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._kept_batches = []
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            for batches in (self._feed_batches, *self._kept_batches):
                if batches is not None:
                    batches.loader.close()
            self._feed_batches = self._kept_batches = None
            self.remove_callback(_Progress)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, Batches):
            return super().set_initial_training_values(args, dataloader)
        self._feed_batches, self.feed_loader = dataloader, dataloader.loader
        passes, rows = args.gradient_accumulation_steps, dataloader.feed.num_rows
        epochs, steps = sys.maxsize, args.max_steps
        if steps <= 0:
            epochs = math.ceil(args.num_train_epochs)
            steps = sum(
                math.ceil(min(args.num_train_epochs - epoch, 1) * self._optimizer_steps(epoch))
                for epoch in range(epochs)
            )
        step_rows = self.get_total_train_batch_size(args)
        if batching := dataloader.feed._recipe.batching:
            step_rows = batching.size * passes
        samples = (
            rows * args.num_train_epochs if rows and args.max_steps <= 0 else steps * step_rows
        )
        return epochs, steps + 1, rows or samples, samples, step_rows, (steps + 1) * passes, steps

    def _optimizer_steps(self, epoch: int) -> int:
        assert self._feed_batches is not None
        if (steps := self._feed_batches.steps_in(epoch)) is None:
            raise ArgumentError(
                f"only reading {self._feed_batches.feed!r} can tell how many steps an epoch has, "
                "and the learning rate's schedule needs their number; set max_steps"
            )
        passes: int = self.args.gradient_accumulation_steps
        return math.ceil(steps * self._feed_batches.passes / passes)

    def _load_callback_state(self) -> None:
        self._saved_position = self.state.stateful_callbacks.pop(_KEY, None)
        super()._load_callback_state()

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        self._saved_position = None
        start = super()._init_training_state(*arguments, **options)
        if self._feed_batches is None:
            return start
        loader = self._feed_batches.loader
        if self.state.global_step or self._saved_position:
            self._restore(loader, self._saved_position)
        if self.args.max_steps > 0 and self._feed_batches.has_equal_epochs:
            self.state.num_train_epochs = -(-self.args.max_steps // (self._optimizer_steps(0) or 1))
        progress = _Progress(self._feed_batches)
        progress.record(self.state)
        # It comes first, since another callback may save a checkpoint.
        self.callback_handler.callbacks.insert(0, progress)
        # Of the passes that are done, the loop needs to know only whether there are any.
        return loader.epoch, self.args.gradient_accumulation_steps * bool(loader.step)

    def _restore(self, loader: Loader, saved: Any) -> None:
        anew = "ignore_data_skip=True goes on from the start of an epoch"
        if self.args.ignore_data_skip:
            loader.set_epoch(saved["epoch"] if saved else int(self.state.epoch or 0))
        elif saved is None:
            raise StateError(f"the checkpoint is of a run with no feed, so has no position; {anew}")
        else:
            try:
                loader.load_state_dict(
                    saved, same_feed=self.same_feed, allow_changes=self.allow_changes
                )
            except StateError as error:
                error.add_note(
                    "In a Trainer, the batch's size is the batch size of a device, times the "
                    "accumulation steps, times the processes. trainer.same_feed = True and "
                    f"trainer.allow_changes = True pass those arguments, and {anew}."
                )
                raise

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._feed_batches is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.state.global_step >= self.state.max_steps:  # A finished run has been resumed.
            self.control.should_training_stop = True
            return [], None
        samples, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.control.should_epoch_stop |= not samples
        rows = sum({each.info.step: each.info.global_rows for each in samples}.values())
        for each in samples:
            # The loop divides each mean loss by the number of passes.
            each.weight = each.info.loss_scale * each.info.global_rows / rows * len(samples)
        return samples, items

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if not any(isinstance(each, Inputs) and hasattr(each, "info") for each in batch_samples):
            return super()._get_num_items_in_batch(batch_samples, device)
        counted = [without_labels(each) if each.is_padding else each for each in batch_samples]
        items = super()._get_num_items_in_batch(counted, device)
        return items.clamp(min=1) if torch.is_tensor(items) else items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, Inputs):
            return super().training_step(model, inputs, num_items_in_batch)
        weighted = weighted_loss(self, self._bare_model(), inputs, num_items_in_batch)
        # An override would miss the `compute_loss` of a class that derives from this one.
        with _replaced(self, compute_loss=weighted):
            return super().training_step(model, inputs, num_items_in_batch)

    def _prepare_input(self, data: Any) -> Any:
        if isinstance(data, Ragged):
            return data.to(self.args.device)
        prepared = super()._prepare_input(data)
        if isinstance(data, Inputs) and hasattr(data, "teachers"):
            prepared.teachers, prepared.row_ids = data.teachers, data.row_ids
        return prepared

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        rest = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(dataloader, *rest)
        run = Evaluation(dataloader, self)
        try:
            # The last two make each rank's loss the mean over its own batch.
            with (
                _replaced(self, prediction_step=run.prediction_step, gather_function=run.gather),
                _replaced(self, get_tp_size=lambda: 1),
                _replaced(self.args, average_tokens_across_devices=False),
            ):
                output = super().evaluation_loop(run, *rest)
        finally:
            if dataloader not in (self._kept_batches or ()):
                dataloader.loader.close()
        if f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = run.mean_loss()
        return output._replace(num_samples=run.rows)


class _Progress(TrainerCallback):  # type: ignore[misc]
    """It keeps the loader's position in the trainer's state, as of the latest optimizer step.

    So the position is saved in one file with the step's number, and also a checkpoint that is made
    in the middle of a step, as on a signal, has the right one.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def record(self, state: Any) -> None:
        state.stateful_callbacks[_KEY] = self._batches.loader.state_dict()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._epoch = self._batches.loader.epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        loader = self._batches.loader
        # A fraction in the logs is not worth reading the files for.
        is_counted = self._batches.has_equal_epochs or args.max_steps <= 0
        steps = self._batches.steps_in(loader.epoch) if is_counted and loader.step else None
        state.epoch = loader.epoch + loader.step / (steps or math.inf)
        self.record(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if not control.should_training_stop:
            self._batches.set_epoch(self._epoch + 1)  # A callback may have cut the epoch short.
            state.epoch = float(self._epoch + 1)
            self.record(state)


def _shuffled(feed: Feed, seed: int) -> Feed:
    """Add a shuffle where the feed has none, as `Trainer` does for any data set but a stream."""
    family = feed._recipe.family()
    in_order = [part.source for part in family if not (part.parts or part.shuffle)]
    if streams := [source for source in in_order if source.is_sequential]:
        _log.warning(
            "%s can only be read in order, so Trainer does not shuffle the feed. Add shuffle() to "
            'it, or set train_sampling_strategy="sequential".',
            streams[0],
        )
    if streams or not in_order:
        return feed
    return before_batching(feed, lambda rows: rows.shuffle(seed))


def refuse_loader(dataset: Any) -> Any:
    if isinstance(dataset, Loader):
        raise ArgumentTypeError(
            "a Trainer takes the feed, and makes the loader itself; pass the feed"
        )
    return dataset


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object these attributes or methods for the length of a `with` block."""
    own = {name: value for name, value in vars(owner).items() if name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(own)
