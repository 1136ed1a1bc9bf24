import json
from pathlib import Path

import pytest

import raydata_feed as rf
from tests.columns.test_nulls import seen

ROWS = {
    "number": [1, None, 3],
    "text": ["a", None, ""],
    "nested": [[[1], None, [None]], [[]], None],
    "whole": [1.5, 2.5, 3.5],
    "chat": [[{"role": "user", "content": None}], None, "é"],
}
"""The committed data set holds these rows, so they must never change."""


def test_shards_of_format_version_2_still_open():
    assert seen(rf.read_recordio(Path(__file__).parent / "format_v2")) == ROWS


FEEDS = {
    "plain": lambda feed: feed,
    "shuffled": lambda feed: feed.shuffle(),
    "expanded": lambda feed: feed.flat_map(lambda row: [row] * 2).shuffle(full=True),
}


@pytest.mark.parametrize("kind", FEEDS)
def test_shards_with_nulls_do_not_depend_on_the_writers(kind, tmp_path, monkeypatch):
    """The number of writers decides where blocks end, and so which of them hold a null."""
    lines = [{"n": None if n % 41 == 7 else n, "ids": [n, None][: 1 + n // 99]} for n in range(120)]
    (tmp_path / "in").mkdir()
    for part in range(8):
        own = lines[part * 15 :][:15]
        (tmp_path / f"in/{part}.jsonl").write_text("\n".join(map(json.dumps, own)))
    feed = FEEDS[kind](rf.read_jsonl(tmp_path / "in"))
    monkeypatch.setattr("raydata_feed.writing.planner.SHARD_BYTES", 1000)

    def shards(writers):
        monkeypatch.setattr("raydata_feed.scheduler.cursor.Cursor.num_readers", writers)
        monkeypatch.setattr(
            "raydata_feed.scheduler.block_sizer.BlockSizer.record",
            lambda sizer, rows, summary: setattr(sizer, "rows", 100 // writers),
        )
        feed.write_recordio(folder := tmp_path / str(writers), num_workers=0)
        return [path.read_bytes() for path in sorted(folder.glob("part-*"))]

    assert len(expected := shards(1)) > 3
    assert shards(3) == expected == shards(8)
