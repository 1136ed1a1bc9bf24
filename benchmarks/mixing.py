"""The time that a mix of 100 and of 1,000 feeds takes, with `num_workers=0`.

Each feed has 2,000 rows and is shuffled, and a batch has 64 rows. The times run from a built loader
to its first batch, and to the end of its epoch.
"""

import gc
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import IS_SMALL, parser_of, print_table

import raydata_feed as rf

FEEDS, ROWS, BATCH = (2, 4) if IS_SMALL else (100, 1000), 2000, 64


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
    "Arrays": (None, rf.from_arrays),
    "Parquet": (write_parquet, rf.read_parquet),
    "Shards": (write_shards, rf.read_recordio),
    "`map`": (None, lambda data: rf.from_arrays(data).map(with_double)),
    "`filter`": (None, lambda data: rf.from_arrays(data).filter(is_kept)),
}


def measure(kind: str, folder: Path, feeds: int) -> tuple[float, float]:
    write, read = KINDS[kind]
    given = copies(write, folder, feeds, ROWS) if write else [columns(ROWS) for _ in range(feeds)]
    # Three rows in four pass the filter, so that no feed starts again within the epoch.
    total = feeds * ROWS * (3 if kind == "`filter`" else 4) // 4
    gc.collect()
    with rf.mix(list(map(read, given)), [1] * feeds, total).shuffle().batch(BATCH).loader(0) as mix:
        began, batches = time.perf_counter(), iter(mix)
        count, first = next(batches).num_rows, time.perf_counter() - began
        assert count + sum(batch.num_rows for batch in batches) == total
        return first, time.perf_counter() - began


def main() -> None:
    rounds = parser_of(__doc__, rounds=1).parse_args().rounds

    def cell(kind: str, folder: Path, feeds: int) -> str:
        measure(kind, folder, 2)  # This does the imports.
        first, epoch = np.min([measure(kind, folder, feeds) for _ in range(rounds)], axis=0)
        return f"{first:.2f}, {epoch:.1f}"

    with tempfile.TemporaryDirectory() as name:
        print_table(
            ["A mix's first batch and epoch, s", *KINDS],
            (
                [f"{feeds:,} feeds of {ROWS:,} rows", *(cell(k, Path(name), feeds) for k in KINDS)]
                for feeds in FEEDS
            ),
        )


if __name__ == "__main__":
    main()
