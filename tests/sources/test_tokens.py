import os
import re
import resource
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.sources.tokens import Tokens
from raydata_feed.storage import guarded_copy, ranges
from tests.promises import check_promises, epochs, ids_of, read
from tests.sources.token_files import joined, some_documents, some_ids, write_llm_c, write_megatron


@pytest.fixture(autouse=True)
def maps_new_files(monkeypatch):
    """Otherwise timing would decide which way reads a file that was only just written."""
    monkeypatch.setattr(ranges, "_is_settled", lambda stamp: True)


@pytest.fixture(params=["mapped", "by reads"])
def either_way(request, monkeypatch):
    if request.param == "by reads":
        monkeypatch.setattr(ranges, "MOST_MAPPED_FILES", 0)
    return request.param


def windows(ids, length):
    return ids.reshape(-1)[: ids.size // length * length].reshape(-1, length).tolist()


def raw(path, ids):
    ids.tofile(path)
    return path


def test_windows_of_each_kind_of_file_keep_the_promises(tmp_path):
    ids = [some_ids(count, seed=count) for count in (43, 0, 3, 24, 30, 21)]
    for name, each in zip("abc", ids, strict=False):
        raw(tmp_path / f"{name}.bin", each)
    np.save(tmp_path / "d.npy", ids[3].reshape(4, 6).astype(">u2"))
    write_llm_c(tmp_path / "e.bin", ids[4])
    write_megatron(tmp_path / "f", [[ids[5][:7]], [ids[5][7:]]])
    (tmp_path / "meta.pkl").write_bytes(b"not read")
    feed = rf.read_tokens(tmp_path, 5, "uint16")
    expected = [row for each in ids for row in windows(each, 5)]
    assert feed.schema == {"ids": rf.dense("int32", 5)} and read(feed)["ids"] == expected
    for *_, rows in check_promises(feed.shuffle().batch(6), readers=(), rows=len(expected)):
        assert all(row["ids"] == expected[row["id"]] for row in rows)


def test_documents_keep_the_promises(tmp_path):
    documents = some_documents(30)
    write_megatron(tmp_path / "a", documents[:20])
    write_megatron(tmp_path / "b", [])
    write_megatron(tmp_path / "c", documents[20:], "int32")
    feed, expected = rf.read_tokens(tmp_path), joined(documents)
    assert feed.schema == {"ids": rf.sequence("int32")} and read(feed)["ids"] == expected
    for *_, rows in check_promises(feed.shuffle().batch(budget=60, weight="ids"), rows=30):
        assert all(row["ids"] == expected[row["id"]] for row in rows)


@pytest.mark.parametrize("length", [1, 7, 3000, 150_000])
def test_shuffled_windows_of_any_length_are_those_of_the_files(tmp_path, either_way, length):
    count = min(length * 1500, 460_000)
    ids = [some_ids(count + n, dtype, n) for n, dtype in enumerate(["u2", ">i4", "u2"])]
    for number, each in enumerate(ids):
        np.save(tmp_path / f"{number}.npy", each)
    expected = np.concatenate([each[: len(each) // length * length] for each in ids])
    for feed in (plain := rf.read_tokens(tmp_path, length), plain.shuffle()):
        batch = feed.batch(10_000).batch_at(0)
        assert batch["ids"].size == expected.size
        assert np.array_equal(batch["ids"], expected.reshape(-1, length)[batch.row_ids])


@pytest.mark.parametrize(
    ("stored", "wide"),
    [*((s, "int32") for s in ("u1", "i1", "u2", ">i2", "i4")), ("u4", "int64"), ("i8", "int64")],
)
def test_ids_become_a_type_that_embeddings_take_with_no_loss(tmp_path, stored, wide):
    limits = np.iinfo(stored)
    path = raw(tmp_path / "a.bin", np.array([limits.min, limits.max], stored))
    batch = rf.read_tokens(path, 2, stored).batch(1).batch_at(0)
    assert batch["ids"].dtype == wide and batch["ids"].tolist() == [[limits.min, limits.max]]


def test_a_declared_type_is_given_and_never_wraps(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([1, 2, 3, 2**63], "uint64"))
    assert read(rf.read_tokens(path, 2).take(1))["ids"] == [[1, 2]]
    for schema in None, {"ids": rf.dense("uint8", 2)}, {"ids": rf.sequence("int32")}:
        feed = rf.read_tokens(path, 2, schema=schema)
        assert schema in (None, feed.schema) and read(feed.take(1))["ids"] == [[1, 2]]
        with pytest.raises(rf.SchemaError, match=r"row 1 \(number 1 of .*a.npy"):
            read(feed)


def test_the_rows_of_a_2d_array_are_the_default_rows(tmp_path):
    np.save(tmp_path / "a.npy", ids := some_ids(12).reshape(3, 4))
    assert read(rf.read_tokens(tmp_path))["ids"] == ids.tolist()
    np.save(tmp_path / "b.npy", ids.reshape(4, 3))
    with pytest.raises(rf.ArgumentError, match=r"a\.npy have 4 ids, and those of .*b\.npy do not"):
        rf.read_tokens(tmp_path)


def test_headers_say_the_type_whatever_the_name(tmp_path):
    wide = some_ids(600, "uint32", vocabulary=128_000)
    paths = write_llm_c(tmp_path / "a.bin", wide, 20240801, 7), tmp_path / "b.tokens"
    with paths[1].open("wb") as file:
        np.lib.format.write_array(file, wide, (3, 0))
    assert read(rf.read_tokens(paths, 300))["ids"] == windows(wide, 300) * 2
    for path in raw(tmp_path / "c.npy", wide), write_llm_c(tmp_path / "d.bin", wide):
        assert read(rf.read_tokens(path, 300, "uint32"))["ids"] == windows(wide, 300)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [4], [5, 6]]),
        ({"modes": True}, [[1, 2, 3], [4], [5, 6]]),
        ({"bounds": [0, 2]}, [[1, 2, 3], [4, 5, 6]]),
        ({"bounds": [0]}, [[1], [2, 3], [4], [5, 6]]),
        ({"fairseq": True}, [[1], [2, 3], [4], [5, 6]]),
    ],
)
def test_each_form_of_index_gives_all_ids(tmp_path, either_way, options, expected):
    prefix = write_megatron(tmp_path / "a", [[[1], [2, 3]], [[4]], [[5, 6]]], **options)
    assert read(rf.read_tokens(prefix))["ids"] == expected
    assert read(rf.read_tokens(prefix, 3))["ids"] == [[1, 2, 3], [4, 5, 6]]


def test_a_pair_may_be_named_in_any_way(tmp_path):
    prefix = write_megatron(tmp_path / "web.v2_text_document", [[[1, 2]], [[3]]])
    patterns = [tmp_path / each for each in ("*", "*.bin", "*.idx", "*_document")]
    both = sorted(tmp_path.iterdir())
    for paths in prefix, f"file://{prefix}", tmp_path, both, *both, *patterns:
        assert read(rf.read_tokens(paths))["ids"] == [[1, 2], [3]], paths
    both[0].unlink()
    with pytest.raises(FileNotFoundError, match=r"its \.bin is not beside it"):
        rf.read_tokens(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nothing does not exist"):
        rf.read_tokens(tmp_path / "nothing")


def test_no_file_of_a_folder_that_holds_tokens_is_passed_over(tmp_path):
    raw(tmp_path / "a.ds", some_ids(8))
    with pytest.raises(FileNotFoundError, match="give a pattern"):
        rf.read_tokens(tmp_path, 4, "uint16")
    assert len(read(rf.read_tokens(tmp_path / "*.ds", 4, "uint16"))["ids"]) == 2
    raw(tmp_path / "b.bin", some_ids(8)), raw(tmp_path / "c.bin.gz", some_ids(8))
    with pytest.raises(rf.DataError, match=r"c\.bin\.gz is compressed"):
        rf.read_tokens(tmp_path, 4, "uint16")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def saved(array):
    def write(path):
        with path.open("wb") as file:
            np.save(file, array)

    return write


def cut(write, size):
    return lambda path: (write(path), os.truncate(path, size))


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (some_ids(8).tofile, None, 'such as dtype="uint16"'),
        (some_ids(3).tofile, "uint16", "has 3 ids, and a row needs 4"),
        (some_ids(8).tofile, "float32", "whole numbers"),
        (cut(some_ids(8).tofile, 15), "uint16", "15 bytes, which is no whole number"),
        (saved(np.array([Trap()])), None, "no array of whole numbers"),
        (saved(np.zeros(8)), None, "holds float64"),
        (saved(some_ids(8).reshape(2, 4).T), None, "column by column"),
        (saved(some_ids(8)), "int32", "ids are uint16, not int32"),
        (cut(saved(some_ids(8)), 140), None, "promises 8 uint16 ids"),
        (cut(saved(some_ids(8)), 40), "uint16", "damaged .npy header"),
        (cut(lambda path: write_llm_c(path, some_ids(8)), 1032), "uint16", "promises 8"),
        (cut(lambda path: write_llm_c(path, some_ids(8)), 512), "uint16", "promises 8"),
        (lambda path: write_llm_c(path, some_ids(8)), "uint32", "ids are uint16, not uint32"),
        (lambda path: write_llm_c(path, some_ids(8), 20240522), "uint16", "magic 20240522"),
        (lambda path: path.write_bytes(b"PK\3\4" * 4), "uint16", "zip archive"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, write, dtype, message):
    write(path := tmp_path / "a.bin")
    with pytest.raises(rf.FeedError, match=message):
        rf.read_tokens(path, 4, dtype)


@pytest.mark.parametrize("stored", ["uint16", "uint32", "int64"])
def test_a_wrong_width_is_refused_with_the_right_one(tmp_path, stored):
    path = raw(tmp_path / "a.bin", ids := some_ids(4096, stored, vocabulary=50_257))
    for wrong in {"uint16", "uint32", "int64"} - {stored}:
        with pytest.raises(rf.ArgumentError, match=f'pass dtype="{stored}"'):
            rf.read_tokens(path, 4, wrong)
    plain = np.arange(4096), np.zeros(4096), some_ids(4096, stored, vocabulary=2**32)
    for each in ids, *plain, some_ids(4096, stored, vocabulary=4):
        feed = rf.read_tokens(raw(path, each.astype(stored)), 4096, stored)
        assert read(feed)["ids"] == [each.tolist()]


def test_without_length_a_file_needs_an_index(tmp_path):
    write_megatron(tmp_path / "a", [[[1, 2]]])
    raw(tmp_path / "b.bin", some_ids(1024))
    with pytest.raises(rf.ArgumentError, match=r"b\.bin has no \.idx .* length=1024"):
        rf.read_tokens(tmp_path, dtype="uint16")
    (tmp_path / "b.idx").write_bytes(b"TNTIDX\0\0" + bytes(40))
    with pytest.raises(rf.DataError, match="pass length= and dtype="):
        rf.read_tokens(tmp_path)
    assert len(read(rf.read_tokens(tmp_path, 1024, "uint16"))["ids"]) == 1


def test_a_cut_or_damaged_index_is_an_error_or_loses_no_id(tmp_path):
    documents = [[[1, 2], [3]], [[4, 5, 6]], [[7]]]
    prefix, index = write_megatron(tmp_path / "a", documents), tmp_path / "a.idx"
    good = index.read_bytes()
    for size in range(len(good)):
        index.write_bytes(good[:size])
        with pytest.raises(rf.DataError, match=r"a\.idx"):
            rf.read_tokens(prefix)
    for at in range(len(good)):
        index.write_bytes(good[:at] + bytes([good[at] ^ 0x88]) + good[at + 1 :])
        with pytest.raises(rf.DataError, match=r"a\.idx"):
            rf.read_tokens(prefix).batch(9).batch_at(0)
    index.write_bytes(good)
    raw(tmp_path / "a.bin", some_ids(9))
    with pytest.raises(rf.DataError, match="do not belong together"):
        rf.read_tokens(prefix, 2)


def replace(path):
    os.replace(raw(path.with_name("new"), some_ids(2**17, seed=1)), path)


def overwrite(path):
    time.sleep(0.02)  # The clock of the file system must move on.
    with path.open("r+b") as file:
        file.write(b"other")


CHANGES = replace, overwrite, os.unlink, lambda path: os.truncate(path, 4096)


@pytest.mark.parametrize("change", [*CHANGES, lambda path: os.truncate(path, 2**18 - 2)])
def test_a_file_that_changes_between_reads_is_an_exception(tmp_path, either_way, change):
    feed = rf.read_tokens(path := raw(tmp_path / "a.bin", some_ids(2**17)), 64, "u2").batch(2048)
    first = feed.batch_at(0)
    path.chmod(0o600)
    assert np.array_equal(feed.batch_at(0)["ids"], first["ids"])
    feed.batch_at(0)
    assert (str(path) in Path("/proc/self/maps").read_text()) == (either_way == "mapped")
    change(path)
    with pytest.raises((rf.DataError, rf.StorageError), match=r"a\.bin"):
        feed.batch_at(0)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_during_a_copy_is_an_exception(tmp_path, monkeypatch, change):
    feed = rf.read_tokens(path := raw(tmp_path / "a.bin", some_ids(2**17)), 64, "u2")
    write, changes = guarded_copy._pwritev(), [change]

    def changing(*arguments):
        while changes:
            changes.pop()(path)
        return write(*arguments)

    monkeypatch.setattr(guarded_copy, "_pwritev", lambda: changing)
    with pytest.raises((rf.DataError, rf.StorageError), match=r"a\.bin"):
        feed.shuffle().batch(2048).batch_at(0)


def test_many_files_need_few_descriptors(tmp_path, either_way):
    for number in range(1100):
        raw(tmp_path / f"{number:04}.bin", np.full(4, number, "uint16"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    try:
        batch = rf.read_tokens(tmp_path, 2, "uint16").shuffle().batch(2200).batch_at(0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert batch["ids"][:, 0].tolist() == (batch.row_ids // 2).tolist()


def test_billions_of_windows_are_shuffled_uniformly_with_no_index(tmp_path):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.seek(2**37 - 2)
        file.write(b"\7\0")
    tracemalloc.start()
    try:
        feed = rf.read_tokens(path, 16, "uint16")
        drawn = feed.shuffle().batch(512).batch_at(2**22).row_ids
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert np.bincount(drawn >> 30, minlength=4).min() > 90
    assert feed.batch(1).batch_at(2**32 - 1)["ids"].tolist() == [[0] * 15 + [7]]


def test_it_composes_as_the_same_rows_in_memory_do(tmp_path):
    documents = some_documents(60)
    stored = rf.read_tokens(write_megatron(tmp_path / "a", documents))
    held = rf.from_arrays({"ids": joined(documents)}, schema=stored.schema)
    ways = [
        lambda feed: feed.split([0.7, 0.3])[1].shuffle().batch(4),
        lambda feed: feed.take(25).shuffle().batch(4, weight="ids", bucket=True),
        lambda feed: feed.shuffle().pack("ids", 32).batch(3),
        lambda feed: rf.mix([feed.shuffle(), feed.take(9)], [2, 1]).batch(budget=50, weight="ids"),
    ]
    for way in ways:
        assert epochs(way(stored), 2) == epochs(way(held), 2)
    check_promises(ways[2](stored), readers=())
    stored.write_recordio(tmp_path / "shards", num_workers=0)
    assert read(rf.read_recordio(tmp_path / "shards")) == read(held)


def test_rows_are_weighed_without_reading_their_ids(tmp_path, monkeypatch):
    feed = rf.read_tokens(write_megatron(tmp_path / "a", some_documents(60))).shuffle()
    taken, take = [], Tokens.take
    monkeypatch.setattr(Tokens, "take", lambda *given: taken.extend(given[1]) or take(*given))
    windowed = rf.read_tokens(tmp_path, 4).batch(budget=9, weight="ids")
    for batched in feed.batch(budget=50, weight="ids"), feed.pack("ids", 32).batch(2), windowed:
        with batched.loader(0) as loader:
            steps = len(loader)
            assert not taken and steps == len(list(loader))
        taken.clear()
    with feed.batch(budget=50, weight="ids").loader(0, rank=0, world_size=2) as loader:
        assert set(ids_of(loader)) - {-1} <= set(taken) and len(set(taken)) < 45


def test_state_resumes_on_moved_files_and_on_no_others(tmp_path):
    (old := tmp_path / "old").mkdir()
    raw(old / "a.bin", some_ids(400))
    with rf.read_tokens(old, 4, "uint16").shuffle().batch(10).loader(0) as loader:
        next(batches := iter(loader))
        state, rest = loader.state_dict(), ids_of(batches)
    new = Path(shutil.move(old, tmp_path / "new"))

    def resumed(*arguments):
        with rf.read_tokens(new, *arguments).shuffle().batch(10).loader(0) as loader:
            loader.load_state_dict(state)
            return ids_of(loader)

    assert resumed(4, "uint16") == rest
    for arguments in (8, "uint16"), (4, ">u2"):
        with pytest.raises(rf.StateError, match="data"):
            resumed(*arguments)
    raw(new / "a.bin", some_ids(400, seed=1))
    with pytest.raises(rf.StateError):
        resumed(4, "uint16")


@pytest.mark.slow
@pytest.mark.parametrize("kept_bytes", [0, 2**20])
def test_an_object_store_is_read_by_range(tmp_path, monkeypatch, kept_bytes):
    from tests.storage.server import S3

    monkeypatch.setattr(ranges, "MOST_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr("raydata_feed.storage.retries.PAUSES", (0.01,))
    prefix = write_megatron(tmp_path / "a", [[ids] for ids in some_ids(2**20).reshape(-1, 2048)])
    server = S3()
    try:
        (store := server.filesystem(allow_bucket_creation=True)).create_dir("tokens")

        def upload(path):
            with store.open_output_stream(f"tokens/{path.name}") as stream:
                stream.write(path.read_bytes())

        list(map(upload, tmp_path.iterdir()))
        server.requests.clear()
        remote = (
            rf.read_tokens(server.url("tokens/a")),
            rf.read_tokens("tokens", 99, filesystem=store),
        )
        server.fail("GET.*a.bin", 503, 1)
        for feed, local in zip(
            remote, (rf.read_tokens(prefix), rf.read_tokens(prefix, 99)), strict=True
        ):
            got, wanted = (
                each.subset([3, 4, 200, 511]).shuffle().batch(4) for each in (feed, local)
            )
            assert epochs(got) == epochs(wanted)
        spans = [span for request, span in server.requests if re.match("GET.*a.bin", request)]
        assert sum(1 + int(b) - int(a) for a, b in (re.findall(r"\d+", s) for s in spans)) < 2**18
        upload(raw(tmp_path / "a.bin", some_ids(2**20, seed=1)))
        with pytest.raises(rf.DataError, match=r"a\.bin has changed"):
            remote[0].batch(2).batch_at(0)
    finally:
        server.close()
