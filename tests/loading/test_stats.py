"""Each bottleneck is a sleep that outweighs all else by far, also on a busy machine."""

import inspect
import json
import re
import threading
import time

import fsspec
import numpy as np
import pytest
import torch
from pyarrow import csv, fs

import raydata_feed as rf
from raydata_feed.loading import epoch_reader
from raydata_feed.loading.stats.verdict import judge_pools
from raydata_feed.storage import retries
from tests.processes import wait_until
from tests.promises import write_parquet
from tests.teachers.echo import teacher_of

pytestmark = pytest.mark.slow

ROWS = 64
PLANTED = 0.3
"""Seconds in all. With actors it is more, since they first import what they need."""


@pytest.fixture(scope="module", autouse=True)
def imported(tmp_path_factory):
    """What is imported on first use would compete with the sleeps."""
    path = write_parquet(tmp_path_factory.mktemp("warm") / "a.parquet", {"ids": [[1], [1, 2]]})
    figures_of(rf.read_parquet(path).shuffle().batch(1), framework="torch", device="meta")


def rows():
    return rf.from_arrays({"n": np.arange(ROWS)})


def figures_of(feed, num_workers=0, epochs=1, train=lambda: None, **options):
    with feed.loader(num_workers, **options) as loader:
        for _ in range(epochs):
            for _ in loader:
                train()
        return loader.stats(show=False)


def assert_verdict(figures, stage, *settings):
    assert figures["bottleneck"] == stage, figures
    assert all(word in figures["verdict"] for word in (stage, *settings)), figures["verdict"]


def napping(name, seconds, result=lambda given, *_: given):
    def function(*given, **options):
        if seconds:
            time.sleep(seconds)
        return result(*given, **options)

    function.__name__ = name
    return function


def echo(batch):
    return {"echo": batch["n"]}


class Hooked(fs.FSSpecHandler):
    """Local files, with a function that runs before each is opened."""

    def __init__(self):
        super().__init__(fsspec.filesystem("file"))
        self.hook = lambda: None

    def open_input_file(self, path):
        self.hook()
        return super().open_input_file(path)

    open_input_stream = open_input_file


def stored(form, folder, filesystem=None):
    if form == "shards":
        rows().write_recordio(folder, num_workers=0, rows_per_shard=ROWS // 2)
        return rf.read_recordio(folder, filesystem=filesystem)
    if form == "parquet":
        path = write_parquet(folder / "a.parquet", {"n": np.arange(ROWS)})
        return rf.read_parquet(path, filesystem=filesystem)
    (folder / "a.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(ROWS)))
    return rf.read_csv(folder / "a.csv", filesystem=filesystem)


@pytest.mark.parametrize("form", ["parquet", "shards", "csv"])
def test_the_verdict_names_slow_storage(form, tmp_path):
    handler = Hooked()
    feed = stored(form, tmp_path, fs.PyFileSystem(handler)).batch(8)
    handler.hook = lambda: time.sleep(PLANTED)
    assert_verdict(figures_of(feed), "storage", "num_workers", "columns=")


def test_the_verdict_names_slow_decoding(tmp_path, monkeypatch):
    feed, read = stored("csv", tmp_path).batch(8), csv.read_csv
    monkeypatch.setattr(csv, "read_csv", napping("read_csv", PLANTED, read))
    assert_verdict(figures_of(feed), "decoding", "num_workers", "columns=")


@pytest.mark.parametrize("slow", ["map(first)", "filter(second)", "random_map(third)"])
def test_the_verdict_names_the_slow_function_of_a_fused_chain(slow):
    first, second, third, last = (
        napping(name, PLANTED / ROWS * (name in slow))
        for name in ("first", "second", "third", "last")
    )
    figures = figures_of(rows().map(first).filter(second).random_map(third).filter(last).batch(8))
    assert_verdict(figures, slow, "num_workers", "cache()")
    assert {"map(first)", "filter(second)", "random_map(third)"} < figures["reader_seconds"].keys()


def slow_samples():
    for n in range(ROWS):
        time.sleep(PLANTED / ROWS)
        yield {"n": n}


class SlowItems:
    def __len__(self):
        return ROWS

    def __getitem__(self, n):
        time.sleep(PLANTED / ROWS)
        return {"n": n}


def slow_weight(path):
    return rows().batch(budget=8, weight=napping("heft", PLANTED / ROWS, lambda row: 1))


def slow_groups(path):
    return rows().map_batches(napping("scale", PLANTED / 8), rows=8).map(dict).batch(8)


def slow_generator(path):
    return rf.from_generator(slow_samples).map(dict).batch(8)


def slow_items(path):
    return rf.from_items(SlowItems()).map(dict).batch(8)


def slow_before_cache(path):
    return stored("parquet", path).map(napping("parse", PLANTED / ROWS)).cache().batch(8)


def slow_in_a_packed_mix(path):
    tokens = rf.from_arrays({"ids": [[1, 2, 3]] * (ROWS // 2)})
    slow = tokens.map(napping("parse", 2 * PLANTED / ROWS), schema=tokens.schema)
    return rf.mix([tokens, slow], [1, 1]).pack("ids", 6).batch(4)


@pytest.mark.parametrize(
    ("make", "stage", "setting"),
    [
        (slow_groups, "map_batches(scale)", "rows="),
        (slow_generator, "from_generator(slow_samples)", "batched=True"),
        (slow_items, "from_items", "from_arrays"),
        (slow_weight, "weight(heft)", "a field"),
        (slow_before_cache, "map(parse)", "map_batches"),
        (slow_in_a_packed_mix, "map(parse)", "map_batches"),
    ],
)
def test_the_verdict_names_other_slow_user_code(make, stage, setting, tmp_path):
    assert_verdict(figures_of(make(tmp_path)), stage, "num_workers", setting)


@pytest.mark.parametrize("draws", ["itself", "an earlier step", "random_map", "a later step"])
def test_the_verdict_advises_no_cache_that_would_be_refused(draws):
    nap = napping("parse", PLANTED / ROWS)

    def parse(row):
        return nap(flip(row) if draws == "itself" else row)

    def flip(row, rng=None):
        return row if np.random.rand() < 2 else None

    feed = {
        "itself": rows().map(parse),
        "an earlier step": rows().map(flip).map(parse),
        "random_map": rows().random_map(lambda row, rng: row).map(parse),
        "a later step": rows().map(parse).map(flip),
    }[draws]
    figures = figures_of(feed.batch(8))
    assert_verdict(figures, "map(parse)", "num_workers")
    assert ("cache()" in figures["verdict"]) == (draws == "a later step")


def test_the_verdict_names_a_slow_collate():
    figures = figures_of(rows().batch(8), collate=napping("stack", PLANTED / 8))
    assert_verdict(figures, "collate(stack)", "num_workers")


def test_building_a_class_counts_for_its_step():
    class Stack:
        def __init__(self):
            time.sleep(PLANTED)

        def __call__(self, batch):
            return batch

    assert_verdict(figures_of(rows().batch(8), collate=Stack), "collate(Stack)")


def test_the_verdict_names_a_slow_teacher_in_process():
    slow = teacher_of(napping("score", PLANTED / 8, echo), batch_size=8, name="slow")
    figures = figures_of(rows().distill({"a": teacher_of(echo), "b": slow}).batch(8))
    assert_verdict(figures, "teacher slow (version 'v1')", "num_workers", "distill(cache=)")
    assert "knowledge" not in figures["cache_hit_share"]


def test_the_verdict_names_the_slower_of_two_teachers_on_replicas(capsys):
    def score(batch):
        time.sleep(0.3 * (batch["n"][0] >= 32))  # The probe's rows would only delay the start.
        return {"echo": batch["n"]}

    quick = teacher_of(lambda batch: {"echo": batch["n"]}, name="quick")
    slow = teacher_of(score, batch_size=4, name="slow")
    with rows().distill({"a": quick, "b": slow}).batch(4).loader(1) as loader:
        list(loader)
        figures = loader.stats()
    assert_verdict(figures, "teacher slow (version 'v1')", "replicas (now 1)", "batch_size")
    assert figures["replicas"] == {f"teacher {n} (version 'v1')": 1 for n in ("quick", "slow")}
    assert re.search(r"1 replica +teacher slow", capsys.readouterr().out)


def test_the_verdict_names_slow_transfer():
    class Bulky:
        def __reduce__(self):
            time.sleep(0.25)
            return int, ()

    feed, line = rows().map(lambda row: row).batch(8), inspect.currentframe().f_lineno
    figures = figures_of(feed, 1, collate=lambda batch: Bulky())
    assert_verdict(figures, "transfer", "select", "prefetch_bytes")
    assert f"map(lambda at test_stats.py:{line})" in figures["reader_seconds"]


def test_the_verdict_names_slow_cutting(monkeypatch):
    monkeypatch.setattr(torch, "from_numpy", napping("wrap", PLANTED / 8, torch.from_numpy))
    figures = figures_of(rows().batch(16), framework="torch")
    assert_verdict(figures, "cutting batches", "batch size")


def test_the_verdict_names_a_slow_device_copy(monkeypatch):
    """Each step is sent alone, since whole blocks would all arrive before the clock starts."""
    monkeypatch.setattr(torch.Tensor, "to", napping("to", PLANTED / 4, torch.Tensor.to))
    figures = figures_of(rows().batch(6), framework="torch", device="meta", prefetch_steps=1)
    assert_verdict(figures, "device copy", "select")


def test_a_slow_trainer_is_told_to_change_nothing():
    figures = figures_of(rows().batch(ROWS // 2), train=lambda: time.sleep(0.75))
    assert_verdict(figures, "trainer", "Change nothing")
    assert figures["trainer_seconds"].keys() >= {"waiting for blocks", "cutting batches"}


def test_a_slow_trainer_whose_batches_are_mostly_padding_is_told_of_buckets():
    feed = rf.from_arrays({"ids": [[7] * n for n in (1, 1, 1, 97) * 2]})
    figures = figures_of(feed.batch(4), train=lambda: time.sleep(0.75))
    assert_verdict(figures, "trainer", "74% of", "batch(weight='ids', bucket=True)")


def test_the_epoch_that_filled_a_cache_is_left_out_of_the_verdict():
    feed = rows().map(napping("parse", 2 * PLANTED / ROWS)).cache()
    later = napping("scale", PLANTED / 8)
    figures = figures_of(feed.map_batches(later, rows=32).batch(8), epochs=2)
    assert next(iter(figures["reader_seconds"])) == "map(parse)"
    assert_verdict(figures, "map_batches(scale)", "since the first epoch")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_stats_from_another_thread_name_a_task_that_is_stuck(num_workers, tmp_path, monkeypatch):
    def stuck(row):
        while row["n"] == 399 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return row

    def is_named():
        seen.append(loader.stats(show=False))
        return seen[-1]["steps"] > 1 and "with map(stuck)" in seen[-1]["verdict"]

    monkeypatch.setattr(epoch_reader, "_HELD_UP_SECONDS", 0.2)
    feed, seen = rf.from_arrays({"n": np.arange(400)}).map(stuck).batch(4), []
    with feed.loader(num_workers, prefetch_steps=2) as loader:
        (trainer := threading.Thread(target=list, args=[iter(loader)])).start()
        try:
            wait_until(is_named)
        finally:
            (tmp_path / "go").touch()
            trainer.join()
    assert seen[-1]["bottleneck"] == "waiting for blocks"


@pytest.mark.parametrize(
    ("stage", "busy", "setting"),
    [
        ("map(f)", 0.9, "raise num_workers (now 4)"),
        ("map(f)", 0.3, "prefetch_bytes"),
        ("storage", 0.3, "window_bytes"),
        ("from_generator(f)", 0.3, "more shards="),
    ],
)
def test_more_readers_are_advised_only_while_all_are_busy(stage, busy, setting):
    figures = {"readers": 4, "reader_seconds": {stage: 9.0, "transfer": 1.0}}
    found, text = judge_pools(figures | {"reader_busy_share": busy, "teacher_seconds": {}})
    assert found == stage and setting in text and ("num_workers" in text) == (busy > 0.5)


def test_stats_can_be_asked_at_any_step_and_after_closing(capsys):
    with rows().batch(8).loader(0) as loader:
        seen = [loader.stats(), *(loader.stats() for _ in loader)]
    assert [figures["steps"] for figures in seen] == list(range(9))
    assert [figures["bottleneck"] is None for figures in seen] == [True] * 2 + [False] * 7
    capsys.readouterr()
    assert json.loads(json.dumps(loader.stats(show=False))).keys() == seen[0].keys()
    assert not capsys.readouterr().out


def test_a_rank_counts_its_own_valid_rows_and_their_bytes():
    feed = rf.from_arrays({"x": np.zeros((21, 1000), "uint8")}).batch(10)
    figures = figures_of(feed, epochs=2, rank=1, world_size=2)
    assert (figures["steps"], figures["rows"]) == (6, 20)
    assert figures["bytes_per_second"] / figures["rows_per_second"] == pytest.approx(1000, 0.02)


def test_time_between_loops_counts_for_nobody():
    with rows().batch(8).loader(0) as loader:
        for batch in loader:
            if batch.step == 3:
                break
        left = loader.stats(show=False)
        time.sleep(0.01)
        assert loader.stats(show=False)["seconds"] == left["seconds"]
    assert left["wait_seconds"] == pytest.approx(sum(left["trainer_seconds"].values()))


def test_padding_is_that_of_each_batch_at_its_longest_row():
    feed = rf.from_arrays({"ids": [[7] * n for n in (1, 3, 3, 1, 4, 4)], "n": np.arange(6)})
    assert figures_of(feed.batch(2))["padding_share"] == {"ids": 4 / 20}
    assert figures_of(feed.batch(2, weight="ids", bucket=True))["padding_share"] == {"ids": 0}
    packed = feed.pack("ids", 6).batch(2)
    segments = np.concatenate([batch["segment_ids"] for batch in packed.loader(0)])
    for same in (packed, feed.pack("ids", 6).map(dict).batch(2)):
        assert figures_of(same)["padding_share"] == {"packed rows": (segments == 0).mean()} != 0


def test_hits_of_the_knowledge_cache_are_counted(tmp_path):
    teacher = teacher_of(echo)
    cold, warm = (figures_of(rows().distill(teacher, tmp_path).batch(8)) for _ in range(2))
    # The probe scores the first 32 rows, which the epoch then finds.
    assert (cold["scored_rows"], cold["cached_rows"]) == (ROWS, 32)
    assert cold["cache_hit_share"] == {"knowledge": 32 / (ROWS + 32)}
    assert (warm["scored_rows"], warm["cache_hit_share"]) == (0, {"knowledge": 1})


def test_hits_of_kept_blocks_are_counted():
    feed = rows().map(dict).cache().batch(8)
    assert figures_of(feed)["cache_hit_share"] == {"blocks": 0}
    # The second epoch's hits, and those of the third, which is begun ahead.
    assert figures_of(feed, epochs=2)["cache_hit_share"]["blocks"] >= 1 / 2
    assert figures_of(rows().batch(8), epochs=2)["cache_hit_share"] == {}


def test_the_table_has_every_figure_and_ends_with_the_verdict(tmp_path, capsys, monkeypatch):
    def fail_twice():
        if failures:
            raise failures.pop()

    def tokens(row):
        time.sleep(PLANTED / ROWS)
        return {"n": row["n"], "inverse": 1 / row["n"], "ids": [1] * (1 + row["n"] % 2)}

    monkeypatch.setattr(retries, "PAUSES", (0,) * 6)
    handler, failures = Hooked(), [ConnectionError(), TimeoutError()]
    feed = stored("parquet", tmp_path, fs.PyFileSystem(handler))
    feed = feed.map(lambda row: {"n": int(row["n"])}).map(tokens, on_error="skip")
    with feed.distill(teacher_of(echo), tmp_path / "cache").batch(8).loader(0) as loader:
        handler.hook = fail_twice
        list(loader)
        figures = loader.stats()
    assert (figures["storage_retries"], figures["skipped_rows"], figures["rows"]) == (2, 1, 63)
    first, *lines, last = capsys.readouterr().out.splitlines()
    assert re.fullmatch(
        r"8 steps in .* rows/s, .*B/s\. The trainer waited .*% of the time\.", first
    )
    assert any(re.search(r"making blocks +map\(tokens\) +[\d.]+ +\d+%", line) for line in lines)
    assert re.fullmatch(r"Cache hits: \d+% of knowledge\.", lines[-3])
    assert lines[-2] == "Padding: 25% of ids."
    assert re.fullmatch(r"In flight: .*B\. Retries: 2 of storage\. Skipped rows: 1\.", lines[-1])
    assert last == figures["verdict"]
