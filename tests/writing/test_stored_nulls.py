from pathlib import Path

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
