import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import raydata_feed as rf
from raydata_feed.cli.main import main
from raydata_feed.cli.spelling import with_flags
from tests.files import GOLDEN, flip, image_record, write_fluid, write_mxnet, write_tar
from tests.promises import read, write_parquet
from tests.sources.token_files import write_megatron
from tests.writing.test_shards import FORMAT_V1


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("t,n\nx,1\ny,2\n")

    def run(line, status=0):
        try:
            ended = main(shlex.split(line))
        except SystemExit as error:
            ended = error.code
        out, err = capsys.readouterr()
        assert ended == status, err
        return err if status else out

    return run


def test_any_input_goes_to_shards_and_back_to_parquet(run):
    write_parquet(Path("table/part"), {"n": [1, 2]})
    Path("a.JSONL").write_text('{"n": 1}\n{"n": 2}\n')
    write_tar("a.tar", [("a.cls", b"1"), ("b.cls", b"2")])
    write_mxnet(Path("a.rec"), [image_record(1, b""), image_record(2, b"")])
    for name in ("images/a/1.jpg", "images/b/1.jpg"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(b"jpeg")
    for number, given in enumerate(
        [
            "a.csv --columns n",
            "table",
            "a.JSONL --num-workers 2",
            "a.tar --rename cls=n --schema n=int8",
            "a.rec --names n,data",
            "images --label none,a,b --columns label",
        ]
    ):
        path, _, flags = given.partition(" ")
        assert "2 rows" in run(f"convert {path} s{number} {flags} --rows-per-shard 1")
        run(f"convert s{number} p{number}.parquet")
        assert [1, 2] in pq.read_table(f"p{number}.parquet").to_pydict().values()
    run("convert s0 s1 folder --to parquet")
    assert read(rf.read_parquet("folder")) == {"n": [1, 2, 1, 2]}


def test_graphs_and_sparse_fields_are_converted_and_inspected(run):
    Path("g.txt").write_text("2\n2 0\n3 1 1\n4 1 0\n0 1\n")
    run("convert g.txt graphs --from graphs --self-loops --one-hot tags")
    assert read(rf.read_recordio("graphs")) == read(
        rf.read_graphs("g.txt", self_loops=True, one_hot="tags")
    )
    assert '{"num_nodes": 2, "edges": [[0, 1], ' in run("inspect graphs")
    Path("s.jsonl").write_text('{"s": [4, 1]}\n{"s": []}\n')
    run("convert s.jsonl sparse --schema 's=sparse(5)'")
    found = json.loads(run("inspect sparse --json"))
    assert (found["schema"], found["first_rows"][0]) == ({"s": "sparse(5)"}, {"s": [4, 1]})
    assert "the id 4" in run("convert s.jsonl small --schema 's=sparse(4)'", 2)


def test_convert_shuffles_and_replaces(run):
    Path("b.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(50)))
    run("convert a.csv out")
    assert "pass --overwrite to" in run("convert b.csv out", 2)
    run("convert b.csv out --overwrite --shuffle 0 --compressor none")
    rows = read(rf.read_recordio("out"))["n"]
    assert sorted(rows) == list(range(50)) != rows


def test_inspect_shows_schema_rows_sizes_and_first_rows(run):
    run("convert a.csv out --schema n=uint8")
    (shard,) = Path("out").resolve().glob("part-*")
    size = shard.stat().st_size
    Path("out/notes.txt").write_text("no shard")
    assert json.loads(run("inspect out --json --rows 1")) == {
        "format": "recordio",
        "num_rows": 2,
        "num_files": 1,
        "nbytes": size,
        "schema": {"t": "text", "n": "uint8"},
        "files": [{"path": str(shard), "nbytes": size}],
        "first_rows": [{"t": "x", "n": 1}],
    }
    words = (
        f'format recordio rows 2 size {size} bytes in 1 file(s) schema t text n uint8 row 0 t "x"'
    )
    assert " ".join(run("inspect out").split()).startswith(words)


def test_inspect_takes_every_type_and_spells_it_as_the_flag_does(run):
    shutil.copytree(FORMAT_V1 / "written", "old")
    facts = json.loads(run("inspect old --json --rows 9"))
    assert [row["scalar"] for row in facts["first_rows"]] == [0, 0, "nan", "inf", 1, 2, 3]
    flags = " ".join(f"--schema {shlex.quote(f'{n}={t}')}" for n, t in facts["schema"].items())
    assert json.loads(run(f"inspect old --json --rows 9 {flags}")) == facts


@pytest.mark.parametrize(
    "path", sorted([*GOLDEN.glob("*/*.rec"), *GOLDEN.glob("*/*.recordio")]), ids=lambda p: p.name
)
def test_foreign_files_are_inspected_and_verified_with_no_names(path, run):
    assert "--" in run(f"inspect {path}")
    assert run(f"verify {path}").startswith("ok")


def test_text_from_a_file_cannot_act_on_the_terminal(run):
    Path("b.csv").write_text('"\x1b[2Jt","$(id)"\n\x1b]0;x\x07\x9b,1\ny,1\ny,1\nz,one\n')
    assert "--schema '$(id)=rf.text()'" in run("inspect b.csv", 2)
    shown = run("inspect b.csv --schema '$(id)=rf.text()'") + run("inspect '\x1b[2J\n'", 2)
    assert all(line.isprintable() for line in shown.split("\n")) and "\\x1b[2Jt" in shown


def test_verify_names_each_damaged_file(run):
    Path("b.csv").write_text("n\n1\n2\n3\n")
    run("convert b.csv out --rows-per-shard 1")
    assert run("verify out").startswith("ok: 3 file(s)")
    first, _, last = sorted(Path("out").glob("part-*"))
    flip(first, -1), last.unlink()
    damaged, missing = run("verify out", 1).splitlines()
    assert (
        f"{first.name} is damaged at offset 0" in damaged and f"{last.name} is missing" in missing
    )
    flip("out/manifest.json", 200)
    assert "manifest.json" in run("verify out", 1)


def test_index_makes_foreign_files_a_data_set(run):
    Path("in").mkdir()
    path = write_mxnet(Path("in/a.rec"), [image_record(7, b"jpeg")])
    assert "--names label,data" in run("index in", 2)
    assert "1 rows" in run("index in --names label,data --schema label=int64")
    assert read(rf.read_recordio("in")) == {"label": [7], "data": [b"jpeg"]}
    flip(path, -1)
    assert "checksum" in run("verify in", 1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("convert a.csv", 2, "OUTPUT"),
        ("convert none.csv out", 2, "none.csv does not exist"),
        ("convert a.csv notes.txt", 2, "is a file"),
        ("convert a.csv a.csv/x.parquet", 2, "a.csv"),
        ("convert a.csv out --columns m", 2, "--columns names 'm'"),
        ("convert a.csv out --schema n=whole", 2, "NAME=TYPE"),
        ("convert a.csv out --schema n=print(1)", 2, "NAME=TYPE"),
        ("convert a.csv out --rows-per-shard 0", 2, "--rows-per-shard must be at least 1"),
        ("convert a.csv out --shuffle -1", 2, "--shuffle must"),
        ("convert a.csv out --from parquet", 1, "another format"),
        ("convert a.csv out --from csv --label", 2, "--label does not apply to csv"),
        ("convert a.csv out.parquet --compressor none", 2, "do not apply"),
        ("convert a.csv out --encoding rot13", 2, "rot13"),
        ("convert title.csv out", 1, "--skip-rows 1"),
        ("convert notes.txt out", 2, "pass --from"),
        ("convert bytes.recordio out", 2, "records"),
        ("inspect a.csv --rows -1", 2, "whole number"),
        ("verify none", 2, "does not exist"),
        ("verify a.csv", 2, "another format"),
        ("verify notes.txt", 1, "no RecordIO file"),
        ("convert a.csv out.jsonl", 2, "--to recordio"),
        ("convert . out", 2, "inside the input"),
        ("convert a.csv out --label", 2, "--label does not apply to csv"),
        ("convert a.jpg kit.tar out", 2, "mixes files and webdataset"),
        ("index bytes.recordio --names a,b", 2, "--names data"),
    ],
)
def test_a_mistake_prints_one_line(line, status, message, run):
    Path("title.csv").write_text("Export\na;b\n1;2\n")
    Path("notes.txt").write_text("hello")
    Path("a.jpg").touch(), write_tar("kit.tar", [("a.txt", b"")])
    write_fluid(Path("bytes.recordio"), [b"x"])
    (shown,) = run(line, status).splitlines()
    assert message in shown
    assert not Path("out", "manifest.json").exists()


def test_the_installed_command_ends_quietly_in_a_closed_pipe(tmp_path):
    (tmp_path / "a.csv").write_text("t\n" + "word\n" * 20_000)
    program = Path(sys.executable).with_name("raydata-feed")
    command = f"{shlex.quote(str(program))} inspect a.csv --rows 20000 | head -1"
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("format  csv\n", "")


def test_nulls_are_converted_and_shown_with_no_flag(tmp_path, capsys):
    (tmp_path / "gaps.csv").write_text("t,n\nx,1\ny,\n")
    assert main(["convert", str(tmp_path / "gaps.csv"), str(tmp_path / "out")]) == 0
    capsys.readouterr()
    assert main(["inspect", "--json", str(tmp_path / "out")]) == 0
    shown = json.loads(capsys.readouterr().out)["first_rows"]
    assert shown == [{"t": "x", "n": 1}, {"t": "y", "n": None}]


def shown(capsys, *arguments):
    capsys.readouterr()
    assert main(["inspect", "--json", *map(str, arguments)]) == 0
    facts = json.loads(capsys.readouterr().out)
    return facts["format"], facts["first_rows"]


def test_json_arrow_and_token_files_are_known_by_their_names(tmp_path, capsys):
    rows = [{"messages": [{"role": "user", "content": None}]}, {"messages": None}]
    (tmp_path / "chat.json").write_text(json.dumps(rows, indent=1))
    assert shown(capsys, tmp_path / "chat.json") == ("json", rows)
    (saved := tmp_path / "saved").mkdir()
    feather.write_feather(pa.Table.from_pylist(rows), saved / "chat.feather")
    assert shown(capsys, saved) == ("arrow", rows)
    np.arange(4, dtype="uint16").tofile(raw := tmp_path / "train.bin")
    windows = [{"ids": [0, 1]}, {"ids": [2, 3]}]
    assert shown(capsys, raw, "--length", 2, "--dtype", "uint16") == ("tokens", windows)
    (tmp_path / "corpus").mkdir()
    write_megatron(tmp_path / "corpus" / "a", [[[0, 1]], [[2, 3]]])
    assert shown(capsys, tmp_path / "corpus") == ("tokens", windows)


def test_convert_counts_the_lines_that_it_skips(tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text('{"n": 1}\n{"n": \n{"n": 3}\n')
    assert main(["convert", str(path), str(tmp_path / "out"), "--on-error", "skip"]) == 0
    assert "skipped 1 broken" in capsys.readouterr().out
    assert shown(capsys, tmp_path / "out")[1] == [{"n": 1}, {"n": 3}]


def test_a_suggested_null_is_not_the_text_none(run):
    members = {f"{n}.cls": b"1" for n in range(40)} | {"40.cls": b"1", "40.txt": b"late"}
    write_tar("a.tar", members.items())
    flag = re.search(r"--fill-null \S+(?=,)", run("convert a.tar out", 2))[0]
    run(f"convert a.tar out {flag}")
    assert read(rf.read_recordio("out"))["txt"] == [None] * 40 + ["late"]


def test_each_entry_of_a_suggested_dict_is_a_flag():
    advice = 'pass schema={"a": rf.json(), "b}": rf.dense("int8", (2, 3))}, fill_null={"a": {}}'
    assert shlex.split(with_flags(advice).replace("', --", "' --"))[1:] == [
        *("--schema", "a=rf.json()", "--schema", 'b}=rf.dense("int8", (2, 3))'),
        *("--fill-null", "a={}"),
    ]


def test_json_with_the_name_of_json_lines_is_read(run):
    Path("a.jsonl").write_text('[{"t": "2020-01-02"}]')
    assert "2020-01-02T00:00:00" in run("inspect a.jsonl --schema t=datetime64[s]")
    Path("b.jsonl").write_text('{\n "n": 7\n}')
    assert run("inspect b.jsonl", 1).endswith("with --from json\n")
    assert json.loads(run("inspect b.jsonl --json --from json"))["first_rows"] == [{"n": 7}]
