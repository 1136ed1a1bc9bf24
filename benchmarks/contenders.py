"""The loaders that are compared.

Each contender loads a workload's data and returns its start-up: a function that returns an `Epoch`,
which in turn yields one shuffled epoch of (x, y) tensors on each call.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import torch
import workloads
from workloads import BATCH, FUNCTIONS, ROWS, decode, pad

import raydata_feed as rf

Epoch = Callable[[], Iterable]
READERS = 2
SMALL_WINDOW = 64 * 2**20
"""Less than any of the data sets, so that every epoch decodes the files again."""


def start_ray() -> None:
    """Ray as a loader would start it, so that the time to the first batch leaves that out."""
    from raydata_feed.runtime.session import connect

    connect()


def _feed_epochs(
    workload: str, feed: rf.Feed, readers: int = READERS, as_pyg: bool = False, **shuffle: int
) -> Epoch:
    if function := FUNCTIONS.get(workload):
        feed = feed.map(lambda row: {"x": function(row["x"]), "y": row["y"]})
    loader = feed.shuffle(**shuffle).batch(BATCH[workload]).loader(readers, framework="torch")
    if workload == "tokens":
        return lambda: ((batch["x"].pad()[0], batch["y"]) for batch in loader)
    if workload == "graphs":
        joined = (lambda x: x.to_pyg().edge_index) if as_pyg else (lambda x: x.edges)
        return lambda: ((joined(batch["x"]), batch["y"]) for batch in loader)
    return lambda: ((batch["x"], batch["y"]) for batch in loader)


def feed_from_memory(
    workload: str, folder: Path, readers: int = READERS, as_pyg: bool = False
) -> Callable[[], Epoch]:
    if readers:
        start_ray()
    if workload == "items":
        items = workloads.items()
        return lambda: _feed_epochs(workload, rf.from_items(items, ["x", "y"]), readers)
    if workload == "tokens":
        ids, offsets, y = workloads.tokens()
        x = rf.Ragged(ids, offsets)
    elif workload == "graphs":
        x, y = workloads.graphs()
    else:
        x, y = workloads.images(folder) if workload == "images" else workloads.dense(ROWS[workload])
    return lambda: _feed_epochs(workload, rf.from_arrays({"x": x, "y": y}), readers, as_pyg)


def feed_from_parquet(workload: str, folder: Path, **shuffle: int) -> Callable[[], Epoch]:
    start_ray()
    return lambda: _feed_epochs(workload, rf.read_parquet(folder / workload), **shuffle)


def feed_from_shards(workload: str, folder: Path, **shuffle: int) -> Callable[[], Epoch]:
    start_ray()
    path = folder / f"{workload} shards"
    return lambda: _feed_epochs(workload, rf.read_recordio(path), **shuffle)


class _Rows:
    """The workload as a data set with `len` and `[i]`."""

    def __init__(self, workload: str, folder: Path) -> None:
        self.function = FUNCTIONS.get(workload)
        if workload == "tokens":
            ids, offsets, self.y = workloads.tokens()
            self.x = [ids[start:stop] for start, stop in pairwise(offsets.tolist())]
        elif workload == "images":
            self.x, self.y = workloads.images(folder)
        else:
            self.x, self.y = workloads.dense(ROWS[workload])

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple:
        return self.function(self.x[index]) if self.function else self.x[index], self.y[index]


def _stack(workload: str, rows: list[tuple]) -> tuple[np.ndarray, np.ndarray]:
    x, y = zip(*rows, strict=True)
    return pad(x) if workload == "tokens" else np.array(x), np.array(y)


def _tensors(arrays: Iterable[np.ndarray]) -> tuple:
    return tuple(map(torch.from_numpy, arrays))


def _collate(workload: str, rows: list[tuple]) -> tuple:
    return _tensors(_stack(workload, rows))


def dataloader(
    workload: str, folder: Path, workers: int, numpy_collate: bool = True
) -> Callable[[], Epoch]:
    rows = workloads.items() if workload == "items" else _Rows(workload, folder)
    if not numpy_collate and workload == "dense":
        rows = torch.utils.data.TensorDataset(*_tensors((rows.x, rows.y)))
    loader = torch.utils.data.DataLoader(
        rows,
        BATCH[workload],
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=partial(_collate, workload) if numpy_collate else None,
    )
    return lambda: lambda: loader


def pyg_loader(workload: str, folder: Path, workers: int) -> Callable[[], Epoch]:
    """From a list of `Data`, which is faster than the slicing of an `InMemoryDataset`."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    items = [
        Data(torch.tensor(g.node_feat["x"]), torch.tensor(g.edges.T.copy()), y=torch.tensor([y]))
        for g, y in zip(*workloads.graphs(), strict=True)
    ]
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(items, BATCH[workload], **options)
    return lambda: lambda: ((batch.edge_index, batch.y) for batch in loader)


def grain_dataset(workload: str, folder: Path) -> Callable[[], Epoch]:
    import grain

    rows, seeds = _Rows(workload, folder), count()
    # Threads only help where the work releases the GIL.
    options = grain.ReadOptions(2, 8) if workload == "images" else grain.ReadOptions(0, 0)

    def epoch() -> Iterator:
        shuffled = grain.MapDataset.source(rows).shuffle(next(seeds))
        batches = shuffled.batch(BATCH[workload], batch_fn=partial(_stack, workload))
        return map(_tensors, batches.to_iter_dataset(options))

    return lambda: epoch


def ray_data(workload: str, folder: Path) -> Callable[[], Epoch]:
    import ray.data

    start_ray()
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    def tensors(table) -> tuple:
        x, y = table["x"].combine_chunks(), np.array(table["y"])
        values = x.flatten().to_numpy()
        if workload == "dense":
            return _tensors((values.reshape(len(y), -1).copy(), y))
        lengths = x.value_lengths().to_numpy()
        padded = np.zeros((len(y), lengths.max()), np.int32)
        padded[np.arange(lengths.max()) < lengths[:, None]] = values
        return _tensors((padded, y))

    def start() -> Epoch:
        data, size = ray.data.read_parquet(str(folder / workload), shuffle="files"), BATCH[workload]
        if workload == "images":
            data = data.map(lambda row: {"x": decode(row["x"]), "y": row["y"]})
            batches = partial(data.iter_batches, batch_size=size, local_shuffle_buffer_size=512)
            return lambda: (_tensors((b["x"].copy(), b["y"].copy())) for b in batches())
        options = {
            "batch_size": size,
            "batch_format": "pyarrow",
            "local_shuffle_buffer_size": 65536,
        }
        return lambda: map(tensors, data.iter_batches(**options))

    return start


def numpy_by_hand(workload: str, folder: Path) -> Callable[[], Epoch]:
    rows, size = _Rows(workload, folder), BATCH[workload]

    def epoch() -> Iterator:
        order = np.random.default_rng().permutation(len(rows))
        for start in range(0, len(order), size):
            index = order[start : start + size]
            if workload == "dense":
                yield _tensors((rows.x.take(index, axis=0), rows.y[index]))
            else:
                yield _collate(workload, [rows[row] for row in index.tolist()])

    return lambda: epoch


def graphs_by_hand(workload: str, folder: Path) -> Callable[[], Epoch]:
    (graphs, y), size = workloads.graphs(), BATCH[workload]
    nodes, counts = np.diff(graphs.node_offsets), np.diff(graphs.edge_offsets)
    own = graphs.edges - graphs.node_offsets[:-1].repeat(counts)[:, None]
    edges = np.split(own, graphs.edge_offsets[1:-1])
    features = np.split(graphs.node_feat["x"], graphs.node_offsets[1:-1])

    def epoch() -> Iterator:
        order = np.random.default_rng().permutation(len(y))
        for start in range(0, len(order), size):
            index = order[start : start + size]
            rows, sizes = index.tolist(), nodes[index]
            joined = np.concatenate([edges[row] for row in rows])
            joined += (sizes.cumsum() - sizes).repeat(2 * counts[index]).reshape(-1, 2)
            x = np.concatenate([features[row] for row in rows])
            yield _tensors((joined, y[index], x, np.arange(len(rows)).repeat(sizes)))[:2]

    return lambda: epoch


def by_hand(workload: str, folder: Path) -> Callable[[], Epoch]:
    return (graphs_by_hand if workload == "graphs" else numpy_by_hand)(workload, folder)


EVERY = tuple(ROWS)
TABLES, STORED, PER_ROW = ("dense", "tokens"), ("dense", "tokens", "graphs"), ("map", "items")
MEMORY, SHARDS, PARQUET = (f"raydata_feed, {place}" for place in ("memory", "shards", "Parquet"))
TUNED, LIMIT = "DataLoader, 0 workers, NumPy collate", "NumPy by hand"
CONTENDERS = {
    MEMORY: (feed_from_memory, EVERY),
    SHARDS: (partial(feed_from_shards, window_bytes=SMALL_WINDOW), STORED),
    "raydata_feed, shards in one window": (feed_from_shards, STORED),
    PARQUET: (partial(feed_from_parquet, window_bytes=SMALL_WINDOW), TABLES),
    "raydata_feed, memory, no reader": (partial(feed_from_memory, readers=0), STORED + PER_ROW),
    "raydata_feed, memory, to_pyg()": (partial(feed_from_memory, as_pyg=True), ("graphs",)),
    "DataLoader, 0 workers": (
        partial(dataloader, workers=0, numpy_collate=False),
        ("dense", *PER_ROW),
    ),
    TUNED: (partial(dataloader, workers=0), TABLES + PER_ROW),
    "DataLoader, 2 workers, NumPy collate": (
        partial(dataloader, workers=2),
        (*TABLES, "images", *PER_ROW),
    ),
    "PyG, 0 workers": (partial(pyg_loader, workers=0), ("graphs",)),
    "PyG, 2 workers": (partial(pyg_loader, workers=2), ("graphs",)),
    "Grain": (grain_dataset, (*TABLES, "images")),
    "Ray Data": (ray_data, (*TABLES, "images")),
    LIMIT: (by_hand, (*STORED, "images")),
}
