"""The benchmarks' data, made from fixed seeds."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_feed as rf

BATCH = {"dense": 256, "tokens": 64, "graphs": 128, "images": 64, "map": 256, "items": 256}
ROWS = {"dense": 1_000_000, "tokens": 400_000, "graphs": 44_520, "images": 4096}
ROWS |= {"map": 200_000, "items": 200_000}
ROW_GROUP = 8192


def dense(rows: int = ROWS["dense"]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((rows, 64), np.float32), rng.integers(0, 10, rows)


def items() -> list[tuple[np.ndarray, int]]:
    x, y = dense(ROWS["items"])
    return list(zip(map(np.copy, x), y.tolist(), strict=True))


def doubled(x: np.ndarray) -> np.ndarray:
    return x * 2


def tokens(rows: int = ROWS["tokens"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All ids, their offsets, and a label for each sequence."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.4, 0.65, rows), 1, 512).astype(np.int64)
    offsets = np.concatenate([[0], lengths.cumsum()])
    ids = rng.integers(1, 30_000, offsets[-1], np.int32)
    return ids, offsets, rng.integers(0, 2, len(lengths))


def graphs(rows: int = ROWS["graphs"]) -> tuple[rf.GraphBatch, np.ndarray]:
    """Of the sizes of PROTEINS: 4 to 620 nodes, 39 on average, with 3.7 edges and 3 floats each."""
    rng = np.random.default_rng(0)
    nodes = np.clip(rng.lognormal(3.27, 0.91, rows), 4, 620).astype(np.int64)
    edges = (nodes * 3.73).round().astype(np.int64)
    node_offsets, edge_offsets = np.append(0, nodes.cumsum()), np.append(0, edges.cumsum())
    ends = rng.integers(
        *(np.repeat(bound, edges)[:, None] for bound in (node_offsets[:-1], node_offsets[1:])),
        (edges.sum(), 2),
    )
    features = {"x": rng.random((nodes.sum(), 3), np.float32)}
    return rf.GraphBatch(ends, node_offsets, edge_offsets, features), rng.integers(0, 2, rows)


def dense_table(rows: int = ROWS["dense"]) -> pa.Table:
    x, y = dense(rows)
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(x.reshape(-1), 64), "y": y})


def write_files(workload: str, folder: Path) -> None:
    """`folder/WORKLOAD shards` gets the rows, and `folder/WORKLOAD`, but for graphs, Parquet."""
    if workload in ("map", "items"):
        return
    if workload == "graphs":
        feed = rf.from_arrays(dict(zip("xy", graphs(), strict=True)))
        feed.write_recordio(folder / "graphs shards", num_workers=0)
        return
    if workload == "dense":
        table = dense_table()
    elif workload == "tokens":
        ids, offsets, labels = tokens()
        table = pa.table({"x": pa.ListArray.from_arrays(offsets, ids), "y": labels})
    else:
        rows = ROWS["images"]
        table = pa.table({"x": [_jpeg(seed) for seed in range(rows)], "y": np.arange(rows) % 10})
    (folder / workload).mkdir()
    part = len(table) // 4
    for number in range(4):
        path = folder / workload / f"{number}.parquet"
        pq.write_table(table.slice(number * part, part), path, row_group_size=ROW_GROUP)
    rf.from_arrays(table).write_recordio(folder / f"{workload} shards", num_workers=0)


def images(folder: Path) -> tuple[list[bytes], np.ndarray]:
    table = pq.read_table(folder / "images")
    return table["x"].to_pylist(), table["y"].to_numpy()


def _jpeg(seed: int) -> bytes:
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (47, 63, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((500, 375)).save(file, "JPEG", quality=85)
    return file.getvalue()


def decode(jpeg: bytes) -> np.ndarray:
    from PIL import Image

    return np.array(Image.open(io.BytesIO(jpeg)).convert("RGB").resize((224, 224)))


FUNCTIONS = {"images": decode, "map": doubled}
"""What the workload does to each row's x."""


def pad(rows: list[np.ndarray]) -> np.ndarray:
    padded = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded
