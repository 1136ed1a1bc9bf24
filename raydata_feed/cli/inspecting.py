"""The command `raydata-feed inspect`, which shows an input's schema, sizes and first rows."""

import argparse
import json
import math
from typing import Any

import numpy as np
from tqdm import tqdm

import raydata_feed as rf
from raydata_feed.cli.inputs import READERS, find_input, options_of
from raydata_feed.cli.spelling import printable, spelt, with_flags
from raydata_feed.errors import NamesNeededError, OutOfRangeError
from raydata_feed.formats import manifest
from raydata_feed.storage.file import File

_MOST_ITEMS, _MOST_CHARACTERS = 16, 200
_SHOWN_WIDTH = 90


def size_text(nbytes: int) -> str:
    return f"{nbytes} bytes" if nbytes < 1000 else tqdm.format_sizeof(nbytes, "B")


def inspect(args: argparse.Namespace) -> int:
    kind, files = find_input(args)
    options, note = options_of(args, kind), None
    try:
        feed = READERS[kind](args.paths, **options)
    except NamesNeededError as needed:
        feed, note = READERS[kind](args.paths, **options, names=needed.names), str(needed)
    sizes = _shard_sizes(files) if kind == "recordio" else {file.path: file.size for file in files}
    try:
        first_rows = _first_rows(feed, args.rows)
    except rf.SchemaError as error:
        if note is None:
            raise
        first_rows, note = [], str(error)
    facts = {
        "format": kind,
        "num_rows": feed.num_rows,
        "num_files": len(sizes),
        "nbytes": sum(sizes.values()),
        "schema": {name: spelt(field) for name, field in feed.schema.items()},
        "files": [{"path": path, "nbytes": size} for path, size in sizes.items()],
        "first_rows": first_rows,
    }
    if args.json:
        print(json.dumps(facts, allow_nan=False))
        return 0
    for line in _lines(facts, note):
        print(printable(line))
    return 0


def _shard_sizes(files: list[File]) -> dict[str, int]:
    """Return the size of each shard that the manifests list, or else of each file of records."""
    listed = [file for file in files if file.path.endswith(f"/{manifest.NAME}")]
    if not listed:
        return {file.path: file.size for file in files if not file.path.endswith((".idx", ".lst"))}
    return {
        file.path.removesuffix(manifest.NAME) + shard.name: shard.size
        for file in listed
        for shard in manifest.read_manifest(file).shards
    }


def _first_rows(feed: rf.Feed, count: int) -> list[dict[str, Any]]:
    """Return the rows as samples show them, since a batch could not hold every null."""
    images = [name for name, kind in feed.schema.items() if kind == rf.pixels()]

    def as_text(sample: dict[str, Any]) -> dict[str, str]:
        shapes = {n: f"pixels of shape {sample[n].shape}" for n in images if sample[n] is not None}
        return {"row": json.dumps(_plain(sample | shapes))}

    shown = feed.take(count).map(as_text)
    try:
        return list(map(json.loads, shown.batch(count).batch_at(0)["row"])) if count else []
    except OutOfRangeError:
        return []


def _plain(value: Any) -> Any:
    """Return the value as JSON data. Long values end in "...", and bytes appear as their `repr`."""
    if value is None:
        return None
    if isinstance(value, rf.Graph):
        return {
            name: _plain(getattr(value, name))
            for name in ("num_nodes", "edges", "node_feat", "edge_feat")
        }
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [*map(_plain, value[:_MOST_ITEMS]), *["..."] * (len(value) > _MOST_ITEMS)]
    if isinstance(value, bytes):
        return f"{len(value):,} bytes: {value[:_MOST_ITEMS]!r}" + "..." * (len(value) > _MOST_ITEMS)
    if isinstance(value, str):
        return value[:_MOST_CHARACTERS] + "..." * (len(value) > _MOST_CHARACTERS)
    kind = np.asarray(value).dtype.kind
    if kind == "f" and math.isfinite(value):
        return float(str(value))
    return np.asarray(value).item() if kind in "biu" else str(value)


def _lines(facts: dict[str, Any], note: str | None) -> list[str]:
    rows = "only reading can tell" if facts["num_rows"] is None else f"{facts['num_rows']:,}"
    sizes = [file["nbytes"] for file in facts["files"]]
    spread = f" ({size_text(min(sizes))} to {size_text(max(sizes))} each)" if sizes[1:] else ""
    width = max(map(len, facts["schema"]), default=0)
    lines = [
        f"format  {facts['format']}",
        f"rows    {rows}",
        f"size    {size_text(facts['nbytes'])} in {len(sizes):,} file(s){spread}",
        *([f"note    {with_flags(note)}"] if note else []),
        "schema",
        *(f"  {name:{width}}  {kind}" for name, kind in facts["schema"].items()),
    ]
    for number, row in enumerate(facts["first_rows"]):
        lines.append(f"row {number}")
        for name, value in row.items():
            is_binary = facts["schema"][name] == "binary" and value is not None
            text = value if is_binary else json.dumps(value, ensure_ascii=False)
            lines.append(
                f"  {name:{width}}  {text[:_SHOWN_WIDTH]}" + "..." * (len(text) > _SHOWN_WIDTH)
            )
    return lines
