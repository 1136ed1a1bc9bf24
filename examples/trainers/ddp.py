"""DDP under torchrun. The ranks share one embedded Ray cluster, one pool and one teacher.

    torchrun --nproc-per-node 2 examples/trainers/ddp.py CHECKPOINT --crash-at 40
    torchrun --nproc-per-node 1 examples/trainers/ddp.py CHECKPOINT

The second command goes on from the checkpoint, and ends with the weights of an unbroken run.
"""

import argparse
import os
import signal
from pathlib import Path

import task
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

SAVE_EVERY = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--crash-at", type=int, help="the step at which rank 0 kills itself")
    args = parser.parse_args()

    distributed.init_process_group("gloo")
    training, held_out = task.feeds()
    loader = training.loader(args.readers, framework="torch", shared=True)
    validation = held_out.loader(0, framework="torch")
    model = task.make_model()
    parts = {"model": model, "optimizer": task.make_optimizer(model), "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)
        print(f"resuming in epoch {loader.epoch}, after {loader.step} steps")

    parallel, is_first = DistributedDataParallel(model), distributed.get_rank() == 0
    with loader:
        for epoch in range(loader.epoch, args.epochs):
            for batch in loader:
                parts["optimizer"].zero_grad()
                task.loss_of(parallel, batch, batch.loss_scale).backward()
                parts["optimizer"].step()
                if is_first and (loader.step % SAVE_EVERY == 0 or loader.step == len(loader)):
                    save(parts, args.checkpoint)
                if is_first and epoch * len(loader) + loader.step == args.crash_at:
                    os.kill(os.getpid(), signal.SIGKILL)
            result = task.validate(model, validation)
            if is_first:
                print(f"epoch {epoch}: {result}", flush=True)
    distributed.destroy_process_group()


def save(parts: dict, path: Path) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(path)


if __name__ == "__main__":
    main()
