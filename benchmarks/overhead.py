"""What the measuring behind `stats()` costs.

    python benchmarks/overhead.py [--rounds 40]

There is no reader, so that every clock costs the loop's own time. Epochs as they are take turns
with epochs that have no clocks, no count of padding and no tally of steps.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import workloads
from contenders import SMALL_WINDOW, start_ray
from measuring import judged

import raydata_feed as rf
from raydata_feed.loading.watch import TICK_SECONDS
from raydata_feed.plan.position import Position

MOST_SHARE = 0.02
WITHOUT_CLOCKS = {
    "raydata_feed.timing.Meter.timed": lambda *_: nullcontext(),
    "raydata_feed.loading.tally.Tally.timed": lambda *_: nullcontext(),
    "raydata_feed.engine.row_loop._clocked": lambda call, *_: call,
    "raydata_feed.engine.tasks.padding_in": lambda *_: (),
}


def seconds_of(steps: Iterable) -> float:
    began = time.perf_counter()
    for _ in steps:
        pass
    return time.perf_counter() - began


def costs(loader: rf.Loader, rounds: int) -> list[float]:
    def unmeasured(epoch: int) -> float:
        with ExitStack() as stack:
            for name, replacement in WITHOUT_CLOCKS.items():
                stack.enter_context(patch(name, replacement))
            return seconds_of(loader._reading.epoch(Position(epoch), False))

    seconds_of(loader)
    return [seconds_of(loader) / unmeasured(epoch) - 1 for epoch in range(rounds)]


def feeds(folder: Path) -> dict[str, rf.Feed]:
    workloads.write_files("dense", folder)
    (x, y), (ids, offsets, labels) = workloads.dense(), workloads.tokens()
    dense, shards = rf.from_arrays({"x": x, "y": y}), rf.read_recordio(folder / "dense shards")
    doubled = dense.take(50_000).map(lambda row: {"x": row["x"] * 2})
    return {
        "dense, memory": dense.shuffle().batch(256),
        "dense, shards": shards.shuffle(window_bytes=SMALL_WINDOW).batch(256),
        "tokens": rf.from_arrays({"x": rf.Ragged(ids, offsets), "y": labels}).shuffle().batch(64),
        "Two cheap `map`s": doubled.map(dict).shuffle().batch(256),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    print("| Feed | Cost of measuring, median | Quartiles |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, feed in feeds(Path(folder)).items():
            with feed.loader(0, framework="torch") as loader:
                low, cost, high = statistics.quantiles(costs(loader, rounds))
            print(
                f"| {name} | {judged(f'{cost:.1%}', cost < MOST_SHARE)} | {low:.1%}, {high:.1%} |"
            )
    start_ray()
    from raydata_feed.runtime.metrics import Metrics

    metrics = Metrics(loader._tags)
    seconds = timeit.timeit(lambda: metrics.publish(loader._reading.figures()), number=200) / 200
    print(f"\nRay's metrics take {seconds * 1e3:.2f} ms every {TICK_SECONDS:.0f} seconds.")


if __name__ == "__main__":
    main()
