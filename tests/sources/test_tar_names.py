"""Every member of an archive is in the right row, or its name is the subject of an error."""

import random

import pytest

import raydata_feed as rf
from raydata_feed.cli.main import main
from tests.files import write_tar
from tests.promises import read


@pytest.fixture
def tar(tmp_path):
    """Each member holds its own name, or 1 where a number is due."""

    def write(names, file="a.tar"):
        members = [(name, b"1" if name.endswith(".cls") else name.encode()) for name in names]
        return write_tar(tmp_path / file, members)

    return write


def test_a_member_with_no_extension_is_the_field_data(tar):
    path = tar(["README", "d.1/a", "d.1/b", "c"])
    assert read(rf.read_webdataset(tar(["d.1/a", "b"], "b.tar"), rename={"": "txt"})) == {
        "__key__": ["d.1/a", "b"],
        "txt": ["d.1/a", "b"],
    }
    assert read(rf.read_webdataset(path))["data"] == [b"README", b"d.1/a", b"d.1/b", b"c"]
    assert read(rf.read_webdataset(tar(["a", "a.cls", "a.crc"]))) == {
        "__key__": ["a"],
        "data": [b"a"],
        "cls": [1],
        "crc": [b"a.crc"],
    }


@pytest.mark.parametrize("place", range(3))
def test_a_stray_member_with_no_extension_is_left_out_only_when_asked(place, tar):
    names = ["a.jpg", "b.jpg"]
    path = tar([*names[:place], "VERSION", *names[place:]])
    with pytest.raises(rf.SchemaError, match=r'VERSION.* no extension.*columns=\["__key__", "jpg"'):
        read(rf.read_webdataset(path))
    assert read(rf.read_webdataset(path, ["__key__", "jpg"]))["__key__"] == ["a", "b"]


def test_a_readme_is_a_row_if_it_looks_like_one(tar):
    pairs = [f"{key}.{end}" for key in ("README", "a", "x/LICENSE") for end in ("jpg", "txt")]
    path = tar(["LICENSE", *pairs, "y/README.txt", "y/README.md"])
    for options in ({}, {"columns": ["__key__", "txt"]}, {"fill_null": {"txt": ""}}):
        assert read(rf.read_webdataset(path, **options))["__key__"] == ["README", "a", "x/LICENSE"]
    texts = ["a.txt", "README.txt", "b.txt"]
    assert read(rf.read_webdataset(tar(texts)))["txt"] == texts


@pytest.mark.parametrize("options", [{}, {"columns": ["jpg"]}, {"fill_null": {"cls": 0}}])
@pytest.mark.parametrize(
    "keys",
    [
        [f"cat.{n}" for n in range(200)],
        ["cat.0", "cat.1", "dog.0", "dog.1"],
        ["www.a.org", "www.b.org", "c.org"],
    ],
)
def test_dots_that_would_join_samples_are_refused(keys, options, tar):
    path = tar([f"{key}.{end}" for key in keys for end in ("cls", "jpg")])
    with pytest.raises(rf.SchemaError, match='key_until="last dot"'):
        rf.read_webdataset(path, **options)
    rows = read(rf.read_webdataset(path, key_until="last dot", **options))
    assert rows["jpg"] == [f"{key}.jpg".encode() for key in keys]


def test_dots_that_start_fields_still_do(tar):
    for ends in (["left.png", "right.png"], ["0.jpg", "1.jpg", "json"], ["cam0.png", "cam1.png"]):
        path = tar([f"{key}.{end}" for key in "ab" for end in ends])
        assert list(read(rf.read_webdataset(path))) == ["__key__", *ends]
    path = tar(["a.0.jpg", "a.1.jpg", "b.0.jpg", "b.1.jpg"])
    for options in ({"key_until": "first dot"}, {"columns": ["1.jpg"]}):
        assert read(rf.read_webdataset(path, **options))["1.jpg"] == [b"a.1.jpg", b"b.1.jpg"]


@pytest.mark.parametrize("options", [{}, {"columns": ["jpg"], "fill_null": {"jpg": b""}}])
@pytest.mark.parametrize(
    ("name", "advice", "way_out"),
    [
        ("mix 2.0.jpg", 'dots .*key_until="last dot"', {"key_until": "last dot"}),
        ("b.jpeg", 'rename={"jpeg": "jpg"}', {"rename": {"jpeg": "jpg"}}),
    ],
)
def test_a_file_under_a_slightly_other_name_is_not_filled_in(name, advice, way_out, options, tar):
    path = tar(["a.jpg", name])
    with pytest.raises(rf.SchemaError, match=advice):
        read(rf.read_webdataset(path, **options))
    assert read(rf.read_webdataset(path, **options, **way_out))["jpg"] == [b"a.jpg", name.encode()]


def test_the_command_gives_advice_that_it_takes(tar, capsys):
    path = str(tar(["cat.0.jpg", "cat.1.jpg"]))
    assert main(["inspect", path]) == 2
    assert "--key-until 'last dot'" in capsys.readouterr().err
    assert main(["inspect", path, "--key-until", "last dot"]) == 0
    assert main(["inspect", str(tar(["a.jpg", "b.jpeg"]))]) == 2
    assert "--rename jpeg=jpg" in capsys.readouterr().err


FILLS = {"jpg": b"", "cls": -1}


@pytest.mark.parametrize("seed", range(4))
def test_a_scattered_archive_gives_no_row(seed, tar):
    names = [f"{n}.{end}" for end in ("jpg", "cls") for n in range(600)]
    if seed:
        random.Random(seed).shuffle(names)
    feed = rf.read_webdataset(tar(names), fill_null=FILLS)
    with pytest.raises(rf.DataError, match=r"do not lie together.*--sort=name"):
        feed.batch(1).batch_at(0)


def test_files_that_were_appended_or_lie_in_another_archive_are_noticed(tar):
    appended = tar(["a.jpg", "a.cls", "b.jpg", "c.jpg", "b.cls"])
    apart = [tar(["a.jpg", "b.jpg"], "images.tar"), tar(["a.cls", "b.cls"], "labels.tar")]
    for paths in (appended, apart):
        for options in ({"fill_null": FILLS}, {"columns": ["__key__"]}):
            with pytest.raises(rf.DataError, match="do not lie together"):
                read(rf.read_webdataset(paths, **options))


def test_missing_files_are_filled_and_keys_may_come_again(tar):
    path = tar(["a.jpg", "b.jpg", "b.cls", "c.cls", "a.jpg", "a.cls"])
    rows = read(rf.read_webdataset([path, path], fill_null=FILLS))
    assert (rows["__key__"], rows["cls"]) == (list("abca") * 2, [-1, 1, 1, 1] * 2)
