"""The tuned DataLoader, whose data set fetches a whole batch by one array of indices.

Each function here loads a workload and returns that fetch. It has no loop over rows, unless the
workload has a function of one row.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import workloads
from torch.utils.data import DataLoader
from workloads import BATCH, LONGEST_SEQUENCE, ROWS, SIDE, WINDOW_TOKENS

import raydata_feed as rf

Fetch = Callable[[np.ndarray], tuple[np.ndarray, ...]]
"""It returns x, y, and any further arrays of the batch."""


def arrays(workload: str, folder: Path) -> Fetch:
    x, y = workloads.columns(workload)
    return lambda picked: (x.take(picked, 0), y[picked])


def tokens(workload: str, folder: Path) -> Fetch:
    ids, offsets, y = workloads.tokens(ROWS[workload])
    lengths, places = np.diff(offsets).astype(np.int32), np.arange(LONGEST_SEQUENCE, dtype=np.int32)
    runs = np.lib.stride_tricks.sliding_window_view(np.pad(ids, (0, len(places))), len(places))

    def fetch(picked: np.ndarray) -> tuple:
        width = (own := lengths[picked]).max()
        padded, mask = runs[offsets[picked], :width], places[:width] < own[:, None]
        padded *= mask
        return padded, y[picked], mask

    return fetch


def hub(workload: str, folder: Path) -> Fetch:
    import datasets

    tables = datasets.load_from_disk(folder / "hub").with_format("arrow")
    return lambda picked: padded_table(tables[picked.tolist()])


def padded_table(table) -> tuple:
    lists = table["x"].combine_chunks()
    lengths = lists.value_lengths().to_numpy()
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = lists.flatten().to_numpy()
    return padded, np.array(table["y"]), mask


def windows(workload: str, folder: Path) -> Fetch:
    rows = np.asarray(np.memmap(folder / "tokens.bin", np.uint16, "r")).reshape(-1, WINDOW_TOKENS)
    return lambda picked: (rows.take(picked, 0).astype(np.int32), picked)


def graphs(workload: str, folder: Path) -> Fetch:
    stored, y = workloads.graphs(ROWS[workload])

    def members(offsets: np.ndarray, picked: np.ndarray) -> tuple:
        """Return the indices of the graphs' nodes or edges, their counts, and how far they move."""
        counts = offsets[picked + 1] - offsets[picked]
        moves = offsets[picked] - (counts.cumsum() - counts)
        return np.arange(counts.sum()) + moves.repeat(counts), counts, moves

    def fetch(picked: np.ndarray) -> tuple:
        nodes, sizes, moves = members(stored.node_offsets, picked)
        edges, counts, _ = members(stored.edge_offsets, picked)
        joined = stored.edges.take(edges, 0)
        joined -= moves.repeat(2 * counts).reshape(-1, 2)
        return joined, y[picked], stored.node_feat["x"].take(nodes, 0), sizes

    return fetch


def _image_by_image(make: Callable[[int], np.ndarray]) -> Fetch:
    def fetch(picked: np.ndarray) -> tuple:
        images = np.empty((len(picked), SIDE, SIDE, 3), np.uint8)
        for place, number in enumerate(picked.tolist()):
            images[place] = make(number)
        return images, picked

    return fetch


def images(workload: str, folder: Path) -> Fetch:
    """It makes the same library calls as our readers do."""
    paths, rng = sorted(folder.glob("jpegs/*/*")), np.random.default_rng(0)
    crop, flip = rf.image.random_resized_crop("data", SIDE), rf.image.random_flip("data")
    return _image_by_image(lambda n: flip(crop({"data": paths[n].read_bytes()}, rng), rng)["data"])


FETCHES = {
    "tokens": tokens,
    "hub": hub,
    "windows": windows,
    "graphs": graphs,
    "made pixels": lambda workload, folder: _image_by_image(workloads.made_pixels),
    "images": images,
}


class WholeBatches:
    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch

    def __getitem__(self, picked: np.ndarray) -> tuple:
        return self.fetch(picked)


class ShuffledIndices:
    def __init__(self, rows: int, size: int) -> None:
        self.rows, self.size, self.rng = rows, size, np.random.default_rng(0)

    def __iter__(self) -> Iterator[np.ndarray]:
        order = self.rng.permutation(self.rows)
        return (order[start : start + self.size] for start in range(0, self.rows, self.size))


def tuned_loader(workload: str, folder: Path, workers: int, **options: object) -> DataLoader:
    return DataLoader(
        WholeBatches(FETCHES.get(workload, arrays)(workload, folder)),
        batch_size=None,
        sampler=ShuffledIndices(ROWS[workload], BATCH[workload]),
        num_workers=workers,
        persistent_workers=workers > 0,
        **options,
    )
