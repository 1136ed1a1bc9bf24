"""The seconds that a whole small program takes, from Python's start to its exit.

It trains a linear model for three epochs, on 10,000 dense rows in batches of 64. The programs take
turns, and those that start no Ray run twice in each round.
"""

import statistics
import subprocess
import sys
import time

from measuring import README, parser_of, print_table, with_spread

PROGRAM = """
import numpy as np, torch
rng = np.random.default_rng(0)
x, y = rng.random((10_000, 64), np.float32), rng.integers(0, 10, 10_000)
{loader}
weights = torch.zeros(64, 10, requires_grad=True)
for epoch in range(3):
    for batch in loader:
        inputs, labels = batch.values() if isinstance(batch, dict) else batch
        torch.nn.functional.cross_entropy(inputs @ weights, labels).backward()
        weights.data -= 0.1 * weights.grad
        weights.grad = None
"""
WHOLE_BATCHES = """
class Whole:
    def __getitem__(self, picked):
        return x.take(picked, 0), y[picked]
class Indices:
    def __iter__(self):
        return iter(np.array_split(rng.permutation(len(y)), 157))
loader = torch.utils.data.DataLoader(Whole(), None, sampler=Indices())
"""
A_FEED = """
import raydata_feed as rf
loader = rf.from_arrays(dict(x=x, y=y)){}.shuffle().batch(64).loader(framework="torch")
"""
ROW_BY_ROW = """
from {} import DataLoader
rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
loader = DataLoader(rows, 64, shuffle=True, num_workers=2, persistent_workers=True)
"""
TUNED, THREADS, READERS = "Tuned DataLoader", "Feed, on threads", "Feed with a `map`, on readers"
LOADERS = {
    TUNED: WHOLE_BATCHES,
    THREADS: A_FEED.format(""),
    READERS: A_FEED.format(".map(dict)"),
    "DataLoader, 2 workers": ROW_BY_ROW.format("torch.utils.data"),
    "`rf.DataLoader`, 2 workers": ROW_BY_ROW.format("raydata_feed"),
}


def seconds_of(loader: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", PROGRAM.format(loader=loader)], check=True)
    return time.perf_counter() - began


def main() -> None:
    runs = {name: [] for name in LOADERS}
    for name in [TUNED, THREADS, *LOADERS] * parser_of(__doc__).parse_args().rounds:
        runs[name].append(round(seconds_of(LOADERS[name]), 2))
    median = {name: statistics.median(own) for name, own in runs.items()}
    print_table(
        ["Loader", "Seconds", "Of the tuned DataLoader's time"],
        ([name, with_spread(runs[name]), f"{median[name] / median[TUNED]:.2f}"] for name in runs),
    )
    print(README)
    print(
        f"A whole small program takes {median[THREADS]:.2f} s with a feed, and "
        f"{median[TUNED]:.2f} s with the tuned DataLoader. If the feed needs readers, Ray must "
        f"start, and it takes {median[READERS]:.2f} s."
    )


if __name__ == "__main__":
    main()
