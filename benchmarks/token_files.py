"""`read_tokens` beside a tuned DataLoader over `np.memmap`, and the memory that a memmap costs.

    python benchmarks/token_files.py [--rounds 3] [--megabytes 650]

The file has uint16 tokens and lies in the page cache. A batch is 32 shuffled windows of 2,048, as
one int32 tensor. The ways take turns, each in a fresh process, and after a first epoch whole epochs
are timed for two seconds. Ways with worker processes run once. LitData takes part if installed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from measuring import in_fresh_process, judged

import raydata_feed as rf

ROWS, LENGTH, VOCABULARY = 32, 2048, 50_257
TUNED, LITDATA, OURS = "Tuned DataLoader", "LitData's `TokensLoader`", "`read_tokens`"
MEMMAP_SHAPE = 250_000, 1000


class WholeBatches:
    """It fetches a batch with one NumPy index, and so has no loop over rows."""

    def __init__(self, path: Path) -> None:
        self.windows = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, LENGTH)

    def __getitem__(self, picked: np.ndarray) -> np.ndarray:
        return self.windows.take(picked, 0).astype(np.int32)


class ShuffledBatches:
    def __init__(self, rows: int) -> None:
        self.rows, self.rng = rows, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(self.rows).reshape(-1, ROWS))


def tuned(folder: Path, workers: int):
    from torch.utils.data import DataLoader

    data = WholeBatches(folder / "tokens.bin")
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(data, None, sampler=ShuffledBatches(len(data.windows)), **options)
    return loader.__iter__


def litdata_loader(folder: Path, workers: int):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    data = litdata.StreamingDataset(
        str(folder / "litdata"), item_loader=litdata.TokensLoader(LENGTH), shuffle=True
    )
    loader = litdata.StreamingDataLoader(data, batch_size=ROWS, num_workers=workers)
    return lambda: (batch.int() for batch in loader)


def ours(folder: Path, workers: int):
    feed = rf.read_tokens(folder / "tokens.bin", LENGTH, "uint16").shuffle().batch(ROWS)
    loader = feed.loader(workers, framework="torch")
    return lambda: (batch["ids"] for batch in loader)


WAYS = {
    TUNED: partial(tuned, workers=0),
    f"{TUNED}, 2 workers": partial(tuned, workers=2),
    LITDATA: partial(litdata_loader, workers=0),
    OURS: partial(ours, workers=0),
    f"{OURS}, 2 readers": partial(ours, workers=2),
}


def measure_speed(way: str, folder: Path) -> dict:
    import torch

    torch.set_num_threads(1)  # More threads only slow the peers' small copies down.
    epoch = WAYS[way](folder)
    first = sum(batch.numel() for batch in epoch())
    assert 0.99 < 2 * first / (folder / "tokens.bin").stat().st_size <= 1
    began, tokens = time.perf_counter(), 0
    while time.perf_counter() - began < 2:
        for batch in epoch():
            tokens += batch.numel()
            batch.view(-1)[0].item()
    return {"rate": tokens / (time.perf_counter() - began)}


class Rows:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: int) -> dict:
        return {"x": self.array[row]}


HOLDERS = {
    "`from_arrays`": lambda array: rf.from_arrays({"x": array}),
    "`from_items`, inside a data set": lambda array: rf.from_items(Rows(array)),
}


def measure_memory(holder: str, path: Path) -> dict:
    """Return the most memory that all processes hold beside the file's own cached pages."""
    array = np.memmap(path, np.float32, "r").reshape(-1, MEMMAP_SHAPE[1])
    peak, process = 0, psutil.Process()
    with HOLDERS[holder](array).shuffle().batch(256).loader(2) as loader:
        for step, _ in zip(range(300), loader, strict=False):
            if step % 100 == 99:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(map(own_memory, family)))
    return {"bytes": peak}


def own_memory(process: psutil.Process) -> int:
    """The process's share of anonymous and shared memory, which holds Ray's object store."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(x.split()[1]) for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem")))


def write_tokens(folder: Path, megabytes: int, for_litdata: bool) -> None:
    count = megabytes * 10**6 // (2 * ROWS * LENGTH) * ROWS * LENGTH
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, count, np.uint16)
    tokens.tofile(folder / "tokens.bin")
    if for_litdata:
        from litdata import TokensLoader
        from litdata.streaming import Cache

        (folder / "litdata").mkdir()
        cache = Cache(str(folder / "litdata"), chunk_bytes="64MB", item_loader=TokensLoader())
        for number, document in enumerate(tokens.reshape(-1, ROWS * LENGTH)):
            cache[number] = document
        cache.done()
        cache.merge()


def report_speed(folder: Path, rounds: int, megabytes: int) -> None:
    has_litdata = importlib.util.find_spec("litdata") is not None
    write_tokens(folder, megabytes, has_litdata)
    runs = {way: [] for way in WAYS if has_litdata or way != LITDATA}
    for turn in range(rounds):
        for way, rates in runs.items():
            if not turn or way in (TUNED, LITDATA, OURS):
                rates.append(in_fresh_process(__file__, "speed", way, folder)["rate"] / 1e6)
    medians = {way: statistics.median(rates) for way, rates in runs.items()}
    best = max(rate for way, rate in medians.items() if way.startswith(TUNED))
    heads = ["Windows of tokens", "M tokens/s", "lowest, highest", "Of the best DataLoader"]
    heads += ["Of LitData"] * has_litdata
    print("|", " | ".join(heads), "|\n|---|" + "--:|" * (len(heads) - 1))
    for way, rate in medians.items():
        cells = [way, f"{rate:,.0f}", f"{min(runs[way]):,.0f}, {max(runs[way]):,.0f}"]
        cells.append(f"{rate / best:.2f}")
        if has_litdata:
            ratio = rate / medians[LITDATA]
            cells.append(judged(f"{ratio:.2f}", way != OURS or ratio >= 2))
        print("|", " | ".join(cells), "|", flush=True)


def report_memory(folder: Path) -> None:
    path = folder / "rows.bin"
    with path.open("wb") as file:
        for _ in range(MEMMAP_SHAPE[0] // 1000):
            np.ones((1000, MEMMAP_SHAPE[1]), np.float32).tofile(file)
    (small := folder / "few rows.bin").write_bytes(bytes(4 * MEMMAP_SHAPE[1] * 76_800))
    print("\n| A memmap of 1 GB, with 2 readers | MB in all processes | More than for 0.3 GB |")
    print("|---|--:|--:|")
    for holder in HOLDERS:
        large, base = (
            in_fresh_process(__file__, "memory", holder, each)["bytes"] / 1e6
            for each in (path, small)
        )
        more = judged(f"{large - base:,.0f}", large - base < 350)
        print(f"| {holder} | {large:,.0f} | {more} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=650)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report_speed(Path(folder), args.rounds, args.megabytes)
    with tempfile.TemporaryDirectory() as folder:
        report_memory(Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure = {"speed": measure_speed, "memory": measure_memory}[sys.argv[2]]
        print(json.dumps(measure(sys.argv[3], Path(sys.argv[4]))))
    else:
        main()
