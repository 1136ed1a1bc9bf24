"""Image sets as they lie: a file for each row, or tar archives."""

import os
import tarfile

import pytest

import raydata_feed as rf
from tests.files import flip, write_tar
from tests.promises import check_promises, read

IMAGES = ["cat/_DSC1.JPG", "cat/b.jpg", "cat/é [1].png", "dog/a.jpg", "dog/empty.jpg"]


@pytest.fixture
def images(tmp_path):
    clutter = ["cat/.DS_Store", "cat/Thumbs.db", "__MACOSX/cat/b.jpg", "README.md"]
    for name in IMAGES + clutter:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(b"" if "empty" in name else name.encode())
    return tmp_path / "in"


def test_each_file_is_a_row(images, tmp_path):
    feed = rf.read_files(images, label=True)
    data = [*map(str.encode, IMAGES[:4]), b""]
    assert read(feed) == {"path": IMAGES, "data": data, "label": [0, 0, 0, 1, 1]}
    check_promises(feed.shuffle().batch(2), rows=5)
    feed.shuffle().write_recordio(tmp_path / "out", num_workers=0)
    assert read(rf.read_recordio(tmp_path / "out")) == read(feed.shuffle())


def test_labels_and_extensions(images):
    assert list(rf.read_files(images).schema) == ["path", "data"]
    assert read(rf.read_files(images, "label", label="name", extensions="jpg"))["label"] == [
        "cat",
        "cat",
        "dog",
        "dog",
    ]
    feed = rf.read_files(images / "dog", label=["ant", "cat", "dog"], schema={"data": rf.text()})
    assert read(feed) == {
        "path": ["a.jpg", "empty.jpg"],
        "data": ["dog/a.jpg", ""],
        "label": [2, 2],
    }
    for options, message in [
        ({"label": ["cat"]}, "a.jpg lies in a folder 'dog'"),
        ({"label": "cat"}, "label must be"),
        ({"extensions": ["gif"]}, r"no file ends in \.gif"),
        ({"columns": ["label"]}, "'label'"),
    ]:
        with pytest.raises(rf.FeedError, match=message):
            rf.read_files(images, **options)


def test_an_extension_takes_its_other_spellings(tmp_path):
    names = ["a.JPEG", "b.jpg", "c.tiff", "d.png"]
    for name in names:
        (tmp_path / name).touch()
    for extensions, count in [("jpg", 2), (".JPEG", 2), (["jpg", "tif"], 3)]:
        assert read(rf.read_files(tmp_path, extensions=extensions))["path"] == names[:count]


def test_the_names_of_one_sets_labels_number_another_alike(images):
    names = rf.read_files(images, label=True).label_names
    valid = rf.read_files(images / "dog", label=names)
    assert names == valid.label_names == ["cat", "dog"]
    assert read(valid)["label"] == [1, 1]
    assert rf.read_files(images, label="name").label_names is None


def test_labels_that_could_not_be_meant_are_refused(images):
    (images / "labels.csv").touch()
    with pytest.raises(rf.ArgumentError, match=r"labels\.csv .*extensions="):
        rf.read_files(images, label=True)
    for name in ("cat", "dog"):
        (images / name / "all").mkdir()
        (images / name / "all" / "a.gif").touch()
    with pytest.raises(rf.ArgumentError, match="named 'all'"):
        rf.read_files(images, label=True, extensions="gif")


def test_a_broken_link_or_an_unreadable_name_is_not_passed_over(images):
    (images / "dog" / "link.gif").symlink_to("nowhere")
    for paths in (images, images / "*" / "*.gif"):
        with pytest.raises(FileNotFoundError, match=r"link\.gif is a link"):
            rf.read_files(paths)
    assert rf.read_files(images / "*" / "*.jpg").num_rows == 3
    (images / "cat" / os.fsdecode(b"caf\xe9")).touch()
    with pytest.raises(rf.StorageError, match=r"caf\\xe9' is not UTF-8"):
        rf.read_files(images / "cat")


def test_a_file_that_changed_or_went_is_named(images):
    feed = rf.read_files(images)
    (images / "dog/a.jpg").write_bytes(b"x")
    with pytest.raises(rf.DataError, match=r"dog/a\.jpg has 1 bytes"):
        read(feed)
    os.remove(images / "cat/b.jpg")
    with pytest.raises(FileNotFoundError, match=r"cat/b\.jpg"):
        read(feed)
    assert read(feed.select("path")) == {"path": IMAGES}


def samples(first, count):
    for n in range(first, first + count):
        yield from [(f"./d.1/{n}.JPG", bytes(n)), (f"./d.1/{n}.cls", b"%d\n" % n)]
        yield f"./d.1/{n}.en.txt", "é".encode()


def test_tar_members_of_one_name_are_a_row(tmp_path):
    write_tar(tmp_path / "s-00.tar", [("README.md", b""), ("d.1/._0.jpg", b""), *samples(0, 300)])
    write_tar(tmp_path / "s-01.tgz", samples(300, 5), "w:gz")
    (tmp_path / "s-00_stats.json").write_text("{}")
    feed = rf.read_webdataset(tmp_path)
    assert read(feed) == {
        "__key__": [f"d.1/{n}" for n in range(305)],
        "jpg": [bytes(n) for n in range(305)],
        "cls": list(range(305)),
        "en.txt": ["é"] * 305,
    }
    check_promises(feed.select("cls").shuffle().batch(100), rows=305)


def test_numbered_and_joined_archives(tmp_path):
    parts = [
        write_tar(tmp_path / f"s-{n:02}.tar", samples(n, 1)).read_bytes() for n in range(8, 12)
    ]
    assert read(rf.read_webdataset(tmp_path / "s-{09..11}.tar"))["cls"] == [9, 10, 11]
    with pytest.raises(FileNotFoundError, match=r"s-12\.tar"):
        rf.read_webdataset(tmp_path / "s-{09..12}.tar")
    (tmp_path / "all").write_bytes(b"".join(parts))
    assert read(rf.read_webdataset(tmp_path / "all"))["cls"] == [8, 9, 10, 11]


def test_samples_that_differ_say_what_to_pass(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.jpg", b"1"), ("a.cls", b"1"), ("b.png", b"2")])
    assert read(rf.read_webdataset(path, ["jpg", "png"]))["png"] == [None, b"2"]
    with pytest.raises(rf.SchemaError, match=r"'cls' has a null in sample 1 .*fill_null="):
        read(rf.read_webdataset(path, rename={"png": "jpg"}))
    feed = rf.read_webdataset(path, ["jpg", "cls"], rename={"png": "jpg"}, fill_null={"cls": -1})
    assert read(feed) == {"jpg": [b"1", b"2"], "cls": [1, -1]}
    write_tar(path, [("a.cls", b"cat")])
    with pytest.raises(rf.SchemaError, match=r"b'cat' in its \.cls file.*schema="):
        read(rf.read_webdataset(path))


@pytest.mark.parametrize(
    ("harm", "offset"),
    [
        (lambda path: os.truncate(path, 3072), 3072),
        (lambda path: os.truncate(path, 3100), 3072),
        (lambda path: os.truncate(path, 3584), 3072),
        (lambda path: flip(path, 3080), 3072),
        (lambda p: p.write_bytes((b := p.read_bytes())[:3072] + bytes(3072) + b[6144:]), 3072),
        (lambda path: os.truncate(path, 0), 0),
    ],
)
def test_a_cut_or_damaged_archive_is_never_a_short_epoch(harm, offset, tmp_path):
    harm(path := write_tar(tmp_path / "a.tar", samples(1, 3)))
    with pytest.raises(rf.DataError, match=rf"a\.tar is cut.* at offset {offset}"):
        read(rf.read_webdataset(path))


def test_links_and_vast_members_are_refused(tmp_path):
    link, name = tarfile.TarInfo("a.jpg"), tarfile.TarInfo("a.jpg")
    link.type, name.type, name.size = tarfile.SYMTYPE, tarfile.GNUTYPE_LONGNAME, 2**32
    for info, message in ((link, "is a link"), (name, "claims 4,294,967,296 bytes")):
        (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
        with pytest.raises(rf.DataError, match=message):
            rf.read_webdataset(tmp_path / "a.tar")
    name.type, name.size, name.pax_headers = tarfile.REGTYPE, 0, {"size": str(2**33)}
    sparse = tarfile.TarInfo("a.jpg")
    sparse.type = tarfile.GNUTYPE_SPARSE
    for header, message in (
        (name.tobuf(), "claims 8,589"),
        (sparse.tobuf(tarfile.GNU_FORMAT), "sparse"),
    ):
        (tmp_path / "a.tar").write_bytes(header + bytes(1024))
        with pytest.raises(rf.DataError, match=message):
            rf.read_webdataset(tmp_path / "a.tar")


def test_no_archive_in_a_folder_is_passed_over(tmp_path):
    (
        write_tar(tmp_path / "a.tar", samples(0, 1)),
        write_tar(tmp_path / "B.TGZ", samples(1, 1), "w:gz"),
    )
    assert read(rf.read_webdataset(tmp_path))["cls"] == [1, 0]
    write_tar(tmp_path / "c.tar.xz", samples(2, 1), "w:xz")
    with pytest.raises(rf.DataError, match=r"c\.tar\.xz .*if it is compressed"):
        read(rf.read_webdataset(tmp_path))
