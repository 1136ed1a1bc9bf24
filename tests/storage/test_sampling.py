"""The sample of content that saved state holds."""

import hashlib
import shutil

import pytest

from raydata_feed.storage.listing import list_files
from raydata_feed.storage.sampling import content_sample
from tests.files import flip


def write_files(folder, sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        (folder / f"{number:03}").write_bytes(hashlib.shake_128(b"%d" % number).digest(size))
    return folder


def sample(folder):
    return content_sample(list_files(folder))


def test_the_definition_is_that_of_state_version_2(tmp_path):
    folder = write_files(tmp_path / "a", [n * 251 for n in range(31)])
    taken = b""
    for path in sorted(folder.iterdir())[::2]:
        data = path.read_bytes()
        middle = (len(data) - 1024) // 2
        ranges = data[:1024] + data[middle : middle + 1024] + data[-1024:]
        taken += len(data).to_bytes(8, "little") + (data if len(data) <= 3072 else ranges)
    assert sample(folder) == hashlib.sha256(taken).hexdigest()
    assert sample(folder) == "46ca25b0cf853bf522fffb5cc9a51b3af1701c4f18cc67d47e34b3db2e606261"
    assert content_sample([]) == hashlib.sha256().hexdigest()


def test_a_copy_under_other_names_has_the_same_sample(tmp_path):
    folder = write_files(tmp_path / "a", [0, 10, 100_000])
    copy = shutil.copytree(folder, tmp_path / "b", copy_function=shutil.copyfile)
    (copy / "002").rename(copy / "last")
    assert sample(copy) == sample(folder)


@pytest.mark.parametrize(
    ("size", "offset"), [(49_152, 16_384), (10**6, 0), (10**6, 500_000), (10**6, 10**6 - 1)]
)
def test_a_changed_bit_in_a_small_file_or_a_sampled_range_shows(size, offset, tmp_path):
    folder = write_files(tmp_path / "a", [size])
    before = sample(folder)
    flip(folder / "000", offset)
    assert sample(folder) != before
