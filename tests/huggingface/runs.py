"""Runs that must end alike on any number of processes. As a script, it is one rank of two."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

import raydata_feed as rf
from tests.huggingface import tiny

FeedTrainer = rf.huggingface.with_feeds(Trainer)
IDS = tiny.documents(13)
"""With 12 rows in a step, the last has one, so the second rank gets a padding row."""


def regression(folder, options):
    args = tiny.arguments(folder, include_for_metrics=["loss"], **options)
    return FeedTrainer(tiny.Regression(), args), tiny.points(13).filter(bool)


def budget(folder, options):
    args = tiny.arguments(folder, **options | {"gradient_accumulation_steps": 2})
    return FeedTrainer(tiny.Regression(), args), tiny.points(13).batch(budget=20, weight="n")


def classifier(folder, options):
    args = tiny.arguments(folder, **options)
    feed = rf.from_arrays({"input_ids": IDS, "label": np.arange(13, dtype="int8") % 2})
    return FeedTrainer(tiny.bert(), args, processing_class=tiny.tokenizer()), feed


def packed(folder, options):
    feed = rf.from_arrays({"ids": tiny.documents(37)}).pack("ids", 16)
    return FeedTrainer(tiny.llama(), tiny.arguments(folder, **options)), feed


def translation(folder, options):
    generating = {"predict_with_generate": True, "generation_max_length": 10}
    args = tiny.arguments(folder, Seq2SeqTrainingArguments, **options | generating)
    collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), model := tiny.t5())
    trainer = rf.huggingface.with_feeds(Seq2SeqTrainer)(
        model, args, collator, processing_class=tiny.tokenizer()
    )
    return trainer, rf.from_arrays({"input_ids": IDS, "labels": tiny.documents(13, seed=1)})


RUNS = [regression, budget, classifier, packed, translation]


def outcome(run, folder, size, passes, resume=None):
    """Return the weights after five steps, and then the loss and predictions of each row."""
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": passes}
    options |= {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
    trainer, feed = run(folder / run.__name__, options | {"per_device_eval_batch_size": size})
    trainer.train_dataset = feed
    trainer.train(resume and str(resume / run.__name__ / "checkpoint-3"))
    predictions, labels, metrics = trainer.predict(feed)
    if run is translation:  # Rows that have ended are padded up to the longest of their batch.
        predictions, labels = predictions.clip(min=0), labels.clip(min=0)
    return trainer.model.state_dict(), predictions, labels, metrics["test_loss"]


def with_a_teacher(folder):
    """Return the processes that loaded the teacher, which both ranks' rows must have come from."""

    def load():
        return lambda batch: {
            "process": np.full(batch.num_rows, os.getpid()),
            "twice": batch["n"] * 2,
        }

    class Student(Trainer):
        def compute_loss(self, model, inputs, **others):
            assert torch.equal(inputs.pop("twice"), inputs["n"] * 2)
            processes.update(inputs.pop("process").tolist())
            return super().compute_loss(model, inputs, **others)

    processes, feed = set(), tiny.points(13).distill(rf.Teacher(load, ["n"], version=1))
    args = tiny.arguments(folder, per_device_train_batch_size=2, num_train_epochs=1)
    trainer = rf.huggingface.with_feeds(Student)(tiny.Regression(), args, None, feed)
    trainer.train()
    return processes, os.getpid()


def in_one_tensor_parallel_group(folder):
    class Replica(FeedTrainer):
        def get_tp_size(self):
            return 2

    args = tiny.arguments(folder, per_device_train_batch_size=4, num_train_epochs=1)
    trainer = Replica(tiny.Regression(), args, None, tiny.points(6))
    trainer.train()
    return trainer.model.seen, len(trainer.predict(tiny.points(6)).predictions)


def with_a_prepared_dataloader(folder, size):
    """Return the rows that all ranks have in each step of two epochs, or after the checkpoint."""
    accelerator, steps = Accelerator(cpu=True), []
    torch.manual_seed(accelerator.process_index + size)  # Each rank alone would draw another order.
    loader = accelerator.prepare(rf.DataLoader(range(11), size, shuffle=True))
    if folder.exists():
        accelerator.load_state(folder)
    for epoch in range(loader.state_dict()["epoch"], 2):
        for batch in loader:
            steps.append(accelerator.gather_for_metrics(batch).tolist())
            if (epoch, len(steps)) == (0, 1) and accelerator.num_processes > 1:
                accelerator.save_state(folder)
    return steps


def refuse_to_shard_twice(folder):
    feed = tiny.points(8).select(["x", "n", "label"]).batch(4)

    class Wrapped(IterableDataset):
        def __iter__(self):
            for batch in feed.loader(0):
                yield from ({name: batch[name][row] for name in batch} for row in range(2))

    args = tiny.arguments(folder, max_steps=1, accelerator_config={"dispatch_batches": False})
    with pytest.raises(rf.ArgumentError, match=r"sharded twice.*keeps only a part"):
        Trainer(tiny.Regression(), args, None, Wrapped()).train()
    accelerator = Accelerator(cpu=True)
    dispatched = accelerator.prepare(DataLoader(Wrapped()))
    if accelerator.is_main_process:  # The other rank would wait for this one's batch.
        with pytest.raises(rf.ArgumentError, match=r"sharded twice.*only rank 0's"):
            next(iter(dispatched))
    with pytest.raises(rf.ArgumentError, match="world_size is 1, but there are 2"):
        accelerator.prepare(feed.loader(0, world_size=1))
    optimizer = torch.optim.SGD(tiny.Regression().parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = accelerator.prepare(feed.loader(0))
    assert len(list(loader)) == 2
    accelerator.prepare(optimizer, scheduler)
    with pytest.raises(rf.ArgumentError, match="split_batches=True"):
        list(loader)
    own_seed = rf.DataLoader(range(4), shuffle=True, seed=accelerator.process_index)
    is_first = accelerator.is_main_process
    with nullcontext() if is_first else pytest.raises(rf.ArgumentError, match="one seed"):
        accelerator.prepare(own_seed)


if __name__ == "__main__":
    import accelerate_loop
    import sft

    folder = Path(sys.argv[1])
    results = {run.__name__: outcome(run, folder, 2, 3) for run in RUNS}
    results["teacher"] = with_a_teacher(folder)
    results["tensor parallel"] = in_one_tensor_parallel_group(folder)
    results["DataLoader"] = with_a_prepared_dataloader(folder / "DataLoader", 2)
    refuse_to_shard_twice(folder)
    accelerate_loop.main([str(folder / "accelerate"), "--readers=0", "--stop-at=30"])
    torch.save(results, folder / f"rank{os.environ['RANK']}.pt")
    sft.main([*sys.argv[2:], str(folder / "sft"), "--crash-at=5"])
