"""Train a classifier on a folder of images, and distil it into a smaller one.

    python examples/image_classifier.py photos/

The folder has a subfolder for each class. Its images are decoded and shrunk once, into shards. The
first network sees new crops in every epoch. The student sees one of a few fixed views of each
image, so its teacher scores each view once, and the cache answers from then on.
"""

import argparse
import tempfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import raydata_feed as rf


class Network(nn.Sequential):
    def __init__(self, width: int, classes: int) -> None:
        layers = []
        for given, made in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += [nn.Conv2d(given, made, 3, 2, 1), nn.GroupNorm(1, made), nn.ReLU()]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes)
        super().__init__(*layers, *head)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Batches stay uint8 until here, which is a quarter of the bytes to move."""
        return super().forward(images.permute(0, 3, 1, 2) / 127.5 - 1)


def one_view(steps: list, views: int, sample: dict, rng: np.random.Generator) -> dict:
    """Pick one of the image's views. Its crop and flip depend only on the file and that pick."""
    fixed = np.random.default_rng([zlib.crc32(sample["path"].encode()), rng.integers(views)])
    for step in steps:
        sample = step(sample, fixed)
    return sample


def fit(model: Network, feed: rf.Feed, loss_of, args: argparse.Namespace) -> dict:
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    with feed.batch(args.batch_size).loader(args.workers, framework="torch") as loader:
        for _ in range(args.epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss_of(model(batch["data"]), batch).backward()
                optimizer.step()
        return loader.stats(show=False)


@torch.no_grad()
def accuracy(model: Network, feed: rf.Feed, args: argparse.Namespace) -> float:
    with feed.batch(args.batch_size).loader(args.workers, framework="torch") as loader:
        right = [model(batch["data"]).argmax(1) == batch["label"] for batch in loader]
    return torch.cat(right).float().mean().item()


def main(args: argparse.Namespace, work: Path) -> None:
    torch.manual_seed(0)
    files = rf.read_files(args.folder, label=True, extensions=["jpg", "png", "webp"])
    shrunk = files.map(rf.image.decode("data", max_side=2 * args.size))
    shrunk.shuffle(full=True).write_recordio(work / "shards", num_workers=args.workers)
    training, held_out = rf.read_recordio(work / "shards").split([0.8, 0.2])
    held_out = held_out.map(rf.image.resize("data", args.size * 8 // 7))
    held_out = held_out.map(rf.image.center_crop("data", args.size))
    crop = rf.image.random_resized_crop("data", args.size, scale=(0.3, 1))
    flip = rf.image.random_flip("data")

    large = Network(32, len(files.label_names))
    augmented = training.shuffle(seed=0).random_map(crop).random_map(flip)
    fit(large, augmented, lambda out, batch: nn.functional.cross_entropy(out, batch["label"]), args)
    print(f"teacher: held-out accuracy {accuracy(large, held_out, args):.1%}")

    def load():
        return lambda batch: {"logits": large(batch["data"])}

    teacher = rf.Teacher(load, inputs=["data"], version="1", framework="torch")
    views = training.shuffle(seed=1).random_map(partial(one_view, [crop, flip], args.views))
    taught = views.distill(teacher, cache=work / "knowledge")
    small = Network(8, len(files.label_names))
    stats = fit(small, taught, partial(rf.losses.kl_loss, name="logits", temperature=2.0), args)
    print(f"student: held-out accuracy {accuracy(small, held_out, args):.1%}")
    print(
        f"{training.num_rows} images with {args.views} views each: the teacher scored "
        f"{stats['scored_rows']} rows, and the cache served {stats['cached_rows']}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="it has a subfolder of images for each class")
    parser.add_argument("--size", type=int, default=64, help="the side of a crop")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--views", type=int, default=4, help="the views of each image to cache")
    parser.add_argument("--workers", type=int, help="the readers; 0 uses no Ray")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
