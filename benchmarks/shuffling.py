"""How well a shuffle mixes sorted data, by the chunks that a window holds.

python benchmarks/shuffling.py
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_feed as rf


def quality(folder: Path) -> None:
    """Ten labels in sorted order, in data of 100 windows."""
    rows = 1_280_000
    table = pa.table({"label": np.arange(rows) * 10 // rows})

    def distance(feed: rf.Feed) -> float:
        counts = [np.bincount(batch["label"], minlength=10) for batch in feed.batch(256).loader(0)]
        return np.abs(np.array(counts) / 256 - 0.1).sum(axis=1).mean() / 2

    print("\n| order | label distance |\n|---|--:|")
    print(f"| not shuffled | {distance(rf.from_arrays(table)):.3f} |")
    for chunks in (2, 8, 16, 32, 128):
        pq.write_table(table, folder / "sorted.parquet", row_group_size=rows // 100 // chunks)
        feed = rf.read_parquet(folder / "sorted.parquet").shuffle(window_bytes=rows * 8 // 100)
        print(f"| {chunks} chunks in a window | {distance(feed):.3f} |")
    print(f"| uniform | {distance(rf.from_arrays(table).shuffle()):.3f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore", rf.FeedWarning)
    with tempfile.TemporaryDirectory() as name:
        quality(Path(name))
