"""The time to plan a change of a run with 100 feeds and a billion rows, and to skip steps in it.

    python benchmarks/steering.py

The feeds are sparse token files, which take no disk space. Each figure is the median of 3 runs.
"""

import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import raydata_feed as rf

FEEDS, ROWS, LENGTH, RUNS = 100, 10**9, 15, 3


def mixed(folder: Path, numbers: range, batch_size: int) -> rf.Feed:
    feeds = {f"f{n}": rf.read_tokens(folder / f"{n}.bin", LENGTH, "uint16") for n in numbers}
    weights = {name: 1 + (at + numbers.start) % 7 for at, name in enumerate(feeds)}
    return rf.mix(feeds, weights, ROWS).shuffle(0).batch(batch_size)


def measure(folder: Path) -> dict[str, float]:
    """Save a run half way through its epoch, and change all weights, a feed and the batch."""
    figures: dict[str, float] = {}

    def timed(name, call):
        start = time.perf_counter()
        result = call()
        figures[name] = time.perf_counter() - start
        return result

    with mixed(folder, range(FEEDS), 1024).loader(0) as loader:
        timed("skip 500,000 steps, s", lambda: loader.skip(500_000))
        next(iter(loader))
        state = timed("state_dict, s", loader.state_dict)
    feed = mixed(folder, range(1, FEEDS + 1), 2048)
    with timed("make the new loader, s", lambda: feed.loader(0)) as loader:
        timed("plan the change, s", lambda: loader.load_state_dict(state, allow_changes=True))
        timed("first batch after it, s", lambda: next(iter(loader)))
        figures["state after it, KB"] = len(json.dumps(loader.state_dict())) / 1e3
    return figures


def load_teacher():
    return lambda batch: {"logits": batch["n"] * 0.5}


def measure_schedule() -> float:
    """Return the seconds from closing one loader to the first batch of the next, with 2 readers."""
    teacher, seconds, state = rf.Teacher(load_teacher, ["n"], version="v1"), [], None
    feeds = {
        name: rf.from_arrays({"n": np.arange(10**5)}).shuffle(n) for n, name in enumerate("ab")
    }
    with teacher.start():
        start = time.perf_counter()
        for stage in range(RUNS + 1):
            feed = rf.mix(feeds, {"a": 1, "b": 1 + stage}).distill(teacher).batch(64 << stage)
            with feed.loader(2) as loader:
                if state:
                    loader.load_state_dict(state, allow_changes=True)
                next(iter(loader))
                seconds.append(time.perf_counter() - start)
                start, state = time.perf_counter(), loader.state_dict()
    return statistics.median(seconds[1:])


def main() -> None:
    logging.getLogger("raydata_feed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        for number in range(FEEDS + 1):
            with open(Path(temporary) / f"{number}.bin", "wb") as file:
                file.truncate(2 * (ROWS // FEEDS * (LENGTH + 1) + number))
        runs = [measure(Path(temporary)) for _ in range(RUNS)]
    for name in runs[0]:
        print(f"{name:<28}{statistics.median(run[name] for run in runs):8.3f}")
    print(f"{'a step of a schedule, s':<28}{measure_schedule():8.3f}")


if __name__ == "__main__":
    main()
