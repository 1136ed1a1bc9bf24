import logging
import re
import threading
import time
import urllib.request
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import raydata_feed as rf
from raydata_feed.loading import monitor
from raydata_feed.runtime.session import connect
from tests.processes import missing, wait_until
from tests.promises import write_parquet
from tests.teachers.echo import teacher_of


@pytest.fixture
def stalls(monkeypatch):
    """What is logged of waits, which count as stalls almost at once."""
    monkeypatch.setattr(monitor, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.05)
    lines, handler, log = [], logging.Handler(), logging.getLogger("raydata_feed")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)


def wait_for(pattern, lines):
    wait_until(lambda: any(re.search(pattern, line) for line in lines), 30)


def rows(count=64):
    return rf.from_arrays({"n": np.arange(count)})


def test_a_stall_names_the_rank_the_steps_and_the_function(stalls):
    def stuck(batch):
        if batch.step == 3:
            wait_for(
                r"Rank 1 has waited \d+ s .*from_arrays: this process is making .*collate", stalls
            )

    list(rows().batch(8).loader(0, rank=1, world_size=2, collate=stuck))


def test_a_stall_in_the_device_copy_is_not_blamed_on_readers(stalls, monkeypatch):
    def stuck(tensor, *arguments, **options):
        wait_for("copied to the device", stalls)
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", stuck)
    list(rows().batch(64).loader(0, framework="torch", device="meta"))


def test_a_stall_in_loading_names_the_file(stalls, tmp_path):
    def parse(row):
        if row["n"] == 63:
            wait_for(r"reading chunks .*a\.parquet.* with map\(parse\)", stalls)
        return row

    path = write_parquet(tmp_path / "a.parquet", {"n": np.arange(64)})
    list(rf.read_parquet(path).map(parse).cache().batch(8).loader(0))


def test_a_stall_before_the_first_batch_is_logged_ever_more_rarely(stalls):
    def score(batch):
        while len(stalls) < 4:
            time.sleep(0.01)
        return {"echo": batch["n"]}

    began = time.monotonic()
    list(rows().distill(teacher_of(score)).batch(8).loader(0))
    assert time.monotonic() - began > 8 * monitor.STALL_SECONDS
    assert "looking at the first rows with from_arrays, distill(T)" in stalls[3]


def test_a_slow_trainer_is_no_stall_and_the_thread_ends_with_its_loader(stalls):
    before = set(threading.enumerate())
    loader = rows().batch(8).loader(0)
    for _ in loader:
        time.sleep(0.2)
        break
    time.sleep(0.2)
    assert not stalls or loader.stats(show=False)["start_seconds"] > monitor.STALL_SECONDS
    (thread,) = (t for t in set(threading.enumerate()) - before if "watch" in t.name)
    del loader
    thread.join(30)
    assert not thread.is_alive()


def scraped(feed):
    """That feed's samples, from the Prometheus endpoint of this process's cluster."""
    from prometheus_client.parser import text_string_to_metric_families

    node = connect().ask("own_node")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))
    with direct.open(request, timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (sample.name, sample.labels.get("name", "")): sample
        for family in families
        for sample in family.samples
        if sample.labels.get("feed") == feed
    }


def test_a_served_feed_logs_its_stall_and_gives_its_figures_to_prometheus(stalls, tmp_path):
    if not find_spec("prometheus_client"):
        missing("Ray's metrics need ray[default]")

    def parse(row):
        while row["n"] == 63 and not (tmp_path / "go").exists():
            time.sleep(0.02)
        time.sleep(0.06 * (row["n"] >= 32))
        return row

    def release():
        try:
            wait_for(r"Rank 0 .* of watched: the readers are making .* with map\(parse\)", stalls)
        finally:
            (tmp_path / "go").touch()

    def is_published():
        time.sleep(0.5)
        samples.update(scraped("watched"))
        return all(key in samples and samples[key].value == expected[key] for key in expected)

    samples, feed = {}, rows().map(parse).batch(8)
    with feed.serve("watched", 1, 1) as service, rf.connect("watched", 0) as loader:
        (releasing := threading.Thread(target=release)).start()
        list(loader)
        releasing.join()
        figures = loader.stats(show=False)
        assert service.stats(show=False)["reader_seconds"] == figures["reader_seconds"]
        expected = {
            ("ray_feed_rows", ""): 64,
            ("ray_feed_readers", ""): 1,
            ("ray_feed_wait_share", ""): figures["wait_share"],
            ("ray_feed_reader_seconds", "map(parse)"): figures["reader_seconds"]["map(parse)"],
            ("ray_feed_bottleneck", "map(parse)"): 1,
        }
        with suppress(AssertionError):  # The comparison below says what differs.
            wait_until(is_published, 40)  # Ray exports every 10 seconds.
        assert {key: samples[key].value for key in expected if key in samples} == expected
    assert any("map(parse)" in line for line in stalls)
    assert samples["ray_feed_rows", ""].labels["rank"] == "0"
    for closed in (service, loader):
        assert "map(parse): raise num_workers (now 1)" in closed.stats(show=False)["verdict"]
