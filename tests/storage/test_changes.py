"""A file that changes under a feed is an error, and one that is known to be equal is not."""

import gzip
import os
import shutil
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.storage import changes, file, mounts
from tests.files import flip, image_record, write_fluid, write_mxnet, write_tar
from tests.promises import read

CHANGED = r"data\S* (has changed since the feed was built|is damaged)"


def save(form, folder, values):
    """Values of equally many digits give files of equal size."""
    folder.mkdir(exist_ok=True)
    path, lines = folder / f"data.{form}", "".join(f"{n}\n" for n in values).encode()
    if form == "parquet":
        options = {"compression": "none", "use_dictionary": False, "row_group_size": 1000}
        pq.write_table(pa.table({"n": list(values)}), path, **options)
    elif form == "csv.gz":
        path.write_bytes(gzip.compress(b"n\n" + lines, 0, mtime=0))
    elif form == "jsonl":
        path.write_text("".join(f'{{"n": {n}}}\n' for n in values))
    elif form == "tar":
        write_tar(path, [(f"{k}.cls", b"%d" % n) for k, n in enumerate(values)])
    elif form == "rec":
        write_mxnet(path, [image_record(n, b"image") for n in values])
    elif form == "recordio":
        write_fluid(path, lines.split(), "none")
    else:
        path.write_bytes(b"n\n" + lines)
    return path


READERS = {
    "parquet": rf.read_parquet,
    "csv": rf.read_csv,
    "csv.gz": rf.read_csv,
    "jsonl": rf.read_jsonl,
    "tar": rf.read_webdataset,
    "rec": lambda path, **more: rf.read_recordio(path, names=["label", "data"], **more),
    "recordio": lambda path, **more: rf.read_recordio(path, names=["data"], **more),
    "bin": rf.read_files,
}


def rewrite(path, other):
    path.write_bytes(other.read_bytes())


def rewrite_keeping_the_time(path, other):
    before = path.stat()
    rewrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move_over(path, other):
    shutil.copystat(path, other)
    other.replace(path)


def copy_anew(folder):
    shutil.copytree(folder.rename(folder.with_name("old")), folder, copy_function=shutil.copyfile)


@pytest.mark.parametrize("change", [rewrite, rewrite_keeping_the_time, move_over])
@pytest.mark.parametrize("form", READERS)
def test_a_touch_or_a_copy_of_a_small_file_passes_and_one_other_value_does_not(
    form, change, tmp_path
):
    values = list(range(100, 200))
    path = save(form, tmp_path / "a", values)
    other = save(form, tmp_path / "b", [*values[:30], 999, *values[31:]])
    assert path.stat().st_size == other.stat().st_size
    feed = READERS[form](path)
    rows = read(feed)
    path.touch()
    assert read(feed) == rows
    copy_anew(path.parent)
    assert read(feed) == rows
    change(path, other)
    with pytest.raises(rf.DataError, match=CHANGED):
        read(feed)


@pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")
@pytest.mark.parametrize(("form", "workers"), [("csv", 0), ("csv.gz", 0), ("csv", 2)])
def test_no_row_of_a_replacement_is_delivered(form, workers, tmp_path, monkeypatch):
    """The file is too large here to be sampled whole. The compressed one is open all the while."""
    monkeypatch.setattr(changes, "_LOCAL_BYTES", 2**16)
    values = range(10**17, 10**17 + 500_000)
    path = save(form, tmp_path / "a", values)
    other = save(form, tmp_path / "b", range(2 * 10**17, 2 * 10**17 + 500_000))
    seen = []
    feed = READERS[form](path).shuffle(window_bytes=2**19)
    with feed.batch(1000).loader(workers, prefetch_bytes=2**18) as loader:
        batches = iter(loader)
        seen += next(batches)["n"].tolist()
        path.chmod(0o600)
        seen += np.concatenate([next(batches)["n"] for _ in range(100)]).tolist()
        with path.open("r+b") as stream:
            stream.write(other.read_bytes())
        with pytest.raises(rf.DataError, match=CHANGED):
            for batch in batches:
                seen += batch["n"].tolist()
    assert max(seen) < 2 * 10**17 and len(set(seen)) == len(seen)


def test_a_change_in_the_tick_of_the_clock_in_which_the_feed_was_built(tmp_path, monkeypatch):
    path, stat = save("csv", tmp_path, [1]), os.fstat
    monkeypatch.setattr(changes, "_CLOCK_TICK", 3600 * 10**9)
    frozen = path.stat()
    monkeypatch.setattr(os, "fstat", lambda n: frozen if stat(n)[1] == frozen[1] else stat(n))
    feed = rf.read_csv(path)
    save("csv", tmp_path, [2])
    with pytest.raises(rf.DataError, match=CHANGED):
        read(feed)


def wait_for_the_clock(folder):
    """Wait until the kernel's clock, which lags, would give a change a later time."""
    now = time.time_ns()
    while (folder.touch(), folder.stat().st_ctime_ns)[1] <= now:
        pass


@pytest.fixture
def many(tmp_path, monkeypatch):
    """Forty files, of which those numbered 0, 13, 26 and 39 are sampled, but only in part."""
    monkeypatch.setattr(changes, "MOST_LOCAL_FILES", 4)
    monkeypatch.setattr(changes, "_LOCAL_BYTES", 4)
    monkeypatch.setattr(changes, "_RANGE_BYTES", 1)
    (folder := tmp_path / "many").mkdir()
    for number, data in enumerate(DATA):
        (folder / f"{number:02}").write_bytes(data)
        os.utime(folder / f"{number:02}", (1000, 1000))
    (tmp_path / "other").write_bytes(b"-xx----")
    feed = rf.read_files(folder)
    wait_for_the_clock(folder)
    return folder, feed


DATA = [b"-%02d----" % number for number in range(40)]
EITHER = pytest.mark.parametrize("name", ["07", "13"], ids=["not sampled", "sampled"])


def go_to_another_node(monkeypatch):
    monkeypatch.setattr(mounts, "this_node", lambda: ("another",))


def change_modes(folder):
    for path in folder.iterdir():
        path.chmod(0o600)


@EITHER
@pytest.mark.parametrize("change", [rewrite, move_over])
@pytest.mark.parametrize("before", [lambda folder: None, change_modes])
def test_a_change_outside_the_samples_is_told_by_the_stamp(change, before, name, many, tmp_path):
    folder, feed = many
    before(folder)
    change(folder / name, tmp_path / "other")
    with pytest.raises(rf.DataError, match=f"{name} has changed.*replaced, rewritten or touched"):
        read(feed)


@EITHER
def test_new_modes_and_links_are_no_change(name, many, tmp_path):
    folder, feed = many
    (folder / name).chmod(0o600)
    assert read(feed)["data"] == DATA
    os.link(folder / name, tmp_path / "link")
    change_modes(folder)
    assert read(feed)["data"] == DATA


def test_after_a_touch_the_state_resumes_on_a_new_feed_as_the_error_says(many):
    folder, feed = many
    loader = feed.batch(10).loader(0)
    next(iter(loader))
    state = loader.state_dict()
    copy_anew(folder)
    with pytest.raises(rf.DataError, match="Build the feed again"):
        read(feed)
    loader = rf.read_files(folder).batch(10).loader(0)
    loader.load_state_dict(state)
    assert [data for batch in loader for data in batch["data"]] == DATA[10:]


@EITHER
@pytest.mark.parametrize("change", [rewrite, move_over])
def test_another_node_may_have_copies_which_must_not_change(
    change, name, many, tmp_path, monkeypatch
):
    folder, feed = many
    copy_anew(folder)
    go_to_another_node(monkeypatch)
    monkeypatch.setattr(mounts, "mount_kind", lambda device: "ext4")
    assert read(feed)["data"] == DATA
    wait_for_the_clock(folder)
    change_modes(folder)
    assert read(feed)["data"] == DATA
    change(folder / name, tmp_path / "other")
    with pytest.raises(rf.DataError, match=f"{name} has changed"):
        read(feed)


def test_the_samples_give_away_other_files_on_another_node(many, monkeypatch):
    folder, feed = many
    flip(folder / "13", 0)
    go_to_another_node(monkeypatch)
    with pytest.raises(rf.DataError, match=r"13 has changed.*this node has another file"):
        read(feed)


@EITHER
@pytest.mark.parametrize("kind", ["nfs4", "fuse.sshfs"])
def test_a_shared_mount_may_have_other_inodes_but_not_other_times(
    kind, name, many, tmp_path, monkeypatch
):
    folder, feed = many
    shutil.copytree(folder.rename(tmp_path / "old"), folder)
    go_to_another_node(monkeypatch)
    monkeypatch.setattr(mounts, "mount_kind", lambda device: kind)
    assert read(feed)["data"] == DATA
    rewrite(folder / name, tmp_path / "other")
    monkeypatch.setattr(mounts, "this_node", lambda: ("one that has read nothing yet",))
    with pytest.raises(rf.DataError, match=f"{name} has changed"):
        read(feed)


def test_inodes_do_not_count_on_a_mount_that_makes_them_up(many, tmp_path, monkeypatch):
    folder, feed = many
    monkeypatch.setattr(mounts, "mount_kind", lambda device: "fuse.s3fs")
    shutil.copytree(folder.rename(tmp_path / "old"), folder)
    assert read(feed)["data"] == DATA


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists its mounts in /proc.")
def test_the_kind_of_a_mount_is_found():
    assert mounts.mount_kind(os.stat("/proc").st_dev) == "proc"


def test_building_opens_a_bounded_number_of_files_and_reading_each_once(many, monkeypatch):
    opened, open_file = [], file._LocalHandle
    monkeypatch.setattr(changes, "_CLOCK_TICK", 0)
    monkeypatch.setattr(file, "_LocalHandle", lambda path: opened.append(path) or open_file(path))
    feed = rf.read_files(many[0])
    assert len(opened) == 4
    loader = feed.batch(100).loader(0)
    assert len(opened) == 4 + 16  # Saved state needs a sample of the content.
    assert sum(batch.num_rows for batch in loader) == 40 == len(opened) - 20


def test_storage_that_tells_no_times(tmp_path):
    import fsspec
    from pyarrow import fs

    memory, path = fsspec.filesystem("memory"), f"/{tmp_path.name}/data.csv"
    memory.pipe(path, b"n\n1\n")
    feed = rf.read_csv(path, filesystem=fs.PyFileSystem(fs.FSSpecHandler(memory)))
    assert read(feed) == {"n": [1]}
    memory.pipe(path, b"n\n2\n")
    with pytest.raises(rf.DataError, match=CHANGED):
        read(feed)
