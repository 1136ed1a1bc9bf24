"""What both writers do when a block is lost, and where their warnings point."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.scheduler.hosts import Host
from raydata_feed.scheduler.retry import MOST_LOSSES, BlockLostError

ROWS = 1000


@pytest.fixture(params=["recordio", "parquet"])
def write(request, tmp_path):
    """A function that writes the rows, and returns a feed of what it wrote."""
    feed = rf.from_arrays({"n": np.arange(ROWS)}).map(dict)

    def write():
        if request.param == "parquet":
            feed.write_parquet(tmp_path / "a.parquet", num_workers=0)
            return rf.read_parquet(tmp_path)
        feed.write_recordio(tmp_path, rows_per_shard=300, num_workers=0)
        return rf.read_recordio(tmp_path)

    return write


def lose_blocks(monkeypatch, in_a_row):
    fetch, calls = Host.fetch, count(1)

    def unreliable(host, handle, timeout):
        if next(calls) % (in_a_row + 1):
            raise BlockLostError("a block was lost")
        return fetch(host, handle, timeout)

    monkeypatch.setattr(Host, "fetch", unreliable)


def test_lost_blocks_lose_and_repeat_no_row(write, monkeypatch):
    with monkeypatch.context() as patch:
        lose_blocks(patch, MOST_LOSSES)
        written = write()
    assert written.batch(2 * ROWS).batch_at(0)["n"].tolist() == list(range(ROWS))


def test_too_many_losses_in_a_row_are_an_error(write, monkeypatch):
    lose_blocks(monkeypatch, MOST_LOSSES + 1)
    with pytest.raises(BlockLostError):
        write()


def test_warnings_point_at_the_call_that_writes(write, monkeypatch):
    report, calls = Host.report, count()
    monkeypatch.setattr(
        Host, "report", lambda host: replace(report(host), warnings=[f"note {next(calls)}"])
    )
    with pytest.warns(rf.FeedWarning, match="note") as caught:
        write()
    assert caught[-1].filename == __file__
