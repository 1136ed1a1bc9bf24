"""The check that every source and step goes through, and what tests use to compare batches."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_feed as rf
from raydata_feed.loading.config import only_copies
from raydata_feed.plan.position import Position
from raydata_feed.recipe.windows import is_at_step

IS_QUICK = False
"""`pytest --quick` sets it. `check_promises` then starts no Ray, and tries only some resumes."""
DEFAULT_READERS = (1,)
"""It is empty for a test's cases after the first, unless pytest is given `--all-readers`."""


def plain(column):
    if isinstance(column, rf.Ragged | rf.Sparse):
        return column.to_list()
    if isinstance(column, rf.GraphBatch):
        return list(map(plain_graph, column))
    return column if isinstance(column, list) else column.tolist()


def plain_graph(graph):
    features = (
        {name: values.tolist() for name, values in given.items()}
        for given in (graph.node_feat, graph.edge_feat)
    )
    return graph.num_nodes, graph.edges.tolist(), *features


def rows_of(batch):
    """The valid rows, each with its id."""
    columns = {"id": plain(batch.row_ids), **{name: plain(batch[name]) for name in batch}}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [row for row, valid in zip(rows, plain(batch.valid), strict=True) if valid]


def record(batch):
    return batch.epoch, batch.step, batch.global_rows, rows_of(batch)


def epochs(feed, count=1, num_workers=0, **options):
    with feed.loader(num_workers, **options) as loader:
        return [record(batch) for _ in range(count) for batch in loader]


def ids_of(batches):
    return [int(row_id) for batch in batches for row_id in batch.row_ids]


def read(feed):
    """All rows of an unbatched feed, as a list for each field."""
    rows = [row for *_, rows in epochs(feed.batch(1000)) for row in rows]
    return {name: [row[name] for row in rows] for name in feed.schema}


def numbers(rows):
    return rf.from_arrays({"n": np.arange(rows)})


def write_parquet(path, columns, row_group_size=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def check_promises(feed, readers=None, rows=None, repeats=False):
    """Two epochs are the same for any readers and ranks, and after a resume at every step.

    `rows` is how many rows an epoch must have, and only with `repeats` may it hold one twice.
    One real reader is the default, since each takes seconds to start, and the scheduler's own tests
    try random orders in which several finish.
    Returns the records of the two epochs.
    """
    readers = DEFAULT_READERS if readers is None else readers
    expected, states = [], []
    with feed.loader(0) as loader:
        for _ in range(2):
            states.append((len(expected), loader.state_dict()))
            for batch in loader:
                assert list(batch) == list(feed.schema)
                expected.append(record(batch))
                states.append((len(expected), loader.state_dict()))
    for _, state in states:  # State of version 1 has no checksum, and is judged by this alone.
        assert is_at_step(feed._recipe, Position.from_json(state)) is not False
    for epoch in range(2):
        ids = [row["id"] for at, *_, batch in expected if at == epoch for row in batch]
        assert repeats or len(set(ids)) == len(ids)
        assert rows in (None, len(ids))
    _check_ranks(feed, expected, 3)
    _check_resumes(feed, expected, states[:: len(states) // 3 + 1] if IS_QUICK else states, 0)
    for epoch, step, *rest in expected[:: max(1, len(expected) // 4)]:
        assert record(feed.batch_at(step, epoch)) == (epoch, step, *rest)
    # By default a feed that only copies rows is gathered on threads.
    for count in (None,) * only_copies(feed._recipe) + (() if IS_QUICK else tuple(readers)):
        _check_resumes(feed, expected, [states[0], states[len(states) // 3]], count)
    return expected


def _check_ranks(feed, expected, world_size):
    ranks = [epochs(feed, 2, rank=rank, world_size=world_size) for rank in range(world_size)]
    for whole, *shares in zip(expected, *ranks, strict=True):
        assert {share[:3] for share in shares} == {whole[:3]}
        assert [row for share in shares for row in share[3]] == whole[3]


def _check_resumes(feed, expected, states, readers):
    """In process each resume has a new loader. Readers are slow to start, so they serve all.

    In process, only every fourth resume is followed to the end, and the others for four steps.
    """
    for n, some in enumerate([states[::-1]] if readers != 0 else [[one] for one in states]):
        steps = 4 if n % 4 else None
        with feed.loader(readers) as loader:
            for done, state in some:
                saved = json.dumps(state)
                assert len(saved) < 1024 + 200 * (len(list(feed._recipe.family())) - 1)
                loader.load_state_dict(json.loads(saved))
                rest = (record(batch) for _ in range(loader.epoch, 2) for batch in loader)
                where = f"resumed after {done} steps on {readers} readers"
                assert list(islice(rest, steps)) == expected[done:][:steps], where
