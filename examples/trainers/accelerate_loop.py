"""A loop under Accelerate, whose checkpoints hold the loader's position.

    accelerate launch --num_processes 2 examples/trainers/accelerate_loop.py CHECKPOINT --stop-at 30
    python examples/trainers/accelerate_loop.py CHECKPOINT

The second command goes on from the checkpoint, and ends with the weights of an unbroken run.
"""

import argparse
from pathlib import Path

import task
import torch
from accelerate import Accelerator, DataLoaderConfiguration


def main(arguments: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--stop-at", type=int, help="the step after which it saves and stops")
    args = parser.parse_args(arguments)

    # A feed's batch is the global one, so a prepared scheduler must step once for each.
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))
    training, _ = task.feeds()
    loader = training.loader(
        args.readers, framework="torch", device=accelerator.device, shared=args.readers > 0
    )
    model = task.make_model()
    model, optimizer, loader = accelerator.prepare(model, task.make_optimizer(model), loader)
    if args.checkpoint.exists():
        accelerator.load_state(args.checkpoint)  # There are no batches to skip after this.

    with loader:
        for epoch in range(loader.epoch, args.epochs):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(task.loss_of(model, batch, batch.loss_scale))
                optimizer.step()
                if epoch * len(loader) + loader.step == args.stop_at:
                    accelerator.save_state(args.checkpoint)
                    return model
            accelerator.save_state(args.checkpoint)
    return model


if __name__ == "__main__":
    main()
