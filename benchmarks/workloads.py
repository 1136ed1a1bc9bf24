"""The benchmarks' data, made from fixed seeds, and the functions that are applied to its rows."""

import io
import math
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import IS_SMALL

import raydata_feed as rf

_SIZES = {
    "dense": (1_000_000, 256),
    "dense 8192": (1_000_000, 8192),
    "tokens": (400_000, 64),
    "hub": (200_000, 64),
    "windows": (158_688, 32),
    "graphs": (44_520, 128),
    "pixels": (16_384, 256),
    "made pixels": (16_384, 256),
    "images": (4096, 64),
}
BATCH = {name: batch for name, (_, batch) in _SIZES.items()}
ROWS = {name: 2 * batch if IS_SMALL else rows for name, (rows, batch) in _SIZES.items()}
LONGEST_SEQUENCE, WINDOW_TOKENS, SIDE, CLASSES = 512, 2048, 224, 16


def dense(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((rows, 64), np.float32), rng.integers(0, 10, rows)


def tokens(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All ids, their offsets, and a label for each sequence."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.4, 0.65, rows), 1, LONGEST_SEQUENCE).astype(np.int64)
    offsets = np.concatenate([[0], lengths.cumsum()])
    ids = rng.integers(1, 30_000, offsets[-1], np.int32)
    return ids, offsets, rng.integers(0, 2, len(lengths))


def graphs(rows: int) -> tuple[rf.GraphBatch, np.ndarray]:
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


def pixels(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full((rows, SIDE, SIDE, 3), 3, np.uint8), np.arange(rows)


def columns(workload: str) -> tuple:
    """Return x and y of a workload that lies in memory."""
    if workload in ("tokens", "hub"):
        ids, offsets, labels = tokens(ROWS[workload])
        return rf.Ragged(ids, offsets), labels
    return {"graphs": graphs, "pixels": pixels}.get(workload, dense)(ROWS[workload])


def table(workload: str) -> pa.Table:
    x, y = columns(workload)
    if workload == "dense":
        return pa.table({"x": pa.FixedSizeListArray.from_arrays(x.reshape(-1), 64), "y": y})
    return pa.table({"x": pa.ListArray.from_arrays(x.offsets[0], x.values), "y": y})


def write_shards(workload: str, folder: Path) -> None:
    if workload == "images":
        feed = jpegs(folder).map(rf.image.decode("data", max_side=256))
    else:
        feed = rf.from_arrays(dict(zip("xy", columns(workload), strict=True)))
    feed.write_recordio(folder / "shards", num_workers=0, progress=False)


def write_parquet(workload: str, folder: Path) -> None:
    rows = table(workload)
    (folder / "parquet").mkdir()
    for number in range(4):
        part = rows.slice(number * len(rows) // 4, len(rows) // 4)
        pq.write_table(part, folder / "parquet" / f"{number}.parquet", row_group_size=8192)


def write_dataset(workload: str, folder: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(table(workload), fingerprint="hub").save_to_disk(folder / "hub", num_shards=4)


def write_token_file(workload: str, folder: Path) -> None:
    ids = np.random.default_rng(0).integers(0, 50_257, ROWS[workload] * WINDOW_TOKENS, np.uint16)
    ids.tofile(folder / "tokens.bin")


def write_jpegs(workload: str, folder: Path) -> None:
    """Write a folder for each class. The files repeat 64 pictures of smoothed noise."""
    from PIL import Image

    pictures = []
    for seed in range(64):
        coarse = np.random.default_rng(seed).integers(0, 256, (47, 63, 3), np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=85)
        pictures.append(file.getvalue())
    for number in range(ROWS[workload]):
        path = folder / "jpegs" / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pictures[number % len(pictures)])


WRITERS = {
    "dense": (write_shards, write_parquet),
    "tokens": (write_shards, write_parquet),
    "hub": (write_dataset,),
    "windows": (write_token_file,),
    "graphs": (write_shards,),
    "images": (write_jpegs, write_shards),
}


def write_files(workload: str, folder: Path) -> None:
    for write in WRITERS.get(workload, ()):
        write(workload, folder)


def jpegs(folder: Path) -> rf.Feed:
    return rf.read_files(folder / "jpegs", label=True, columns=["data", "label"])


def augmented(images: rf.Feed) -> rf.Feed:
    crop, flip = rf.image.random_resized_crop("data", SIDE), rf.image.random_flip("data")
    return images.random_map(crop).random_map(flip)


def crop_with_pillow(data: bytes) -> np.ndarray:
    """Do what torchvision's `RandomResizedCrop` and `RandomHorizontalFlip` do to a PIL image."""
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= image.width and height <= image.height:
            left = random.randint(0, image.width - width)
            top = random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
            break
    image = image.resize((SIDE, SIDE), Image.BILINEAR)
    return np.array(image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def made_pixels(number: int) -> np.ndarray:
    return np.full((SIDE, SIDE, 3), number % 251, np.uint8)


def with_made_pixels(row: dict) -> dict:
    return {"x": made_pixels(row["y"]), "y": row["y"]}


def doubled(row: dict) -> dict:
    return {"x": row["x"] * 2, "y": row["y"]}


def pad(rows: list[np.ndarray]) -> np.ndarray:
    padded = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded
