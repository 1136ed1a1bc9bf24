"""State of the first release resumes on a feed that got the argument which the changelog names."""

import itertools
import json
import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.loading.migration import from_version_1
from raydata_feed.loading.state import load_state
from raydata_feed.recipe.fingerprint import Fingerprint
from tests.loading.stored_feeds import STORED
from tests.loading.upgraded_feeds import UPGRADES, batched, partitions
from tests.promises import rows_of
from tests.sources import upgraded_tables

SAVED = json.loads((STORED / "upgrades_v1.json").read_text())
MENDED = {"wrapped": {-1: 2**64 - 1}, "decimal comma": {12.5: 12500}}
"""It has the right value for each one that the first release got wrong."""


@pytest.mark.parametrize("name", UPGRADES)
def test_old_state_resumes_with_the_same_batches(name, tmp_path):
    make, arguments = UPGRADES[name]
    loader, right = batched(make(tmp_path, **arguments)).loader(0), MENDED.get(name, {})
    loader.load_state_dict(SAVED[name]["state"])
    assert list(map(rows_of, itertools.islice(loader, 2))) == [
        [row | {"v": right.get(row["v"], row["v"])} if right else row for row in batch]
        for batch in SAVED[name]["next"]
    ]


@pytest.mark.parametrize("name", ["partitions", "mixed partitions"])
def test_old_state_does_not_resume_with_text_in_place_of_numbers(name, tmp_path):
    feed = partitions(tmp_path)
    loader = batched(feed if name == "partitions" else rf.mix([feed, feed], [1, 1])).loader(0)
    with pytest.raises(rf.StateError, match=r"to resume, add schema=\{'k': 'int64'\}"):
        loader.load_state_dict(SAVED[name]["state"])


@pytest.mark.parametrize("kind", ["float32", rf.text()])
def test_a_type_of_another_size_may_give_another_order_and_is_refused(kind, tmp_path):
    loader = batched(UPGRADES["rounded"][0](tmp_path, schema={"v": kind})).loader(0)
    with pytest.raises(rf.StateError, match="another feed: data"):
        loader.load_state_dict(SAVED["rounded"]["state"])


def test_old_state_resumes_when_an_int96_column_is_declared(tmp_path):
    path, times = tmp_path / "a.parquet", np.arange(40).astype("M8[s]")
    pq.write_table(pa.table({"at": times}), path, use_deprecated_int96_timestamps=True)
    next(iter(loader := rf.read_parquet(path).batch(10).loader(0)))
    state = loader.state_dict()
    loader = rf.read_parquet(path, schema={"at": "datetime64[us]"}).batch(10).loader(0)
    with pytest.raises(rf.StateError, match="another feed: data"):
        loader.load_state_dict(state)
    loader.load_state_dict(state | {"version": 1})
    assert np.array_equal(np.concatenate([batch["at"] for batch in loader]), times[10:])


def test_the_fingerprint_that_a_service_sends_takes_old_state_too(tmp_path):
    feed = batched(partitions(tmp_path, schema={"k": "int64"}))
    sent = pickle.dumps(Fingerprint.of(feed._recipe))
    assert b"Recipe" not in sent
    fingerprint = pickle.loads(sent)
    assert from_version_1(SAVED["partitions"]["state"], fingerprint)["feed"] == fingerprint


@pytest.mark.parametrize("name", ["shuffled", "mixed"])
def test_a_service_names_the_option_that_keeps_row_groups_whole(name, monkeypatch):
    monkeypatch.setattr("raydata_feed.sources.parquet_pieces.LARGEST_WHOLE_GROUP", 50)
    monkeypatch.setattr("raydata_feed.sources.parquet_pieces.PIECE_BYTES", 16)
    first = json.loads((upgraded_tables.STORED / "tables_v1.json").read_text())[name]["state"]
    split = upgraded_tables.FEEDS[name](None).batch(4)
    with split.loader(0) as loader:
        loader.load_state_dict(first)
        later = loader.state_dict()
    monkeypatch.setattr(rf, "read_parquet", partial(rf.read_parquet, split_row_groups=False))
    whole = upgraded_tables.FEEDS[name](None).batch(4)

    def step_in_service(feed, state):
        sent = pickle.loads(pickle.dumps(Fingerprint.of(feed._recipe)))
        return load_state(state, sent, False, lambda position: None)[0].step

    for state in first, later:
        with pytest.raises(rf.StateError, match=r"add split_row_groups=False to that call\. To"):
            step_in_service(split, state)
        assert step_in_service(whole, state) == 5
