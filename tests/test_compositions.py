"""Random sources and chains of steps, compared with plain Python lists, on ranks and resumed.

Each row has a number `n` that no step changes, a `value` that steps work on, and tokens `ids`.
The oracle applies each step to a list of such dicts. A shuffle's order is taken from the same
source with no step, once that is shown to hold each selected row once.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.promises import epochs, record, write_parquet
from tests.sources.token_files import write_megatron

EPOCHS = 2
pytestmark = pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")  # Windows are tiny.


def table(first, count):
    numbers = range(first, first + count)
    return [{"n": n, "value": n, "ids": [n] * (1 + n % 4)} for n in numbers]


def from_arrays(rows, folder):
    return rf.from_arrays(pa.Table.from_pylist(rows))


def from_items(rows, folder):
    return rf.from_items(rows)


def from_generator(rows, folder):
    return rf.from_generator(iter, shards=[rows[:9], rows[9:10], rows[10:]])


def read_parquet(rows, folder):
    return rf.read_parquet(write_parquet(folder / "a.parquet", pa.Table.from_pylist(rows), 4))


def read_jsonl(rows, folder):
    folder.mkdir()
    for number, some in enumerate((rows[:11], rows[11:])):
        (folder / f"{number}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in some))
    return rf.read_jsonl(folder)


def read_json(rows, folder):
    folder.mkdir()
    for number, some in enumerate((rows[:11], rows[11:])):
        (folder / f"{number}.json").write_text(json.dumps(some, indent=1))
    return rf.read_json(folder)


def read_recordio(rows, folder):
    from_arrays(rows, None).write_recordio(folder, rows_per_shard=7, num_workers=0)
    return rf.read_recordio(folder)


def from_ids(sample):
    n = int(sample["ids"][0])
    return {"n": n, "value": n, "ids": sample["ids"].tolist()}


def read_tokens(rows, folder):
    return rf.read_tokens(write_megatron(folder / "a", [[row["ids"]] for row in rows])).map(
        from_ids
    )


def read_arrow(rows, folder):
    folder.mkdir()
    for number, some in enumerate(map(pa.Table.from_pylist, (rows[:7], rows[7:13], rows[13:]))):
        with pa.ipc.new_stream(folder / f"{number}.arrow", some.schema) as writer:
            writer.write_table(some, 4)
    return rf.read_arrow(folder)


def from_huggingface(rows, folder):
    import datasets

    return rf.from_huggingface(datasets.Dataset.from_list(rows))


def from_huggingface_stream(rows, folder):
    import datasets

    return rf.from_huggingface(datasets.Dataset.from_list(rows).to_iterable_dataset(3))


def own_store(rows, folder):
    class Store(rf.ChunkedSource):
        def chunks(self):
            return range(0, len(rows), 5)

        def read(self, chunk):
            return pa.Table.from_pylist(rows[chunk : chunk + 5])

    return Store().feed()


SOURCES = from_arrays, from_items, from_generator, read_parquet, read_jsonl, read_recordio
SOURCES += read_json, read_tokens, read_arrow, from_huggingface, from_huggingface_stream, own_store


def added(k, row):
    return {**row, "value": row["value"] + k}


def is_kept(k, row):
    return row["n"] % k != 1


def failing(k, row):
    return {**row, "value": row["value"] + 0 // int(is_kept(k, row))}


def repeated(k, row):
    return [added(1000 * copy, row) for copy in range((int(row["n"]) + k) % 4)]


def routed(feed, k):
    def adding(amount):
        return rf.Teacher(lambda: lambda b: {"sum": b["value"] + amount}, "value", version=amount)

    feed = feed.map(lambda row: {**row, "by": is_kept(k, row)})
    feed = feed.distill([adding(0), adding(k)], route="by")
    return feed.map(lambda row: {"n": row["n"], "value": row["sum"], "ids": row["ids"]})


STEPS = {
    "route": (routed, lambda row, k: [added(k * is_kept(k, row), row)]),
    "map": (lambda f, k: f.map(partial(added, k)), lambda row, k: [added(k, row)]),
    "filter": (lambda f, k: f.filter(partial(is_kept, k)), lambda row, k: [row] * is_kept(k, row)),
    "skip": (
        lambda f, k: f.map(partial(failing, k), on_error="skip"),
        lambda row, k: [row] * is_kept(k, row),
    ),
    "map_batches": (
        lambda f, k: f.map_batches(partial(added, k), rows=k),
        lambda row, k: [added(k, row)],
    ),
    "select": (lambda f, k: f.select(["n", "value", "ids"]), lambda row, k: [row]),
    "cache": (lambda f, k: f.cache(), lambda row, k: [row]),
    "expand": (lambda f, k: f.flat_map(partial(repeated, k)), lambda row, k: repeated(k, row)),
}


@dataclass
class Case:
    feed: rf.Feed
    epochs: list[list[dict]]
    """The oracle's rows for each epoch."""
    is_ordered: bool = True
    """Whether the oracle knows their order too."""


def rows_by_epoch(records, count=EPOCHS):
    return [
        [
            {k: v for k, v in r.items() if k != "id"}
            for e, *_, rows in records
            if e == epoch
            for r in rows
        ]
        for epoch in range(count)
    ]


def bag(rows):
    return Counter(json.dumps(row, sort_keys=True) for row in rows)


def random_source(rng, folder, first):
    rows = table(first, rng.randint(24, 60))
    feed = rng.choice(SOURCES)(rows, folder)
    if rng.random() < 0.3:
        rows = rows[: rng.randint(20, len(rows))]
        feed = feed.take(len(rows))
    elif rng.random() < 0.3:
        ids = [row["id"] for *_, batch in epochs(feed.batch(99)) for row in batch]
        chosen = sorted(rng.sample(range(len(rows)), 20))
        feed, rows = feed.subset([ids[at] for at in chosen]), [rows[at] for at in chosen]
    if rng.random() < 0.4:
        return Case(feed, [rows] * EPOCHS)
    feed = feed.shuffle(rng.randrange(99), window_bytes=rng.choice([600, 2**20]))
    orders = rows_by_epoch(epochs(feed.batch(99), EPOCHS))
    assert all(bag(order) == bag(rows) and order != rows for order in orders)
    return Case(feed, orders)


def with_random_steps(case, rng, names):
    names = rng.sample(names, rng.randint(0, 4))
    for name in names:
        (step, oracle), k = STEPS[name], rng.randint(3, 6)
        made = [[new for row in rows for new in oracle(row, k)] for rows in case.epochs]
        case = replace(case, feed=step(case.feed, k), epochs=made)
    # A cache shuffles the rows that it holds, and not those that were dropped before it.
    before = names[: names.index("cache")] if "cache" in names else []
    is_parted = "expand" in names and any(each.shuffle for each in case.feed._recipe.family())
    is_ordered = case.is_ordered and not {"filter", "skip"} & set(before) and not is_parted
    return replace(case, is_ordered=is_ordered)


def random_feed(rng, folder, first=0):
    return with_random_steps(random_source(rng, folder, first), rng, list(STEPS))


def check_ranks_and_resumes(feed, rng, monkeypatch):
    """Return the records of an unbroken run, which other ranks, blocks and starts must repeat."""
    expected, states = [], []
    with feed.loader(0) as loader:
        for batch in (batch for _ in range(EPOCHS) for batch in loader):
            expected.append(record(batch))
            states.append(json.dumps(loader.state_dict()))
    monkeypatch.setattr(
        "raydata_feed.scheduler.block_sizer.BlockSizer.record",
        lambda sizer, rows, summary: setattr(sizer, "rows", rng.randint(1, 30)),
    )
    for done in (0, *rng.sample(range(1, len(states) + 1), min(2, len(states)))):
        world_size, ranks = rng.randint(1, 3), []
        for rank in range(world_size):
            with feed.loader(0, rank=rank, world_size=world_size) as loader:
                if done:
                    loader.load_state_dict(json.loads(states[done - 1]))
                ranks.append([record(b) for _ in range(loader.epoch, EPOCHS) for b in loader])
        for whole, *shares in zip(expected[done:], *ranks, strict=True):
            assert {share[:3] for share in shares} == {whole[:3]}
            assert [row for share in shares for row in share[3]] == whole[3]
    return expected


def greedy_sizes(rows, budget):
    sizes, total = [], budget
    for row in rows:
        if total + len(row["ids"]) > budget:
            sizes, total = [*sizes, 0], 0
        sizes[-1], total = sizes[-1] + 1, total + len(row["ids"])
    return sizes


@pytest.mark.parametrize("seed", range(48))
def test_a_random_feed_gives_the_oracles_batches(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    case, size = random_feed(rng, tmp_path / "data"), rng.randint(4, 9)
    way = rng.choice(["size", "drop_last", "budget", "bucket"])
    feed = {
        "size": partial(case.feed.batch, size),
        "drop_last": partial(case.feed.batch, size, drop_last=True),
        "budget": partial(case.feed.batch, budget=2 * size, weight="ids"),
        "bucket": partial(case.feed.batch, size, weight="ids", bucket=True),
    }[way]()
    records = check_ranks_and_resumes(feed, rng, monkeypatch)
    for epoch, (got, wanted) in enumerate(zip(rows_by_epoch(records), case.epochs, strict=True)):
        whole, rest = divmod(len(wanted), size)
        rest *= way != "drop_last"
        sizes = [len(rows) for at, *_, rows in records if at == epoch]
        if way == "budget":
            assert sizes == greedy_sizes(got, 2 * size)
        else:
            assert sorted(sizes, reverse=True) == [size] * whole + [rest] * bool(rest)
        assert len(got) == whole * size + rest and not bag(got) - bag(wanted)
        if case.is_ordered and way != "bucket":
            assert got == wanted[: len(got)]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mix_reads_each_feed_through_before_it_repeats_a_row(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    cases = [random_feed(rng, tmp_path / str(n), 100 * n) for n in range(rng.randint(2, 3))]
    weights = [rng.randint(1, 4) for _ in cases]
    turns = rng.randint(4, 14)
    feed = rf.mix([case.feed for case in cases], weights, turns * sum(weights))
    got = rows_by_epoch(check_ranks_and_resumes(feed.batch(rng.randint(4, 9)), rng, monkeypatch))
    for number, (case, weight) in enumerate(zip(cases, weights, strict=True)):
        own = [[row for row in rows if row["n"] // 100 == number] for rows in got]
        assert list(map(len, own)) == [turns * weight] * EPOCHS
        stream, wanted = [row for rows in own for row in rows], case.epochs[0]
        for start in range(0, len(stream), len(wanted)):
            assert not bag(stream[start : start + len(wanted)]) - bag(wanted)
        assert not case.is_ordered or stream[: len(wanted)] == wanted[: len(stream)]


@pytest.mark.parametrize("seed", range(12))
def test_random_packed_rows_hold_each_sequence_once(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    case = random_feed(rng, tmp_path / "data")
    feed = case.feed.pack("ids", rng.randint(4, 12)).batch(rng.randint(2, 4))
    records = check_ranks_and_resumes(feed, rng, monkeypatch)
    for packed, wanted in zip(rows_by_epoch(records), case.epochs, strict=True):
        unpacked = [
            {
                "n": n,
                "value": value,
                "ids": [
                    t for t, s in zip(row["ids"], row["segment_ids"], strict=True) if s == segment
                ],
            }
            for row in packed
            for segment, (n, value) in enumerate(zip(row["n"], row["value"], strict=True), 1)
        ]
        assert bag(unpacked) == bag(wanted)


@pytest.mark.parametrize("seed", range(8))
def test_random_joined_rows_hold_each_token_once(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.plan.packing._SPAN_ROWS", (3, 3))
    monkeypatch.setattr("raydata_feed.plan.packing.SPAN_FAMILIES", 4)
    rng = random.Random(seed)
    case, length = random_feed(rng, tmp_path / "data"), rng.randint(2, 9)
    feed = case.feed.pack("ids", length, pad=999, whole=False, separator=998)
    records = check_ranks_and_resumes(feed.batch(rng.randint(2, 6)), rng, monkeypatch)
    for packed, wanted in zip(rows_by_epoch(records), case.epochs, strict=True):
        stream = [token for row in wanted for token in [*row["ids"], 998]]
        stream += [999] * (-len(stream) % length)
        assert Counter(token for row in packed for token in row["ids"]) == Counter(stream)
        assert not any(999 in row["ids"] for row in packed[:-1])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_sample_has_each_row_as_often_as_it_weighs(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    case = random_source(rng, tmp_path / "data", 0)
    while case.feed._recipe.source.is_sequential:
        case = random_source(rng, tmp_path / str(rng.random()), 0)
    case = with_random_steps(case, rng, [name for name in STEPS if name != "expand"])
    rows, wanted = rng.randint(10, 90), case.epochs[0]
    values = [row["value"] for row in sorted(wanted, key=lambda row: row["n"])]
    feed = case.feed.sample(rng.choice(["value", values]), rows).batch(rng.randint(4, 9))
    for got in rows_by_epoch(check_ranks_and_resumes(feed, rng, monkeypatch)):
        assert len(got) == rows and bag(got).keys() <= bag(wanted).keys()
        assert all(abs(got.count(row) - rows * row["value"] / sum(values)) < 1 for row in wanted)
