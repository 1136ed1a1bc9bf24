import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Declared, fit_samples
from raydata_feed.formats import segments
from raydata_feed.formats.manifest import sealed
from raydata_feed.formats.rows import decode_rows, encode_rows
from raydata_feed.storage.folder import Folder
from raydata_feed.teachers.cache import KnowledgeCache
from tests.files import flip
from tests.processes import write_script
from tests.promises import epochs, numbers, read
from tests.teachers.echo import assert_aligned, label_in_refusal, teacher_of
from tests.writing.test_shards import sparse_and_graphs

FORMAT_V1 = Path(__file__).parent / "format_v1"


def segments_of(cache):
    return sorted(cache.glob("*/*.segment"))


def never_loads():
    raise AssertionError("the model was loaded")


@pytest.mark.parametrize("readers", [0, 2])
def test_later_epochs_students_and_shuffles_make_no_call(readers, spy, cache):
    """Pitfall 22. The second student could not even get the teacher's GPU."""
    feed = numbers(3000).shuffle().distill(spy.teacher(batch_size=8), cache).batch(100)
    with feed.loader(readers) as loader:
        for batch, _ in zip(loader.cycle(), range(75), strict=False):
            assert np.array_equal(batch["echo"][:, 0], batch["n"])
        assert loader.stats()["scored_rows"] == 3000
    assert sorted(spy.rows.values()) == list(range(3000))
    same_as = label_in_refusal(numbers(1), rf.Teacher(never_loads, "n", version="v1"), cache)
    teacher = rf.Teacher(never_loads, "n", version="v1", num_gpus=1, same_as=same_as)
    backwards = rf.from_arrays({"n": np.arange(3000)[::-1], "more": np.ones(3000)})
    with teacher:
        feed = backwards.shuffle(5).distill(teacher, str(cache)).map(dict).batch(64)
        assert_aligned(epochs(feed, num_workers=readers), range(3000))


def test_a_half_filled_cache_is_completed_and_equal_rows_are_asked_once(spy, cache):
    read(numbers(500).subset(range(0, 500, 2)).distill(spy.teacher(), cache))
    spy.clear()
    twice = rf.from_arrays({"n": np.arange(1000) // 2}).shuffle()
    assert_aligned(epochs(twice.distill(spy.teacher(), cache).batch(7)), [*range(500)] * 2)
    assert sorted(spy.rows.values()) == list(range(1, 500, 2))


def test_the_key_is_the_version_the_form_and_the_content(cache):
    def is_asked(columns, version="a/b", **options):
        calls = []
        teacher = teacher_of(
            lambda b: calls.append(1) or {"y": np.ones((1, 3))}, list(columns), version, **options
        )
        read(rf.from_arrays(columns).distill(teacher, cache))
        return bool(calls)

    pair = {"a": ["xy"], "b": ["z"]}
    assert is_asked(pair) and not is_asked(pair, batch_size=1, framework="torch", name="other")
    assert is_asked({"a": ["x"], "b": ["yz"]}) and is_asked({"b": ["xy"], "a": ["z"]})
    assert (
        is_asked(pair, "a-b")
        and is_asked(pair, "../../up")
        and len(list(cache.parent.iterdir())) == 1
    )
    for form in ("float16", rf.TopK(2), rf.TopK(1), rf.TopK(1, 2.0)):
        assert is_asked(pair, outputs={"y": form})
    assert not is_asked(pair, outputs={"y": rf.TopK(np.int8(1), 2)})
    for column in (np.zeros(1, "f4"), np.zeros(1, "i4"), [[[1], [2]]], [[[1, 2]]], [[[], [1, 2]]]):
        assert is_asked({"a": column})


def test_a_changed_model_under_its_old_version_is_noticed_by_its_types(spy, cache):
    def score(batch):
        return {"echo": np.ones((batch.num_rows, 3), "f4")}

    read(numbers(40).distill(spy.teacher(), cache))
    wider = teacher_of(score, same_as=label_in_refusal(numbers(1), teacher_of(score), cache))
    with pytest.raises(rf.SchemaError, match="earlier rows of this version had"):
        read(numbers(50).distill(wider, cache))


def random_value(kind, rng):
    if kind == rf.text():
        return "aé\0𝄞"[: rng.integers(5)]
    if kind == rf.binary():
        return rng.bytes(rng.integers(3))
    if hasattr(kind, "item"):
        return [random_value(kind.item, rng) for _ in range(rng.integers(3))]
    return rng.integers(0, 2, kind.shape).astype(kind.dtype)


@pytest.mark.parametrize("seed", range(40))
def test_rows_of_any_schema_come_back_and_equal_bytes_mean_equal_rows(seed):
    rng = np.random.default_rng(seed)
    kinds = [rf.text(), rf.binary(), rf.dense("?"), rf.dense("f2", (2, 3)), rf.dense("i8", 0)]
    kinds += [rf.sequence(kind) for kind in kinds] + [rf.dense("c8"), rf.dense("M8[s]")]
    kinds += [rf.sequence(kind) for kind in kinds]
    schema = {f"f{n}": kinds[rng.integers(len(kinds))] for n in range(rng.integers(1, 4))}
    samples = [{n: random_value(k, rng) for n, k in schema.items()} for _ in range(seed % 20)]
    block = Block(fit_samples(samples, schema, Declared(), str), np.arange(len(samples)))
    rows = encode_rows(block.columns)
    back = Block(decode_rows(rows, schema), block.ids)
    shown = list(map(repr, block.samples()))
    assert back.schema == schema and list(map(repr, back.samples())) == shown
    assert len(set(rows)) == len(set(shown))
    assert encode_rows(block.cut(len(block) // 2, len(block)).columns) == rows[len(block) // 2 :]


@pytest.mark.parametrize("seed", range(12))
def test_damage_anywhere_is_computed_again_with_one_warning(seed, spy, cache):
    rng, feed = np.random.default_rng(seed), numbers(300).distill(spy.teacher(), cache).batch(64)
    expected = epochs(feed)
    segment = max(segments_of(cache), key=os.path.getsize)
    size = segment.stat().st_size
    if seed == 0:
        flip(next(cache.glob("*/knowledge.json")), 100)
    elif seed < 3:
        os.truncate(segment, size // 2 * (seed - 1))
    else:
        flip(segment, size - seed * 2 if seed < 6 else int(rng.integers(size - 24)), seed % 8)
    spy.clear()
    with pytest.warns(rf.FeedWarning, match="is damaged; teacher load_echo .* computes again"):
        assert epochs(feed) == expected
    assert seed < 6 or 1 <= len(spy.rows.values()) <= 2
    spy.clear()
    assert epochs(feed) == expected and spy.rows.values() == []


def test_a_cache_that_is_cut_or_deleted_under_a_loader(spy, cache):
    with numbers(900).distill(spy.teacher(), cache).batch(64).loader(0) as loader:
        expected = [batch["echo"].tolist() for batch in loader]
        assert [batch["echo"].tolist() for batch in loader] == expected
        os.truncate(segments_of(cache)[-1], 0)
        with pytest.warns(rf.FeedWarning):
            assert [batch["echo"].tolist() for batch in loader] == expected
        shutil.rmtree(cache)
        assert [batch["echo"].tolist() for batch in loader] == expected


def opened(cache):
    spec = teacher_of(dict)._backend.spec
    return KnowledgeCache(Folder.of(cache, None), spec, {"n": rf.dense("int64")})


def put(store, ns, noise=0.0, width=1):
    knowledge = Block({"y": np.outer(ns, np.ones(width)) + noise}, ns)
    store.put(store.keys_of({"n": ns}), knowledge, warnings.warn)


def get(store, ns, width=1):
    hits, columns = store.get(store.keys_of({"n": ns}), {"y": rf.dense("f8", width)}, pytest.fail)
    return dict(zip(ns[hits].tolist(), columns["y"][:, 0].tolist(), strict=True))


def test_many_writers_merge_side_by_side_and_lose_nothing(cache):
    def write(writer):
        store = opened(cache)
        for step in range(40):
            put(store, np.arange(50) + 200 * step + 50 * writer)
            so_far = (np.arange(50) + 200 * np.arange(step + 1)[:, None] + 50 * writer).ravel()
            assert get(store, so_far) == {n: n for n in so_far}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert get(opened(cache), np.arange(9000)) == {n: n for n in range(8000)}
    assert len(segments_of(cache)) < 30


def test_of_two_answers_for_a_row_one_counts_before_and_after_merging(cache):
    store, ns = opened(cache), np.arange(100)
    for noise in (0.0, 0.25, 0.5):
        put(store, ns, noise)
    chosen = get(store, ns)
    assert len({value % 1 for value in chosen.values()}) == 3
    for other in range(5):
        put(store, np.array([1000 + other]))
    assert len(segments_of(cache)) == 1 and get(opened(cache), ns) == chosen


def test_keys_that_share_their_high_half(cache):
    keys = np.array([[7, 2], [7, 1], [7, 3], [2**64 - 1, 0], [0, 0], [7, 9]], np.uint64)
    store, schema = opened(cache), {"y": rf.dense("int64")}
    store.put(keys[:5], Block({"y": np.arange(5)}, np.arange(5)), pytest.fail)
    hits, columns = store.get(keys, schema, pytest.fail)
    assert sorted(hits) == [0, 1, 2, 3, 4] and np.array_equal(columns["y"], hits)


def test_private_memory_does_not_follow_the_size(cache, monkeypatch):
    monkeypatch.setattr(segments, "_MERGED_AT_ONCE", 2**16)
    store, peaks = opened(cache), []
    for steps in (range(8), range(8, 16), range(16, 128)):  # The first also imports modules.
        tracemalloc.start()
        for step in steps:
            put(store, np.arange(400) + 400 * step, width=10)
            assert len(get(store, np.arange(400) * (step + 1), width=10)) == 400
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sum(map(os.path.getsize, segments_of(cache))) > 6e6
    assert peaks[2] < 1.5 * peaks[1] < 3e6


def test_jobs_that_are_killed_as_they_write_leave_a_sound_cache(spy, cache, tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, sys
        import numpy as np
        import raydata_feed as rf
        from raydata_feed.formats import segments

        whole, writes = segments.write_segment, iter(range(int(sys.argv[2]), -1, -1))
        def write_segment(stream, pieces):
            if not next(writes):
                stream.write(b"half"), stream.flush(), os.kill(os.getpid(), signal.SIGKILL)
            whole(stream, pieces)
        segments.write_segment = write_segment

        echo = lambda b: {"echo": np.outer(b["n"], [1, -1]).astype("float32")}
        teacher = rf.Teacher(lambda: echo, "n", version="v1", batch_size=4)
        rows = rf.from_arrays({"n": np.arange(60_000)}).shuffle(int(sys.argv[2]))
        list(rows.distill(teacher, sys.argv[1]).batch(100).loader(0))
        """,
    )
    jobs = [subprocess.Popen([sys.executable, script, cache, str(n)]) for n in (3, 6, 8)]
    assert [job.wait(120) for job in jobs] == [-signal.SIGKILL] * 3
    abandoned = list(cache.glob("*/.*.tmp"))
    assert len(abandoned) == 3
    os.utime(abandoned[0], (1, 1))
    same_as = label_in_refusal(numbers(1), spy.teacher(), cache)
    feed = numbers(60_000).distill(spy.teacher(batch_size=4096, same_as=same_as), cache)
    assert_aligned(epochs(feed.batch(9999)), range(60_000))
    assert 0 < len(spy.rows.values()) < 59_900
    assert [path.exists() for path in abandoned] == [False, True, True]


def sample_feed(load, cache):
    outputs = {"logits": rf.TopK(2, 2.0), "tags": None, "half": "float16"}
    rows = rf.from_arrays({"text": ["a", "", "é b"], "ids": [[1, 2], [], [3]]})
    return rows.distill(rf.Teacher(load, ["text", "ids"], version="v 1", outputs=outputs), cache)


def compound_feed(load, cache):
    teacher = rf.Teacher(load, None, version="compound")
    return sparse_and_graphs().distill({"again": teacher}, cache)


def test_the_stored_sample_of_version_1(cache):
    shutil.copytree(FORMAT_V1, cache)
    rows = read(compound_feed(never_loads, cache))
    assert all(rows[f"again_{name}"] == rows[name] for name in sparse_and_graphs().schema)
    expected = json.loads((cache / "expected.json").read_text())
    details = {"logits_temperature": [2.0] * 3, "logits_classes": [0] * 3}
    assert read(sample_feed(never_loads, cache)) == expected | details
    (types,) = cache.glob("v-1-*/knowledge.json")
    document = json.loads(types.read_text())
    del document["checksum"]
    types.write_bytes(sealed(document | {"version": 3}))
    with pytest.raises(rf.DataError, match=r"format version 3, .* upgrade"):
        read(sample_feed(never_loads, cache))


def test_a_cache_that_cannot_be_made_is_an_error(spy, cache):
    cache.write_text("a file")
    with pytest.raises(rf.StorageError, match=str(cache)):
        read(numbers(1).distill(spy.teacher(), cache))
