"""Train a sentiment classifier on SST-2, from batches that Ray readers make.

    python examples/sst2.py TRAIN.tsv DEV.tsv

Both files are TSV with the columns `text` and `label`. GLUE's own call the first `sentence`, so
pass `--text sentence` for them.
"""

import argparse
import zlib
from itertools import pairwise

import torch
from torch import nn

import raydata_feed as rf

BUCKETS = 2**18


def hash_words(batch: rf.Batch, field: str) -> dict:
    """Each text as the ids of its words and word pairs. This runs in the readers."""
    ids, offsets = [], [0]
    for text in batch[field]:
        words = text.split()
        grams = words + [f"{first} {second}" for first, second in pairwise(words)]
        ids += [zlib.crc32(gram.encode()) % BUCKETS for gram in grams]
        offsets.append(len(ids))
    return {"ids": rf.Ragged(ids, offsets), "label": batch["label"]}


def logits_of(model: nn.EmbeddingBag, batch: rf.Batch) -> torch.Tensor:
    return model(batch["ids"].values, batch["ids"].offsets[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("--text", default="text", help="the column that holds the text")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args()

    def encoded(path: str) -> rf.Feed:
        return rf.read_csv(path).map_batches(lambda batch: hash_words(batch, args.text))

    model = nn.EmbeddingBag(BUCKETS, 2, mode="sum", sparse=True, include_last_offset=True)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    train = encoded(args.train).shuffle(seed=0).batch(64)
    dev = encoded(args.dev).batch(256)
    with (
        train.loader(args.num_workers, framework="torch") as train_loader,
        dev.loader(min(args.num_workers, 1), framework="torch") as dev_loader,
    ):
        for epoch in range(args.epochs):
            for batch in train_loader:
                loss = nn.functional.cross_entropy(logits_of(model, batch), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            right = rows = 0
            with torch.no_grad():
                for batch in dev_loader:
                    right += int((logits_of(model, batch).argmax(1) == batch["label"]).sum())
                    rows += batch.num_rows
            print(f"epoch {epoch}: dev accuracy {right / rows:.1%} on {rows} rows")


if __name__ == "__main__":
    main()
