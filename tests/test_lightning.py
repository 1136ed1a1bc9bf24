"""Every checkpoint that Lightning can write resumes with the batches of an unbroken run."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import raydata_feed as rf

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::FutureWarning:lightning"
)

COUNTED = rf.from_arrays({"x": np.arange(12.0)}).shuffle()
SAVING = {
    "each step": {"every_n_train_steps": 1},
    "epoch's end": {"save_on_train_epoch_end": True},
    "validation's end": {"save_on_train_epoch_end": False},
}


class Recorder(lightning.LightningModule):
    def __init__(self, feed):
        super().__init__()
        self.weight, self.feed = torch.nn.Parameter(torch.ones(())), feed.batch(4)
        self.seen, self.validated = [], 0

    def train_dataloader(self):
        return self.feed.loader(0, framework="torch")

    val_dataloader = train_dataloader

    def training_step(self, batch):
        assert batch.row_ids.tolist() == batch["x"].tolist()
        self.seen.append((batch.epoch, batch.step, batch.row_ids.tolist()))
        return self.weight * batch["x"].mean()

    def validation_step(self, batch):
        self.validated += int(batch.valid.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(feed, options, saving=None, checkpoint=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=saving,
        enable_checkpointing=bool(saving),
        num_sanity_val_steps=0,
        **quiet,
        **options,
    )
    trainer.fit(module := Recorder(feed), ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("has_len", [False, True], ids=["no len", "len"])
@pytest.mark.parametrize(
    ("when", "options"),
    [
        ("each step", {"max_epochs": 3, "limit_val_batches": 0}),
        ("each step", {"max_epochs": 3}),
        ("each step", {"max_steps": 8}),
        ("each step", {"max_epochs": 3, "limit_train_batches": 2}),
        ("epoch's end", {"max_epochs": 3, "limit_val_batches": 0}),
        ("epoch's end", {"max_epochs": 3}),
        ("epoch's end", {"max_steps": 9, "limit_val_batches": 0}),
        ("epoch's end", {"max_steps": 9}),
        ("epoch's end", {"max_epochs": 3, "limit_train_batches": 2}),
        ("validation's end", {"max_epochs": 3}),
        ("validation's end", {"max_epochs": 3, "val_check_interval": 2}),
    ],
    ids=str,
)
def test_each_checkpoint_resumes_with_the_rest_of_the_run(tmp_path, has_len, when, options):
    feed = COUNTED if has_len else COUNTED.filter(len)
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVING[when])
    unbroken = fit(feed, options, saving).seen
    steps = options.get("limit_train_batches", 3)
    expected = [(epoch, step) for epoch in range(3) for step in range(steps)]
    assert [seen[:2] for seen in unbroken] == expected[: options.get("max_steps")]
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.iterdir()}
    assert len(checkpoints) >= 3
    for done, path in sorted(checkpoints.items()):
        assert fit(feed, options, checkpoint=path).seen == unbroken[done:], f"after {done} steps"


def test_validation_counts_each_row_of_a_feed_with_no_length_once():
    assert fit(COUNTED.filter(len), {"max_epochs": 2}).validated == 24
