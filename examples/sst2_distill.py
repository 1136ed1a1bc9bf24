"""Distil DistilBERT into a bag of words on SST-2, and compare it with learning from the labels.

    python examples/sst2_distill.py TRAIN.tsv DEV.tsv --cache sst2-cache

Both files are TSV with the columns `text` and `label`. With the teacher, the student sees no label.
It learns from the training texts, and from unlabelled ones that are spliced from pieces of those.
The teacher scores each text once, and all later epochs, seeds and runs read the cache.
"""

import argparse
import random
import statistics
import zlib

import torch
from torch import nn

import raydata_feed as rf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BUCKETS, TEMPERATURE, BATCH = 2**18, 3.0, 256
RATES = {"without": 0.1, "with": 0.35}
"""For each way, the best of five on the dev set."""


def spliced(texts: list[str], count: int) -> list[str]:
    """Made once, since the teacher would score those of a `random_map` anew in each epoch."""
    rng = random.Random(0)

    def piece() -> list[str]:
        words, size = rng.choice(texts).split(), rng.randint(3, 7)
        start = rng.randint(0, max(len(words) - size, 0))
        return words[start : start + size]

    return [" ".join(piece() + piece()) for _ in range(count)]


def encode(sample: dict) -> dict:
    """Words, and their first five letters as a rough stem."""
    words = sample["text"].split()
    features = words + [f"<{word[:5]}" for word in words if len(word) > 3]
    return {**sample, "ids": [zlib.crc32(feature.encode()) % BUCKETS for feature in features]}


def logits_of(student: nn.EmbeddingBag, batch: rf.Batch) -> torch.Tensor:
    ids = batch["ids"]
    return student(ids.values, ids.offsets[0]) / ids.lengths.clamp(min=1).sqrt()[:, None]


def train(feed: rf.Feed, dev: rf.Batch, epochs: int, rate: float, readers: int) -> list[float]:
    """The dev accuracy after each epoch."""
    student = nn.EmbeddingBag(BUCKETS, 2, mode="sum", include_last_offset=True)
    nn.init.zeros_(student.weight)
    optimizer, accuracies = torch.optim.Adagrad(student.parameters(), lr=rate), []
    with feed.map(encode).batch(BATCH).loader(readers, framework="torch") as loader:
        for _ in range(epochs):
            for batch in loader:
                logits = logits_of(student, batch)
                if "logits" in batch:
                    loss = rf.losses.kl_loss(logits, batch, "logits", temperature=TEMPERATURE)
                else:
                    loss = nn.functional.cross_entropy(logits, batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            accuracies.append(accuracy(logits_of(student, dev), dev))
    return accuracies


def accuracy(logits: torch.Tensor, batch: rf.Batch) -> float:
    return 100 * (logits.argmax(1) == batch["label"]).float().mean().item()


def whole(feed: rf.Feed) -> rf.Batch:
    return next(iter(feed.batch(10**9).loader(0, framework="torch")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("--cache", default="sst2-cache")
    parser.add_argument("--rows", type=int, default=10**9, help="use only the first of each file")
    parser.add_argument("--splices", type=int, default=2, help="for each training text")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--num-workers", type=int, default=1)
    args = parser.parse_args()

    rows, dev = (whole(rf.read_csv(path).take(args.rows)) for path in (args.train, args.dev))
    texts = rows["text"] + spliced(rows["text"], args.splices * rows.num_rows)
    labelled, unlabelled = rf.from_arrays(rows), rf.from_arrays({"text": texts})
    dev = whole(rf.from_arrays(dev).map(encode))
    results: dict[str, list[list[float]]] = {"without": [], "with": []}
    with rf.Teacher(rf.huggingface.classifier(MODEL), inputs=["text"], version=MODEL) as teacher:
        for seed in range(3):
            taught = unlabelled.shuffle(seed).distill(teacher, cache=args.cache)
            for way, feed in (("without", labelled.shuffle(seed)), ("with", taught)):
                results[way].append(train(feed, dev, args.epochs, RATES[way], args.num_workers))
                print(f"seed {seed}, {way} the teacher: {results[way][-1][-1]:.1f}%")
    last = {way: statistics.mean(run[-1] for run in runs) for way, runs in results.items()}
    for way, runs in results.items():
        best = statistics.mean(map(max, runs))
        print(f"{way} the teacher: dev accuracy {last[way]:.1f}%; at the best epoch {best:.1f}%")
    print(f"the teacher adds {last['with'] - last['without']:.1f} points")


if __name__ == "__main__":
    main()
