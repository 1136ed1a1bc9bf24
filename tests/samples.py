"""Small seeded data: sequences whose tokens name their row, and random graphs."""

import random

import numpy as np

import raydata_feed as rf


def lengths_of(rows, longest=12, seed=0, shortest=0):
    return np.random.default_rng(seed).integers(shortest, longest + 1, rows)


def tokens(lengths):
    """Token t of row n is 1000 * (n + 1) + t."""
    offsets = np.append(0, np.cumsum(lengths))
    values = np.repeat(1000 * np.arange(1, len(lengths) + 1) - offsets[:-1], lengths)
    ids = rf.Ragged(values + np.arange(offsets[-1]), offsets)
    return rf.from_arrays({"ids": ids, "n": np.arange(len(lengths))})


def token_shard(shard):
    for n, length in enumerate(lengths_of(25, seed=shard), 25 * shard):
        yield {"ids": [1000 * (n + 1) + t for t in range(length)], "n": n}


def sources_of_tokens(folder, rows=100):
    """The three kinds of source, with several windows where they have any."""
    feed = tokens(lengths_of(rows))
    feed.write_recordio(folder / "tokens", num_workers=0, rows_per_shard=2)
    return {
        "arrays": feed,
        "shuffled arrays": feed.shuffle(1),
        "shards": rf.read_recordio(folder / "tokens").shuffle(2, window_bytes=6000),
        "generator": rf.from_generator(token_shard, range(rows // 25)),
    }


def random_graphs(count, seed=0, most_nodes=6):
    """Some have no edge, and some no node."""
    rng, graphs = np.random.default_rng(seed), []
    for _ in range(count):
        nodes = int(rng.integers(most_nodes + 1))
        edges = rng.integers(max(nodes, 1), size=(rng.integers(2 * nodes + 1), 2))
        node_feat = {"x": rng.random((nodes, 3), np.float32), "z": rng.integers(9, size=nodes)}
        graphs.append(rf.Graph(nodes, edges, node_feat, {"edge_attr": rng.random((len(edges), 2))}))
    return graphs


def short_sequences(shard):
    return ({"ids": [shard * 1000 + n] * (n % 5 + 1)} for n in range(37 + shard))


def is_kept(row):
    return row["ids"][0] % 3


def with_drawn_start(row, rng):
    return {"ids": [int(rng.integers(1000)), *row["ids"][1:]]}


def unpadded(row):
    return {"ids": row["ids"][row["segment_ids"] > 0]}


def random_mix(seed, scale=1):
    """Return a batched feed of mixes and packings within each other. Stored state depends on it."""
    chance, ids = random.Random(seed), {"ids": rf.sequence("int64")}

    def pick(*choices):  # Only `random()` is sure to give the same in every version of Python.
        return choices[int(chance.random() * len(choices))]

    def plain():
        arrays = rf.from_arrays({"ids": [[n] * (n % 4 + 1) for n in range(pick(15, 30, 90))]})
        stream = rf.from_generator(short_sequences, range(pick(1, 3)))
        feed = pick(stream, arrays.filter(is_kept), arrays, arrays)
        feed = pick(feed, feed, feed.random_map(with_drawn_start, schema=ids))
        return pick(feed, feed.shuffle(pick(0, 1, 2)))

    def packed():
        return pick(plain, plain, inner)().pack("ids", 6).map(unpadded, schema=ids)

    def inner():
        return rf.mix([plain(), plain()], [1, pick(1, 2)], pick(20, 32))

    feeds = [pick(plain, plain, packed, inner)() for _ in range(pick(1, 2, 3))]
    feed = rf.mix(feeds, [pick(1, 2, 3) for _ in feeds], pick(30, 32, 70) * scale)
    feed = pick(feed, feed, feed.pack("ids", 7), feed.filter(is_kept))
    return pick(
        feed.batch(4 * scale),
        feed.batch(7 * scale, drop_last=True),
        feed.batch(budget=25 * scale, weight="ids", bucket=pick(False, True)),
    )
