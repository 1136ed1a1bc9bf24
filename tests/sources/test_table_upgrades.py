"""State that the first release saved over Parquet and CSV files resumes on the same batches."""

import itertools
import json
import re

import pytest

import raydata_feed as rf
from raydata_feed.sources import parquet_pieces
from tests.promises import plain
from tests.sources.upgraded_tables import FEEDS, STORED, chats

SAVED = json.loads((STORED / "tables_v1.json").read_text())


def resumed(feed, state):
    """Return the next two batches, and the state that the loader saves before them."""
    with feed.batch(4).loader(0) as loader:
        loader.load_state_dict(state)
        saved, batches = loader.state_dict(), itertools.islice(loader, 2)
        return [{name: plain(column) for name, column in b.items()} for b in batches], saved


def test_the_error_names_the_step_that_makes_json_fields_flat_again(tmp_path):
    state, batches = SAVED["chats"].values()
    with pytest.raises(rf.StateError, match="now JSON fields") as caught:
        resumed(chats(tmp_path), state)
    schema = eval(re.search(r"add schema=(\{.*\}) to", str(caught.value))[1])
    assert resumed(chats(tmp_path, schema=schema), state)[0] == batches
    members = {"columns": ["n", "chat.role", "chat.turn", "meta"], "schema": {"meta": rf.text()}}
    assert resumed(chats(tmp_path, **members), state)[0] == batches


@pytest.mark.parametrize("name", ["in order", "shuffled", "mixed", "wide"])
def test_a_run_keeps_the_chunks_that_it_began_with(name, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_pieces, "LARGEST_WHOLE_GROUP", 50)
    monkeypatch.setattr(parquet_pieces, "PIECE_BYTES", 16)
    feed, (state, batches) = FEEDS[name](tmp_path), SAVED[name].values()
    found, later_state = resumed(feed, state)
    assert found == batches == resumed(feed, later_state)[0]
    with feed.batch(4).loader(0) as loader:
        own = loader.state_dict()
        assert own["feed"] != later_state["feed"]
        loader.load_state_dict(later_state)
        loader.load_state_dict(own)
        assert loader.state_dict() == own


def test_a_wide_table_has_larger_chunks(tmp_path):
    feed = FEEDS["wide"](tmp_path)
    assert len(feed._recipe.source.chunks.nbytes) == 1
    rf.read_csv(tmp_path / "wide.csv").write_recordio(tmp_path / "shards", num_workers=0)
    assert len(rf.read_recordio(tmp_path / "shards")._recipe.source.chunks.nbytes) == 1
