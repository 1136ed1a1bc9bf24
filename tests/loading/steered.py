"""Feeds in which every token is unique, so that counting tokens shows any repeat or loss."""

import itertools
import json

import numpy as np

import raydata_feed as rf
from tests.promises import record

APART = 10_000
"""The tokens of source n start at n times this, plus 1."""


def documents(number, count, longest=9):
    lengths = 1 + np.random.default_rng(number).integers(longest, size=count)
    tokens = number * APART + 1 + np.arange(lengths.sum())
    return [{"ids": own.tolist()} for own in np.split(tokens, lengths.cumsum()[:-1])]


def source(number, count=40, longest=9):
    return rf.from_arrays({"ids": [row["ids"] for row in documents(number, count, longest)]})


def in_pairs(row):
    return [{"ids": row["ids"][at : at + 2]} for at in range(0, len(row["ids"]), 2)]


def tokens_in(records):
    return [token for *_, rows in records for row in rows for token in row["ids"] if token]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def run(feed, steps, state=None, **options):
    """Return the records of that many steps after the state, and the state after them."""
    with feed.loader(0, **options) as loader:
        if state:
            loader.load_state_dict(state, allow_changes=True)
        return list(map(record, itertools.islice(loader.cycle(), steps))), saved(loader)


def _stages(build):
    """Return the feeds of four stages, which differ in their weights and their feeds."""
    weights = {"a": 1, "b": 2}, {"a": 2, "c": 1}, {"a": 1, "c": 3}, {"a": 1, "b": 1, "c": 1}
    sources = {name: source(number) for number, name in enumerate("abc")}
    return [build({name: sources[name] for name in own}, own) for own in weights]


def _packed(feeds):
    return {name: feed.pack("ids", 5, whole=False) for name, feed in feeds.items()}


STEERED = {
    "buckets": _stages(
        lambda feeds, weights: rf.mix(feeds, weights, 50).batch(2, weight="ids", bucket=True)
    ),
    "packed feeds": _stages(
        lambda feeds, weights: rf.mix(_packed(feeds), weights, 50).shuffle(1).batch(2)
    ),
    "packed siblings": _stages(
        lambda feeds, weights: (
            (
                rf.mix(list(feeds.values()), list(weights.values()), 50)
                if "b" in feeds and "c" not in feeds
                else rf.mix(feeds, weights, 50)
            )
            .shuffle(2)
            .flat_map(in_pairs)
            .pack("ids", 3, whole=False)
            .batch(2)
        )
    ),
}
"""`stored/steered_v2.json` has the state after the first three stages. None may change."""
