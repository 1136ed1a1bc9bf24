"""The flags that say what to read, and the feed that they describe."""

import argparse
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import raydata_feed as rf
from raydata_feed.cli import spelling
from raydata_feed.formats import fluid, manifest, mxnet
from raydata_feed.inputs.descriptions import without_descriptions
from raydata_feed.inputs.json_files import holds_an_array
from raydata_feed.storage.clutter import CLUTTER
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import list_files

READERS: dict[str, Callable[..., rf.Feed]] = {
    "recordio": rf.read_recordio,
    "parquet": rf.read_parquet,
    "csv": rf.read_csv,
    "jsonl": rf.read_jsonl,
    "json": rf.read_json,
    "arrow": rf.read_arrow,
    "tokens": rf.read_tokens,
    "webdataset": rf.read_webdataset,
    "files": rf.read_files,
    "graphs": rf.read_graphs,
}
_COMPRESSED = r"(\.(gz|bz2|zst|lz4|xz))?"
_ENDINGS = {
    "recordio": rf"(^|/){re.escape(manifest.NAME)}|\.(recordio|rec)",
    "webdataset": rf"\.(tar{_COMPRESSED}|tgz)",
    "parquet": r"\.(parquet|parq|pq)",
    "csv": rf"\.(csv|tsv|tab){_COMPRESSED}",
    "jsonl": rf"\.(jsonl|ndjson){_COMPRESSED}",
    "json": rf"\.json{_COMPRESSED}",
    "arrow": r"\.(arrows?|feather|ipc)",
    "files": r"\.(jpe?g|png|gif|bmp|webp|tiff?|wav|flac|mp3|ogg|mp4)",
}
_MAGICS = {fluid.MAGIC: "recordio", mxnet.MAGIC: "recordio", b"PAR1": "parquet", b"ARRO": "arrow"}
_PAIRS = ("schema", "fill_null", "rename")
_NOT_GIVEN = argparse.SUPPRESS


def add_record_flags(parser: Any) -> None:
    """Add the flags that describe records, which `index` shares with the reading commands."""
    parser.add_argument(
        "--names",
        type=spelling.names,
        default=_NOT_GIVEN,
        metavar="A,B",
        help="the fields of a CSV file with no header, or of RecordIO with no manifest",
    )
    parser.add_argument(
        "--schema",
        type=spelling.declaration,
        action="append",
        default=_NOT_GIVEN,
        metavar="NAME=TYPE",
        help=f"a field's type, such as {spelling.TYPES}; may be repeated",
    )
    parser.add_argument(
        "--records",
        choices=("tensors", "bytes", "images"),
        default=_NOT_GIVEN,
        help="what foreign records hold, if the first one misleads",
    )


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that stand for the arguments of the `read_*` functions."""
    group = parser.add_argument_group("reading", argument_default=_NOT_GIVEN)
    add = group.add_argument
    add("--from", dest="kind", choices=READERS, default=None, help="by default, from the names")
    add("--columns", type=spelling.names, metavar="A,B", help="only these fields")
    add_record_flags(group)
    repeated: dict[str, Any] = {"action": "append"}
    add("--fill-null", type=spelling.filling, metavar="NAME=VALUE", help="JSON or text", **repeated)
    add("--encoding", help="of CSV, JSON or graphs; by default utf-8")
    add("--delimiter", type=spelling.character, help="of CSV: a character, or tab")
    add("--quote", type=lambda t: None if t == "none" else t, help="of CSV: a character, or none")
    add("--decimal", help="of CSV: the decimal mark")
    add("--date-format", metavar="FORMAT", help="of CSV: as for strptime")
    add("--skip-rows", type=int, metavar="N", help="of CSV: lines above the header")
    add("--header", action="store_true", help="of CSV: the first row is one, however it looks")
    add("--multiline", action="store_true", help="of CSV: values hold line breaks")
    add("--on-error", choices=("raise", "skip"), help="for a broken line of JSON, or image")
    add("--length", type=int, metavar="N", help="of token files: the ids in each row")
    add("--dtype", help="of raw token files: the type of an id, such as uint16")
    add("--cache-dir", metavar="FOLDER", help="of remote files: keep what is fetched there")
    add("--cache-bytes", type=int, metavar="N", help="the most that --cache-dir may hold")
    add(
        "--label",
        nargs="?",
        const=True,
        type=_label,
        metavar="name|A,B",
        help="of files: add a label from each one's folder",
    )
    add("--extensions", type=spelling.names, metavar="A,B", help="of files: only those ending so")
    add("--rename", type=spelling.pair, metavar="EXT=NAME", help="of tar archives", **repeated)
    add("--key-until", choices=("first dot", "last dot"), help="of tar archives: where keys end")
    add("--one-hot", choices=("tags", "degrees"), help="of graphs: add the node feature x")
    add("--self-loops", action="store_true", help="of graphs: add them")
    add("--whole", action="store_true", help="of graphs: the edges are complete, however they end")
    add("--no-renumber", dest="renumber", action="store_false", help="of graphs: keep the labels")


def _label(text: str) -> Any:
    return text if text == "name" else spelling.names(text)


def options_of(args: argparse.Namespace, kind: str) -> dict[str, Any]:
    """Return the reading flags that were given, as arguments of that kind's `read_*` function."""
    known = {name for read in READERS.values() for name in inspect.signature(read).parameters}
    given = {name: value for name, value in vars(args).items() if name in known - {"paths"}}
    for name in given.keys() - inspect.signature(READERS[kind]).parameters.keys():
        raise rf.ArgumentError(f"--{name.replace('_', '-')} does not apply to {kind} input")
    return {name: dict(value) if name in _PAIRS else value for name, value in given.items()}


def find_input(args: argparse.Namespace) -> tuple[str, list[File]]:
    """Return the format of the input, as a key of `READERS`, and the files that its paths hold."""
    files = list_files(args.paths, skip=CLUTTER)
    kind = args.kind or _kind_of(files, args)
    if kind in ("parquet", "csv", "jsonl", "json"):
        files = without_descriptions(files, args.paths)
    if kind == "jsonl" and not args.kind and holds_an_array(files[0]):
        kind = "json"
    return kind, files


def _kind_of(files: list[File], args: argparse.Namespace) -> str:
    kinds: Counter[str] = Counter()
    for file in files:
        kinds[kind_by_name(file) or ""] += file.size + 1
    if ("label" in args or "extensions" in args) and (len(files) > 1 or {"", "files"} & set(kinds)):
        return "files"
    paths = {file.path for file in files}
    is_megatron = any(path.endswith(".bin") and f"{path[:-4]}.idx" in paths for path in paths)
    if "length" in args or "dtype" in args or is_megatron:
        return "tokens"
    # Tools describe their data in JSON files beside it.
    if kinds.keys() - {"", "json"} or kinds[""] > kinds["json"]:
        del kinds["json"]
    del kinds[""]
    if any(file.path.endswith(f"/{manifest.NAME}") for file in files) and "files" not in kinds:
        return "recordio"
    # Small tables of labels or statistics often lie beside archives.
    if len(kinds) == 1 or ("files" not in kinds and 2 * kinds["webdataset"] > kinds.total()):
        return kinds.most_common(1)[0][0]
    if kinds:
        raise rf.ArgumentError(
            f"the input mixes {' and '.join(kinds)}; pick some of its files with a pattern, or "
            "pass --from"
        )
    data = [file for file in files if not file.name.rpartition("/")[2].startswith("_")] or files
    with data[0].open() as handle:
        if found := _MAGICS.get(handle.read(4)):
            return found
    if manifest.unfinished_name("") in data[0].name:
        raise rf.DataError(f"{args.paths[0]} has only the files of a job that has not finished")
    raise rf.ArgumentError(
        f"cannot tell the format of {data[0].path}; pass --from with one of {', '.join(READERS)}"
    )


def kind_by_name(file: File) -> str | None:
    """Return the format that the ending of the file's name suggests, if any."""
    path = file.path.lower()
    return next((kind for kind, end in _ENDINGS.items() if re.search(rf"(?:{end})$", path)), None)
