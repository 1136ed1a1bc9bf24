"""A field type that is defined only here works everywhere, through the documented interface."""

import pickle
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydata_feed as rf
from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.build import build, build_at_once
from raydata_feed.columns.column import Compound
from raydata_feed.columns.field_type import FIELD_TYPES, type_with_value_class
from raydata_feed.columns.mismatch import InvalidValue, Mismatch
from raydata_feed.columns.samples import size_of
from raydata_feed.columns.types import CompoundType
from raydata_feed.columns.values import values_of


@dataclass
class Clip:
    """A recording, which is the value of the new type in a sample."""

    rate: int
    wave: np.ndarray
    speaker: str

    def copy(self):
        return Clip(self.rate, self.wave.copy(), self.speaker)


@dataclass(frozen=True, repr=False)
class ClipType(CompoundType):
    """Recordings at one sampling rate. A batch's column is a list of `Clip`."""

    rate: int

    tag = "clip"
    value_class = Clip

    def __repr__(self):
        return f"clip({self.rate})"

    @property
    def parts(self):
        return {"wave": rf.sequence("float32"), "speaker": rf.text()}

    @property
    def blank(self):
        return Clip(self.rate, np.zeros(0, np.float32), "")

    @classmethod
    def infer(cls, value):
        return cls(value.rate) if isinstance(value, Clip) else None

    def build(self, values, classes):
        if classes != {Clip}:
            raise Mismatch.of_value(values[0])
        if any(clip.rate != self.rate for clip in values):
            raise Mismatch(0, f"the rate {values[0].rate}")
        parts = {
            name: build_at_once([getattr(clip, name) for clip in values], kind)
            for name, kind in self.parts.items()
        }
        return self.cast(Compound(self, parts))

    def check(self, parts):
        if (wrong := np.flatnonzero(np.isnan(parts["wave"].items))).size:
            raise InvalidValue(int(wrong[0]), "a NaN in its wave").within(parts["wave"].offsets)

    def to_values(self, column):
        rows = zip(*map(values_of, column.parts.values()), strict=True)
        return [Clip(self.rate, wave, speaker) for wave, speaker in rows]

    def slicer(self, name, column, framework):
        slicer = super().slicer(name, column, framework)
        if framework == "numpy":
            return slicer
        return lambda start, stop: [
            Clip(clip.rate, torch.from_numpy(clip.wave), clip.speaker)
            for clip in slicer(start, stop)
        ]

    @property
    def arrow_name(self):
        return f"clip {self.rate}"

    @classmethod
    def of_parts(cls, arrow_name, parts):
        return cls(int(arrow_name.removeprefix("clip ")))

    def to_json(self):
        return {"type": self.tag, "rate": self.rate}

    @classmethod
    def from_json(cls, entry, parse):
        return cls(entry["rate"])


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    """This stands for the line in `columns/types/__init__.py`, and is undone after each test."""
    monkeypatch.setitem(FIELD_TYPES, ClipType.tag, ClipType)
    yield
    type_with_value_class.cache_clear()


ROWS = 40
CLIPS = ClipType(8000)
SCHEMA = {"n": rf.dense("int64"), "clip": CLIPS, "takes": rf.sequence(CLIPS)}


def clip(n):
    return Clip(8000, np.arange(n % 7, dtype=np.float32) + n, f"voix é{n}")


def sample(n):
    return {"n": n, "clip": clip(n), "takes": [clip(n + k) for k in range(n % 3)]}


def plain(value):
    if isinstance(value, Clip):
        return value.rate, value.wave.tolist(), value.speaker
    return list(map(plain, value.to_list() if isinstance(value, rf.Ragged) else value))


def mapped(rows=ROWS):
    return rf.from_arrays({"n": np.arange(rows)}).map(lambda row: sample(int(row["n"])))


def batches(feed, **options):
    with feed.loader(0, **options) as loader:
        return list(loader)


def checked_numbers(given):
    """Return the numbers of the batches' rows, after comparing each row with `sample`."""
    numbers = [n for batch in given for n in batch["n"].tolist()]
    for name in ("clip", "takes"):
        got = [value for batch in given for value in plain(batch[name])]
        assert got == [plain(sample(n)[name]) for n in numbers]
    return numbers


def assert_holds_the_samples(feed):
    assert feed.schema == SCHEMA
    assert checked_numbers(batches(feed.batch(16))) == list(range(ROWS))


def test_it_is_inferred_from_a_map():
    assert_holds_the_samples(mapped())


def test_it_is_inferred_from_items():
    assert_holds_the_samples(rf.from_items([sample(n) for n in range(ROWS)]))


def test_a_declaration_gives_the_type_that_no_value_shows():
    items = [{"takes": []}] * 3
    assert rf.from_items(items).schema == {"takes": rf.sequence("int64")}
    feed = rf.from_items(items, schema={"takes": rf.sequence(CLIPS)})
    assert repr(feed.schema) == "{'takes': rf.sequence(clip(8000))}"
    assert plain(feed.batch(3).batch_at(0)["takes"]) == [[], [], []]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Clip(44100, np.ones(2), ""), r"the rate 44100 in row 1, but its type is clip\(8000\)"),
        (Clip(8000, np.array([np.nan]), ""), "in row 1 has a NaN in its wave"),
        ("hello", "the str value 'hello' in row 1"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error_that_names_its_row(value, message):
    with pytest.raises(rf.SchemaError, match=f"field 'clip' .*{message}"):
        rf.from_arrays({"clip": [clip(1), value]}, schema={"clip": CLIPS})


def test_a_null_can_be_filled():
    feed = rf.from_arrays({"clip": [clip(1), None]}, fill_null={"clip": clip(2)})
    assert plain(feed.batch(2).batch_at(0)["clip"]) == plain([clip(1), clip(2)])


def test_a_generator_may_reuse_its_value():
    def reusing():
        value = clip(1)
        for n in range(3):
            value.wave[0] = n
            yield {"clip": value}

    (batch,) = batches(rf.from_generator(reusing).batch(3))
    assert [value.wave.tolist() for value in batch["clip"]] == [[0], [1], [2]]
    assert size_of(Clip(8000, np.zeros(1000, np.float32), "")) == pytest.approx(4000, abs=50)


def test_it_is_filtered_cached_and_shuffled():
    feed = mapped().filter(lambda row: len(row["clip"].wave) > 2).cache().shuffle(1).batch(5)
    with feed.loader(0) as loader:
        first, second = (checked_numbers(list(loader)) for _ in range(2))
    assert sorted(first) == sorted(second) == [n for n in range(ROWS) if n % 7 > 2]
    assert sorted(first) != first != second


def test_a_row_weighs_as_much_as_its_first_part():
    given = batches(mapped().batch(budget=12, weight="clip"))
    assert checked_numbers(given) == list(range(ROWS))
    weights = [sum(len(value.wave) for value in batch["clip"]) for batch in given]
    assert [batch.global_weight for batch in given] == weights
    assert max(weights) == 12


def test_it_is_packed_and_padded():
    (batch,) = batches(mapped(3).pack("takes", 4).batch(1))
    assert plain(batch["takes"]) == [plain([clip(1), clip(2), clip(3), CLIPS.blank])]


def test_torch_gets_the_tensors_that_the_type_makes():
    given = batches(mapped().batch(16), framework="torch")
    assert checked_numbers(given) == list(range(ROWS))
    for value in given[0]["clip"][1], given[0]["takes"][1][0]:
        assert isinstance(value.wave, torch.Tensor)


@pytest.mark.parametrize("framework", ["numpy", "arrow"])
def test_its_arrow_form_reads_back(framework):
    (batch,) = batches(mapped().batch(ROWS), framework=framework)
    table = batch.to_arrow()
    table.validate(full=True)
    assert table["clip"].type.type_name == "clip 8000"
    assert table["clip"].to_pylist()[2] == {"wave": [2, 3], "speaker": "voix é2"}
    assert isinstance(batch["clip"], pa.Array if framework == "arrow" else list)
    assert_holds_the_samples(rf.from_arrays(table))


def test_blocks_of_it_are_pickled_and_gathered():
    columns = {name: build([sample(n)[name] for n in range(ROWS)], SCHEMA[name]) for name in SCHEMA}
    whole = Block(columns, np.arange(ROWS))
    halves = [pickle.loads(pickle.dumps(whole.cut(at, at + 20), 5)) for at in (0, 20)]
    rows = np.random.default_rng(0).permutation(ROWS)
    block = gather(halves, np.array([0, 20, 40]), rows)
    assert block.schema == SCHEMA
    values = {name: values_of(column) for name, column in block.columns.items()}
    assert checked_numbers([values]) == rows.tolist()


def test_shards_hold_it(tmp_path):
    mapped().write_recordio(tmp_path / "shards", num_workers=0, rows_per_shard=16)
    assert_holds_the_samples(rf.read_recordio(tmp_path / "shards"))


def test_parquet_holds_it(tmp_path):
    mapped().write_parquet(tmp_path / "clips.parquet", num_workers=0)
    assert_holds_the_samples(rf.read_parquet(tmp_path / "clips.parquet"))


def test_a_release_without_the_type_refuses_its_shards(tmp_path, monkeypatch):
    mapped().write_recordio(tmp_path / "shards", num_workers=0)
    monkeypatch.delitem(FIELD_TYPES, ClipType.tag)
    with pytest.raises(rf.DataError, match=r"'clip'.*upgrade raydata_feed"):
        rf.read_recordio(tmp_path / "shards")
