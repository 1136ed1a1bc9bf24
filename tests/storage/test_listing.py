"""What a folder or a glob passes over, and the data whose name only looks like that."""

import pytest
from pyarrow.fs import LocalFileSystem

import raydata_feed as rf
from raydata_feed.storage.filesystems import infos_in
from tests.promises import read, write_parquet


def tables(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"n\n{number}\n")
    return folder


def test_a_partition_may_have_any_value(tmp_path):
    values = [".a", "README", "_x", "a.crc", "b"]
    for value in values:
        (tmp_path / f"k={value}").mkdir()
        write_parquet(tmp_path / f"k={value}" / "0.parquet", {"n": [1]})
        (tmp_path / f"k={value}" / "0.parquet.crc").touch()
    for paths in (tmp_path, tmp_path / "*" / "*", tmp_path / "**" / "*.parquet"):
        assert read(rf.read_parquet(paths))["k"] == values


def test_a_table_or_a_folder_may_be_named_as_a_note(tmp_path):
    data = ["LICENSE.csv", "LICENSE/a.csv", "README/a.csv", "a.csv"]
    clutter = ["README.md", "LICENSE.MIT", "_SUCCESS", "_temporary/a.csv", "_x.log", ".a.csv"]
    assert read(rf.read_csv(tables(tmp_path, *data, *clutter)))["n"] == [0, 1, 2, 3]
    assert read(rf.read_csv(tables(tmp_path / "b", "a.txt", "README.txt")))["n"] == [0]


@pytest.mark.parametrize("name", ["_b.csv", "_b/c.csv"])
def test_a_table_with_a_leading_underscore_is_not_passed_over_unasked(name, tmp_path):
    tables(tmp_path, name, "a.csv", "_SUCCESS", "_temporary/d.csv")
    with pytest.raises(rf.ArgumentError, match=r"_b.* add /\[!\.\]\* to .* add /\[!_\]\* to"):
        rf.read_csv(tmp_path)
    with pytest.raises(rf.ArgumentError, match=r"put \[!\.\] before a \*"):
        rf.read_csv(f"{tmp_path}/**/*.csv")
    for pattern, rows in [("[!.]*", [0, 1]), ("[!_]*", [1]), ("_*", [0]), ("**/[!_]*.csv", [1])]:
        assert read(rf.read_csv(f"{tmp_path}/{pattern}"))["n"] == rows


def test_a_file_that_looks_like_its_neighbours_is_a_row(tmp_path):
    data = ["README/a.jpg", "cat/LICENSE.jpg", "cat/a.jpg", "cat/b.crc", "x.crc/README.jpg"]
    tables(tmp_path, *data, "README.md", "LICENSE", "cat/README.txt", "cat/a.jpg.crc")
    assert read(rf.read_files(tmp_path))["path"] == data
    texts = tables(tmp_path / "texts", "README.txt", "a/README.txt", "a/b.txt")
    assert read(rf.read_files(texts))["path"] == ["a/README.txt", "a/b.txt"]


def test_a_pattern_gets_what_it_names(tmp_path):
    tables(tmp_path, "a/README.md", "b/README.md", "a/.cache/c.csv", "a/_temporary/d.csv")
    for pattern in ("*/README.md", "**/README*", "**/*.md"):
        assert read(rf.read_files(tmp_path / pattern))["path"] == ["a/README.md", "b/README.md"]
    assert read(rf.read_csv(tmp_path / "*/.c*/*.csv"))["n"] == [2]
    assert read(rf.read_csv(tmp_path / "*/_temporary/*"))["n"] == [3]


def test_a_folder_may_be_made_while_it_is_listed(tmp_path):
    class Racing:
        """It fails once, as pyarrow does when another process makes the folder meanwhile."""

        type_name = "local"

        def get_file_info(self, selector):
            if not (folder := tmp_path / "new").exists():
                (folder / "inner").mkdir(parents=True)
                raise FileNotFoundError(2, "Cannot list directory")
            return LocalFileSystem().get_file_info(selector)

    assert [info.base_name for info in infos_in(Racing(), str(tmp_path / "new"))] == ["inner"]
