"""Tar archives with optional members, joined archives, and headers past their limits."""

import tarfile

import pyarrow as pa
import pytest
import webdataset

import raydata_feed as rf
from tests.files import write_tar
from tests.promises import read


@pytest.mark.parametrize("ending", [".tar", ".tar.gz"])
def test_shards_of_webdatasets_writer_are_read_after_cat(ending, tmp_path):
    joined = b""
    for shard in range(3):
        with webdataset.TarWriter(str(path := tmp_path / f"{shard}{ending}")) as writer:
            for n in range(4 * shard, 4 * shard + 4):
                writer.write({"__key__": f"k{n}", "cls": n, "json": {"tags": [n, None]}})
        joined += path.read_bytes()
    (path := tmp_path / f"all{ending}").write_bytes(joined)
    rows = read(rf.read_webdataset(path, schema={"json": rf.json()}))
    assert rows["cls"] == list(range(12))
    assert rows["json"] == [{"tags": [n, None]} for n in range(12)]


def test_a_member_that_only_some_samples_have_is_a_null(tmp_path):
    members = [("a.jpg", b"A"), ("b.jpg", b"B"), ("b.txt", b"bee"), ("c.txt", b"sea")]
    rows = read(rf.read_webdataset(write_tar(tmp_path / "a.tar", members)))
    assert (rows["jpg"], rows["txt"]) == ([b"A", b"B", None], [None, "bee", "sea"])


def test_a_member_that_first_appears_late_is_read_once_it_is_named(tmp_path):
    path = write_tar(
        tmp_path / "a.tar", [(f"{n}.jpg", b"") for n in range(40)] + [("39.txt", b"x")]
    )
    with pytest.raises(rf.SchemaError, match=r'fill_null=\{"txt": None\}'):
        read(rf.read_webdataset(path))
    assert read(rf.read_webdataset(path, fill_null={"txt": None}))["txt"] == [None] * 39 + ["x"]


def test_a_sample_that_two_archives_share_does_not_become_two_rows_with_nulls(tmp_path):
    members = [(f"{n}.{ending}", b"x") for n in range(50) for ending in ("jpg", "txt")]
    write_tar(tmp_path / "a.tar", members[:81])
    write_tar(tmp_path / "b.tar", members[81:])
    with pytest.raises(rf.DataError, match="sample '40' do not lie together"):
        read(rf.read_webdataset(tmp_path))


@pytest.mark.parametrize("kind", [b"L", b"K", b"x", b"g"])
def test_a_vast_header_is_refused_before_it_is_read(kind, tmp_path):
    header = tarfile.TarInfo("././@LongLink")
    header.size, header.type = 2**29, kind
    (path := tmp_path / "a.tar.zst").write_bytes(pa.compress(header.tobuf(), "zstd", asbytes=True))
    with pytest.raises(rf.DataError, match=r"offset 0 of .*a\.tar\.zst is past a limit"):
        rf.read_webdataset(path)


def test_a_name_has_a_limit(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("n" * 4092 + ".txt", b"x")])
    assert read(rf.read_webdataset(path))["txt"] == ["x"]
    with pytest.raises(rf.DataError, match="4,096 characters"):
        rf.read_webdataset(write_tar(tmp_path / "b.tar", [("n" * 4093 + ".txt", b"x")]))
