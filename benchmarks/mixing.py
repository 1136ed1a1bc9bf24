"""What ten times as many feeds in a mix cost: from 10 to 100 feeds, and from 100 to 1,000.

    python benchmarks/mixing.py [--rounds 3] [--workers 0 2] [--kinds arrays parquet ...]

Each feed is shuffled, and a batch has 64 rows. The rows are the same either for each feed or in
all. An epoch's time includes its first batch, and a resume runs from a new loader to its first
batch in the middle of an epoch. With readers, the times include their start but not Ray's, and
the run takes several minutes.
"""

import argparse
import gc
import shutil
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import judged

import raydata_feed as rf

FEEDS, BATCH, MOST_GROWTH = (10, 100, 1000), 64, 12
ROWS = {"2,000 each": lambda feeds: 2000, "200,000 in all": lambda feeds: 200_000 // feeds}
STAGES = ("build", "first batch", "epoch", "state_dict", "resume")


def columns(rows: int) -> dict:
    return {"x": np.ones((rows, 8), np.float32), "y": np.arange(rows)}


def with_double(sample: dict) -> dict:
    return {"y": sample["y"] * 2}


def is_kept(sample: dict) -> bool:
    return sample["y"] % 4 > 0


def write_parquet(path: Path, rows: int) -> None:
    path.mkdir()
    table = rf.Batch(columns(rows)).to_arrow()
    pq.write_table(pa.table(table), path / "0.parquet", row_group_size=-(-rows // 2))


def write_shards(path: Path, rows: int) -> None:
    rf.from_arrays(columns(rows)).write_recordio(path, num_workers=0, progress=False)


def copies(write, folder: Path, feeds: int, rows: int) -> list[Path]:
    paths = [folder / f"{write.__name__}-{rows}-{number}" for number in range(feeds)]
    if not paths[0].exists():
        write(paths[0], rows)
    for path in paths:
        if not path.exists():
            shutil.copytree(paths[0], path)
    return paths


KINDS = {
    "arrays": (None, rf.from_arrays),
    "parquet": (write_parquet, rf.read_parquet),
    "shards": (write_shards, rf.read_recordio),
    "map": (None, lambda data: rf.from_arrays(data).map(with_double)),
    "filter": (None, lambda data: rf.from_arrays(data).filter(is_kept)),
}


def measure(kind: str, folder: Path, feeds: int, rows: int, workers: int, clock) -> dict:
    """Return the seconds of each stage."""
    (write, read), seconds = KINDS[kind], {}
    given = copies(write, folder, feeds, rows) if write else [columns(rows) for _ in range(feeds)]
    # Three rows in four pass the filter, so that no feed starts again within the epoch.
    total = feeds * rows * (3 if kind == "filter" else 4) // 4

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        began = clock()
        yield
        seconds[stage] = clock() - began

    gc.collect()
    with timed("build"):
        feed = rf.mix(list(map(read, given)), [1] * feeds, total).shuffle().batch(BATCH)
        loader = feed.loader(workers)
    with loader, timed("epoch"):
        batches = iter(loader)
        with timed("first batch"):
            count = next(batches).num_rows
        count += sum(batch.num_rows for batch in islice(batches, total // BATCH // 2))
        state = loader.state_dict()
        seconds["state_dict"] = min(timeit.repeat(loader.state_dict, timer=clock, number=1))
        expected = next(batches)
        count += expected.num_rows + sum(batch.num_rows for batch in batches)
    with feed.loader(workers) as loader, timed("resume"):
        loader.load_state_dict(state)
        resumed = next(iter(loader))
    assert count == total and np.array_equal(resumed.row_ids, expected.row_ids)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--workers", type=int, nargs="+", default=[0])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--feeds", type=int, nargs="+", default=FEEDS)
    parser.add_argument("--cpu", action="store_true", help="count this process's CPU time")
    args = parser.parse_args()
    clock = time.process_time if args.cpu else time.perf_counter
    print(f"Each cell has the milliseconds for {args.feeds} feeds, and then the largest growth.\n")
    print(f"| Feeds | Rows | Readers | {' | '.join(STAGES)} |")
    print("|---|---|--:|" + "--:|" * len(STAGES))
    with tempfile.TemporaryDirectory() as folder:
        for workers, kind in product(args.workers, args.kinds):
            measure(kind, Path(folder), 2, 200, workers, clock)  # This starts Ray, and imports.
            for name, rows in ROWS.items():
                runs = [
                    [
                        measure(kind, Path(folder), feeds, rows(feeds), workers, clock)
                        for _ in range(args.rounds)
                    ]
                    for feeds in args.feeds
                ]
                cells = []
                for stage in STAGES:
                    best = np.array([min(run[stage] for run in each) for each in runs])
                    growth = (best[1:] / best[:-1]).max()
                    times = ", ".join(f"{ms:.0f}" if ms > 9 else f"{ms:.2f}" for ms in best * 1000)
                    cells.append(f"{times}: {judged(f'{growth:.1f}', growth <= MOST_GROWTH)}")
                print(f"| {kind} | {name} | {workers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
