"""What a per-row function sees of a feed, nulls included."""

import pickle

import numpy as np


def as_python(value):
    if isinstance(value, list):
        return list(map(as_python, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def samples_of(feed):
    """All rows of an unbatched feed as a `map` sees them, as a list for each field."""
    with feed.map(lambda row: {"row": pickle.dumps(row)}).batch(1000).loader(0) as loader:
        rows = [pickle.loads(row) for batch in loader for row in batch["row"]]
    return {name: [as_python(row[name]) for row in rows] for name in (rows[0] if rows else ())}
