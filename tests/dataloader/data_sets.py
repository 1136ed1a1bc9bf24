"""Data sets in the styles that people write for torch's loader."""

import os
import random
import signal
from collections import namedtuple
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

Point = namedtuple("Point", ["x", "y"])

SAMPLES = {
    "tuples": lambda i: (torch.full((2, 3), float(i)).T, i % 3),
    "nested": lambda i: {"a": {"b": np.arange(3) + i, "c": [i, i / 2]}, "name": f"row {i}"},
    "named": lambda i: Point(np.float32(i), torch.tensor(i, dtype=torch.bfloat16)),
    "large": lambda i: np.full((200, 200), i, np.int16),
    "detection": lambda i: (torch.ones(3, i % 4 + 1), {"boxes": torch.ones(i % 3, 4), "id": i}),
    "images": lambda i: (Image.new("RGB", (i % 3 + 1, 2), (i, 0, 0)), None),
}
UNSTACKABLE = ("detection", "images")


def transposed(samples):
    return tuple(zip(*samples, strict=True))


def plain(value):
    """Return a value that `==` can compare, with all types in it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        array = value.double().numpy() if isinstance(value, torch.Tensor) else value
        return type(value), str(value.dtype), array.shape, hash(array.tobytes())
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    return type(value), value


def draws():
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


class Rows:
    def __init__(self, rows, kind="tuples"):
        self.rows, self.kind = rows, kind

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return SAMPLES[self.kind](int(index))


class InBulk(Rows):
    def __getitems__(self, indices):
        return [(int(index), len(indices)) for index in indices]


class Augmented(Rows):
    def __getitem__(self, index):
        return index, draws()


class Stream(IterableDataset):
    """Worker 0 has a third of the rows, and worker 1 the rest."""

    def __init__(self, rows, kind="tuples"):
        self.rows, self.kind = rows, kind

    def __iter__(self):
        info = get_worker_info()
        for row in range(self.rows):
            if info is None or info.id == bool(row % 3):
                yield self.sample(row)

    def sample(self, row):
        return SAMPLES[self.kind](row)


class AugmentedStream(Stream):
    def sample(self, row):
        return row, draws()


class KillOnce:
    """A `collate_fn` that kills the worker which first meets that row."""

    def __init__(self, row, mark):
        self.row, self.mark = row, mark

    def __call__(self, samples):
        if any(row == self.row for row, _ in samples) and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.utils.data.default_collate(samples)
