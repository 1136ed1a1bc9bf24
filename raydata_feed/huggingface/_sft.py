"""The methods of TRL's `SFTTrainer` that change when its data set is a feed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from datasets import Dataset

from raydata_feed.columns.types import sequence
from raydata_feed.errors import ArgumentError
from raydata_feed.feed import Feed
from raydata_feed.huggingface._batches import before_batching
from raydata_feed.huggingface._collating import fields_before_teacher, samples_of
from raydata_feed.huggingface._sft_rows import Tokenize
from raydata_feed.huggingface._trainer import FeedTrainer, refuse_loader

_TRAIN_DATASET = 3
"""This is the place of `train_dataset` among the arguments of `SFTTrainer`."""


class _StandIn(Dataset):  # type: ignore[misc]
    """`SFTTrainer` insists on a `Dataset`, and reads its first row to tell what kind it is."""

    cache_files = ()

    def __init__(self, feed: Feed) -> None:
        self.feed, self._sample = feed, _first_sample(feed)

    @property
    def column_names(self) -> list[str]:
        return list(self._sample)

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield self._sample


class SFTFeedTrainer(FeedTrainer):
    """It adds steps to a feed where `SFTTrainer` would tokenize and pack a whole data set."""

    train_dataset: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        def admitted(value: Any) -> Any:
            return _StandIn(value) if isinstance(value, Feed) else refuse_loader(value)

        super().__init__(
            *(admitted(v) if at == _TRAIN_DATASET else v for at, v in enumerate(arguments)),
            **{name: admitted(v) if name == "train_dataset" else v for name, v in options.items()},
        )
        if isinstance(self.train_dataset, _StandIn):  # Its preparation was skipped.
            self.train_dataset = self.train_dataset.feed

    def _mask_fields(self) -> tuple[str, ...]:
        return ("assistant_masks", *["completion_mask"] * bool(self.completion_only_loss))

    def _reject_skip_prepare_without_labels(self, datasets: Any, data_collator: Any) -> None:
        if self._skip_prepare_dataset:
            datasets = {n: _StandIn(d) if isinstance(d, Feed) else d for n, d in datasets.items()}
        super()._reject_skip_prepare_without_labels(datasets, data_collator)

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        if not isinstance(refuse_loader(dataset), Feed | _StandIn):
            rest = processing_class, args, packing, formatting_func, dataset_name
            return super()._prepare_dataset(dataset, *rest)
        stand_in = dataset if isinstance(dataset, _StandIn) else _StandIn(dataset)
        feed, names = stand_in.feed, stand_in.column_names
        if args.shuffle_dataset and not any(part.shuffle for part in feed._recipe.family()):
            feed = before_batching(feed, lambda rows: rows.shuffle(args.seed))
        if feed._recipe.has_packed_rows or "segment_ids" in names:
            return feed
        return before_batching(
            feed, lambda rows: self._prepared(rows, names, args, packing, formatting_func)
        )

    def _prepared(
        self, feed: Feed, names: list[str], args: Any, packing: bool, formatting_func: Any
    ) -> Feed:
        if packing and args.max_length is None:
            raise ArgumentError("packing=True needs max_length, which is the length of a row")
        if packing and "input_ids" in names:
            # With no function before `pack`, the feed may still know its length.
            if fields_before_teacher(feed._recipe) is None:
                wanted = "input_ids", "labels", *self._mask_fields()
                feed = feed.select([name for name in wanted if name in names])
        else:
            tokenize = Tokenize(
                self._tokenizer,
                self.chat_template,
                formatting_func,
                args.dataset_text_field,
                args.assistant_only_loss,
                self._mask_fields(),
                None if packing else args.max_length,
                args.truncation_mode == "keep_end",
                tuple(names) if packing or args.remove_unused_columns else (),
            )
            feed = feed.map(
                tokenize, schema=dict.fromkeys(["input_ids", "labels"], sequence("int32"))
            )
        if not packing:
            return feed
        return feed.pack(
            "input_ids", args.max_length, long="cut" if args.packing_strategy == "bfd" else "split"
        )


def _first_sample(feed: Feed) -> dict[str, Any]:
    """Return a row as it is before any teacher. Where that costs much, return a row of tokens."""
    recipe = feed._recipe
    if recipe.has_packed_rows or any(fields_before_teacher(p) is not None for p in recipe.parts):
        return {"input_ids": [0]}
    steps = tuple(takewhile(lambda step: step.mode != "remote", recipe.steps))
    plain = replace(recipe, steps=steps, limits=(), shuffle=None, batching=None, weigher=None)
    with (
        Feed(plain).batch(1).loader(0, framework="torch", world_size=1, prefetch_steps=1) as loader
    ):
        for batch in loader:
            return samples_of(batch)[0]
    raise ArgumentError(f"{feed!r} has no row")
