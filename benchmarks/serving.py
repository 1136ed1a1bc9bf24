"""The rate at which one service would take a whole core, from its CPU time for each block.

Eight ranks read batches of 64 images from two readers, with default settings otherwise. Rows never
pass through the service, so its cost for a block does not depend on the rate that is reached here.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from unittest import mock

import numpy as np
import psutil
import workloads
from measuring import IS_SMALL, family, parser_of, print_table, with_spread

import raydata_feed as rf
from raydata_feed.runtime.sharing.connection import Connection

RANKS, READERS = 8, 2
BATCH, STORED_ROWS, FIRST_STEPS, SECONDS = (2, 64, 2, 0.5) if IS_SMALL else (64, 6144, 30, 3)


def service_seconds() -> float:
    """Return the CPU time of the latest service, since an earlier one may still be ending."""
    services = []
    for process in family(os.getpid()):
        with suppress(psutil.Error):
            if "ray::Service" in " ".join(process.cmdline()):
                services.append((process.create_time(), sum(process.cpu_times()[:2])))
    return max(services)[1]


def cost(steps: Iterator[tuple[rf.Batch, ...]]) -> tuple[float, float]:
    """Return the MB of a block, and the service's milliseconds for each."""
    fetch, blocks, size = Connection.fetch, 0, 0

    def counted(*arguments: object) -> object:
        nonlocal blocks
        blocks += 1
        return fetch(*arguments)

    with mock.patch.object(Connection, "fetch", counted):
        before, began = service_seconds(), time.perf_counter()
        while time.perf_counter() - began < SECONDS or blocks < 4 * RANKS:
            size += sum(batch["x"].nbytes for batch in next(steps))
        return size / blocks / 1e6, (service_seconds() - before) / blocks * 1e3


def row(title: str, rows: rf.Feed, rounds: int) -> list[str]:
    name = title.replace(" ", "-").replace("`", "")
    with rows.shuffle().batch(RANKS * BATCH).serve(name, RANKS, READERS):
        loaders = [rf.connect(name, rank) for rank in range(RANKS)]
        steps = zip(*(loader.cycle() for loader in loaders), strict=True)
        for _ in islice(steps, FIRST_STEPS):
            pass
        costs = [cost(steps) for _ in range(rounds)]
        for loader in loaders:
            loader.close()
    megabytes, milliseconds = map(statistics.median, zip(*costs, strict=True))
    limit = with_spread([size / took for size, took in costs])
    return [title, f"{megabytes:.0f}", f"{milliseconds:.1f}", limit]


def made(rows: int) -> rf.Feed:
    return rf.from_arrays({"y": np.arange(rows)}).map(workloads.with_made_pixels)


def main() -> None:
    rounds = parser_of(__doc__).parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        made(STORED_ROWS).write_recordio(folder, num_workers=0, progress=False)
        feeds = {"Made by a `map`": made(10**6), "From shuffled shards": rf.read_recordio(folder)}
        print_table(
            ["Pixels for 8 ranks", "MB a block", "The service's CPU, ms a block", "Limit, GB/s"],
            (row(title, feed, rounds) for title, feed in feeds.items()),
        )


if __name__ == "__main__":
    main()
