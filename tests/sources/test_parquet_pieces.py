"""A large row group is read in pieces, each from the pages that hold its rows."""

import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.formats import parquet_pages
from raydata_feed.sources import parquet_pieces
from raydata_feed.storage import file
from tests.promises import check_promises, read
from tests.seen import samples_of
from tests.sources.upgraded_tables import STORED

ROWS = 80


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for name, size in [("LARGEST_WHOLE_GROUP", 2000), ("PIECE_BYTES", 4000)]:
        monkeypatch.setattr(parquet_pieces, name, size)
    monkeypatch.setattr("raydata_feed.sources.parquet_footer._ARROW_PAGE_ROWS", 1)


def irregular_table():
    draw = random.Random(0)

    def maybe(value):
        return None if draw.random() < 0.15 else value

    def listed(make):
        return maybe([maybe(make()) for _ in range(draw.choice([0, 1, 3, 30]))])

    def word():
        return "w" * draw.randrange(20)

    makers = {
        "n": (draw.random, None),
        "kind": (lambda: maybe(word()), pa.dictionary(pa.int8(), pa.string())),
        "ids": (lambda: listed(lambda: draw.randrange(99)), pa.large_list(pa.uint16())),
        "deep": (lambda: listed(lambda: listed(lambda: True)), None),
        "chat": (lambda: listed(lambda: {"role": maybe(word()), "n": maybe(1)}), None),
        "s": (lambda: maybe({"a": listed(word), "b": {"c": maybe(Decimal("1.5"))}}), None),
        "map": (lambda: [(word(), maybe(1))] * draw.randrange(9), pa.map_(pa.string(), pa.int8())),
        "pair": (lambda: [draw.random(), 0], pa.list_(pa.float32(), 2)),
        "span": (lambda: maybe(draw.randrange(99)), pa.duration("s")),
        "json": (lambda: maybe("[1]"), pa.json_()),
    }
    columns = {n: pa.array([make() for _ in range(ROWS)], t) for n, (make, t) in makers.items()}
    images = np.arange(ROWS * 4).reshape(ROWS, 2, 2)
    return pa.table(columns | {"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})


def write(path, table, **options):
    pq.write_table(table, path, **{"data_page_size": 64, "write_batch_size": 16} | options)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"write_page_checksum": True},
        {"compression": "none", "dictionary_pagesize_limit": 100},
        {"compression": "zstd", "use_dictionary": False, "use_compliant_nested_type": False},
        {"compression": "gzip", "data_page_version": "2.0"},
        {"compression": "lz4", "write_page_index": True},
    ],
    ids=str,
)
def test_pieces_hold_what_the_whole_group_holds(options, tmp_path):
    path = write(tmp_path / "a", irregular_table(), **options)
    feed = rf.read_parquet(path)
    assert len(feed._recipe.source.chunks.nbytes) > 3
    assert samples_of(feed) == samples_of(rf.read_parquet(path, split_row_groups=False))


@pytest.mark.parametrize("rows", [1, 7])
def test_a_row_may_lie_in_several_pages_as_pyarrow_21_wrote_it(rows, monkeypatch):
    monkeypatch.setattr("raydata_feed.sources.parquet.piece_rows", lambda *sizes: rows)
    path = STORED / "rows_across_pages.parquet"
    assert samples_of(rf.read_parquet(path)) == pq.read_table(path).to_pydict()


def test_members_and_filters_apply_to_pieces(tmp_path):
    path = write(tmp_path / "a", irregular_table())
    options = {"columns": ["s.b", "chat.role", "map.value"], "filters": [("n", "!=", 0.5)]}
    whole = rf.read_parquet(path, split_row_groups=False, **options)
    assert samples_of(rf.read_parquet(path, **options)) == samples_of(whole)


@pytest.fixture
def lists(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_pieces, "PIECE_BYTES", 1500)
    ids = [list(range(n * 100, n * 100 + n % 70)) for n in range(300)]
    options = {"use_dictionary": False, "data_page_size": 2000, "write_page_checksum": True}
    return write(tmp_path / "a", pa.table({"ids": ids}), **options), ids


def test_pieces_keep_the_promises(lists):
    feed = rf.read_parquet(lists[0]).shuffle(window_bytes=60_000)
    check_promises(feed.batch(128), rows=300)


def test_remote_pieces_are_read_side_by_side(lists):
    remote = fs.PyFileSystem(fs.FSSpecHandler(LocalFileSystem()))
    assert read(rf.read_parquet(str(lists[0]), filesystem=remote)) == {"ids": lists[1]}


def test_a_piece_reads_only_its_own_pages(lists, monkeypatch):
    sizes, read_at = [], file._Reads.read_at
    source = rf.read_parquet(lists[0])._recipe.source
    source.read(len(source.chunks.nbytes) - 1)
    monkeypatch.setattr(file._Reads, "read_at", lambda *a: sizes.append(a[1]) or read_at(*a))
    source.read(len(source.chunks.nbytes) - 2)
    assert 0 < sum(sizes) < lists[0].stat().st_size / 5


def test_pages_of_an_unknown_codec_are_read_from_their_start(lists, monkeypatch):
    monkeypatch.setattr(parquet_pages, "_CODECS", {})
    assert read(rf.read_parquet(lists[0])) == {"ids": lists[1]}


def test_damage_is_an_error_that_names_the_file(lists):
    path, draw = lists[0], random.Random(0)
    data = path.read_bytes()
    for at in [4, 5, 6, *draw.sample(range(4, len(data) - 2000), 6)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        try:
            assert read(rf.read_parquet(path)) == {"ids": lists[1]}
        except rf.DataError as error:
            assert str(path) in str(error)
