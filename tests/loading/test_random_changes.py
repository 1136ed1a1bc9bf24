"""Random sequences of changes. Counts of unique tokens show that none is repeated or lost."""

import base64
import itertools
import random
import zlib
from collections import Counter
from functools import partial

import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.loading.steered import APART, documents, in_pairs, run, saved, tokens_in
from tests.promises import record, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")  # Windows are tiny.


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    for name, value in {
        "plan.packing._SPAN_ROWS": (6, 6),
        "plan.weights._SPAN_BATCHES": 5,
        "plan.weights._FEWEST_SPAN_BATCHES": 5,
        "plan.parting.SPAN_FAMILIES": 8,
        "plan.packing.SPAN_FAMILIES": 8,
        "scheduler.planners.mix._BOOKMARK_PLACES": 16,
        "scheduler.planners.expanded._BOOKMARK_PLACES": 4,
    }.items():
        monkeypatch.setattr(f"raydata_feed.{name}", value)


def is_kept(row):
    return row["ids"][0] % 5 != 0


def tagged(tag, row):
    return {"ids": row["ids"]} if tag >= 0 else None


class Run:
    """A random feed, whose settings `change` draws again."""

    def __init__(self, rng, folder):
        self.rng, self.tags, self.tokens, self.sources = rng, Counter(), {}, {}
        self.length, self.whole = rng.choice([4, 9]), rng.random() < 0.5
        self.own = rng.choice(["", "", "pack", "split", "split pack"])
        self.after = rng.choice(["", "split", "split pack", "pack", "pack"]) * (not self.own)
        self.is_named, self.seed = rng.random() < 0.6, rng.choice([None, 3, 3])
        for number in range(4):
            rows = documents(number, rng.randint(12, 30))
            table = pa.Table.from_pylist(rows)
            feed = rng.choice(
                [
                    partial(rf.from_arrays, table),
                    partial(rf.from_generator, iter, shards=[rows[:5], rows[5:]]),
                    partial(rf.read_parquet, write_parquet(folder / f"{number}.parquet", table, 4)),
                ]
            )()
            if rng.random() < 0.3:
                feed, rows = feed.filter(is_kept), list(filter(is_kept, rows))
            if rng.random() < 0.4 and self.seed is None:
                feed = feed.shuffle(number, window_bytes=rng.choice([400, 2**20]))
            self.sources[number] = feed
            self.tokens[number] = [token for row in rows for token in row["ids"]]
        self.weights = dict.fromkeys(range(rng.randint(1, 3)), 1)
        self.is_plain, self.is_nested, self.rows = len(self.weights) == 1, False, 40
        self.batch = self._batch()

    def _batch(self):
        size = self.rng.randint(1, 5)
        ways = [{"size": size}, {"size": size, "weight": "ids", "bucket": True}]
        ways += [{"budget": 9 * size, "weight": "ids", "bucket": b} for b in (False, True)]
        return self.rng.choice([{"size": size}, *ways])

    def change(self):
        rng = self.rng
        for kind in rng.sample(["batch", "weights", "rows", "feeds", "function", "nest"], 2):
            if kind == "batch":
                self.batch = self._batch()
            elif kind == "weights":
                self.weights = {n: rng.randint(1, 4) for n in self.weights}
            elif kind == "rows":
                self.rows = rng.randint(25, 60)
            elif kind == "feeds":
                chosen = {rng.choice(list(self.weights)), *rng.sample(range(4), rng.randint(0, 3))}
                if not self.is_named and chosen - set(self.weights):
                    chosen |= set(self.weights)  # Unnamed feeds cannot come and go at once.
                self.weights = {n: self.weights.get(n, 2) for n in sorted(chosen)}
                self.is_plain = len(chosen) == 1 and rng.random() < 0.6
            elif kind == "nest":
                self.is_nested = not self.is_nested
            elif "split" not in self.own + self.after and (
                "pack" not in self.own + self.after or (self.whole and self.length == 9)
            ):  # No document is ever half emitted, so none may start again.
                self.tags[rng.choice(list(self.weights))] += 1

    def _with(self, steps, feed):
        feed = feed.flat_map(in_pairs) if "split" in steps else feed
        return feed.pack("ids", self.length, whole=self.whole) if "pack" in steps else feed

    def _mixed(self, feeds, rows):
        weights = {name: self.weights.get(name, 2) for name in feeds}
        if not self.is_named:
            return rf.mix(list(feeds.values()), list(weights.values()), rows)
        return rf.mix(*({f"n{n}": own for n, own in d.items()} for d in (feeds, weights)), rows)

    def feed(self):
        feeds = {}
        for number in self.weights:
            feed = self.sources[number]
            feed = feed.map(partial(tagged, self.tags[number])) if self.tags[number] else feed
            feeds[number] = self._with(self.own, feed)
        if self.is_nested and len(feeds) > 2:
            first, *rest = feeds
            feeds = {first: feeds[first], 9: self._mixed({n: feeds[n] for n in rest}, 21)}
        feed = next(iter(feeds.values())) if self.is_plain else self._mixed(feeds, self.rows)
        feed = feed if self.seed is None else feed.shuffle(self.seed, window_bytes=500)
        return self._with(self.after, feed).batch(**self.batch)


def opened(state):
    """Return the state with its ledger as text, so that a failure shows what differs."""
    return state | {"ledger": zlib.decompress(base64.b64decode(state["ledger"]))}


def check_step(feed, before, steps, expected, after, rng):
    """Ranks, a resume with no flag, a skip and `batch_at` all agree with the unbroken run."""
    done = rng.randrange(steps)
    middle = run(feed, done, before)[1]
    world_size, ranks = rng.randint(1, 3), []
    for rank in range(world_size):
        with feed.loader(0, rank=rank, world_size=world_size) as loader:
            loader.load_state_dict(middle)
            ranks.append(list(map(record, itertools.islice(loader.cycle(), steps - done))))
            assert opened(saved(loader)) == opened(after)
    for whole, *shares in zip(expected[done:], *ranks, strict=True):
        assert [row for share in shares for row in share[3]] == whole[3]
    with feed.loader(0) as loader:
        if before:
            loader.load_state_dict(before, allow_changes=True)
        loader.skip(done)
        assert list(map(record, itertools.islice(loader.cycle(), steps - done))) == expected[done:]
        assert opened(saved(loader)) == opened(after)
    epoch, step, *_ = wanted = rng.choice(expected)
    assert record(feed.batch_at(step, epoch, state=after)) == wanted


@pytest.mark.parametrize("seed", [*range(12), 25, 39, 43, 86])
def test_random_changes_repeat_and_lose_no_token(seed, tmp_path, monkeypatch):
    rng, blocks = random.Random(seed), random.Random(seed)
    monkeypatch.setattr(
        "raydata_feed.scheduler.block_sizer.BlockSizer.record",
        lambda sizer, rows, summary: setattr(sizer, "rows", blocks.randint(1, 30)),
    )
    case, counts, state = Run(rng, tmp_path), Counter(), None
    for number in range(5):
        feed, steps = case.feed(), rng.choice([1, 1, 2, 3, 7, 15])
        records, after = run(feed, steps, state)
        if number == seed % 5:
            check_step(feed, state, steps, records, after, rng)
        counts.update(tokens_in(records))
        state = after
        case.change()
    # In the end all feeds are read on, until they are past all that was used out of order.
    case.weights, case.is_plain, case.rows = dict.fromkeys(range(4), 1), False, 97
    case.batch, most, checks = {"size": 50}, Counter(), 0
    for token, count in counts.items():
        most[token // APART] = max(most[token // APART], count)
    with case.feed().loader(0) as loader:
        loader.load_state_dict(state, allow_changes=True)
        while checks < 2:
            counts.update(tokens_in(map(record, loader)))
            own = {n: [counts[token] for token in tokens] for n, tokens in case.tokens.items()}
            if all(min(own[n]) > most[n] for n in own):
                assert all(max(each) - min(each) <= 1 for each in own.values())
                checks += 1
            assert loader.epoch < 300
        figures = loader.stats(show=False)["feeds"].values()
    assert sum(map(sum, own.values())) == counts.total()
    if "pack" in case.own + case.after:
        assert sorted(each["tokens"] for each in figures) == sorted(map(sum, own.values()))
