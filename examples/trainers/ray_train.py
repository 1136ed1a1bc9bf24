"""The same feed under Ray Train: the driver serves it, and each of Train's workers connects.

    python examples/trainers/ray_train.py FOLDER

It needs ray[train]. FOLDER gets Train's checkpoints, from which a restarted worker goes on.
"""

import argparse
import tempfile
from pathlib import Path

import ray
import task
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model

import raydata_feed as rf

RANKS = 2


def work(config: dict) -> None:
    loader = rf.connect("digits", framework="torch")  # The rank is torch.distributed's.
    validation = config["held_out"].loader(0, framework="torch")
    model = task.make_model()
    parts = {"model": model, "optimizer": task.make_optimizer(model), "loader": loader}
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt")).items():
                parts[name].load_state_dict(state)

    parallel = prepare_model(model)
    with loader:
        for _ in range(loader.epoch, config["epochs"]):
            for batch in loader:
                parts["optimizer"].zero_grad()
                task.loss_of(parallel, batch, batch.loss_scale).backward()
                parts["optimizer"].step()
            metrics = {"validation": task.validate(model, validation)}
            with tempfile.TemporaryDirectory() as folder:
                torch.save({n: p.state_dict() for n, p in parts.items()}, Path(folder, "state.pt"))
                saved = train.Checkpoint.from_directory(folder)
                train.report(metrics, saved if loader.rank == 0 else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--readers", type=int, default=2)
    args = parser.parse_args()

    ray.init()  # Train needs Ray's dashboard, which an embedded cluster lacks.
    ray.cloudpickle.register_pickle_by_value(task)  # Train's workers may lack the file.
    training, held_out = task.feeds()
    # With reader_cpus=0 the readers leave all CPUs to Train, which reserves one for each worker.
    with training.serve("digits", RANKS, args.readers, reader_cpus=0):
        result = TorchTrainer(
            work,
            train_loop_config={"held_out": held_out, "epochs": args.epochs},
            scaling_config=train.ScalingConfig(num_workers=RANKS),
            run_config=train.RunConfig(
                storage_path=str(args.folder.absolute()),
                failure_config=train.FailureConfig(max_failures=1),
            ),
        ).fit()
    print(f"epoch {args.epochs - 1}: {result.metrics['validation']}")
    print(f"checkpoint: {result.checkpoint.path}")


if __name__ == "__main__":
    main()
