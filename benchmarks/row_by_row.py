"""The workloads as ordinary data sets, with `len` and `[i]`."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import workloads


class Rows:
    def __init__(self, workload: str, folder: Path) -> None:
        self.workload, self.y = workload, np.arange(workloads.ROWS[workload])
        if workload == "images":
            self.x = sorted(map(str, folder.glob("jpegs/*/*")))
        elif workload == "tokens":
            ids, offsets, self.y = workloads.tokens(len(self.y))
            self.x = [ids[start:stop] for start, stop in pairwise(offsets.tolist())]
        elif workload == "dense":
            self.x, self.y = workloads.dense(len(self.y))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple:
        if self.workload == "images":
            return workloads.crop_with_pillow(Path(self.x[index]).read_bytes()), self.y[index]
        if self.workload == "made pixels":
            return workloads.made_pixels(index), self.y[index]
        return self.x[index], self.y[index]


def stacked(workload: str, rows: list) -> tuple[np.ndarray, np.ndarray]:
    x, y = zip(*(map(dict.values, rows) if workload == "hub" else rows), strict=True)
    return workloads.pad(x) if workload in ("tokens", "hub") else np.array(x), np.array(y)


def tensors(arrays: tuple[np.ndarray, ...]) -> tuple:
    return tuple(map(torch.from_numpy, arrays))


def collated(workload: str, rows: list) -> tuple:
    return tensors(stacked(workload, rows))
