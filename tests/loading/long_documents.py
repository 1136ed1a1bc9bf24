"""Shuffled packed feeds of long sequences, for which `stored/packs_v1.json` has states."""

import numpy as np

import raydata_feed as rf


def documents(count, first=0):
    return rf.from_arrays({"ids": [np.full(n * n % 331, first + n) for n in range(count)]})


def packed_feeds():
    """Each has several spans in an epoch."""
    one, other = documents(700).shuffle(1), documents(300, 1000).shuffle(2)
    return {
        "packed": one.pack("ids", 8).batch(500),
        "mix of packed": rf.mix([one.pack("ids", 8), other.pack("ids", 8)], [3, 1], 9000).batch(
            500
        ),
        "packed mix": rf.mix([one, other], [1, 1], 600).pack("ids", 8).batch(500),
    }
