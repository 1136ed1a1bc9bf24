"""Pre-train a tiny language model while steering its data, with no token repeated or lost.

    python examples/steer_pretraining.py

The run has five stages. Each makes new loaders from the checkpoint of the stage before, as a
restarted job would. One process plays all ranks in turn, so that the example needs no launcher.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import raydata_feed as rf

SOURCES = "web", "code", "books", "crawl"
DOCUMENTS, LENGTH, VOCABULARY = 4000, 32, 64


class Stage(NamedTuple):
    title: str
    weights: dict[str, int]
    batch_size: int = 16
    ranks: int = 2
    skip: int = 0
    steps: int = 40


STAGES = [
    Stage("Start", {"web": 6, "code": 3, "books": 1}),
    Stage("Raise the weight of code", {"web": 4, "code": 5, "books": 1}),
    Stage("Add a fresh crawl", WEIGHTS := {"web": 3, "code": 3, "books": 1, "crawl": 3}),
    Stage("Double the batch", WEIGHTS, 32),
    Stage("Skip a loss spike, on 3 ranks", WEIGHTS, 32, ranks=3, skip=10),
]


def write_sources(folder: Path) -> None:
    """Write each source's documents. Every token is a number that no other token has."""
    for number, name in enumerate(SOURCES):
        lengths = np.random.default_rng(number).integers(4, 80, DOCUMENTS)
        tokens = 1 + number * 10**6 + np.arange(lengths.sum())
        documents = rf.from_arrays({"ids": np.split(tokens, lengths.cumsum()[:-1])})
        documents.write_parquet(folder / name, num_workers=0)


def feed_of(folder: Path, stage: Stage) -> rf.Feed:
    """With `whole=False` no row has padding, so shares of rows are shares of tokens."""
    feeds = {
        name: rf.read_parquet(folder / name).pack("ids", LENGTH, whole=False)
        for name in stage.weights
    }
    return rf.mix(feeds, stage.weights, rows=1_000_000).shuffle(0).batch(stage.batch_size)


def loss_of(model: torch.nn.Module, batch: rf.Batch) -> torch.Tensor:
    words, mask = batch["ids"] % VOCABULARY, batch["loss_mask"][:, :-1]
    loss = torch.nn.functional.cross_entropy(model(words[:, :-1])[mask], words[:, 1:][mask])
    return loss * batch.loss_scale


def train(folder: Path, see: Callable[[Stage, rf.Batch], None] = lambda *_: None) -> list[str]:
    """Run all stages, and return the checkpoint of each. It calls `see` with every batch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY))
    optimizer, checkpoints = torch.optim.Adam(model.parameters(), lr=0.003), []
    for stage in STAGES:
        feed = feed_of(folder, stage)
        with ExitStack() as stack:
            loaders = [
                stack.enter_context(
                    feed.loader(0, framework="torch", rank=n, world_size=stage.ranks)
                )
                for n in range(stage.ranks)
            ]
            for loader in loaders:
                if checkpoints:
                    loader.load_state_dict(json.loads(checkpoints[-1]), allow_changes=True)
                loader.skip(stage.skip)
            for _, *batches in zip(range(stage.steps), *loaders, strict=False):
                optimizer.zero_grad()
                loss = sum(loss_of(model, batch) for batch in batches) / stage.ranks
                loss.backward()
                optimizer.step()
                for batch in batches:
                    see(stage, batch)
            checkpoints.append(json.dumps(loaders[0].state_dict()))
            print(f"{stage.title}: step {loaders[0].step}, loss {loss.item():.2f}")
            for name, own in loaders[0].stats(show=False)["feeds"].items():
                print(f"  {name:<6}{own['tokens']:>8,} tokens, {own['passes']:.2f} passes")
    return checkpoints


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_sources(Path(temporary))
        train(Path(temporary))
