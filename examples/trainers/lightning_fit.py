"""The same feed under PyTorch Lightning, which keeps the loader's state in its checkpoints.

    python examples/trainers/lightning_fit.py FOLDER --steps 40
    python examples/trainers/lightning_fit.py FOLDER

The second command goes on in mid-epoch, and ends with the weights of an unbroken run.
"""

import argparse
from pathlib import Path

import lightning
import task
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import raydata_feed as rf


class Student(lightning.LightningModule):
    def __init__(self, feed: rf.Feed, readers: int) -> None:
        super().__init__()
        self.model, self.feed, self.readers = task.make_model(), feed, readers

    def train_dataloader(self) -> rf.Loader:
        return self.feed.loader(
            self.readers,
            framework="torch",
            shared=True,
            # On a GPU, DDP rebuilds each dict, which leaves a batch's attributes behind.
            collate=lambda batch: {**batch, "loss_scale": batch.loss_scale},
        )

    def training_step(self, batch: dict) -> torch.Tensor:
        return task.loss_of(self.model, batch, batch["loss_scale"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return task.make_optimizer(self.model)


def main(arguments: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=-1, help="stop after so many in all")
    parser.add_argument("--save-every", type=int, default=10, help="steps; 0 for each epoch's end")
    args = parser.parse_args(arguments)

    training, held_out = task.feeds()
    student = Student(training, args.readers)
    saving = ModelCheckpoint(
        args.folder,
        "latest",
        every_n_train_steps=args.save_every or None,
        enable_version_counter=False,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=args.ranks,
        max_epochs=args.epochs,
        max_steps=args.steps,
        logger=False,
        callbacks=[saving],
    )
    latest = args.folder / "latest.ckpt"
    trainer.fit(student, ckpt_path=latest if latest.exists() else None)
    result = task.validate(student.model, held_out.loader(0, framework="torch"))
    trainer.print(f"step {trainer.global_step}: {result}")
    return student.model


if __name__ == "__main__":
    main()
