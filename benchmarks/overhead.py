"""What the measuring behind `stats()` costs.

    python benchmarks/overhead.py [--seconds 60]

There is no reader, so that every clock costs the loop's own time. Epochs as they are take turns
with epochs that have no clocks, no count of padding and no count of steps. Epochs are short,
so that the machine's speed changes little within a pair.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import workloads
from contenders import SMALL_WINDOW, start_ray
from measuring import judged

import raydata_feed as rf
from raydata_feed.loading.monitor import TICK_SECONDS

MOST_SHARE = 0.02
WITHOUT_CLOCKS = {
    "raydata_feed.primitives.timing.Meter.timed": lambda *_: nullcontext(),
    "raydata_feed.loading.stats.counters.LoaderStats.timed": lambda *_: nullcontext(),
    "raydata_feed.worker.row_loop._clocked": lambda call, *_: call,
    "raydata_feed.worker.tasks.padding_in": lambda *_: (),
}


def uncounted(loader: rf.Loader) -> Iterator:
    """`Loader.__iter__` for one whole epoch, less its clocks and counts."""
    iterator, start = loader._iterator, loader._position
    for value, last, position, _ in loader._begin(endless=False):
        loader.last, loader._position = last, position
        yield value
        if iterator != loader._iterator or not loader._is_begun or not loader._close.alive:
            return
    loader._end_epoch(start, endless=False)


def costs(loader: rf.Loader, use: Callable, seconds: float) -> list[float]:
    """Of pairs of epochs, in rising order."""

    def epoch(is_measured: bool) -> float:
        with ExitStack() as stack:
            for name, replacement in {} if is_measured else WITHOUT_CLOCKS.items():
                stack.enter_context(patch(name, replacement))
            began = time.perf_counter()
            for batch in loader if is_measured else uncounted(loader):
                use(batch)
            return time.perf_counter() - began

    epoch(is_measured=True)
    shares, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        took = {kind: epoch(kind) for kind in ((True, False), (False, True))[len(shares) % 2]}
        shares.append(took[True] / took[False] - 1)
    return sorted(shares)


def interval_of_median(ordered: list[float]) -> tuple[float, float]:
    """At 95%, by the sign test."""
    outside = max(int(len(ordered) / 2 - len(ordered) ** 0.5), 0)
    return ordered[outside], ordered[-1 - outside]


def feeds(folder: Path) -> dict[str, rf.Feed]:
    workloads.write_files("dense", folder)
    (x, y), (ids, offsets, labels) = workloads.dense(), workloads.tokens()
    dense, shards = rf.from_arrays({"x": x, "y": y}), rf.read_recordio(folder / "dense shards")
    doubled = dense.take(10_000).map(lambda row: {"x": row["x"] * 2})
    tokens = rf.from_arrays({"x": rf.Ragged(ids, offsets), "y": labels}).take(40_000)
    return {
        "dense, memory": dense.take(100_000).shuffle().batch(256),
        "dense, shards": shards.take(100_000).shuffle(window_bytes=SMALL_WINDOW // 4).batch(256),
        "tokens, padded": tokens.shuffle().batch(64),
        "tokens, left ragged": tokens.shuffle().batch(64),
        "Two cheap `map`s": doubled.map(dict).shuffle().batch(256),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="for each feed")
    seconds = parser.parse_args().seconds
    print("| Feed | Cost of measuring, median | Its 95% interval |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, feed in feeds(Path(folder)).items():
            use = (lambda batch: batch["x"].pad()) if "padded" in name else id
            with feed.loader(0, framework="torch") as loader:
                shares = costs(loader, use, seconds)
            cost, (low, high) = statistics.median(shares), interval_of_median(shares)
            print(
                f"| {name} | {judged(f'{cost:.1%}', cost < MOST_SHARE)} | {low:.1%}, {high:.1%} |"
            )
    start_ray()
    from raydata_feed.runtime.cluster.metrics import Metrics

    metrics = Metrics(loader._tags)
    seconds = (
        timeit.timeit(lambda: metrics.publish(loader._epoch_reader.figures()), number=200) / 200
    )
    print(f"\nRay's metrics take {seconds * 1e3:.2f} ms every {TICK_SECONDS:.0f} seconds.")


if __name__ == "__main__":
    main()
